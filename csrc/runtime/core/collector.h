// Python's collector runs finalizers, which are the user's code, wherever an object is made.
#pragma once

namespace fb {

// Needs the GIL at both ends. Pauses on several threads may overlap.
class CollectorPause {
 public:
  CollectorPause() {
    ++own_pauses_;
    if (pauses_++ == 0) was_on_ = PyGC_Disable();
  }
  CollectorPause(const CollectorPause&) = delete;
  ~CollectorPause() {
    --own_pauses_;
    if (--pauses_ == 0 && was_on_) PyGC_Enable();
  }

  // For a forked child, in which the threads that began the other pauses do not exist.
  static void forget_other_threads() {
    if (pauses_ > 0 && own_pauses_ == 0 && was_on_) PyGC_Enable();
    pauses_ = own_pauses_;
  }

 private:
  static inline thread_local int own_pauses_ = 0;
  static inline int pauses_ = 0;
  static inline bool was_on_ = false;
};

}  // namespace fb
