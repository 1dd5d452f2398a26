// Shows foreach_backend/frontends/chains.py the calls on DTensors that lead to a product or follow from one.

#include "intercept/dtensor.h"
#include "speculate/ir/ranks.h"
#include "speculate/passes/replicas.h"
#include "speculate/recorder/recorder.h"
#include "watch/frames.h"

namespace fb {
namespace {

bool reshapes(const Operator& op) { return op.role == Role::Reshapes || std::string_view(op.name) == "_unsafe_view"; }

// Gives the positions of the DTensors. It gives none unless the call could be made on whole tensors in their place.
std::vector<size_t> positions_of_dtensors(const Operator& op, const BoxedCall& call) {
  const c10::FunctionSchema& schema = call.handle.schema();
  const bool is_view = op.role == Role::Permutes || reshapes(op) || std::string_view(op.name) == "expand";
  if (!(is_view || op.python || op.is_opaque) || op.foreach || is_solver(op.role) || schema.returns().size() != 1 ||
      schema.returns()[0].type()->kind() != c10::TypeKind::TensorType)
    return {};
  std::vector<size_t> positions;
  bool fits = std::string_view(op.name) != "fill_";  // DTensor fills each term of a partial sum, and not the sum.
  for_each_operand(call.arguments(), [&](const at::Tensor& tensor, size_t at) {
    fits &= is_dtensor(tensor) && call.arguments()[at].isTensor() && !schema.arguments()[at].is_out();
    positions.push_back(at);
  });
  return fits ? positions : std::vector<size_t>();
}

}  // namespace

void Recorder::run_in_a_chain(const Operator& op, BoxedCall& call, c10::function_ref<void()> run) {
  const bool may_begin = op.role == Role::Multiplies || op.access == Access::View;
  const std::vector<size_t> positions = may_begin || chains ? positions_of_dtensors(op, call) : std::vector<size_t>();
  if (positions.empty()) return run();
  const py::gil_scoped_acquire gil;
  const auto resume =
      c10::make_scope_exit([watcher = std::exchange(frame_watcher, nullptr)] { frame_watcher = watcher; });
  torch::jit::Stack arguments = call.arguments().vec();
  py::list operands;
  for (size_t at : positions) operands.append(to_python(std::exchange(arguments[at], {}).toTensor()));
  const auto run_on_shards = [&] {
    run();
    return to_python(at::Tensor(call.stack.back().toTensor()));
  };
  // A gathered tensor need not have the strides that DTensor reports, so a view of it may need a copy.
  const auto run_on_wholes = [&op, arguments, positions, precision = current_precision()](const py::list& wholes) {
    // It may run much later, and must not heed the settings of that time.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const ScopedPrecision as_it_was(precision);
    torch::jit::Stack stack = arguments;
    for (size_t at = 0; at < positions.size(); ++at) {
      const at::Tensor& whole = THPVariable_Unpack(wholes[at].ptr());
      stack[positions[at]] = reshapes(op)                                 ? whole.contiguous()
                             : at == 0 && op.handle.schema().is_mutable() ? whole.clone()
                                                                          : whole;
    }
    op.handle.callBoxed(stack);
    return to_python(std::move(stack[0]).toTensor());
  };
  if (!chains) chains = ranks_helper.attr("Chains")();
  chains.attr("follow")(operands, recipe_of(record, op, arguments), op.role == Role::Multiplies,
                        op.access == Access::View, py::cpp_function(run_on_shards), py::cpp_function(run_on_wholes));
}

}  // namespace fb
