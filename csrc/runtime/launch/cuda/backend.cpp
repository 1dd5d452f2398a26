// The CUDA back end.
#include "core/backend.h"

#include "launch/cuda/code.h"
#include "launch/cuda/driver.h"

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

// CUDAGeneratorImpl::philox_engine_inputs. The public `set_offset` would also make cuDNN seed its RNN dropout again,
// which changes all later numbers. The runtime is not linked to torch's CUDA library, so this is looked up by name.
using Advance = std::pair<uint64_t, uint64_t> (*)(c10::GeneratorImpl*, uint64_t increment);
const char* const kAdvance = "_ZN2at17CUDAGeneratorImpl20philox_engine_inputsEm";

// Only the library that defines the generator's class is asked.
Advance advance_of(const std::type_info& type) {
  Dl_info of_class, of_function;
  void* const library = dladdr(&type, &of_class) ? dlopen(of_class.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  void* const function = library ? dlsym(library, kAdvance) : nullptr;
  const bool is_own = function && dladdr(function, &of_function) && of_function.dli_fbase == of_class.dli_fbase;
  return is_own ? reinterpret_cast<Advance>(function) : nullptr;
}

// Takes random numbers out of a CUDA generator's stream, without drawing them.
std::optional<PhiloxState> advance_cuda_generator(at::Generator generator, int64_t count, c10::Device device) {
  thread_local std::pair<const std::type_info*, Advance> known;
  c10::GeneratorImpl* const own = generator.unsafeGetGeneratorImpl();
  if (known.first != &typeid(*own)) known = {&typeid(*own), advance_of(typeid(*own))};
  if (!known.second) return {};
  const driver::Context context(device);
  if (context.is_capturing()) return {};  // ATen's captured kernels read the offset afresh in each replay
  const int64_t round = 4 * context.drawing_threads(count);
  const std::lock_guard lock(generator.mutex());
  const auto [seed, offset] = known.second(own, 4 * divided_up(count, round));
  return PhiloxState{int64_t(seed), int64_t(offset)};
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
