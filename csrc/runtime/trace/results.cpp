#include "trace/results.h"

#include <c10/core/DeviceGuard.h>

#include "core/memory.h"
#include "core/tensors.h"

namespace fb {
namespace {

// Placeholder pages take address space only, and are never given back: older results may still point there.
void* placeholder(size_t bytes, c10::Device device) {
  struct Pages {
    void* data = nullptr;
    size_t bytes = 0;
  };
  static std::array<std::array<Pages, 129>, std::size(kDeviceTypes)> by_device;
  Pages& pages = by_device[&device_type_of(device) - kDeviceTypes].at(1 + device.index());
  if (pages.bytes < bytes) {
    const size_t wanted = std::max({bytes, 4 * pages.bytes, size_t(1) << 24});
    void* const data = backend_of(device).reserve_placeholder(wanted, device);
    pages = {data, data ? wanted : SIZE_MAX};  // after a failure, results get memory of their own
  }
  return pages.data;
}

}  // namespace

c10::Storage placeholder_storage(size_t bytes, c10::Device device) {
  c10::Allocator* const allocator = c10::GetAllocator(device.type());
  c10::DataPtr data(bytes ? placeholder(bytes, device) : nullptr, device);
  if (bytes && !data) {
    const c10::DeviceGuard on_device(device);
    data = allocator->allocate(bytes);
  }
  return storage_of(bytes, std::move(data), allocator);
}

at::Tensor unallocated_tensor(const Layout& layout, c10::ScalarType dtype, c10::Device device) {
  return tensor_on(placeholder_storage(layout.span * c10::elementSize(dtype), device), dtype, layout);
}

c10::Storage unallocated_storage(size_t bytes, c10::Device device) {
  return storage_of(bytes, c10::DataPtr(nullptr, device), c10::GetAllocator(device.type()));
}

void revive(Buffer& buffer) {
  if (buffer.unallocated && !buffer.storage && buffer.column == kNone)
    buffer.storage = unallocated_storage(buffer.bytes, buffer.device);
}

void give_memory(Trace& trace, Buffer& buffer) {
  if (!buffer.unallocated) return;
  revive(buffer);
  if (buffer.column != kNone && trace.columns[buffer.column].rows.empty()) {
    Column& column = trace.columns[buffer.column];
    for (size_t row = 0; row < column.width; ++row) {
      column.rows.push_back({unallocated_storage(column.row_bytes, buffer.device), 0, nullptr});
    }
  }
  trace.for_each_storage(buffer, [&](const c10::Storage& storage) {
    if (!storage.data_ptr().get_context()) storage.set_data_ptr_noswap(allocate(storage.nbytes(), buffer.device));
    trace.retention.add(storage.nbytes());
  });
  buffer.unallocated = false;
}

void take_memory(Trace& trace, Buffer& buffer) {
  trace.for_each_storage(buffer, [](const c10::Storage& storage) {
    storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
  });
  buffer.unallocated = true;
}

void adopt_storage(Trace& trace, Buffer& buffer, size_t row, const c10::Storage& source) {
  buffer.column == kNone ? revive(buffer) : give_memory(trace, buffer);
  const c10::Storage& own = buffer.column == kNone ? buffer.storage : trace.columns[buffer.column].rows[row].storage;
  own.set_data_ptr_noswap(source.set_data_ptr(c10::DataPtr(nullptr, source.device())));
  if (std::exchange(buffer.unallocated, false)) trace.retention.add(source.nbytes());
}

void adopt(Trace& trace, int at, size_t row, const at::Tensor& computed) {
  const View& view = trace.views[at];
  Buffer& buffer = trace.buffer_of(at);
  const c10::Storage& source = computed.storage();
  revive(buffer);
  if (buffer.column == kNone && source.unique() && source.resizable() && source.nbytes() == buffer.storage.nbytes() &&
      computed.scalar_type() == view.dtype && Layouts::equal(strided(computed), *view.layout)) {
    return adopt_storage(trace, buffer, row, source);
  }
  give_memory(trace, buffer);
  const Cell cell = trace.cell(view, row);
  TORCH_INTERNAL_ASSERT(computed.scalar_type() == view.dtype && same(computed.sizes(), cell.layout.sizes));
  tensor_on(cell.storage, view.dtype, cell.layout, cell.begin / c10::elementSize(view.dtype)).copy_(computed);
}

void poison(Trace& trace, Buffer& buffer) {
  if (!buffer.unallocated) return;
  trace.for_each_storage(buffer, [](const c10::Storage& storage) {
    storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        "This tensor has no value: foreach_backend dropped the op that would have computed it.");
  });
}

}  // namespace fb
