// A generator for CPU tensors that has a seed and an offset, as CUDA's does. ATen's own kernels refuse it.
#include <torch/csrc/Generator.h>

namespace {

struct CountingGenerator : c10::GeneratorImpl {
  CountingGenerator() : GeneratorImpl(c10::kCPU, c10::DispatchKeySet(c10::DispatchKey::CPU)) {}
  void set_current_seed(uint64_t seed) override { seed_ = seed, offset_ = 0; }
  void set_offset(uint64_t offset) override { offset_ = offset; }
  uint64_t get_offset() const override { return offset_; }
  uint64_t current_seed() const override { return seed_; }
  uint64_t seed() override { return seed_; }
  void set_state(const c10::TensorImpl&) override {}
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return {}; }
  GeneratorImpl* clone_impl() const override { return nullptr; }

  uint64_t seed_ = 0, offset_ = 0;
};

}  // namespace

extern "C" PyObject* double_generator() { return THPGenerator_Wrap(at::make_generator<CountingGenerator>()); }
