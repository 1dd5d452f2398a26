#include "launch/cuda/generators.h"

#include <dlfcn.h>

#include "launch/cuda/driver.h"

namespace fb {
namespace {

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

}  // namespace

std::optional<PhiloxState> advance_cuda_generator(at::Generator generator, int64_t count, c10::Device device) {
  thread_local std::pair<const std::type_info*, Advance> known;
  c10::GeneratorImpl* const own = generator.unsafeGetGeneratorImpl();
  if (known.first != &typeid(*own)) known = {&typeid(*own), advance_of(typeid(*own))};
  if (!known.second) return {};
  const driver::Context context(device);
  if (context.is_capturing()) return {};  // ATen's captured kernels read the offset afresh in each replay
  const int64_t round = 4 * context.drawing_threads(count);
  const std::lock_guard lock(generator.mutex());
  const auto [seed, offset] = known.second(own, 4 * ((count + round - 1) / round));
  return PhiloxState{int64_t(seed), int64_t(offset)};
}

}  // namespace fb
