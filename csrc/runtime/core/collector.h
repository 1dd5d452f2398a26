// Python's collector runs finalizers, which are the user's code, wherever an object is made.
#pragma once

#include <Python.h>

namespace fb {

// Needs the GIL at both ends. Pauses on several threads may overlap.
class CollectorPause {
 public:
  CollectorPause() {
    if (pauses_++ == 0) was_on_ = PyGC_Disable();
  }
  CollectorPause(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (--pauses_ == 0 && was_on_) PyGC_Enable();
  }

 private:
  static inline int pauses_ = 0;
  static inline bool was_on_ = false;
};

}  // namespace fb
