// Which `fuse()` blocks a thread has open, and the dispatch key that sends its calls to the recorder.
#pragma once

#include "core/predictor.h"

namespace fb {

// PyTorch reserves no key for plugins. This one is unused outside its own tests, and lies above autograd.
constexpr c10::DispatchKey kRecordKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

struct NotRecording : c10::impl::ExcludeDispatchKeyGuard {
  NotRecording() : ExcludeDispatchKeyGuard(kRecordKey) {}
};

// The blocks that one thread has open. Generators may close them in any order, and from any thread.
struct Blocks {
  struct Entry {
    const void* owner;
    bool records, was_excluded;
  };

  std::vector<Entry> entries;        // guarded by the GIL
  std::atomic<bool> records{false};  // the innermost one does
  Predictor predictor;               // only the thread itself uses it
  // The latest storages from `empty` and its kin, whose addresses no other code can have seen. Only the thread uses it.
  std::deque<c10::weak_intrusive_ptr<c10::StorageImpl>> fresh;
};

// Null in threads that have opened none, even if they inherit the dispatch keys of one that has.
inline thread_local Blocks* own_blocks = nullptr;

inline bool wants_recording() { return own_blocks && own_blocks->records.load(std::memory_order_relaxed); }

// Call this before code runs that could keep a tensor's address.
inline void forget_fresh_storages() {
  if (own_blocks) own_blocks->fresh.clear();
}

// Call this after torch has put back a set of keys that it saved earlier, which may predate a block.
inline void restore_record_key() { c10::impl::tls_set_dispatch_key_included(kRecordKey, wants_recording()); }

}  // namespace fb
