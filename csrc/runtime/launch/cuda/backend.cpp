// The CUDA back end.
#include "core/backend.h"

#include <ATen/Context.h>

#include "launch/cuda/code.h"
#include "launch/cuda/driver.h"
#include "launch/cuda/generators.h"

namespace fb {
namespace {

void* map_one_page(size_t bytes, c10::Device device) {
  try {
    return driver::Context(device).reserve(bytes);
  } catch (const c10::Error&) {
    return nullptr;
  }
}

// Torch forbids cuBLAS a reduction in half precision only in its single products. A change of these settings runs the
// pending work first, so they are still those of the call.
bool can_batch_products(c10::ScalarType dtype) {
  constexpr auto kAllowed = at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK;
  if (dtype == c10::kHalf) return at::globalContext().allowFP16ReductionCuBLAS() == kAllowed;
  return dtype != c10::kBFloat16 || at::globalContext().allowBF16ReductionCuBLAS() == kAllowed;
}

void bind_cuda(pybind11::module_& module) {
  module.def("open_driver", &driver::open);
  module.def("load_cuda_kernel", &load_cuda_kernel);
}

}  // namespace

const Backend cuda_backend{
    .has_streams = true,
    .reads_indices_on_host = false,
    .max_product_work = policy::kMaxCudaProductWork,
    .reserve_placeholder = map_one_page,
    .can_batch_products = can_batch_products,
    .is_capturing = [](c10::Device device) { return driver::Context(device).is_capturing(); },
    .reserve_random = advance_cuda_generator,
    .bind = bind_cuda,
};

}  // namespace fb
