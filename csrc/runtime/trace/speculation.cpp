#include "trace/speculation.h"

namespace fb {
namespace {

// A loop that retries after a bare `except` would never end. After this many failures, each line raises.
constexpr int kMostFailures = 16;

int raise_at_each_line(PyObject*, PyFrameObject*, int event, PyObject*) {
  if (event != PyTrace_LINE) return 0;
  PyErr_SetNone(dropped_speculation.ptr());
  return -1;
}

}  // namespace

void Speculation::fail(const Reason* why) {
  if (!reason) reason = why, site = events::current_site();
  const py::gil_scoped_acquire gil;
  if (++failures_ == kMostFailures) {
    users_tracer_ = PyThreadState_Get()->c_tracefunc;
    users_tracer_argument_ = borrowed(PyThreadState_Get()->c_traceobj);
    PyEval_SetTrace(raise_at_each_line, nullptr);
  }
  PyErr_SetString(dropped_speculation.ptr(),
                  c10::str("foreach_backend drops this recording, and will run the code again: ", why->text).c_str());
  python_error error;
  error.persist();
  throw std::move(error);
}

void Speculation::fail(const char* op, const Reason* why) {
  fail(keep_reason(c10::str("`", op, "` cannot be recorded: ", why->text), why->remedy));
}

void Speculation::stop_unwinding() {
  if (std::exchange(failures_, 0) >= kMostFailures) PyEval_SetTrace(users_tracer_, users_tracer_argument_.ptr());
}

bool Speculation::any_symbolic(c10::ArrayRef<Argument> args) {
  return std::ranges::any_of(args, [&](const Argument& arg) {
    const auto symbolic = [&](const at::Tensor* tensor) { return tensor && is_symbolic(*tensor); };
    return arg.by_group != kNone || symbolic(arg.tensor) || std::ranges::any_of(arg.list, symbolic);
  });
}

}  // namespace fb
