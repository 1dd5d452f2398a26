// How float32 matrix products round. Torch keeps that in settings of the whole process.
#pragma once

#include "core/number.h"

namespace fb {

// All of those settings, packed.
using Precision = Word;

Precision current_precision();
void set_precision(Precision precision);

class ScopedPrecision {
 public:
  explicit ScopedPrecision(Precision own) : own_(own) {
    if (own != outer_) set_precision(own);
  }
  ScopedPrecision(const ScopedPrecision&) = delete;
  ~ScopedPrecision() {
    if (own_ != outer_ && current_precision() == own_) set_precision(outer_);  // another thread's change stays
  }

 private:
  const Precision own_, outer_ = current_precision();
};

}  // namespace fb
