// Swaps the C handlers of signals for one that only notes them, and raises them again afterwards.
#include "watch/signals.h"

namespace fb {
namespace {

int depth = 0;  // of nested holds
std::vector<int>& held = *new std::vector<int>;
std::array<struct sigaction, NSIG> originals;
std::array<std::atomic<bool>, NSIG> has_come;

// This runs as a signal handler, so it may only do what is async-signal-safe.
void note_signal(int number) {
  if (!has_come[number].exchange(true) || number != SIGINT || !is_interruptible) return;
  has_come[number] = false;
  PyErr_SetInterruptEx(number);
}

void put_back() {
  for (int number : held) sigaction(number, &originals[number], nullptr);
  depth = 0;
  holds_signals = false;
}

}  // namespace

void hold_signals() {
  static PyObject* getsignal = nullptr;
  if (!getsignal) getsignal = py::object(py::module_::import("_signal").attr("getsignal")).release().ptr();
  if (depth++ > 0) return;
  holds_signals = true;
  held.clear();
  struct sigaction noting = {};
  noting.sa_handler = note_signal;
  noting.sa_flags = SA_ONSTACK;
  for (int number = 1; number < NSIG; ++number) {
    // This runs for each signal at every step, so it calls the C function and not the Python object.
    const py::object handler =
        owned(PyCFunction_GET_FUNCTION(getsignal)(PyCFunction_GET_SELF(getsignal), py::int_(number).ptr()));
    if (PyCallable_Check(handler.ptr()) && sigaction(number, &noting, &originals[number]) == 0) held.push_back(number);
  }
  if (PyErr_CheckSignals() == 0) return;  // a signal may have come just before its handler was swapped
  const py::error_already_set error;
  release_signals();
  throw error;
}

void release_signals() {
  if (depth == 0 || --depth > 0) return;
  put_back();
  for (int number : held) {
    if (has_come[number].exchange(false)) raise(number);
  }
}

void forget_held_signals() {
  if (depth > 0) put_back();
  for (std::atomic<bool>& flag : has_come) flag = false;
}

}  // namespace fb
