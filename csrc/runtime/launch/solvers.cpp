// The batching rule of factorisations, solves and sorts: ATen takes a stack of their operands as it does one.

#include "core/tensors.h"
#include "launch/batches.h"
#include "launch/features.h"

namespace fb {
namespace {

// The rows' tensors of one geometry, side by side in one allocation.
struct Stacked {
  Stacked(size_t rows, c10::ScalarType dtype, c10::Device device, const Geometry& own, size_t pitch, int64_t begin = 0)
      : pitch(pitch) {
    Geometry all = own;
    all.sizes.insert(all.sizes.begin(), rows);
    all.strides.insert(all.strides.begin(), pitch / c10::elementSize(dtype));
    tensor = tensor_on(allocated_storage(rows * pitch, device), dtype, all, begin / c10::elementSize(dtype));
  }

  char* base(size_t row) const { return static_cast<char*>(tensor.storage().mutable_data()) + row * pitch; }

  at::Tensor tensor;
  size_t pitch;  // in bytes
};

size_t bytes_of(const OpaqueCall::Operand& x) { return element_count(x.geometry.sizes) * c10::elementSize(x.dtype); }

double work_of(const OpaqueCall& call) {
  const DimVector& sizes = call.operands[0].geometry.sizes;
  return double(element_count(sizes)) * (sizes.size() == 1 ? 1 : std::min(sizes.back(), sizes.end()[-2]));
}

Stacked gather(CallRows rows, size_t at) {
  const OpaqueCall::Operand& x = rows[0]->call->operands[at];
  const Geometry own = is_dense(x.geometry) ? x.geometry : contiguous(x.geometry.sizes);
  const Stacked stacked(rows.size(), x.dtype, x.device, own, bytes_of(x));
  Copies copies(x.dtype, x.device);
  copies.describe(own.sizes, own.strides, x.geometry.strides);
  for (size_t row = 0; row < rows.size(); ++row) copies.add(stacked.base(row), rows[row]->operands[at]);
  copies.run();
  return stacked;
}

void solve_together(CallRows rows, Delivery deliver) {
  const OpaqueCall& call = *rows[0]->call;
  torch::jit::Stack arguments = call.bind(rows[0]->operands, rows[0]->numbers);
  if (const std::optional<int> at = call.handle.schema().argumentIndexWithName("dim");
      at && arguments[*at].toInt() >= 0)
    arguments[*at] = arguments[*at].toInt() + 1;
  std::vector<Stacked> operands, results;
  for (size_t at = 0; at < call.operands.size(); ++at) operands.push_back(gather(rows, at));
  for (const OpaqueCall::Result& x : call.results)
    results.emplace_back(rows.size(), x.dtype, call.device, x.geometry, x.bytes, x.begin);
  std::vector<c10::Storage> own;  // for the results that outlive the other rows'
  for (size_t at = 0; at < results.size(); ++at) {
    for (const CallRow* row : rows)
      own.push_back(row->needs_storage(at) ? allocated_storage(results[at].pitch, call.device) : c10::Storage());
  }
  try {
    run_in_parts(call.device, rows.size(), work_of(call) * policy::kSolverCost, [&](int64_t first, int64_t count) {
      torch::jit::Stack stack = arguments;
      for (size_t at = 0; at < operands.size(); ++at)
        stack[call.operands[at].argument] = operands[at].tensor.narrow(0, first, count);
      call.handle.callBoxed(stack);
      for (size_t at = 0; at < results.size(); ++at) {
        if (results[at].tensor.numel()) results[at].tensor.narrow(0, first, count).copy_(stack[at].toTensor());
      }
    });
  } catch (const c10::Error& error) {
    is_shortage(error) ? throw Shortage{std::current_exception()} : throw;
  }
  Copies copies(c10::kByte, call.device);
  for (size_t at = 0; at < results.size(); ++at) {
    copies.describe({int64_t(results[at].pitch)}, {1}, {1});
    for (size_t row = 0; row < rows.size(); ++row) {
      if (const c10::Storage& storage = own[at * rows.size() + row]; storage && storage.nbytes())
        copies.add(static_cast<char*>(storage.mutable_data()), results[at].base(row));
    }
  }
  copies.run();
  for (size_t at = 0; at < results.size(); ++at) {
    for (size_t row = 0; row < rows.size(); ++row) {
      const c10::Storage& storage = own[at * rows.size() + row];
      storage ? deliver(*rows[row], at, storage, static_cast<char*>(storage.mutable_data()))
              : deliver(*rows[row], at, results[at].tensor.storage(), results[at].base(row));
    }
  }
}

int64_t run_solvers(CallRows rows, Delivery deliver) {
  return run_in_batches(
      rows, deliver, [&](CallRows some) { return some.size() * rows[0]->call->workspace; },
      [&](CallRows some) { solve_together(some, deliver); });
}

}  // namespace

void add_solver_rule(OpaqueCall& call, bool sorts) {
  // ATen copies the operands up to twice, and makes results of its own.
  for (const OpaqueCall::Operand& x : call.operands) call.workspace += 2 * bytes_of(x);
  for (const OpaqueCall::Result& x : call.results) call.workspace += x.bytes;
  // The other operands of `pinv` are tolerances, which broadcast against the dimensions of the stack.
  if (call.operands.size() > 1 && call.handle.operator_name().name == "aten::linalg_pinv") return;
  const DimVector& first = call.operands[0].geometry.sizes;
  // Stacks broadcast as their items do only if all have the same batch dimensions. One vector may stand beside a
  // matrix.
  const auto stacks_alike = [&](const OpaqueCall::Operand& x) {
    const DimVector& sizes = x.geometry.sizes;
    const bool is_alike =
        sizes.size() == first.size() && (sorts || std::equal(first.begin(), first.end() - 2, sizes.begin()));
    return x.device == call.device && element_count(sizes) > 0 &&
           (is_alike || (first.size() == 2 && sizes.size() == 1));
  };
  if (first.size() < (sorts ? 1 : 2) || !std::ranges::all_of(call.operands, stacks_alike)) return;
  if (sorts && std::ranges::max(first) > policy::kMaxBatchedSort) return;
  call.reason = reasons::kLargeProduct;
  if (work_of(call) > backend_of(call.device).max_product_work) return;
  call.reason = reasons::kUnprovenBatching;
  if (has_feature("batching products", call.device)) call.rule = run_solvers;
}

}  // namespace fb
