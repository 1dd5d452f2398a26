// Ops that are recorded as several others, or as another one.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace fb {

// Its tensors are ordinary, and need no gradients. It does not apply to what PyTorch might refuse.
struct Composition {
  bool (*applies)(c10::ArrayRef<c10::IValue> arguments);
  c10::SmallVector<c10::IValue, 2> (*run)(c10::ArrayRef<c10::IValue> arguments);
};

const Composition* composition_of(const c10::OperatorName& name);

}  // namespace fb
