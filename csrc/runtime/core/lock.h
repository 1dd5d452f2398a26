// The lock of the trace and of the operator tables.
#pragma once

namespace fb {

// It gives up the GIL while it waits.
class TraceLock {
 public:
  TraceLock();
  TraceLock(const TraceLock&) = delete;
  ~TraceLock();

  static bool held();
  static const void* thread();
  static void borrow();  // for a thread that works while the holder waits for it

  // Dropping a storage that Python has seen may run a finalizer, so this keeps it until the lock is free.
  static void drop_later(const c10::Storage& storage);
};

}  // namespace fb
