#include "eager/trace.h"

#include <ATen/core/CachingHostAllocator.h>
#include <Python.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>

namespace fb {
namespace {

constexpr size_t kMaxOps = 1 << 17;
constexpr size_t kMaxOrphanBytes = 128 << 20;  // of tensors that only pending work keeps alive
constexpr size_t kMaxDeferredBytes = 256 << 20;
// A tensor written this often, over this many ops, is in a later step of a training loop.
constexpr int kMaxWrites = 24, kMaxWriteDistance = 96;

std::mutex* mutex = new std::mutex;
thread_local bool locked = false;
// Dropping a storage that Python has seen may run a finalizer, so that waits until the lock is free.
std::vector<c10::Storage>& watched_storages = *new std::vector<c10::Storage>;

bool has_python_object(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

// Views as two dtypes of one class are one place. Mirrors keeps_bits in foreach_backend/dtypes.py.
int dtype_class(c10::ScalarType dtype) {
  const bool keeps_bits = dtype != c10::kBool && dtype != c10::kHalf && !c10::isComplexType(dtype);
  return keeps_bits ? -int(c10::elementSize(dtype)) : int(dtype);
}

// References to a storage other than that of its Python object, which lives as long as it does.
size_t holders(const c10::Storage& storage) { return storage.use_count() - has_python_object(storage); }

}  // namespace

TraceLock::TraceLock() {
  if (!mutex->try_lock()) {
    PyThreadState* const state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    mutex->lock();
    if (state) PyEval_RestoreThread(state);
  }
  locked = true;
}

TraceLock::~TraceLock() {
  std::vector<c10::Storage> dropped;
  dropped.swap(watched_storages);
  locked = false;
  mutex->unlock();
}

bool TraceLock::held() { return locked; }

void TraceLock::borrow() { locked = true; }

Trace& Trace::get() {
  static Trace* const trace = [] {
    // The thread that held the lock does not exist in a forked child.
    pthread_atfork(nullptr, nullptr, [] { mutex = locked ? mutex : new std::mutex; });
    return new Trace;
  }();
  return *trace;
}

int Trace::find_buffer(const c10::Storage& storage) const {
  const auto found = buffer_index_.find(storage.unsafeGetStorageImpl());
  return found == buffer_index_.end() ? kNone : found->second;
}

int Trace::place_of(const at::TensorBase& tensor, const Form* form, bool unborn) {
  const c10::Storage& storage = tensor.storage();
  const auto [entry, fresh] = buffer_index_.emplace(storage.unsafeGetStorageImpl(), int(buffers.size()));
  if (fresh) {
    buffers.push_back({storage, unborn});
    if (!unborn) unchecked_bytes_ += storage.nbytes();
  }
  Buffer& buffer = buffers[entry->second];
  const c10::ScalarType dtype = tensor.scalar_type();
  const int64_t itemsize = tensor.itemsize(), begin = tensor.storage_offset() * itemsize;
  if (fresh) {
    buffer.first_place = places.size();
  } else {
    const Place& first = places[buffer.first_place];
    if (first.form == form && first.begin == begin && dtype_class(first.dtype) == dtype_class(dtype)) {
      return buffer.first_place;
    }
    const auto [other, added] =
        further_places_.try_emplace({entry->second, begin, form, dtype_class(dtype)}, places.size());
    if (!added) return other->second;
  }
  ++buffer.place_count;
  places.push_back({entry->second, form, dtype, begin, begin + form->span * itemsize});
  return places.size() - 1;
}

void Trace::use(int op, int place, bool write) {
  Buffer& buffer = buffer_of(place);
  int& newest = write ? buffer.writes : buffer.reads;
  uses_.push_back({op, place, std::exchange(newest, uses_.size())});
  ++buffer.uses;
  if (write && buffer.write_count++ == 0) buffer.first_write = op;
}

void Trace::append(Op op) {
  const int index = ops.size();
  op.lineage = op.signature->id + 1;
  for_each_input(op, [&](int place) {
    use(index, place, false);
    op.lineage = op.lineage * 0x9e3779b1u + places[place].origin;
  });
  use(index, op.output, true);
  places[op.output].origin = op.lineage;
  op.twin = std::exchange(twins_[op.lineage / 7 % kTwinLists], index);
  op.thread = &locked;
  ops.push_back(op);
  if (pending_++ == 0) busy_ = true;
}

void Trace::retire(int index) {
  Op& op = ops[index];
  if (!std::exchange(op.pending, false)) return;
  const auto release = [&](int place) {
    Buffer& buffer = buffer_of(place);
    if (--buffer.uses > 0) return;
    buffer_index_.erase(buffer.storage.unsafeGetStorageImpl());
    if (has_python_object(buffer.storage) && holders(buffer.storage) == 1) watched_storages.push_back(buffer.storage);
    buffer.storage = {};
  };
  --buffer_of(op.output).write_count;
  for_each_input(op, release);
  release(op.output);
  --pending_;
}

// A set of pending ops that is closed under "must run first".
class Trace::Selection {
 public:
  explicit Selection(Trace& trace) : trace_(trace) {}

  void add(int op) {
    // Marked by hiding it, which also keeps the walks below short.
    if (std::exchange(trace_.ops[op].pending, false)) ops_.push_back(op);
  }

  void add_conflicts(Buffer& buffer, int64_t begin, int64_t end, bool for_write, int before) {
    add_uses(buffer.writes, buffer.unborn ? -1 : begin, buffer.unborn ? INT64_MAX : end, before);
    if (for_write) add_uses(buffer.reads, begin, end, before);
  }

