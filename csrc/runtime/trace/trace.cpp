#include "trace/trace.h"

#include <Python.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>

#include "core/memory.h"
#include "core/tensors.h"
#include "speculate/speculation.h"

namespace fb {
namespace {

constexpr size_t kMaxOps = 1 << 17;
constexpr size_t kRecentBuffers = 48;
// A tensor written this often, over this many ops, is in a later step of a training loop.
constexpr int kMaxWrites = 24, kMaxWriteDistance = 96;
// An array has many readers in one iteration too.
constexpr int kMaxArrayFanOut = 3 * kMaxFanOut;

std::mutex* mutex = new std::mutex;
thread_local bool locked = false;
// Dropping a storage that Python has seen may run a finalizer, so that waits until the lock is free.
std::vector<c10::Storage>& watched_storages = *new std::vector<c10::Storage>;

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

const void* TraceLock::thread() { return &locked; }

void TraceLock::borrow() { locked = true; }

Trace& Trace::get() {
  static Trace* const trace = [] {
    // The thread that held the lock does not exist in a forked child.
    pthread_atfork(nullptr, nullptr, [] { mutex = locked ? mutex : new std::mutex; });
    return new Trace;
  }();
  return trial ? trial->trace : *trace;
}

void Trace::use(int index, int at, bool write) {
  Place& place = places[at];
  Buffer& buffer = buffers[place.buffer];
  Region& region = regions[place.region];
  uses_.push_back({index, at, std::exchange(write ? region.writes : region.reads, uses_.size())});
  ++buffer.uses, ++region.uses;
  Op& op = ops[index];
  const int most = place.form->sizes.empty() ? kMaxFanOut : kMaxArrayFanOut;
  if (write) {
    if (buffer.write_count++ == 0) buffer.first_write = size_;
    has_stepped_ |= buffer.write_count >= kMaxWrites;
    op.follows_crowd = std::exchange(place.readers, 0) > most;
    place.writer = index;
    place.origin = op.lineage;
  } else if ((place.readers += op.width && buffer.column == kNone ? most + 1 : 1) > most) {
    place.crowded = true;
    if (place.writer != kNone) ops[place.writer].crowded = true;
  }
  has_joins |= buffer.write_count > 0 && (place.crowded || (region.place_count > 1 && !columns.empty()));
}

void Trace::append(Op given) {
  const int index = ops.size();
  Op& op = ops.emplace_back(given);
  // Releasing the lock waits for all stores, so those of the next ops should not miss the cache.
  const auto ahead = [](const auto& items) {
    const char* const end = reinterpret_cast<const char*>(items.data() + items.size());
    __builtin_prefetch(end + 256, 1), __builtin_prefetch(end + 320, 1);
  };
  ahead(ops), ahead(places), ahead(buffers), ahead(regions), ahead(uses_), ahead(numbers);
  op.lineage = op.signature->id + 1;
  for_each_input(op, [&](int place) {
    use(index, place, false);
    op.lineage = op.lineage * 0x9e3779b1u + places[place].origin;
  });
  use(index, op.output, true);
  op.twin = std::exchange(twins_[op.lineage / 7 % kTwinLists], index);
  if (!op.thread) op.thread = &locked;
  size_ += op.rows();
  fold_steps += bool(op.signature->fold);
  has_joins |= op.takes_list();
  if (pending_++ == 0 && !for_trials_) busy_ = true;
}

void Trace::forget_buffer(Buffer& buffer) {
  // A trial's rows are in no index, and their tensors outlive it.
  if (!for_trials_ || buffer.column == kNone)
    for_each_storage(buffer, [&](const c10::Storage& storage) {
      buffer_index_.erase(storage.unsafeGetStorageImpl());
      if (has_python_object(storage) && holders(storage) == 1) watched_storages.push_back(storage);
    });
  buffer.storage = {};
  orphan_bytes_ -= std::exchange(buffer.orphan_bytes, 0);
  if (buffer.column == kNone) return;
  std::vector<Column::Row> rows = std::move(columns[buffer.column].rows);
  for (size_t row = 0; row + 8 < rows.size(); ++row) {
    __builtin_prefetch(rows[row + 8].storage.unsafeGetStorageImpl());
    rows[row].storage = {};
  }
}

void Trace::release(int at) {
  const Place& place = places[at];
  Buffer& buffer = buffers[place.buffer];
  Region& region = regions[place.region];
  if (--region.uses == 0 && buffer.split) region_index_.erase({place.buffer, region.end});
  if (--buffer.uses == 0) forget_buffer(buffer);
}

void Trace::retire(int index) {
  Op& op = ops[index];
  if (!std::exchange(op.pending, false)) return;
  --buffer_of(op.output).write_count;
  for_each_input(op, [&](int place) { release(place); });
  release(op.output);
  --pending_;
}

void Trace::clear() {
  for (const Op& op : ops) twins_[op.lineage / 7 % kTwinLists] = kNone;
  ops.clear();
  places.clear();
  regions.clear();
  buffers.clear();
  columns.clear();
  numbers.clear();
  lists.clear();
  streams.clear();
  uses_.clear();
  by_address_.clear();
  if (!list_shapes_.empty()) list_shapes_.clear();
  unchecked_bytes = orphan_bytes_ = held_bytes_ = counted_buffers_ = size_ = addressed_ = fold_steps = 0;
  has_tangles_ = has_stepped_ = has_joins = false;
  takes_columns = true;
  if (!for_trials_) busy_ = false;
}

int64_t Trace::bytes_in(const Op& op) const {
  int64_t bytes = 0;
  const auto count = [&](int at) {
    const Place& place = places[at];
    const int column = buffers[place.buffer].column;
    const int64_t elements = column != kNone && !for_trials_ ? columns[column].elements : place.form->count * op.rows();
    bytes += elements * c10::elementSize(place.dtype);
  };
  for_each_input(op, count);
  if (op.signature->destination < 0) count(op.output);
  return bytes;
}

c10::Storage Trace::freeze(const c10::Storage& storage) {
  const int found = find_buffer(storage);
  if (found == kNone) return {};
  buffer_index_.erase(storage.unsafeGetStorageImpl());
  return buffers[found].storage = copy_of(storage);
}

void Trace::widen(int index, Column column) {
  buffer_index_.erase(buffers[index].storage.unsafeGetStorageImpl());
  buffers[index].storage = {};
  buffers[index].column = columns.size();
  columns.push_back(std::move(column));
}

void Trace::drop() {
  for (const Buffer& buffer : buffers) {  // `clear` would go through all the room that an audit has left
    if (buffer.storage) buffer_index_.erase(buffer.storage.unsafeGetStorageImpl());
  }
  region_index_.clear();
  pending_ = 0;
  clear();
}

// Most tensors are dropped soon after they are made. The rest are looked at whenever there are a quarter more.
bool Trace::holds_too_much() {
  held_bytes_ += std::exchange(unchecked_bytes, 0);
  const size_t most = allowance / 4;
  if (held_bytes_ <= most) return false;
  const bool all = buffers.size() > counted_buffers_ + counted_buffers_ / 4;
  if (all) counted_buffers_ = buffers.size();
  for (size_t at = all ? 0 : buffers.size() - std::min(buffers.size(), kRecentBuffers); at < buffers.size(); ++at) {
    Buffer& buffer = buffers[at];
    if (buffer.unborn || (buffer.column != kNone && !all)) continue;
    size_t bytes = 0;
    for_each_storage(buffer, [&](const c10::Storage& held) {
      bytes += holders(held) == 1 && held.data_ptr().get_context() ? held.nbytes() : 0;
    });
    orphan_bytes_ += bytes - std::exchange(buffer.orphan_bytes, bytes);
  }
  return orphan_bytes_ > most;
}

void Trace::make_room() {
  if (!for_trials_ && holds_too_much()) settle_all();
}

void Trace::make_room(const at::TensorBase* stepped, c10::Device device) {
  bool full = ops.size() >= kMaxOps || (unchecked_bytes > allowance / 8 && !for_trials_ && holds_too_much());
  if (const int found = stepped && has_stepped_ ? find_buffer(stepped->storage()) : kNone; found != kNone) {
    const Buffer& buffer = buffers[found];
    full |= buffer.write_count >= kMaxWrites * buffer.place_count && size_ - buffer.first_write > kMaxWriteDistance;
  }
  if (full && !for_trials_) settle_all();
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

}  // namespace fb
