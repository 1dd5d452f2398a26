// The batching rule of matrix products: those of one shape run as one of torch's batched calls.

#include "core/tensors.h"
#include "launch/batches.h"
#include "launch/features.h"

namespace fb {
namespace {

// The tensors of the call are (addend,) a, b, and perhaps `out`. With an addend, its next two arguments are factors.
size_t input_count(const OpaqueCall& call) { return call.arguments.size() > 3 ? 3 : 2; }

// A lone matrix counts as a batch of one.
Geometry as_batch(Strided own, IntArrayRef sizes) {
  Geometry batch{DimVector(sizes), {}};
  for (size_t dim = 0; dim < sizes.size(); ++dim) batch.strides.push_back(broadcast_stride(own, sizes, dim));
  if (sizes.size() == 2) batch.sizes.insert(batch.sizes.begin(), 1), batch.strides.insert(batch.strides.begin(), 0);
  return batch;
}

class Products {
 public:
  using Rows = CallRows;

  Products(const CallRow& first, Delivery deliver) : call_(*first.call), deliver_(deliver) {
    const auto written = std::ranges::find(call_.operands, true, &OpaqueCall::Operand::is_written);
    if (written != call_.operands.end()) written_ = written - call_.operands.begin();
    const Geometry& result = written_ ? written->geometry : call_.results[0].geometry;
    for (size_t at = 0; at < result_; ++at) {
      const Geometry& own = call_.operands[at].geometry;
      matrices_[at] = as_batch(own, at == 0 && result_ == 3 ? result.sizes : own.sizes);
    }
    matrices_[result_] = as_batch(result, result.sizes);
    if (result_ == 2) return;
    const torch::jit::Stack arguments = call_.bind(first.operands, first.numbers);
    beta_ = arguments[3].toScalar(), alpha_ = arguments[4].toScalar();
  }

  int64_t run(Rows rows) const {
    Pitches pitches;
    const auto bytes_for = [&](Rows some) {
      size_t copied = 0;
      for (size_t at = ignores_addend(); at < result_ + bool(written_); ++at)
        copied += (pitches[at] = pitch(some, at)) ? 0 : some.size() * bytes(at);
      if (!written_ && std::ranges::any_of(some, &CallRow::lasting)) copied += some.size() * bytes(result_);
      // With a factor of 0, `addmm` ignores the matrices' NaNs, and `baddbmm` does not.
      return alpha_.toDouble() == 0 ? SIZE_MAX : copied;
    };
    return run_in_batches(rows, deliver_, bytes_for, [&](Rows some) { run_together(some, pitches); });
  }

 private:
  using Pitches = std::array<std::optional<int64_t>, 4>;  // by matrix

  bool ignores_addend() const { return beta_.toDouble() == 0; }
  c10::ScalarType dtype() const { return call_.operands[0].dtype; }
  size_t bytes(size_t at) const { return element_count(matrices_[at].sizes) * c10::elementSize(dtype()); }
  size_t operand(size_t at) const { return at == result_ ? *written_ : at; }
  char* address(const CallRow* row, size_t at) const { return row->operands[operand(at)]; }
  at::Tensor on(char* address, Strided view) const { return tensor_at(address, dtype(), call_.device, view); }

  // The stride from matrix to matrix, if all follow each other in one allocation. Separate allocations may touch too,
  // but that is the allocator's choice. It must not decide how batches are cut, or replicas would get different bits.
  std::optional<int64_t> pitch(Rows rows, size_t at) const {
    const auto allocation = [&](const CallRow* row) { return row->allocations[operand(at)]; };
    if (std::ranges::any_of(rows, [&](const CallRow* row) { return allocation(row) != allocation(rows[0]); }))
      return {};
    const Strided own = matrices_[at];
    const int64_t gap = address(rows[1], at) - address(rows[0], at),
                  each = gap / int64_t(c10::elementSize(dtype())) / own.sizes[0];
    for (size_t row = 2; row < rows.size(); ++row) {
      if (address(rows[row], at) - address(rows[row - 1], at) != gap) return {};
    }
    const bool packed = gap == int64_t(bytes(at)) && is_dense(own) && (own.sizes[0] == 1 || own.strides[0] == each);
    return packed && (at < result_ || is_contiguous(own)) ? std::optional(each) : std::nullopt;
  }

