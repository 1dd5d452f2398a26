// The CPU's back end.
#include "core/backend.h"

#include "launch/cpu/code.h"

namespace fb {
namespace {

void* map_pages(size_t bytes, c10::Device) {
  void* const pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return pages == MAP_FAILED ? nullptr : pages;
}

}  // namespace

const Backend cpu_backend{
    .has_streams = false,
    .reads_indices_on_host = true,
    .max_product_work = policy::kMaxCpuProductWork,
    .reserve_placeholder = map_pages,
    .bind = [](pybind11::module_& module) { module.def("load_cpu_kernel", &load_cpu_kernel); },
};

}  // namespace fb
