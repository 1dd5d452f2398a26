// Before PyTorch touches a tensor itself, the pending work that conflicts with that must run.
#pragma once

#include "core/tensors.h"
#include "trace/speculation.h"

namespace fb {

// Needs the trace's lock.
inline void flush_for_access(const at::Tensor& tensor, Access access) {
  if (Trace::idle() || !tensor.defined()) return;
  if (speculation) return speculation->touch(tensor, access != Access::Read);
  Trace& trace = Trace::get();
  if (tensor.is_nested() || tensor.is_quantized() || has_tangent(tensor)) return trace.flush_all();
  if (tensor.is_sparse()) {
    const BareDispatch bare;
    for (const at::Tensor& part : {tensor._values(), tensor._indices()}) flush_for_access(part, access);
  } else if (!tensor.has_storage()) {
    trace.flush_all();
  } else {
    const bool writes = access != Access::Read;
    trace.flush_dependencies(tensor.storage(), writes ? kWholeStorage : byte_range(tensor), writes);
  }
}

}  // namespace fb
