#include "core/lock.h"

namespace fb {
namespace {

std::mutex* mutex = new std::mutex;
thread_local bool locked = false;
std::vector<c10::Storage>& storages_to_drop = *new std::vector<c10::Storage>;

// The thread that held the lock does not exist in a forked child.
const int lock_fork_watch = pthread_atfork(nullptr, nullptr, [] { mutex = locked ? mutex : new std::mutex; });

}  // namespace

TraceLock::TraceLock() {
  if (!mutex->try_lock()) {
    PyThreadState* const state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    mutex->lock();
    if (state) PyEval_RestoreThread(state);
  }
  locked = true;
}

TraceLock::~TraceLock() {
  std::vector<c10::Storage> dropped;
  dropped.swap(storages_to_drop);
  locked = false;
  mutex->unlock();
}

bool TraceLock::held() { return locked; }

const void* TraceLock::thread() { return &locked; }

void TraceLock::borrow() { locked = true; }

void TraceLock::drop_later(const c10::Storage& storage) { storages_to_drop.push_back(storage); }

}  // namespace fb
