// Which memory can be seen by other means than its own storage. Ops on such memory must not be deferred.
#pragma once

#include "core/python.h"
#include "core/tensors.h"

namespace fb {

inline std::atomic<bool> has_exports{false};

bool is_shared_slowly(const c10::Storage& storage);

// True if another process, another library or another storage may see the memory. Needs the trace's lock.
inline bool is_shared(const c10::Storage& storage) {
  // `share_memory_` leaves a storage resizable, but takes its allocator away.
  const bool usual = storage.resizable() && storage.allocator();
  return (!usual || has_exports.load(std::memory_order_relaxed)) && is_shared_slowly(storage);
}

// Gives the reason if no op on this tensor's memory may be deferred.
inline const Reason* check_storage(const at::TensorBase& tensor, int64_t span) {
  if (!fits_storage(tensor, span)) return reasons::kSmallStorage;
  return is_shared(tensor.storage()) ? reasons::kSharedMemory : nullptr;
}

// For a storage whose address has been handed out in a block. It counts as shared until the last block closes.
void mark_address_taken(const c10::Storage& storage);
void forget_taken_addresses();

// For memory that another library has an array on. It counts as shared while this very tensor lives, or else for good.
void mark_exported(const at::Tensor& tensor, bool ends_with_it);

// From now on, notes the storages that `Tensor.numpy` is called on. `slice` is a tensor on a slice of a storage.
void watch_numpy(py::handle to_numpy, py::handle slice);

}  // namespace fb
