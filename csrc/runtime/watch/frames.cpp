#include "watch/frames.h"

#include <c10/util/ScopeExit.h>
#include <frameobject.h>
#include <torch/csrc/Exceptions.h>
#if PY_MINOR_VERSION == 11
#include <internal/pycore_frame.h>
#endif

#include "core/blocks.h"
#include "core/hooks.h"
#include "trace/speculation.h"

namespace fb {
namespace {

#if PY_MINOR_VERSION == 10
using Frame = PyFrameObject;
#else
using Frame = _PyInterpreterFrame;
#endif

py::object code_of(Frame* frame) {
#if PY_MINOR_VERSION <= 11
  return borrowed(reinterpret_cast<PyObject*>(frame->f_code));
#else
  return owned(PyUnstable_InterpreterFrame_GetCode(frame));
#endif
}

int watches = 0;  // guarded by the GIL
thread_local int nesting = 0;

PyObject* evaluate_unrecorded(PyThreadState* thread, Frame* frame, int throwing) {
  const NotRecording plain;
  const Suspension suspension;
  return _PyEval_EvalFrameDefault(thread, frame, throwing);
}

PyObject* evaluate(PyThreadState* thread, Frame* frame, int throwing) {
  if (sharding_propagation && speculation && code_of(frame).is(sharding_propagation))
    return evaluate_unrecorded(thread, frame, throwing);
  if (mask_keeping && speculation && !throwing && code_of(frame).is(mask_keeping)) {
    with_python_errors([]() -> PyObject* { speculation->fail(reasons::kMasksShards); });
    throwing = true;
  }
  // A debugger's or a profiler's callbacks are no part of the program.
  Watcher* const watcher = thread->tracing || throwing ? nullptr : frame_watcher;
  if (!watcher) return _PyEval_EvalFrameDefault(thread, frame, throwing);
  frame_watcher = nullptr;  // reading the code runs Python too
  const auto resume = c10::make_scope_exit([&, outer = nesting++] { frame_watcher = watcher, nesting = outer; });
  Author author = Author::User;
  try {
    try {
      if (nesting > policy::kMaxWatchedCallDepth) throw Refusal{reasons::kCallsTooDeep};
      author = watcher->enter(code_of(frame).ptr());
    } catch (const Refusal& why) {
      if (speculation) speculation->fail(why.reason);
      // Code that runs for real may import, since that need not be undone.
      author = Author::Unwatched;
      if (std::strcmp(why.reason->text, reasons::kImports->text) != 0) {
        if (!watcher->stopped_by) watcher->stopped_by = why.reason;
        PyErr_SetNone(dropped_speculation.ptr());
        throwing = true;
      }
    }
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    throwing = true;
  }
  if (author != Author::Unwatched) frame_watcher = watcher;
  return _PyEval_EvalFrameDefault(thread, frame, throwing);
}

_PyFrameEvalFunction current_hook() { return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()); }
void set_hook(_PyFrameEvalFunction hook) { _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), hook); }

// Dynamo keeps its own hook on top while any thread is in a compiled function, and later puts back what it found.
void remove_hook() {
  if (current_hook() == evaluate) set_hook(_PyEval_EvalFrameDefault);
}

// Switching Dynamo on and off makes it put its hook on top again, and pass frames on to ours. If ours were on top, it
// would be lost when the last thread leaves its compiled function. False if the other hook is not Dynamo's.
bool go_beneath_dynamo(_PyFrameEvalFunction other) {
  const py::object set_callback = fact_finder.attr("set_dynamo_callback");
  set_callback(set_callback(false));
  if (current_hook() == other) return true;
  return set_hook(other), false;
}

}  // namespace

Suspension::Suspension() : watcher_(std::exchange(frame_watcher, nullptr)), own_(std::exchange(speculation, nullptr)) {}

Suspension::~Suspension() { frame_watcher = watcher_, speculation = own_; }

FrameWatch::FrameWatch(Watcher& watcher) : outer_(frame_watcher) {
  const _PyFrameEvalFunction other = current_hook();
  set_hook(evaluate);
  if (other != evaluate && other != _PyEval_EvalFrameDefault && !go_beneath_dynamo(other)) {
    throw Refusal{reasons::kDebugger};
  }
  frame_watcher = &watcher;
  ++watches;
}

FrameWatch::~FrameWatch() {
  frame_watcher = outer_;
  if (--watches == 0) remove_hook();
}

void FrameWatch::forget_other_threads() {
  if ((watches = speculation != nullptr) == 0) remove_hook();
}

}  // namespace fb
