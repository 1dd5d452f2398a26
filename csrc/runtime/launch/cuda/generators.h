// Takes random numbers out of a CUDA generator's stream, without drawing them.
#pragma once

#include "core/backend.h"

namespace fb {

// See Backend::reserve_random.
std::optional<PhiloxState> advance_cuda_generator(at::Generator generator, int64_t count, c10::Device device);

}  // namespace fb
