// Hooks the taking of the GIL, for which CPython has no API.
//
// Its `take_gil` ends by signalling a condition variable, when the caller already holds the GIL and has not yet run any
// Python. That call into libc goes through a pointer that the loader has filled in, and this file swaps that pointer.
#include "watch/gil.h"

namespace fb {
namespace {

std::vector<GilListener*>& gil_listeners = *new std::vector<GilListener*>;  // protected by the GIL
std::atomic<pthread_cond_t*> gil_is_taken{nullptr};                         // the condition that `take_gil` signals
thread_local pthread_cond_t* last_signalled = nullptr;

// A callback for `dl_iterate_phdr`. If `file` is the program or the library that holds the interpreter, this points its
// calls of `pthread_cond_signal` at `replacement`.
int redirect_signals(dl_phdr_info* file, size_t, void* replacement) {
  const std::span segments(file->dlpi_phdr, file->dlpi_phnum);
  const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  const auto lies_in = [&](uint32_t type, uintptr_t address) {
    return std::ranges::any_of(
        segments, [&](const auto& x) { return x.p_type == type && address - file->dlpi_addr - x.p_vaddr < x.p_memsz; });
  };
  if (!lies_in(PT_LOAD, uintptr_t(&PyEval_SaveThread))) return 0;
  for (const auto& segment : segments) {
    if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_W)) continue;
    void** const words = reinterpret_cast<void**>((file->dlpi_addr + segment.p_vaddr) & -sizeof(void*));
    for (void*& word : std::span(words, segment.p_filesz / sizeof(void*))) {
      void* const page = reinterpret_cast<void*>(uintptr_t(&word) & -page_size);
      if (word != reinterpret_cast<void*>(&pthread_cond_signal) ||
          mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0)
        continue;
      word = replacement;
      // The loader has made a page read-only if its last byte lies in this segment.
      if (lies_in(PT_GNU_RELRO, uintptr_t(page) + page_size - 1)) mprotect(page, page_size, PROT_READ);
    }
  }
  return 1;
}

}  // namespace

GilListener::GilListener(std::function<void(bool)> end_turn) : end_turn_(std::move(end_turn)) {
  if (!works()) {
    dl_iterate_phdr(redirect_signals, reinterpret_cast<void*>(&signal));
    // Taking the GIL once shows which condition it is, and proves that the hook is called. Giving the GIL up signals
    // another condition. Another thread may get here meanwhile, and finish first.
    PyThreadState* const state = PyEval_SaveThread();
    last_signalled = nullptr;
    PyEval_RestoreThread(state);
    if (!works()) gil_is_taken = last_signalled;
  }
  gil_listeners.push_back(this);
}

GilListener::~GilListener() { std::erase(gil_listeners, this); }

bool GilListener::works() { return gil_is_taken != nullptr; }

void GilListener::forget_other_threads() {
  std::erase_if(gil_listeners, [](GilListener* listener) { return listener->thread_ != pthread_self(); });
}

int GilListener::signal(pthread_cond_t* condition) noexcept {
  if (!works()) last_signalled = condition;
  if (condition == gil_is_taken) {
    for (GilListener* listener : gil_listeners) {
      const bool is_own = listener->thread_ == pthread_self();
      if (std::exchange(listener->is_own_turn_, is_own) != is_own) listener->end_turn_(!is_own);
    }
  }
  return pthread_cond_signal(condition);
}

}  // namespace fb
