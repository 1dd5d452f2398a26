// The sizes of the result of an op that is not elementwise.
#pragma once

#include "ops/operator.h"
#include "trace/layouts.h"

namespace fb {

struct ResultShape {
  const Reason* reason = nullptr;  // set if PyTorch might refuse the sizes, or the op is better left to it
  DimVector sizes;
  bool is_short = false;
};

ResultShape result_shape_of(const Signature& signature, c10::ArrayRef<Argument> args,
                            c10::ArrayRef<const Layout*> layouts);

}  // namespace fb
