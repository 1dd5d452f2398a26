// Turns a call into a pending op, or says why it must run now. Needs the trace's lock.
#pragma once

#include "ops/operator.h"
#include "trace/layouts.h"

namespace fb {

// `args` are in the order of the operator's parameters. Gives the signature, or else sets `reason`.
const Signature* identify(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options,
                          const Reason*& reason);

// Returns null once recorded, with a new result in `result`. Whatever PyTorch might refuse is declined,
// so that errors come from PyTorch, at the user's line.
const Reason* record(const Signature& signature, c10::ArrayRef<Argument> args, at::Tensor& result);

// Records a foreach call as one op. Returns false, having recorded nothing, unless its items are alike and apart.
bool record_list(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options, size_t width,
                 std::vector<at::Tensor>& results);

// Gives the reason if kernels cannot take the tensor.
const Reason* type_of(const at::Tensor& tensor, bool grad_mode, ArgType& type);

struct ResultShape {
  const Reason* reason = nullptr;  // set if PyTorch might refuse the sizes, or the op is better left to it
  DimVector sizes;
  bool is_short = false;
};

// For an op that is not elementwise.
ResultShape result_shape_of(const Signature& signature, c10::ArrayRef<Argument> args,
                            c10::ArrayRef<const Layout*> layouts);

}  // namespace fb