  // All allocations come before the first write.
  void run_together(Rows rows, const Pitches& pitches) const {
    c10::SmallVector<at::Tensor, 4> batches;
    Copies inputs(dtype(), call_.device), outputs(dtype(), call_.device);
    std::vector<c10::Storage> owners;
    for (size_t at = ignores_addend(); at <= result_; ++at) {
      const Geometry& own = matrices_[at];
      Geometry all = own;
      all.sizes[0] *= rows.size();
      if (pitches[at]) {
        all.strides[0] = *pitches[at];
        batches.push_back(on(address(rows[0], at), all));
        continue;
      }
      const bool transposed = at < result_ && is_dense(own) && own.strides[1] < own.strides[2];
      all.strides = {own.sizes[1] * own.sizes[2], transposed ? 1 : own.sizes[2], transposed ? own.sizes[1] : 1};
      batches.push_back(tensor_on(allocated_storage(rows.size() * bytes(at), call_.device), dtype(), all));
      at < result_ ? inputs.describe(own.sizes, all.strides, own.strides)
                   : outputs.describe(own.sizes, own.strides, all.strides);
      char* part = static_cast<char*>(batches.back().mutable_data_ptr());
      for (const size_t pitch = bytes(at); const CallRow* row : rows) {
        if (at < result_) {
          inputs.add(part, address(row, at));
        } else if (written_) {
          outputs.add(address(row, at), part);
        } else if (row->lasting) {
          outputs.add(static_cast<char*>(owners.emplace_back(allocated_storage(pitch, call_.device)).mutable_data()),
                      part);
        }
        part += pitch;
      }
    }
    inputs.run();
    multiply(batches);
    outputs.run();
    if (written_) return;
    auto owner = owners.begin();
    for (size_t row = 0, pitch = bytes(result_); row < rows.size(); ++row) {
      const bool is_own = rows[row]->lasting;
      const c10::Storage& storage = is_own ? *owner++ : batches.back().storage();
      deliver_(*rows[row], 0, storage, static_cast<char*>(storage.mutable_data()) + !is_own * row * pitch);
    }
  }

  // The batches are the factors and the result, after the addend if that is read.
  void multiply(c10::ArrayRef<at::Tensor> batches) const {
    const int64_t all = batches[0].size(0);
    const double work = double(batches.end()[-3].numel()) / all * batches.back().size(2);
    run_in_parts(call_.device, all, work, [&](int64_t first, int64_t count) {
      c10::SmallVector<at::Tensor, 4> x;
      for (const at::Tensor& batch : batches) x.push_back(count == all ? batch : batch.narrow(0, first, count));
      at::Tensor &a = x.end()[-3], &b = x.end()[-2], &result = x.back();
      if (result_ == 2) return void(at::bmm_out(result, a, b));
      // Torch must see that it works in place.
      const bool is_in_place = ignores_addend() || x[0].const_data_ptr() == result.const_data_ptr();
      at::baddbmm_out(result, is_in_place ? result : x[0], a, b, beta_, alpha_);
    });
  }

  const OpaqueCall& call_;
  const Delivery deliver_;
  const size_t result_ = input_count(call_);
  std::array<Geometry, 4> matrices_;  // the inputs, then the result
  std::optional<size_t> written_;     // the operand that takes the result
  c10::Scalar beta_ = 1, alpha_ = 1;
};

int64_t run_products(Products::Rows rows, Delivery deliver) { return Products(*rows[0], deliver).run(rows); }

const Reason* why_not_batched(const OpaqueCall& call) {
  return backend_of(call.device).can_batch_products(call.operands[0].dtype) ? nullptr : reasons::kFullPrecisionProduct;
}

}  // namespace

bool describe_product(OpaqueCall& call) {
  const std::vector<OpaqueCall::Operand>& x = call.operands;
  const size_t inputs = input_count(call), rank = call.name[0] == 'b' ? 3 : 2;
  const auto is_alike = [&](const OpaqueCall::Operand& own) {
    return own.dtype == x[0].dtype && own.device == call.device;
  };
  const auto is_factor = [](const c10::IValue& value) {
    return value.isNone() || (value.isInt() && std::abs(double(value.toInt())) < 6e4);
  };
  if (call.handle.operator_name().overload_name.starts_with("dtype") || x.size() < inputs ||
      !std::ranges::all_of(x, is_alike) || !std::ranges::all_of(call.arguments, is_factor) ||
      !is_usual_float(x[0].dtype)) {
    return false;
  }
  const DimVector &a = x[inputs - 2].geometry.sizes, &b = x[inputs - 1].geometry.sizes;
  if (a.size() != rank || b.size() != rank || a[rank - 1] != b[rank - 2] || (rank == 3 && a[0] != b[0])) return false;
  DimVector sizes = a;
  sizes.back() = b.back();
  if (DimVector all = sizes; inputs == 3 && !(broadcast_into(all, x[0].geometry.sizes) && all == sizes)) return false;
  const auto written = std::ranges::find(x, true, &OpaqueCall::Operand::is_written);
  const double work = double(element_count(a)) * b.back();
  if (work == 0 || (written != x.end() && !(written->geometry.sizes == sizes && is_dense(written->geometry))))
    return false;
  if (written == x.end()) call.add_contiguous_result(sizes);
  call.reason = reasons::kLargeProduct;
  call.obstacle = why_not_batched;
  if (work > backend_of(call.device).max_product_work) return true;
  call.reason = reasons::kUnprovenBatching;
  if (has_feature("batching products", call.device)) call.rule = run_products;
  return true;
}

}  // namespace fb
