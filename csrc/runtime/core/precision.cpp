#include "core/precision.h"

namespace fb {
namespace {

// Torch's getters hide which settings are inherited, and one raises once the old and the new setters have been mixed.
// So the two fields are reached through an explicit instantiation, which may name private members.
auto& legacy_setting();
auto& settings_by_op();

template <auto kLegacy, auto kByOp>
struct ContextFields {
  friend auto& legacy_setting() { return at::globalContext().*kLegacy; }
  friend auto& settings_by_op() { return at::globalContext().*kByOp; }
};
template struct ContextFields<&at::Context::float32_matmul_precision, &at::Context::fp32_precision>;

constexpr int kSettingBits = 4;

}  // namespace

Precision current_precision() {
  Precision packed = Word(legacy_setting());
  int shift = 0;
  for (const auto& [op, setting] : settings_by_op()) packed |= Word(setting) << (shift += kSettingBits);
  return packed;
}

void set_precision(Precision packed) {
  constexpr Word kMask = (1 << kSettingBits) - 1;
  legacy_setting() = at::Float32MatmulPrecision(packed & kMask);
  for (auto& [op, setting] : settings_by_op()) setting = at::Float32Precision((packed >>= kSettingBits) & kMask);
}

}  // namespace fb
