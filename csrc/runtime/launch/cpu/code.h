// The functions of a kernel's shared library.
#pragma once

#include "launch/kernel.h"

namespace fb {

struct Piece;

struct CpuCode {
  template <class... Rest>
  using Function = int (*)(const Word* data, const Word* numbers, const Word* extra, int64_t count, Rest...);

  // For the results along one axis. See foreach_backend/backends/cpu/codegen_axes.py.
  struct Steps {
    Function<int64_t, void*, int, int> step;
    void (*merge)(void* state, const void* other, int results);
    int64_t state_bytes;
  };

  Function<const int64_t*, bool, void*> run;  // lengths, splats, partial
  Function<const void*, int64_t> finish;      // partials, chunks
  Function<int64_t, void*, int, const Piece&> pass;
  Steps slices, columns;
};

inline const CpuCode& cpu_code(const Kernel& kernel) { return *static_cast<const CpuCode*>(kernel.code.get()); }

// Throws if the library cannot be loaded. It is never unloaded.
void load_cpu_kernel(Kernel& kernel, const std::string& path);

// Runs a batch with slices.
int64_t launch_cpu_slices(const Batch& batch);

}  // namespace fb
