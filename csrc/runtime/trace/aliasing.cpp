#include "trace/aliasing.h"

#include "trace/results.h"

namespace fb {
namespace {

constexpr int kLag = 64;  // a result is checked for having been dropped once this many newer buffers exist

bool is_view(const View& view, int64_t begin, const Layout* layout, c10::ScalarType dtype) {
  return view.layout == layout && view.begin == begin &&
         (view.dtype == dtype || dtype_class(view.dtype) == dtype_class(dtype));
}

}  // namespace

int AliasedTrace::add_view(int buffer, int region, int64_t begin, int64_t end, const Layout* layout,
                           c10::ScalarType dtype) {
  if (buffers[buffer].view_count++ == 0) buffers[buffer].first_view = views.size();
  ++regions[region].view_count;
  views.push_back({buffer, region, std::exchange(regions[region].first_view, views.size()), layout, dtype, begin, end});
  return views.size() - 1;
}

int AliasedTrace::buffer_at(const c10::Storage& storage, bool unallocated) {
  const auto [entry, fresh] = buffer_index_.emplace(storage.unsafeGetStorageImpl(), int(buffers.size()));
  const int buffer = entry->second;
  if (!fresh) return buffer;
  buffers.push_back(
      {.storage = storage, .bytes = storage.nbytes(), .device = storage.device(), .unallocated = unallocated});
  if (!unallocated) retention.add(storage.nbytes());
  if (buffer >= kLag && !is_speculative_) shed(buffers[buffer - kLag]);
  return buffer;
}

int AliasedTrace::add_buffer(size_t bytes, c10::Device device, bool unallocated, Column column) {
  const int index = column.width ? columns.size() : kNone;
  buffers.push_back({.bytes = bytes, .device = device, .unallocated = unallocated, .column = index});
  if (column.width) columns.push_back(std::move(column));
  return buffers.size() - 1;
}

int AliasedTrace::view_in(int buffer, int64_t begin, const Layout* layout, c10::ScalarType dtype) {
  const int64_t end = begin + layout->span * c10::elementSize(dtype), reach = std::max(end, begin + 1);
  if (buffers[buffer].region == kNone) {
    buffers[buffer].region = regions.size();
    regions.push_back({begin, reach});
    return add_view(buffer, regions.size() - 1, begin, end, layout, dtype);
  }
  int found = kNone;
  for_each_region(buffer, {begin, begin + 1}, [&](int region) {
    for (int at = regions[region].first_view; at != kNone && found == kNone; at = views[at].next) {
      if (is_view(views[at], begin, layout, dtype)) found = at;
    }
  });
  return found != kNone ? found : add_view(buffer, region_for(buffer, begin, reach), begin, end, layout, dtype);
}

// Most results are dropped within an iteration. Letting go of one while it is in the cache is far cheaper than later.
void AliasedTrace::shed(Buffer& buffer) {
  if (!buffer.unallocated || !buffer.storage || !buffer.storage.unique()) return;
  buffer_index_.erase(buffer.storage.unsafeGetStorageImpl());
  buffer.storage = {};
}

// Joins the regions that the bytes touch into one that holds them.
int AliasedTrace::region_for(int index, int64_t begin, int64_t end) {
  has_tangles_ |= buffers[index].view_count + 1 >= policy::kMaxOverlappingViews;
  c10::SmallVector<int, 4> touched;
  for_each_region(index, {begin, end}, [&](int region) { touched.push_back(region); });
  Buffer& buffer = buffers[index];
  if (touched.empty()) {
    if (!std::exchange(buffer.split, true)) region_index_[{index, regions[buffer.region].end}] = buffer.region;
    regions.push_back({begin, end});
    return region_index_[{index, end}] = regions.size() - 1;
  }
  Region& joint = regions[touched[0]];
  for (int region : touched) {
    if (buffer.split) region_index_.erase({index, regions[region].end});
    if (region != touched[0]) absorb(touched[0], region);
  }
  joint.begin = std::min(joint.begin, begin);
  joint.end = std::max(regions[touched.back()].end, end);
  if (buffer.split) region_index_[{index, joint.end}] = touched[0];
  return touched[0];
}

void AliasedTrace::absorb(int index, int other) {
  Region &region = regions[index], &old = regions[other];
  for (int at = old.first_view; at != kNone;) {
    views[at].region = index;
    at = std::exchange(views[at].next, std::exchange(region.first_view, at));
  }
  for (int Region::* head : {&Region::reads, &Region::writes}) {
    for (int at = old.*head; at != kNone;) at = std::exchange(uses_[at].next, std::exchange(region.*head, at));
  }
  region.view_count += old.view_count;
  region.uses += old.uses;
}

int AliasedTrace::add_temporary(const Layout* layout, c10::ScalarType dtype, c10::Device device, int width) {
  const size_t bytes = layout->span * c10::elementSize(dtype);
  return view_in(add_buffer(bytes, device, /*unallocated=*/true, {size_t(width), {}, bytes}), 0, layout, dtype);
}

int AliasedTrace::add_part(int at, int64_t begin, const Layout* layout) {
  const View whole = views[at];
  return add_view(whole.buffer, whole.region, begin, begin + layout->span * c10::elementSize(whole.dtype), layout,
                  whole.dtype);
}

const Layout* AliasedTrace::list_shape() {
  Layout& layout = list_shapes_.emplace_back(Layout{{{0}, {1}}, nullptr, 0, 0, true, true, nullptr});
  return layout.shape = &layout;
}

bool AliasedTrace::join_list_shapes(int view, int other) {
  if (!columns[buffer_of(view).column].has_sizes_of(columns[buffer_of(other).column])) return false;
  const Layout *const old = views[view].layout, *const kept = views[other].layout;
  for (View& any : views) {
    if (any.layout == old) any.layout = kept;
  }
  return true;
}

int AliasedTrace::add_column(Column column, const Layout* layout, c10::ScalarType dtype, bool unallocated) {
  const int buffer = buffers.size();
  for (const Column::Row& row : column.rows) {
    if (buffer_index_.emplace(row.storage.unsafeGetStorageImpl(), buffer).second) continue;
    for (const auto* added = column.rows.data(); added != &row; ++added) {
      buffer_index_.erase(added->storage.unsafeGetStorageImpl());
    }
    return kNone;
  }
  if (!unallocated) retention.add(column.elements * c10::elementSize(dtype));
  const c10::Device device = column.rows[0].storage.device();
  add_buffer(0, device, unallocated, std::move(column));
  buffers[buffer].region = regions.size();
  regions.push_back({0, 1});
  return add_view(buffer, regions.size() - 1, 0, 1, layout, dtype);
}

void AliasedTrace::forget_buffer(Buffer& buffer) {
  // A speculation's rows are in no index, and their tensors outlive it.
  if (!is_speculative_ || buffer.column == kNone)
    for_each_storage(buffer, [&](const c10::Storage& storage) {
      buffer_index_.erase(storage.unsafeGetStorageImpl());
      if (has_python_object(storage) && holders(storage) == 1) TraceLock::drop_later(storage);
    });
  buffer.storage = {};
  retention.forget(buffer);
  if (buffer.column != kNone) columns[buffer.column].rows = std::vector<Column::Row>();
}

void AliasedTrace::release_use(int at) {
  const View& view = views[at];
  Buffer& buffer = buffers[view.buffer];
  Region& region = regions[view.region];
  if (--region.uses == 0 && buffer.split) region_index_.erase({view.buffer, region.end});
  if (--buffer.uses == 0) forget_buffer(buffer);
}

c10::Storage AliasedTrace::freeze(const c10::Storage& storage) {
  const int found = find_buffer(storage);
  if (found == kNone) return {};
  buffer_index_.erase(storage.unsafeGetStorageImpl());
  return buffers[found].storage = copy_of(storage);
}

void AliasedTrace::replace(const c10::Storage& storage, const c10::Storage& other) {
  const int found = find_buffer(storage);
  if (found == kNone) return;
  buffer_index_.erase(storage.unsafeGetStorageImpl());
  buffer_index_.emplace(other.unsafeGetStorageImpl(), found);
  buffers[found].storage = other;
}

void AliasedTrace::for_each_buffer_under(const c10::Storage& storage, ByteRange bytes,
                                         c10::function_ref<void(int, ByteRange)> visit) {
  const auto address = [](const c10::Storage& of) { return reinterpret_cast<int64_t>(of.data()); };
  for (; addressed_ < buffers.size(); ++addressed_) {
    if (buffers[addressed_].unallocated) continue;
    for_each_storage(buffers[addressed_], [&](const c10::Storage& held) {
      const int64_t from = address(held), to = from + held.nbytes();
      // What overlaps it has been freed since.
      auto old = by_address_.upper_bound(from);
      while (old != by_address_.end() && old->second.first < to) old = by_address_.erase(old);
      if (from < to) by_address_[to] = {from, addressed_};
    });
  }
  const int64_t begin = address(storage) + bytes.begin,
                end = address(storage) + std::min<int64_t>(bytes.end, storage.nbytes());
  for (auto at = by_address_.upper_bound(begin); at != by_address_.end() && at->second.first < end; ++at) {
    const auto [from, buffer] = at->second;
    if (buffers[buffer].uses > 0) visit(buffer, {begin - from, end - from});
  }
}

void AliasedTrace::forget_all_buffers() {
  // `clear` would visit every bucket of the index, which an audit leaves large.
  for (const Buffer& buffer : buffers) {
    if (buffer.storage) buffer_index_.erase(buffer.storage.unsafeGetStorageImpl());
  }
  region_index_.clear();
}

void AliasedTrace::clear() {
  ops.clear(), views.clear(), regions.clear(), buffers.clear(), columns.clear(), numbers.clear(), lists.clear();
  calls.clear(), uses_.clear(), by_address_.clear();
  if (!list_shapes_.empty()) list_shapes_.clear();
  retention = {};
  addressed_ = 0;
  has_tangles_ = false;
}

TraceData AliasedTrace::take_data() {
  for (Buffer& buffer : buffers) revive(buffer);
  TraceData old{layouts};
  const auto take = [&](auto... members) { ((this->*members).swap(old.*members), ...); };
  take(&TraceData::ops, &TraceData::views, &TraceData::regions, &TraceData::buffers, &TraceData::columns,
       &TraceData::lists, &TraceData::numbers, &TraceData::calls);
  uses_.clear(), buffer_index_.clear(), region_index_.clear(), by_address_.clear();
  retention.forget_buffers();
  addressed_ = 0;
  return old;
}

}  // namespace fb
