// Runs matrix products of one shape as one of torch's batched calls.
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include <map>

#include "core/memory.h"
#include "core/tensors.h"
#include "launch/batch.h"

namespace fb {
namespace {

constexpr size_t kMatrixWords = 6;

// Members with the same sizes, strides and numbers.
class Products {
 public:
  Products(const Batch& batch, c10::ArrayRef<size_t> members)
      : batch_(batch),
        kernel_(batch.kernel),
        members_(members),
        result_(kernel_.operands.size() - 1),
        words_(reinterpret_cast<const int64_t*>(batch.extra.data()) + batch.members[members[0]].layout) {}

  // Returns the number of calls.
  int64_t run() const {
    if (members_.size() == 1) return run_alone(members_[0]), 1;
    size_t copied = 0;
    Pitches pitches;
    for (size_t at = 0; at <= result_; ++at) copied += (pitches[at] = pitch(at)) ? 0 : members_.size() * bytes(at);
    // With a factor of 0, `addmm` ignores the matrices' NaNs, and `baddbmm` does not.
    const bool skips_product = result_ == 3 && std::bit_cast<double>(batch_.numbers(members_[0])[1]) == 0;
    if (copied <= allowance_for(policy::kProductEighths) && !skips_product) {
      try {
        return run_together(pitches), 1;
      } catch (const Shortage&) {
      }
    }
    const size_t half = members_.size() / 2;
    const int64_t calls = Products(batch_, members_.slice(0, half)).run();
    return calls + Products(batch_, members_.slice(half)).run();
  }

 private:
  using Pitches = std::array<std::optional<int64_t>, 4>;  // by operand

  Strided geometry(size_t at) const { return {{words_ + at * kMatrixWords, 3}, {words_ + at * kMatrixWords + 3, 3}}; }
  int64_t itemsize() const { return kernel_.operands[0].itemsize(); }
  size_t bytes(size_t at) const { return element_count(geometry(at).sizes) * itemsize(); }

  at::Tensor tensor_at(Word address, Strided view) const {
    c10::DataPtr data(reinterpret_cast<void*>(address), kernel_.device);
    return on(std::move(data), view);
  }

  at::Tensor on(c10::DataPtr data, Strided view) const {
    c10::Storage storage(c10::Storage::use_byte_size_t(), span(view) * itemsize(), std::move(data));
    return tensor_on(std::move(storage), kernel_.operands[0].dtype, view);
  }

  // The stride from matrix to matrix, if all lie evenly in memory already.
  std::optional<int64_t> pitch(size_t at) const {
    const Strided own = geometry(at);
    const auto address = [&](size_t member) { return int64_t(batch_.data(members_[member])[at]); };
    const int64_t gap = address(1) - address(0), each = gap / itemsize() / own.sizes[0];
    for (size_t member = 2; member < members_.size(); ++member) {
      if (address(member) - address(member - 1) != gap) return {};
    }
    // Whether scattered tensors happen to lie evenly must not decide which of torch's kernels runs.
    const bool packed = gap == int64_t(bytes(at)) && is_dense(own) && (own.sizes[0] == 1 || own.strides[0] == each);
    return packed && (at < result_ || is_contiguous(own)) ? std::optional(each) : std::nullopt;
  }

  void run_alone(size_t member) const {
    const size_t skipped = 3 - words_[(result_ + 1) * kMatrixWords];
    c10::SmallVector<at::Tensor, 4> tensors;
    for (size_t at = 0; at <= result_; ++at) {
      const Strided own = geometry(at);
      tensors.push_back(tensor_at(batch_.data(member)[at], {own.sizes.slice(skipped), own.strides.slice(skipped)}));
    }
    multiply(tensors);
  }

  void run_together(const Pitches& pitches) const {
    c10::SmallVector<at::Tensor, 4> tensors;
    std::vector<at::Tensor> sources, targets, results, owners;
    for (size_t at = 0; at <= result_; ++at) {
      const Strided own = geometry(at);
      Geometry all{{own.sizes[0] * int64_t(members_.size()), own.sizes[1], own.sizes[2]}, DimVector(own.strides)};
      if (const std::optional<int64_t> each = pitches[at]) {
        all.strides[0] = *each;
        tensors.push_back(tensor_at(batch_.data(members_[0])[at], all));
        continue;
      }
      const bool transposed = at < result_ && is_dense(own) && own.strides[1] < own.strides[2];
      all.strides = {own.sizes[1] * own.sizes[2], transposed ? 1 : own.sizes[2], transposed ? own.sizes[1] : 1};
      tensors.push_back(on(allocate(members_.size() * bytes(at), kernel_.device), all));
      Word address = reinterpret_cast<Word>(tensors.back().const_data_ptr());
      for (size_t member : members_) {
        (at < result_ ? sources : owners).push_back(tensor_at(batch_.data(member)[at], own));
        (at < result_ ? targets : results).push_back(tensor_at(address, {own.sizes, all.strides}));
        address += bytes(at);
      }
    }
    if (!sources.empty()) at::_foreach_copy_(targets, sources);
    multiply(tensors);
    if (!results.empty()) at::_foreach_copy_(owners, results);
  }

  void multiply(c10::SmallVector<at::Tensor, 4>& x) const {
    const bool batched = x[result_].dim() == 3;
    if (result_ == 2) return void(batched ? at::bmm_out(x[2], x[0], x[1]) : at::mm_out(x[2], x[0], x[1]));
    if (x[0].const_data_ptr() == x[3].const_data_ptr()) x[0] = x[3];  // so that torch sees that it works in place
    const Word* const numbers = batch_.numbers(members_[0]);
    const double beta = std::bit_cast<double>(numbers[0]), alpha = std::bit_cast<double>(numbers[1]);
    batched ? at::baddbmm_out(x[3], x[0], x[1], x[2], beta, alpha) : at::addmm_out(x[3], x[0], x[1], x[2], beta, alpha);
  }

  const Batch& batch_;
  const Kernel& kernel_;
  const c10::ArrayRef<size_t> members_;
  const size_t result_;
  const int64_t* const words_;
};

int64_t launch_products(const Batch& batch) {
  const BareDispatch bare;
  std::map<std::vector<Word>, std::vector<size_t>> alike;
  std::vector<Word> key;
  for (size_t member = 0; member < batch.members.size(); ++member) {
    const Word* const words = batch.extra.data() + batch.members[member].layout;
    key.assign(words, words + batch.kernel.operands.size() * kMatrixWords + 1);
    key.insert(key.end(), batch.numbers(member), batch.numbers(member) + batch.kernel.numbers);
    if (batch.members[member].count) alike[key].push_back(member);
  }
  int64_t calls = 0;
  for (const auto& [words, members] : alike) calls += Products(batch, members).run();
  return calls;
}

}  // namespace

void load_product_kernel(Kernel& kernel) {
  kernel.multiplies = true;
  kernel.launch = launch_products;
}

}  // namespace fb
