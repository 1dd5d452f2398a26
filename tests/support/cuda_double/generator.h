// A generator that has a seed and an offset, as CUDA's does. ATen's CPU kernels refuse it.
#pragma once

#include <ATen/EmptyTensor.h>
#include <torch/csrc/Generator.h>

struct CountingGenerator : c10::GeneratorImpl {
  CountingGenerator(c10::Device device, int* reseeds = nullptr)
      : GeneratorImpl(device, c10::DispatchKeySet(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA)),
        reseeds(reseeds) {}

  void set_current_seed(uint64_t seed) override { state.first = seed, set_offset(0); }
  void set_offset(uint64_t offset) override {
    state.second = offset;
    if (reseeds) ++*reseeds;
  }
  uint64_t get_offset() const override { return state.second; }
  uint64_t current_seed() const override { return state.first; }
  uint64_t seed() override { return state.first; }
  void set_state(const c10::TensorImpl& given) override { state = *static_cast<const State*>(given.data()); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    *static_cast<State*>(bytes.mutable_data_ptr()) = state;
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto* const copy = new CountingGenerator(device());
    return copy->state = state, copy;
  }

  using State = std::pair<uint64_t, uint64_t>;  // the seed and the offset
  State state;
  int* const reseeds;
};

// Under the name of CUDAGeneratorImpl's own method.
CountingGenerator::State advance(CountingGenerator*, uint64_t) asm("_ZN2at17CUDAGeneratorImpl20philox_engine_inputsEm");
__attribute__((visibility("protected"))) CountingGenerator::State advance(CountingGenerator* generator,
                                                                          uint64_t increment) {
  return {generator->state.first, std::exchange(generator->state.second, generator->state.second + increment)};
}

extern "C" PyObject* double_generator() { return THPGenerator_Wrap(at::make_generator<CountingGenerator>(c10::kCPU)); }
