// The CPU's back end.
#include "core/backend.h"

#include "core/tensors.h"
#include "launch/cpu/code.h"
#include "launch/cpu/threads.h"

// Null where torch was built without MKL.
extern "C" [[gnu::weak, gnu::visibility("default")]] int MKL_Set_Num_Threads_Local(int);

namespace fb {
namespace {

void* map_pages(size_t bytes, c10::Device) {
  void* const pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

void share_among_threads(int64_t parts, c10::function_ref<void(int64_t)> run) {
  std::atomic<int64_t> next = 0;
  std::vector<std::exception_ptr> errors(parts);
  on_threads(std::min<int64_t>(parts, forked ? 1 : at::get_num_threads()), [&](int64_t, int64_t) {
    const BareDispatch bare;
    // MKL chooses its algorithms by the number of threads that it is allowed, even where it gets only one.
    const int allowed = MKL_Set_Num_Threads_Local ? MKL_Set_Num_Threads_Local(1) : 0;
    for (int64_t part; (part = next++) < parts;) {
      try {
        run(part);
      } catch (...) {
        errors[part] = std::current_exception();
      }
    }
    if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(allowed);
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace

const Backend cpu_backend{
    .has_streams = false,
    .reads_indices_on_host = true,
    .max_product_work = policy::kMaxCpuProductWork,
    .reserve_placeholder = map_pages,
    .part_work = policy::kCpuBatchPartWork,
    .share_out = share_among_threads,
    .bind = [](pybind11::module_& module) { module.def("load_cpu_kernel", &load_cpu_kernel); },
};

}  // namespace fb
