// Shares of a CUDA generator's stream.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include "core/number.h"

namespace fb {

struct StreamShare {
  int64_t seed, offset;
};

// Moves the generator on as ATen's kernel for `count` elements would. Gives nothing for a generator of another class.
std::optional<StreamShare> take_share(at::Generator generator, int64_t count, c10::Device device);

// A new, contiguous tensor with the numbers of that share.
at::Tensor draw_by_aten(Draw draw, const at::Tensor& like, const c10::Scalar& a, const c10::Scalar& b,
                        StreamShare share);

}  // namespace fb
