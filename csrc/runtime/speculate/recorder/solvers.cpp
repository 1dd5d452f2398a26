// Records the calls that can fail because of values: factorisations, solves, and indices that the CPU checks. The plain
// loop raises at such a call, with only the earlier rows done. So each is tried for all rows before anything is
// written.

#include "ops/own_ops.h"
#include "record/opaque.h"
#include "record/record.h"
#include "speculate/recorder/recorder.h"

namespace fb {
namespace {

// Gives the tensor itself if no kernel can copy it with its layout.
at::Tensor recorded_copy(const at::Tensor& tensor) {
  ArgType type;
  const bool is_whole = tensor.numel() > 0 && is_dense(strided(tensor)) && !type_of(tensor, false, type);
  const Signature* const copy = is_whole ? cast_signature(type, type.dtype) : nullptr;
  return copy ? record_own(copy, {tensor}) : tensor;
}

}  // namespace

// Each result is copied twice. The first copy takes it out of its batch, and is the one that a dry run keeps. The step
// gets the second, which it may overwrite, and which the planner fuses away or lays out for the next batch.
void Recorder::record_solver(Operator& op, BoxedCall& call) {
  Returns returns;
  {
    const TraceLock lock;
    if (const Reason* reason = record_opaque(op, call.arguments(), reasons::kNoFusedForm, returns))
      fail(op.name, reason);
    if (admitted_.is_uniform()) fail(reasons::kJoinsRows);
    Solution solution{.may_raise = may_raise(op, call.arguments())};
    for (c10::IValue& result : returns) {
      const at::Tensor kept = recorded_copy(result.toTensor());
      solution.values.push_back(index_of(*find(kept)));
      result = recorded_copy(kept);
    }
    append({admitted_, kNone, std::move(solution)});
  }
  call.give_all(returns);
}

void Recorder::require_index(const at::Tensor& index, int64_t least, int64_t most) {
  const Value& value = *find(index);
  const bool is_an_order = value.index_bound && !value.writes && index.scalar_type() == c10::kLong;
  if (index.numel() == 0 || (is_an_order && value.index_bound - 1 <= most)) return;
  ArgType type;
  type_of(index, false, type);
  for (const char* name : {"aten::amin", "aten::amax"}) {
    const at::Tensor extreme =
        record_own(signature_for(operator_named(name, ""), {type}, {c10::List<int64_t>(), false}), {index});
    require(record_scalar_copy(extreme, c10::kLong), {double(least), double(most)});
  }
}

}  // namespace fb