  void run() {
    for (size_t i = 0; i < ops_.size(); ++i) {
      const int index = ops_[i];
      const auto before = [&](int at, bool write) {
        const Place& place = trace_.places[at];
        add_conflicts(trace_.buffers[place.buffer], place.begin, place.end, write, index);
      };
      trace_.for_each_input(trace_.ops[index], [&](int place) { before(place, false); });
      before(trace_.ops[index].output, true);
      add_later_twins(index);
    }
    for (int op : ops_) trace_.ops[op].pending = true;
    std::sort(ops_.begin(), ops_.end());
    trace_.run(ops_);
  }

 private:
  // Iterations that were recorded ahead will soon be wanted too, and together they fuse.
  void add_later_twins(int index) {
    const Op& op = trace_.ops[index];
    for (int* link = &trace_.twins_[op.lineage / 7 % kTwinLists]; *link > index;) {
      Op& other = trace_.ops[*link];
      if (other.lineage == op.lineage && other.thread == op.thread) add(*link);
      link = other.pending ? &other.twin : &(*link = other.twin);
    }
  }

  void add_uses(int& newest, int64_t begin, int64_t end, int before) {
    for (int* link = &newest; *link != kNone;) {
      Use& use = trace_.uses_[*link];
      if (use.op < before && trace_.places[use.place].overlaps(begin, end)) add(use.op);
      link = trace_.ops[use.op].pending ? &use.next : &(*link = use.next);
    }
  }

  Trace& trace_;
  std::vector<int> ops_;
};

void Trace::settle(const c10::Storage& storage, int64_t begin, int64_t end, bool for_write) {
  if (pending_ == 0) return;
  Selection selection(*this);
  if (const int found = find_buffer(storage); found != kNone) {
    selection.add_conflicts(buffers[found], begin, end, for_write, ops.size());
  } else if (!storage.resizable() && storage.device_type() != c10::kMeta) {
    // It may be a second storage on the same memory, as from DLPack.
    const auto address = [](const c10::Storage& of) { return reinterpret_cast<int64_t>(of.data()); };
    end = std::min<int64_t>(end, storage.nbytes());
    for (Buffer& buffer : buffers) {
      if (!buffer.storage || buffer.unborn) continue;
      const int64_t shift = address(storage) - address(buffer.storage);
      selection.add_conflicts(buffer, begin + shift, end + shift, for_write, ops.size());
    }
  }
  selection.run();
}

void Trace::settle_thread() {
  const auto foreign = [](const Op& op) { return op.pending && op.thread != &locked; };
  if (std::none_of(ops.begin(), ops.end(), foreign)) return settle_all();
  Selection selection(*this);
  for (size_t op = 0; op < ops.size(); ++op) {
    if (!foreign(ops[op])) selection.add(op);
  }
  selection.run();
}

void Trace::settle_all() {
  std::vector<int> selected;
  selected.reserve(pending_);
  for (size_t op = 0; op < ops.size(); ++op) {
    if (ops[op].pending) selected.push_back(op);
  }
  run(selected);
}

void Trace::run(const std::vector<int>& selected) {
  if (selected.empty()) return;
  const auto tidy = c10::make_scope_exit([&] {
    if (pending_ == 0) clear();
  });
  flush(*this, selected);
}

void Trace::clear() {
  for (const Op& op : ops) twins_[op.lineage / 7 % kTwinLists] = kNone;
  ops.clear();
  places.clear();
  buffers.clear();
  numbers.clear();
  lists.clear();
  streams.clear();
  uses_.clear();
  further_places_.clear();
  deferred_bytes = unchecked_bytes_ = 0;
  busy_ = false;
}

void Trace::make_room(const at::TensorBase* stepped, c10::Device device) {
  bool full = ops.size() >= kMaxOps || deferred_bytes > kMaxDeferredBytes;
  if (const int found = stepped ? find_buffer(stepped->storage()) : kNone; found != kNone) {
    const Buffer& buffer = buffers[found];
    full |= buffer.write_count >= kMaxWrites * buffer.place_count &&
            int(ops.size()) - buffer.first_write > kMaxWriteDistance;
  }
  if (unchecked_bytes_ > kMaxOrphanBytes / 2) {
    size_t orphaned = unchecked_bytes_ = 0;
    for (const Buffer& buffer : buffers) {
      if (buffer.storage && !buffer.unborn && holders(buffer.storage) == 1) orphaned += buffer.storage.nbytes();
    }
    full |= orphaned > kMaxOrphanBytes;
  }
  if (full) settle_all();
  if (device.is_cpu()) return;

  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const auto known =
      std::find_if(streams.begin(), streams.end(), [&](c10::Stream other) { return other.device() == device; });
  if (known != streams.end()) {
    if (*known == stream) return;
    settle_all();
    streams.clear();
  }
  streams.push_back(stream);
}

bool Trace::is_shared(const c10::Storage& storage) const {
  if (!exported_.empty() && exported_.count(storage.unsafeGetStorageImpl())) return true;
  if (storage.resizable()) return false;
  // torch.load and pin_memory also make such storages. A NumPy array on one would hold a second reference.
  const bool pinned = storage.allocator() && storage.allocator() == at::getHostAllocator(c10::kCUDA);
  const bool own_memory = pinned || storage.data_ptr().get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
  return !own_memory || holders(storage) > 1u + (find_buffer(storage) != kNone);
}

void Trace::mark_exported(const c10::Storage& storage) {
  exported_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
}

}  // namespace fb
