// ATen's random kernels on the typed device: its grid over the double's 1,024 resident threads, and its own Philox.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/core/Tensor.h>

#include "generator.h"

class Grid {
 public:
  Grid(CountingGenerator& generator, int64_t count)
      : threads_(std::clamp<int64_t>((count + 255) / 256 * 256, 256, 1024)),
        stream_(advance(&generator, (count + 4 * threads_ - 1) / (4 * threads_) * 4)) {}

  uint32_t bits(int64_t element) const { return bits(element, element / threads_); }
  float uniform(int64_t element) const { return to_unit(bits(element)); }

  float normal(int64_t element) const {
    constexpr float kTurn = 0x1p-32f * 6.2831855f;
    const int64_t pass = element / threads_;
    const float angle = std::fma(float(bits(element, pass | 1)), kTurn, kTurn / 2);
    return std::sqrt(-2 * std::log(to_unit(bits(element, pass & ~1)))) * (pass & 1 ? std::cos(angle) : std::sin(angle));
  }

 private:
  static float to_unit(uint32_t bits) { return std::fma(float(bits), 0x1p-32f, 0x1p-33f); }

  uint32_t bits(int64_t element, int64_t pass) const {
    at::Philox4_32 engine(stream_.first, element % threads_, stream_.second / 4 + pass / 4);
    for (int64_t skipped = 0; skipped < pass % 4; ++skipped) engine();
    return engine();
  }

  const int64_t threads_;
  const CountingGenerator::State stream_;
};

// `x` are the call's arguments, with a CPU tensor first. False for the calls that no fused kernel makes.
inline bool draw_on_grid(const std::string& name, c10::ArrayRef<c10::IValue> x, CountingGenerator& generator) {
  const bool integers = name == "aten::random_" && x.size() > 2 && x[x.size() - 2].isInt();
  if (!integers && name != "aten::uniform_" && name != "aten::normal_" &&
      !(name == "aten::bernoulli_" && x[1].isDouble()))
    return false;
  const at::Tensor& target = x[0].toTensor();
  const Grid grid(generator, target.numel());
  const auto fill = [&](auto value_of) {
    using T = decltype(value_of(0));
    const at::Tensor values = target.new_empty(target.sizes(), c10::CppTypeToScalarType<T>::value);
    for (int64_t at = 0; at < values.numel(); ++at) values.mutable_data_ptr<T>()[at] = value_of(at);
    return target.copy_(values), true;
  };
  if (integers) {
    const int64_t low = x.size() == 3 ? 0 : x[1].toInt(), range = x[x.size() - 2].toInt() - low;
    return fill([&](int64_t at) { return int64_t(grid.bits(at) % range + low); });
  }
  const float a = x[1].toDouble();
  if (name == "aten::bernoulli_") return fill([&](int64_t at) { return float(grid.uniform(at) < a); });
  const float b = x[2].toDouble();
  if (name == "aten::normal_") return fill([&](int64_t at) { return std::fma(grid.normal(at), b, a); });
  const auto rounded = [dtype = target.scalar_type()](float value) -> float {
    return dtype == c10::kHalf       ? float(c10::Half(value))
           : dtype == c10::kBFloat16 ? float(c10::BFloat16(value))
                                     : value;
  };
  return fill([&, low = rounded(a), high = rounded(b)](int64_t at) {
    const float value = rounded(std::fma(grid.uniform(at), rounded(high - low), low));
    return value == high ? low : value;
  });
}

// For any other call: a CPU generator that depends on the stream's place, which moves on.
inline at::Generator cpu_generator_for(CountingGenerator& generator) {
  const auto [seed, offset] = advance(&generator, 4);
  return at::detail::createCPUGenerator(seed + offset);
}
