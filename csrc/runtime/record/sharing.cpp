#include "record/sharing.h"

#include "core/hooks.h"
#include "trace/trace.h"

namespace fb {
namespace {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// A storage is in the set while one of its holders lives. So a new storage at an old one's address is not.
template <class WeakHolder>
class StorageSet {
 public:
  bool contains(const c10::Storage& storage) const {
    const auto [first, last] = holders_.equal_range(storage.unsafeGetStorageImpl());
    return std::any_of(first, last, [](const auto& entry) { return !entry.second.expired(); });
  }

  bool empty() const { return holders_.empty(); }
  void clear() { holders_.clear(); }

  void add(const c10::Storage& storage, WeakHolder holder) {
    if (holders_.size() >= next_sweep_) sweep();
    holders_.emplace(storage.unsafeGetStorageImpl(), std::move(holder));
  }

  // For as long as it lives itself.
  void add(const c10::Storage& storage) {
    if (!contains(storage)) add(storage, storage.getWeakStorageImpl());
  }

  void sweep() {
    std::erase_if(holders_, [](const auto& entry) { return entry.second.expired(); });
    next_sweep_ = 2 * holders_.size() + 64;
  }

 private:
  std::unordered_multimap<const c10::StorageImpl*, WeakHolder> holders_;
  size_t next_sweep_ = 0;
};

struct Claim {
  const char* begin;
  WeakStorage owner;
};

struct Sharing {
  std::mutex mutex;
  StorageSet<WeakStorage> addressed, exported_for_good, seen_by_numpy;
  StorageSet<WeakTensor> loans;         // held by DLPack's consumers
  std::map<const char*, Claim> claims;  // on mapped files, by where they end
  bool numpy_may_see_any = false;
  c10::DeleterFnPtr slice_deleter = nullptr;
};

Sharing& sharing = *new Sharing;

// Safetensors and `torch.load(mmap=True)` map a file copy-on-write, and give each tensor a slice of that storage.
bool is_private_mapping(const c10::DataPtr& data) {
  if (data.get_deleter() == sharing.slice_deleter) {
    return is_private_mapping(static_cast<const c10::StorageImpl*>(data.get_context())->data_ptr());
  }
  const at::MapAllocator* const mapping = at::MapAllocator::fromDataPtr(data);
  return mapping && !(mapping->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM));
}

// Slices may overlap, which the trace would not notice. So only the first that asks for some bytes may be recorded.
bool claim(const c10::Storage& storage) {
  const char *const begin = static_cast<const char*>(storage.data()), *const end = begin + storage.nbytes();
  for (auto at = sharing.claims.upper_bound(begin); at != sharing.claims.end() && at->second.begin < end;) {
    if (!at->second.owner.expired()) return at->second.owner._unsafe_get_target() == storage.unsafeGetStorageImpl();
    at = sharing.claims.erase(at);
  }
  if (begin < end) sharing.claims.emplace(end, Claim{begin, storage.getWeakStorageImpl()});
  return true;
}

void note_array_on(PyObject* object) {
  if (!THPVariable_Check(object) || !THPVariable_Unpack(object).has_storage()) return;
  const std::lock_guard lock(sharing.mutex);
  sharing.seen_by_numpy.add(THPVariable_Unpack(object).storage());
}

struct NumpyHook : Hook {
  PyObject* enter(const Call& call) const { return note_array_on(call.self), proceed(call); }
};

// An array holds a tensor of its own, and the collector does not know arrays. So that tensor has a reference too many.
void note_earlier_arrays() {
  const py::module_ gc = py::module_::import("gc");
  using Counts = ska::flat_hash_map<PyObject*, Py_ssize_t>;
  Counts unexplained;
  const py::list objects = gc.attr("get_objects")();
  // `gc.freeze` hides all that was there before it, and so this class too.
  sharing.numpy_may_see_any =
      std::none_of(objects.begin(), objects.end(), [](py::handle x) { return x.ptr() == THPVariableClass; });
  for (py::handle object : objects) {
    if (Py_TYPE(object.ptr()) != reinterpret_cast<PyTypeObject*>(THPVariableClass)) continue;
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    if (!is_ordinary(tensor) || tensor.storage().resizable()) continue;
    // The list has one reference, and C++ has one while it holds the tensor.
    unexplained[object.ptr()] = object.ref_count() - 1 - (tensor.use_count() > 1);
  }
  const auto explain = [](PyObject* held, void* given) {
    Counts& counts = *static_cast<Counts*>(given);
    if (const auto found = counts.find(held); found != counts.end()) --found->second;
    return 0;
  };
  for (py::handle object : unexplained.empty() ? py::list() : objects) {
    Py_TYPE(object.ptr())->tp_traverse(object.ptr(), explain, &unexplained);
  }
  for (const auto& [object, count] : unexplained) {
    if (count > 0) note_array_on(object);
  }
}

}  // namespace

bool is_shared_slowly(const c10::Storage& storage) {
  const std::lock_guard lock(sharing.mutex);
  if (sharing.addressed.contains(storage) || sharing.exported_for_good.contains(storage) ||
      sharing.loans.contains(storage))
    return true;
  if (storage.resizable()) return !storage.allocator();
  // `Tensor.numpy`, torch.load and pin_memory all make storages that cannot be resized.
  const bool held_twice = holders(storage) > 1u + (Trace::get().find_buffer(storage) != kNone);
  if (held_twice && (sharing.numpy_may_see_any || sharing.seen_by_numpy.contains(storage))) return true;
  const auto pins = [&](const DeviceType& known) { return storage.allocator() == at::getHostAllocator(known.type); };
  const bool pinned = storage.allocator() && std::ranges::any_of(kDeviceTypes, pins);
  if (pinned || storage.data_ptr().get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter()) return false;
  return !is_private_mapping(storage.data_ptr()) || !claim(storage);
}

void mark_address_taken(const c10::Storage& storage) {
  const std::lock_guard lock(sharing.mutex);
  sharing.addressed.add(storage);
  has_exports = true;
}

void forget_taken_addresses() {
  const std::lock_guard lock(sharing.mutex);
  sharing.claims.clear();
  if (!has_exports) return;
  sharing.addressed.clear();
  sharing.loans.sweep();
  has_exports = !sharing.loans.empty() || !sharing.exported_for_good.empty();
}

void mark_exported(const at::Tensor& tensor, bool ends_with_it) {
  if (!tensor.has_storage()) return;
  const std::lock_guard lock(sharing.mutex);
  const c10::Storage& storage = tensor.storage();
  ends_with_it ? sharing.loans.add(storage, WeakTensor(tensor.getIntrusivePtr()))
               : sharing.exported_for_good.add(storage);
  has_exports = true;
}

void watch_numpy(py::handle to_numpy, py::handle slice) {
  sharing.slice_deleter = THPVariable_Unpack(slice.ptr()).storage().data_ptr().get_deleter();
  TORCH_CHECK(sharing.slice_deleter != c10::GetDefaultCPUAllocator()->raw_deleter(), "slicing a storage copies it");
  Hooks<NumpyHook, 1>::add(to_numpy.ptr());
  Hooks<NumpyHook, 1>::arm();
  note_earlier_arrays();
  // The thread that held the lock does not exist in a forked child.
  pthread_atfork([] { sharing.mutex.lock(); }, [] { sharing.mutex.unlock(); }, [] { sharing.mutex.unlock(); });
}

}  // namespace fb
