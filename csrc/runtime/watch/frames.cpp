// The frame hook, through which every Python call of every thread passes while any thread is being watched.
#include "watch/frames.h"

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

int watches = 0;               // how many FrameWatch objects live on all threads; protected by the GIL
thread_local int nesting = 0;  // how many watched calls are under way on this thread

// Under a frame hook, each Python call is a C call too. Python 3.12 and 3.13 count those against a limit of their own,
// which may be as low as 750 calls. The watcher must refuse before then, or the code could catch a RecursionError that
// it would not get when run plainly. What is left must suffice for reading a new piece of code.
bool calls_are_too_deep(PyThreadState* thread) {
#if PY_MINOR_VERSION == 12 || PY_MINOR_VERSION == 13
  constexpr int kReserve = 200;
  if (thread->c_recursion_remaining < kReserve) return true;
#endif
  return nesting > policy::kMaxWatchedCallDepth;
}

PyObject* evaluate_unrecorded(PyThreadState* thread, Frame* frame, int throwing) {
  const NotRecording plain;
  const Suspension suspension;
  return _PyEval_EvalFrameDefault(thread, frame, throwing);
}

// Calling the interpreter with `throwing` set makes it raise the current exception in the frame, before its first line.
PyObject* evaluate(PyThreadState* thread, Frame* frame, int throwing) {
  if (sharding_propagation && speculation && code_of(frame).is(sharding_propagation))
    return evaluate_unrecorded(thread, frame, throwing);
  if (mask_keeping && speculation && !throwing && code_of(frame).is(mask_keeping)) {
    with_python_errors([]() -> PyObject* { speculation->fail(reasons::kMasksShards); });
    throwing = true;
  }
  // The callbacks of a debugger or a profiler run with `tracing` set. They are no part of the program.
  Watcher* const watcher = thread->tracing || throwing ? nullptr : frame_watcher;
  if (!watcher) return _PyEval_EvalFrameDefault(thread, frame, throwing);
  frame_watcher = nullptr;  // the watcher runs Python itself to read the code
  const auto resume = c10::make_scope_exit([&, outer = nesting++] {
    frame_watcher = watcher;
    nesting = outer;
  });
  Author author = Author::User;
  try {
    try {
      if (calls_are_too_deep(thread)) throw Refusal{reasons::kCallsTooDeep};
      author = watcher->enter(code_of(frame).ptr());
    } catch (const Refusal& why) {
      if (speculation) speculation->fail(why.reason);
      // Only `compare`, which watches code that runs for real, gets here. Its code may import, since nothing needs to
      // undo that. Any other refusal stops the code.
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

// The current hook is Dynamo's while any thread is in a compiled function, and must then stay. Dynamo later puts this
// file's hook back, which does no harm, since it passes on the frames of threads that have no watcher.
void remove_hook() {
  if (current_hook() == evaluate) set_hook(_PyEval_EvalFrameDefault);
}

// Makes Dynamo's hook the current one again, with this file's hook as the one that it passes frames on to. Switching
// Dynamo on and off does that. The other order would not last, since Dynamo resets the hook when the last thread leaves
// a compiled function. Gives false, with `other` put back, if `other` is not Dynamo's.
bool go_beneath_dynamo(_PyFrameEvalFunction other) {
  const py::object set_callback = fact_finder.attr("set_dynamo_callback");
  set_callback(set_callback(false));
  if (current_hook() == other) return true;
  set_hook(other);
  return false;
}

}  // namespace

Suspension::Suspension() : watcher_(std::exchange(frame_watcher, nullptr)), own_(std::exchange(speculation, nullptr)) {}

Suspension::~Suspension() {
  frame_watcher = watcher_;
  speculation = own_;
}

FrameWatch::FrameWatch(Watcher& watcher) : outer_(frame_watcher) {
  if (!GilListener::works()) throw Refusal{reasons::kHiddenThreads};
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
  GilListener::forget_other_threads();
  watches = speculation != nullptr;
  if (watches == 0) remove_hook();
}

}  // namespace fb
