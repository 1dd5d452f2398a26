#include "launch/cuda/generators.h"

#include <ATen/Context.h>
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

std::optional<StreamShare> take_share(at::Generator generator, int64_t count, c10::Device device) {
  thread_local std::pair<const std::type_info*, Advance> known;
  c10::GeneratorImpl* const own = generator.unsafeGetGeneratorImpl();
  if (known.first != &typeid(*own)) known = {&typeid(*own), advance_of(typeid(*own))};
  if (!known.second) return {};
  const int64_t round = 4 * driver::Context(device).drawing_threads(count);
  const std::lock_guard lock(generator.mutex());
  const auto [seed, offset] = known.second(own, 4 * ((count + round - 1) / round));
  return StreamShare{int64_t(seed), int64_t(offset)};
}

at::Tensor draw_by_aten(Draw draw, const at::Tensor& like, const c10::Scalar& a, const c10::Scalar& b,
                        StreamShare share) {
  at::Generator generator =
      at::globalContext().getAcceleratorHooksInterface(c10::kCUDA).getNewGenerator(like.get_device());
  generator.set_current_seed(share.seed);
  generator.set_offset(share.offset);
  const at::Tensor values = like.new_empty(like.sizes());
  switch (draw) {
    case Draw::Uniform:
      return values.uniform_(a.toDouble(), b.toDouble(), generator);
    case Draw::Normal:
      return values.normal_(a.toDouble(), b.toDouble(), generator);
    case Draw::Bernoulli:
      return values.bernoulli_(a.toDouble(), generator);
    default:
      return values.random_(a.toLong(), b.toLong(), generator);
  }
}

}  // namespace fb
