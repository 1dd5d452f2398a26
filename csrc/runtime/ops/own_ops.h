// ATen ops that the runtime adds to a trace by itself. All of this needs the trace's lock.
#pragma once

#include "ops/operator.h"

namespace fb {

// Null if there is no kernel for it.
inline const Signature* signature_for(Operator& op, std::initializer_list<ArgType> types,
                                      c10::ArrayRef<c10::IValue> options = {}) {
  CallType type{{}, c10::get_default_dtype_as_scalartype()};
  std::ranges::copy(types, type.args.begin());
  const Signature& found = signature_of(op, type, options);
  return found.reason ? nullptr : &found;
}

// Into a new tensor.
inline const Signature* cast_signature(ArgType from, c10::ScalarType to) {
  static Operator& op = operator_named("aten::_to_copy", "");
  return signature_for(op, {from}, {to, {}, {}, {}, false, {}});
}

inline const Signature* copy_signature(ArgType both) {
  static Operator& op = operator_named("aten::copy_", "");
  return signature_for(op, {both, both}, {false});
}

}  // namespace fb
