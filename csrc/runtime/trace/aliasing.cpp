// Gives each tensor and each list its place in the trace. No step here takes time that grows with a buffer's views.
#include "intercept/block.h"
#include "trace/results.h"

namespace fb {
namespace {

// Planning takes time that grows with the square of the views that overlap.
constexpr int kMaxTangle = 32;
constexpr int kLag = 64;  // buffers

bool is_place(const Place& place, int64_t begin, const Form* form, c10::ScalarType dtype) {
  return place.form == form && place.begin == begin &&
         (place.dtype == dtype || dtype_class(place.dtype) == dtype_class(dtype));
}

}  // namespace

int Trace::add_place(int buffer, int region, int64_t begin, int64_t end, const Form* form, c10::ScalarType dtype) {
  if (buffers[buffer].place_count++ == 0) buffers[buffer].first_place = places.size();
  ++regions[region].place_count;
  places.push_back(
      {buffer, region, std::exchange(regions[region].first_place, places.size()), form, dtype, begin, end});
  return places.size() - 1;
}

int Trace::place_at(const c10::Storage& storage, int64_t begin, const Form* form, c10::ScalarType dtype, bool unborn) {
  const auto [entry, fresh] = buffer_index_.emplace(storage.unsafeGetStorageImpl(), int(buffers.size()));
  const int buffer = entry->second;
  const int64_t end = begin + form->span * c10::elementSize(dtype), reach = std::max(end, begin + 1);
  if (fresh) {
    buffers.push_back({.storage = storage,
                       .bytes = storage.nbytes(),
                       .device = storage.device(),
                       .unborn = unborn,
                       .region = int(regions.size())});
    regions.push_back({begin, reach});
    if (!unborn) unchecked_bytes += storage.nbytes();
    if (buffer >= kLag && !for_trials_) shed(buffers[buffer - kLag]);
    return add_place(buffer, regions.size() - 1, begin, end, form, dtype);
  }
  int found = kNone;
  for_each_region(buffer, begin, begin + 1, [&](int region) {
    for (int at = regions[region].first_place; at != kNone && found == kNone; at = places[at].next) {
      if (is_place(places[at], begin, form, dtype)) found = at;
    }
  });
  return found != kNone ? found : add_place(buffer, region_for(buffer, begin, reach), begin, end, form, dtype);
}

// Most results are dropped within an iteration. Letting go of one while it is in the cache is far cheaper than later.
void Trace::shed(Buffer& buffer) {
  if (!buffer.unborn || !buffer.storage || !buffer.storage.unique()) return;
  buffer_index_.erase(buffer.storage.unsafeGetStorageImpl());
  buffer.storage = {};
}

// Joins the regions that the bytes touch into one that holds them.
int Trace::region_for(int index, int64_t begin, int64_t end) {
  has_tangles_ |= buffers[index].place_count + 1 >= kMaxTangle;
  c10::SmallVector<int, 4> touched;
  for_each_region(index, begin, end, [&](int region) { touched.push_back(region); });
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

void Trace::absorb(int index, int other) {
  Region &region = regions[index], &old = regions[other];
  for (int at = old.first_place; at != kNone;) {
    places[at].region = index;
    at = std::exchange(places[at].next, std::exchange(region.first_place, at));
  }
  for (int Region::* head : {&Region::reads, &Region::writes}) {
    for (int at = old.*head; at != kNone;) at = std::exchange(uses_[at].next, std::exchange(region.*head, at));
  }
  region.place_count += old.place_count;
  region.uses += old.uses;
}

void Trace::untangle(const at::TensorBase& tensor, const Form* form, bool in_list) {
  const int index = find_buffer(tensor.storage());
  if (index == kNone) return;
  if (buffers[index].column != kNone) {
    // What is stacked has to be stored first in any case.
    return in_list ? settle(tensor.storage(), -1, INT64_MAX, true) : dissolve_columns();
  }
  if (buffers[index].place_count < kMaxTangle) return;
  const int64_t begin = tensor.storage_offset() * tensor.itemsize(), end = begin + form->span * tensor.itemsize();
  int64_t from = begin, to = end;
  int count = 0;
  for_each_region(index, begin, end, [&](int region) {
    count += regions[region].place_count;
    from = std::min(from, regions[region].begin), to = std::max(to, regions[region].end);
  });
  if (count >= kMaxTangle) settle(tensor.storage(), from, to, true);
}

const Form* Trace::list_shape() {
  Form& form = list_shapes_.emplace_back(Form{{{0}, {1}}, nullptr, 0, 0, true, true, nullptr});
  return form.shape = &form;
}

bool Trace::join_list_shapes(int place, int other) {
  const auto same_shape = [](const Column::Row& a, const Column::Row& b) { return a.form->shape == b.form->shape; };
  const auto rows = [&](int at) -> auto& { return columns[buffer_of(at).column].rows; };
  if (!std::ranges::equal(rows(place), rows(other), same_shape)) return false;
  const Form *const old = places[place].form, *const kept = places[other].form;
  for (Place& any : places) {
    if (any.form == old) any.form = kept;
  }
  return true;
}

int Trace::add_column(Column column, const Form* form, c10::ScalarType dtype, bool unborn) {
  const int buffer = buffers.size();
  for (const Column::Row& row : column.rows) {
    if (buffer_index_.emplace(row.storage.unsafeGetStorageImpl(), buffer).second) continue;
    for (const auto* added = column.rows.data(); added != &row; ++added) {
      buffer_index_.erase(added->storage.unsafeGetStorageImpl());
    }
    return kNone;
  }
  if (!unborn) unchecked_bytes += column.elements * c10::elementSize(dtype);
  buffers.push_back({.device = column.rows[0].storage.device(),
                     .unborn = unborn,
                     .column = int(columns.size()),
                     .region = int(regions.size())});
  columns.push_back(std::move(column));
  regions.push_back({0, 1});
  return add_place(buffer, regions.size() - 1, 0, 1, form, dtype);
}

void Trace::drop_if_unused(int place) {
  if (buffer_of(place).uses == 0) forget_buffer(buffer_of(place));
  if (pending_ == 0 && buffer_index_.empty()) clear();
}

// Records each pending op again, a wide one as an op per row.
void Trace::dissolve_columns() {
  for (const Op& op : ops) twins_[op.lineage / 7 % kTwinLists] = kNone;
  for (Buffer& buffer : buffers) revive(buffer);
  Trace old;
  const auto take = [&](auto... members) { ((this->*members).swap(old.*members), ...); };
  take(&Trace::ops, &Trace::places, &Trace::regions, &Trace::buffers, &Trace::columns, &Trace::lists, &Trace::uses_,
       &Trace::buffer_index_, &Trace::region_index_, &Trace::by_address_);
  pending_ = fold_steps = size_ = addressed_ = orphan_bytes_ = counted_buffers_ = 0;
  takes_columns = false;
  for (const Op& wide : old.ops) {
    for (size_t row = 0; wide.pending && row < wide.rows(); ++row) {
      const auto again = [&](int at) {
        const Cell cell = old.cell(old.places[at], row);
        return place_at(cell.storage, cell.begin, &cell.form, old.places[at].dtype, old.buffer_of(at).unborn);
      };
      Op op{.signature = wide.signature,
            .operands = wide.operands,
            .thread = wide.thread,
            .site = wide.site,
            .is_short = wide.is_short};
      for (int at = 0; at < kMaxArguments; ++at) {
        const Kind kind = op.signature->type.args[at].kind;
        if (kind == Kind::List) {
          op.operands[at] = lists.size();
          lists.push_back(old.list(wide.operands[at]).size());
          for (int item : old.list(wide.operands[at])) lists.push_back(again(item));
        } else {
          op.operands[at] =
              kind >= Kind::Scalar ? again(wide.operands[at]) : wide.operands[at] + (at == wide.listed) * row;
        }
      }
      op.output = again(wide.output);
      append(op);
    }
  }
}

}  // namespace fb
