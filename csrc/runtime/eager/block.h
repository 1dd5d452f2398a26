// Opening and closing `fuse()` blocks.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace fb {

// PyTorch reserves no key for plugins. This one is unused outside its own tests, and lies above autograd.
constexpr c10::DispatchKey kRecordKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

struct NotRecording : c10::impl::ExcludeDispatchKeyGuard {
  NotRecording() : ExcludeDispatchKeyGuard(kRecordKey) {}
};

// How many blocks this thread has open. Threads that only inherit its dispatch keys have none.
inline thread_local int open_blocks = 0;

// False outside blocks, and inside compiled functions.
inline thread_local bool wants_recording = false;

// For after code that has put back a set of keys which it saved earlier.
inline void restore_record_key() { c10::impl::tls_set_dispatch_key_included(kRecordKey, wants_recording); }

void open_block(bool record);
void close_block();

// Runs the pending work of all threads.
void settle_everything();

void register_kernels();

}  // namespace fb
