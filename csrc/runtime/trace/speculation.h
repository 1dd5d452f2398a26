// What the layers that record calls know of a speculation: a recording on proxies that may yet be dropped. It has a
// trace of its own, which nothing flushes, and it changes no memory that was there before it. A call that would need
// more makes it fail. speculate/recorder/ implements this interface.
#pragma once

#include "core/precision.h"
#include "core/python.h"
#include "ops/call.h"
#include "trace/trace.h"

namespace fb {

// The exception that ends a speculation. It is no `Exception`, so that the user's handlers let it through.
inline py::handle dropped_speculation;

// A random op. The commit makes it for each row, in the order of the plain loop.
struct Draw {
  const Operator* op;
  std::vector<c10::IValue> arguments;  // None stands in place of the tensor that it fills.
  const Layout* layout;
  c10::ScalarType dtype;
  c10::Device device;
  bool in_a_kernel;  // The op that is recorded next makes the numbers, and lacks only a seed and offsets.
  events::Site site = events::current_site();
  int result = kNone;
};

// Outside this range a lazy number would make Python or PyTorch raise.
struct Range {
  double low, high;
  bool may_be_infinite = false, may_be_zero = true, may_be_nan = true;
};

class Speculation {
 public:
  explicit Speculation(Trace& trace) : trace(trace) {}

  // Raises `dropped_speculation`. Only the first failure is kept. The user's code may catch it, but cannot undo that.
  [[noreturn]] void fail(const Reason* why);
  [[noreturn]] void fail(const char* op, const Reason* why);
  // Must follow the user's code, with the GIL.
  void stop_unwinding();

  // These three are offered each call before it takes the route of a block. They give true if they have ended it.
  virtual bool run(Operator& op, BoxedCall& call) = 0;
  virtual bool run_collective(Operator& op, BoxedCall& call) = 0;
  virtual bool run_on_dtensors(const Operator& op, BoxedCall& call) = 0;
  // Whether a call must reach `run`, and so cannot take a fast path. `written` is its destination, if it has one.
  virtual bool must_see(c10::ArrayRef<Argument> args, const at::Tensor* written) = 0;
  // Gives what `tensor.item()` does. Null stands for a tensor that only `as_usual` can handle.
  virtual py::object item(const at::Tensor* tensor, c10::function_ref<PyObject*()> as_usual) = 0;

  // A symbolic tensor has no values yet, so ops on it are recorded. Ops on other tensors run at once.
  virtual bool is_symbolic(const at::TensorBase& tensor) = 0;
  // True for memory that the code has allocated, and that only one tensor of the code's lies on.
  virtual bool is_private(const c10::Storage& storage) = 0;
  bool any_symbolic(c10::ArrayRef<Argument> args);

  // For an op that could be a step of a running total. `as_it_is` records it like any other op.
  virtual const Reason* accumulate(const Signature& signature, c10::ArrayRef<Argument> args, at::Tensor& result,
                                   c10::function_ref<const Reason*()> as_it_is) = 0;
  // For an op of the table, before `admit`: fails unless it suits the sizes and the numbers of every row. It gives
  // true if the result has stand-in sizes.
  virtual bool check_all_rows(const Signature& signature, c10::ArrayRef<Argument> args,
                              c10::ArrayRef<const Layout*> layouts, const Layout& result) = 0;
  // Gives a strange argument for any object but a number that differs among groups. Needs the GIL.
  virtual Argument group_number(PyObject* object) = 0;
  // These three are called for each op, in this order. The trace calls the last one once it has the op, which it may
  // never get: allocating a result can raise, and the user's code can catch that and go on.
  virtual void admit(c10::ArrayRef<Argument> args, c10::ArrayRef<const at::Tensor*> written) = 0;
  virtual void add_result(at::Tensor& result, bool is_ragged = false) = 0;
  virtual void add_op(int op) = 0;
  virtual void add_draw(Draw draw, const at::Tensor& values) = 0;
  virtual void require(const at::Tensor& number, Range range) = 0;
  // Has each element of a symbolic index checked before the commit. It needs the trace's lock.
  virtual void require_index(const at::Tensor& index, int64_t least, int64_t most) = 0;
  // Announces that a call which runs at once uses the tensor.
  virtual void touch(const at::Tensor& tensor, bool write) = 0;

  Trace& trace;
  bool has_stand_in_sizes = false;           // Some proxies do not have the sizes of their rows.
  bool may_read_sizes = false;               // Unless this is set, reading such a size fails the speculation.
  const Reason* reason = nullptr;            // It is null unless the speculation has failed.
  events::Site site;                         // The user's line where it failed.
  std::optional<Precision> outer_precision;  // It is saved before the user's code first sets another.

 private:
  int failures_ = 0;
  Py_tracefunc users_tracer_ = nullptr;
  py::object users_tracer_argument_;
};

// While this lives, the code may read stand-in sizes. It must treat all rows' sizes as it does those.
class ReadingSizes {
 public:
  ReadingSizes() : outer_(own_ && std::exchange(own_->may_read_sizes, true)) {}
  ReadingSizes(const ReadingSizes&) = delete;
  ~ReadingSizes() {
    if (own_) own_->may_read_sizes = outer_;
  }

 private:
  Speculation* const own_ = speculation;
  const bool outer_;
};

}  // namespace fb
