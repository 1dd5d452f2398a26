// Names the values that all rows of a speculation share. Two names are equal only if the values are.
//
// Reading a device's memory would make the host wait. So there the name is a hash of the calls that made the values.
#pragma once

#include <ATen/core/ivalue.h>

#include "speculate/speculation.h"

namespace fb {

Word name_of_contents(const c10::Storage& storage);
Word name_of_values(Speculation& speculation, const c10::Storage& storage);

// For a call that is about to run at once: a name for each item of a foreach op, or else one. None if it involves no
// device.
c10::SmallVector<Word, 1> names_of_call(Speculation& speculation, const Operator& op,
                                        c10::ArrayRef<c10::IValue> arguments);

}  // namespace fb
