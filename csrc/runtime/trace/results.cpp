#include "trace/results.h"

#include "launch/features.h"

namespace fb {
namespace {

// The placeholder memory of one device.
class Placeholders {
 public:
  static Placeholders& of(c10::Device device) {
    static auto& by_device = *new std::array<std::array<Placeholders, 129>, std::size(kDeviceTypes)>;
    return by_device[&device_type_of(device) - kDeviceTypes].at(1 + device.index());
  }

  // Results share real memory while the device has no pages to give, as when torch's cache holds all of it. So what is
  // recorded, and when it runs, does not depend on that. The device is asked again whenever no block will do.
  c10::DataPtr take(size_t bytes, c10::Device device) {
    if (bytes <= reserved_.load(std::memory_order_acquire)) return {pages_.load(std::memory_order_relaxed), device};
    std::unique_lock lock(mutex_);
    SharedBlock block = find_block(bytes);
    if (!block) {
      lock.unlock();  // a probe takes the GIL, and so does an allocator that records its history
      if (has_feature("placeholder memory", device) && reserve(bytes, device)) return {pages_, device};
      const c10::DeviceGuard on_device(device);
      block = std::make_shared<c10::DataPtr>(c10::GetAllocator(device.type())->allocate(bytes));
      lock.lock();
      blocks_[bytes] = block;
    }
    ++sharers_;
    return {block->get(), new SharedBlock(block), release_block, device};
  }

  static bool is_shared_block(const c10::DataPtr& data) { return data.get_deleter() == release_block; }
  static bool any_shared_block() { return sharers_ > 0; }

 private:
  using SharedBlock = std::shared_ptr<c10::DataPtr>;

  static void release_block(void* block) {
    delete static_cast<SharedBlock*>(block);
    --sharers_;
  }

  SharedBlock find_block(size_t bytes) {
    for (auto at = blocks_.lower_bound(bytes); at != blocks_.end(); at = blocks_.erase(at)) {
      if (SharedBlock block = at->second.lock()) return block;
    }
    return nullptr;
  }

  // Pages take address space only, and are never given back: older results may still point there.
  bool reserve(size_t bytes, c10::Device device) {
    const std::lock_guard lock(mutex_);
    const size_t wanted = std::max({bytes, 4 * reserved_, size_t(1) << 24});
    void* const pages = backend_of(device).reserve_placeholder(wanted, device);
    if (!pages) return false;
    pages_ = pages;
    reserved_ = wanted;
    return true;
  }

  static inline std::atomic<size_t> sharers_ = 0;
  std::atomic<void*> pages_ = nullptr;
  std::atomic<size_t> reserved_ = 0;
  std::mutex mutex_;                                      // a speculation records without the trace's lock
  std::map<size_t, std::weak_ptr<c10::DataPtr>> blocks_;  // by size
};

void drop_address(const c10::Storage& storage) { storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device())); }

}  // namespace

c10::Storage placeholder_storage(size_t bytes, c10::Device device) {
  c10::DataPtr data = bytes ? Placeholders::of(device).take(bytes, device) : c10::DataPtr(nullptr, device);
  return storage_of(bytes, std::move(data), c10::GetAllocator(device.type()));
}

void release_placeholder(const c10::Storage& storage) {
  // `data_ptr` would raise for a proxy's storage.
  if (Placeholders::is_shared_block(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks()))
    drop_address(storage);
}

void release_placeholders(Trace& trace, c10::ArrayRef<int> ops) {
  if (!Placeholders::any_shared_block()) return;
  for (int op : ops) {
    for (int view : trace.outputs(trace.ops[op])) trace.for_each_storage(trace.buffer_of(view), release_placeholder);
  }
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
    std::vector<Column::Row> rows;
    for (size_t row = 0; row < column.width; ++row)
      rows.push_back({unallocated_storage(trace.row_bytes(buffer, row), buffer.device), 0, nullptr});
    column.rows = std::move(rows);
  }
  trace.for_each_storage(buffer, [&](const c10::Storage& storage) {
    release_placeholder(storage);
    if (!storage.data_ptr().get_context()) storage.set_data_ptr_noswap(allocate(storage.nbytes(), buffer.device));
    trace.retention.add(storage.nbytes());
  });
  buffer.unallocated = false;
}

void take_memory(Trace& trace, Buffer& buffer) {
  trace.for_each_storage(buffer, drop_address);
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
    hide_memory(storage, "This tensor has no value: foreach_backend dropped the op that would have computed it.");
  });
}

// Torch 2.11 has no way to clear it. An explicit instantiation may name a private member.
bool& hidden_flag(c10::StorageImpl& storage);

template <auto kField>
struct StorageFields {
  friend bool& hidden_flag(c10::StorageImpl& storage) { return storage.*kField; }
};
template struct StorageFields<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void hide_memory(const c10::Storage& storage, std::optional<std::string> message) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}

void show_memory(const c10::Storage& hidden, c10::DataPtr data) {
  hidden_flag(*hidden.unsafeGetStorageImpl()) = false;
  hidden.set_data_ptr_noswap(std::move(data));
}

at::Tensor bytes_of(const c10::Storage& storage) {
  return tensor_on(storage, c10::kByte, contiguous({int64_t(storage.nbytes())}));
}

c10::Storage copy_of(const c10::Storage& storage) {
  const BareDispatch bare;
  return bytes_of(storage).clone().storage();
}

}  // namespace fb
