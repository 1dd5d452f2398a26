// Kernels for the commonest calls. They do what the boxed kernel does, without the cost of boxing.
#include <ATen/MethodOperators.h>
#include <torch/library.h>

#include "eager/dispatch.h"
#include "eager/trace.h"

namespace fb {
namespace {

// Calls the boxed kernel, for all that is out of the ordinary.
template <class Schema>
struct Boxed;

template <class Result, class... Args>
struct Boxed<Result(Args...)> {
  static Result call(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Args... args) {
    return c10::impl::BoxedKernelWrapper<Result(Args...)>::call(c10::BoxedKernel::makeFromFunction<boxed_kernel>(),
                                                                handle, keys, args...);
  }
};

template <class Op, class Schema = typename Op::schema>
struct Unboxed;

// The operator's arguments are its row's operands, in order.
template <class Op, class Result, class Self, class... Rest>
struct Unboxed<Op, Result(Self, Rest...)> {
  static Result kernel(c10::DispatchKeySet keys, Self self, Rest... rest) {
    static const c10::OperatorHandle handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    if (!is_direct(keys)) return Boxed<typename Op::schema>::call(handle, keys, self, rest...);
    {
      const TraceLock lock;
      static Operator* op = nullptr;
      if (!op) op = &operator_of(handle);
      const Argument args[] = {self, rest...};
      TORCH_INTERNAL_ASSERT(op->parameters.size() == std::size(args) && op->options.empty());
      if (at::Tensor result; record_or_settle(*op, args, {}, result)) {
        if constexpr (std::is_reference_v<Result>) {
          return self;
        } else {
          return result;
        }
      }
    }
    const NotRecording plain;
    return Op::redispatch(below_recorder(keys), self, rest...);
  }
};

template <class... Ops>
void register_unboxed(torch::Library& library) {
  const auto name = [](std::string base, const std::string& overload) {
    return overload.empty() ? base : base + "." + overload;
  };
  (library.impl(name(Ops::name, Ops::overload_name).c_str(), TORCH_FN(Unboxed<Ops>::kernel)), ...);
}

}  // namespace

// Nothing reaches these kernels unless a block has switched their key on.
void register_kernels() {
  using namespace at::_ops;
  const auto library = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, kRecordKey, __FILE__, __LINE__);
  };
  library("_")->fallback(torch::CppFunction::makeFromBoxedFunction<boxed_kernel>());
  register_unboxed<add_Tensor, add__Tensor, sub_Tensor, sub__Tensor, mul_Tensor, mul__Tensor, div_Tensor, div__Tensor,
                   lerp__Scalar, addcmul_, addcdiv_, at::_ops::sqrt, sqrt_, sign, pow_Tensor_Scalar, clamp_min_>(
      *library("aten"));
}

}  // namespace fb
