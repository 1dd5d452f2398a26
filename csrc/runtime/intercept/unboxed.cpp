// Kernels for the commonest calls that are never recorded. They do what the boxed kernel does, without the cost of
// boxing.

#include "intercept/dispatch.h"
#include "trace/trace.h"

namespace fb {
namespace {

// Hands any unusual call to the boxed kernel.
template <class Op, class... Args>
decltype(auto) call_boxed(c10::DispatchKeySet keys, Args&&... args) {
  static const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  return c10::impl::BoxedKernelWrapper<typename Op::schema>::call(c10::BoxedKernel::makeFromFunction<boxed_kernel>(),
                                                                  handle, keys, std::forward<Args>(args)...);
}

enum class Work {
  kNone,       // a view of a dense tensor, which never has to wait
  kRecorded,   // it gives a view, or else dispatches again for the work that it does
  kRead,       // the same, but a speculation must see it
  kUnrecorded  // no definition covers it, so it need not wait while nothing is pending
};

template <class Op, Work kWork, class Schema = typename Op::schema>
struct PassThrough;

template <class Op, Work kWork, class Result, class... Args>
struct PassThrough<Op, kWork, Result(Args...)> {
  static Result kernel(c10::DispatchKeySet keys, Args... args) {
    const bool clear = kWork == Work::kUnrecorded ? Trace::idle() && !events::listening : !keys.has_any(kCompound);
    const bool must_be_seen = speculation && (kWork == Work::kRead || speculation->has_stand_in_sizes);
    if (!clear || must_be_seen || !is_direct(keys)) return call_boxed<Op>(keys, std::forward<Args>(args)...);
    const c10::impl::ExcludeDispatchKeyGuard plain(
        kWork == Work::kRecorded || kWork == Work::kRead ? c10::DispatchKeySet() : c10::DispatchKeySet(kRecordKey));
    return Op::redispatch(below_recorder(keys), std::forward<Args>(args)...);
  }
};

template <Work kWork, class... Ops>
void register_unboxed(torch::Library& library) {
  const auto name = [](const char* base, const char* overload) {
    return c10::toString(c10::OperatorName(base, overload));
  };
  (library.impl(name(Ops::name, Ops::overload_name).c_str(), TORCH_FN((PassThrough<Ops, kWork>::kernel))), ...);
}

}  // namespace

// Nothing reaches these kernels unless a block has switched their key on.
void register_kernels() {
  using namespace at::_ops;
  const auto library = [](const char* space) {
    return new torch::Library(torch::Library::IMPL, space, kRecordKey, __FILE__, __LINE__);
  };
  library("_")->fallback(torch::CppFunction::makeFromBoxedFunction<boxed_kernel>());
  torch::Library& aten = *library("aten");
  register_unboxed<Work::kNone, view, t, transpose_int, permute, select_int, slice_Tensor, unsqueeze, detach, expand,
                   view_as, numpy_T, view_dtype>(aten);
  register_unboxed<Work::kRead, item, at::_ops::is_nonzero>(aten);
  register_unboxed<Work::kRecorded, reshape, at::_ops::to_device, at::_ops::to_dtype, to_dtype_layout,
                   flatten_using_ints, matmul>(aten);
  register_unboxed<Work::kUnrecorded, linear, conv2d, layer_norm, batch_norm, dropout>(aten);
}

}  // namespace fb
