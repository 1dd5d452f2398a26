// Opening and closing `fuse()` blocks.
#pragma once

#include "core/blocks.h"

namespace fb {

// These need the GIL. Closing a block that is not open does nothing.
void open_block(const void* owner, bool record);
void close_block(const void* owner);

bool any_block_is_open();

// Runs what this thread has recorded. Needs the GIL, and gives it up meanwhile.
void flush_this_thread();

// Runs the pending work of all threads.
void lock_and_flush_all();

void register_kernels();

}  // namespace fb
