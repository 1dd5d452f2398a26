// Random integers on the CPU: ATen's stream and values, without its cost for each element.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include "core/tensors.h"

namespace fb {

// Below this many, copying the generator's state costs more than is saved.
constexpr int64_t kLeastQuickIntegers = 4096;

// `target` is a contiguous int32 or int64 tensor, and the range fits 28 bits. ATen divides in 64.
inline void fill_with_integers(const at::Tensor& target, int64_t low, uint32_t range, at::CPUGeneratorImpl& generator) {
  const std::lock_guard lock(generator.mutex_);
  at::mt19937 engine = generator.engine();
  const auto fill = [&, count = target.numel()](auto* values) {
    if (std::has_single_bit(range)) {
      for (int64_t i = 0; i < count; ++i) values[i] = low + (engine() & (range - 1));
    } else {
      for (int64_t i = 0; i < count; ++i) values[i] = low + engine() % range;
    }
  };
  target.scalar_type() == c10::kInt ? fill(target.mutable_data_ptr<int32_t>())
                                    : fill(target.mutable_data_ptr<int64_t>());
  generator.set_engine(engine);
}

// False if this torch draws in another way.
inline bool integers_are_atens() {
  static const bool agree = [] {
    const BareDispatch bare;
    at::Generator ours = at::make_generator<at::CPUGeneratorImpl>(7), theirs = ours.clone();
    const at::Tensor got = at::empty({kLeastQuickIntegers}, c10::kLong),
                     want = at::empty({kLeastQuickIntegers}, c10::kLong);
    constexpr int64_t kLow = -5, kRange = (1 << 28) - 1;
    fill_with_integers(got, kLow, kRange, *ours.get<at::CPUGeneratorImpl>());
    return got.equal(want.random_(kLow, kLow + kRange, theirs)) && ours.get_state().equal(theirs.get_state());
  }();
  return agree;
}

}  // namespace fb
