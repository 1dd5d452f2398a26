// A kernel's compiled code, and its functions in each context that has loaded it.
#pragma once

#include "launch/kernel.h"

namespace fb {

struct CudaCode {
  struct Functions {
    Word context;
    void *small, *large, *upload;  // CUfunction; `large` and `upload` may be null
  };

  std::string image;
  int lanes;
  bool large_table;
  std::vector<Functions> loaded;
};

inline CudaCode& cuda_code(const Kernel& kernel) { return *static_cast<CudaCode*>(kernel.code.get()); }

// Throws if the code cannot be loaded. It is never unloaded.
void load_cuda_kernel(Kernel& kernel, const std::string& image, int lanes, bool large_table);

}  // namespace fb
