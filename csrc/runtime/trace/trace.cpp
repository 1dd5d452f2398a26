#include "trace/trace.h"

#include "trace/speculation.h"

namespace fb {

Trace& Trace::get() {
  static Trace* const trace = new Trace(*new Layouts, /*is_speculative=*/false);
  return speculation ? speculation->trace : *trace;
}

void Trace::use(int index, int at, bool write) {
  View& view = views[at];
  Buffer& buffer = buffers[view.buffer];
  add_use(index, at, write);
  Op& op = ops[index];
  const int most = view.layout->sizes.empty() ? policy::kMaxFanOut : policy::kMaxArrayFanOut;
  if (write) {
    if (buffer.write_count++ == 0) buffer.first_write = size_;
    has_stepped_ |= buffer.write_count >= policy::kMaxPendingWrites;
    op.overwrites_fan_out = std::exchange(view.readers, 0) > most;
    view.writer = index;
    view.origin = op.structural_hash;
  } else if ((view.readers += op.width && buffer.column == kNone ? most + 1 : 1) > most) {
    view.has_fan_out = true;
    if (view.writer != kNone) ops[view.writer].has_fan_out = true;
  }
  has_joins |=
      buffer.write_count > 0 && (view.has_fan_out || (regions[view.region].view_count > 1 && !columns.empty()));
}

void Trace::append(Op given) {
  const int index = ops.size();
  Op& op = ops.emplace_back(given);
  op.structural_hash = op.signature->id + 1;
  for_each_input(op, [&](int view) {
    use(index, view, false);
    op.structural_hash = op.structural_hash * 0x9e3779b1u + views[view].origin;
  });
  for (int view : outputs(op)) use(index, view, true);
  op.previous_alike = std::exchange(newest_with_hash(op.structural_hash), index);
  if (!op.thread) op.thread = TraceLock::thread();
  if (op.context) own_blocks->predictor.recorded(op.context);
  size_ += op.rows();
  accumulation_steps += bool(op.signature->accumulation);
  has_joins |= op.takes_list();
  if (pending_++ == 0 && !is_speculative_) busy_ = true;
  if (is_speculative_ && speculation) speculation->add_op(index);
}

void Trace::retire(int index) {
  Op& op = ops[index];
  if (!std::exchange(op.pending, false)) return;
  for_each_input(op, [&](int view) { release_use(view); });
  for (int view : outputs(op)) --buffer_of(view).write_count, release_use(view);
  --pending_;
}

void Trace::clear() {
  for (const Op& op : ops) newest_with_hash(op.structural_hash) = kNone;
  AliasedTrace::clear();
  streams.clear();
  size_ = accumulation_steps = 0;
  has_stepped_ = has_joins = false;
  takes_columns = true;
  if (!is_speculative_) busy_ = false;
}

int64_t Trace::bytes_in(const Op& op) const {
  int64_t bytes = 0;
  const auto count = [&](int at) {
    const View& view = views[at];
    const int column = buffers[view.buffer].column;
    int64_t elements = column != kNone && !is_speculative_ ? columns[column].elements : view.layout->count * op.rows();
    for (size_t row = 0; view.row_layouts && row < op.rows(); ++row)
      elements += view.row_layouts[row]->count - view.layout->count;
    bytes += elements * c10::elementSize(view.dtype);
  };
  for_each_input(op, count);
  if (op.signature->destination < 0 && !op.is_opaque()) count(op.output);
  return bytes;
}

void Trace::drop() {
  forget_all_buffers();
  pending_ = 0;
  clear();
}

void Trace::make_room() {
  if (idle()) return;
  Trace& trace = get();
  if (!trace.is_speculative_ && trace.retention.is_over_budget(trace)) trace.flush_at_a_limit();
}

void Trace::prepare_to_append(const at::TensorBase* stepped, c10::Device device) {
  bool full = ops.size() >= policy::kMaxPendingOps ||
              (retention.is_due() && !is_speculative_ && retention.is_over_budget(*this));
  if (const int found = stepped && has_stepped_ ? find_buffer(stepped->storage()) : kNone; found != kNone) {
    const Buffer& buffer = buffers[found];
    full |= buffer.write_count >= policy::kMaxPendingWrites * buffer.view_count &&
            size_ - buffer.first_write > policy::kMaxWriteDistance;
  }
  if (full && !is_speculative_) flush_at_a_limit();
  if (!has_streams(device) || streams.add_current(device)) return;
  flush_all();
  streams.clear();
  streams.add_current(device);
}

void Trace::untangle(const at::TensorBase& tensor, const Layout* layout, bool in_list) {
  const int index = find_buffer(tensor.storage());
  if (index == kNone) return;
  if (buffers[index].column != kNone) {
    // What is stacked has to be stored first in any case.
    return in_list ? flush_dependencies(tensor.storage(), kWholeStorage, true) : dissolve_columns();
  }
  if (buffers[index].view_count < policy::kMaxOverlappingViews) return;
  const ByteRange own = byte_range(tensor, layout->span);
  ByteRange all = own;
  int count = 0;
  for_each_region(index, own, [&](int region) {
    count += regions[region].view_count;
    all = {std::min(all.begin, regions[region].begin), std::max(all.end, regions[region].end)};
  });
  if (count >= policy::kMaxOverlappingViews) flush_dependencies(tensor.storage(), all, true);
}

void Trace::drop_if_unused(int view) {
  if (buffer_of(view).uses == 0) forget_buffer(buffer_of(view));
  if (pending_ == 0 && !has_buffers()) clear();
}

// Records each pending op again, a wide one as an op per row.
void Trace::dissolve_columns() {
  for (const Op& op : ops) newest_with_hash(op.structural_hash) = kNone;
  TraceData old = take_data();
  pending_ = accumulation_steps = size_ = 0;
  takes_columns = false;
  for (const Op& wide : old.ops) {
    for (size_t row = 0; wide.pending && row < wide.rows(); ++row) {
      append_copy(old, wide, row, [&](int at) {
        const View& view = old.views[at];
        const Cell cell = old.cell(view, row);
        return view_at(cell.storage, cell.begin, &cell.layout, view.dtype, old.buffers[view.buffer].unallocated);
      });
    }
  }
}

void Trace::append_copy(const TraceData& old, const Op& model, size_t row, c10::function_ref<int(int)> again) {
  const auto list_again = [&](int index) {
    c10::SmallVector<int, 8> items;
    for (int item : old.list(index)) items.push_back(again(item));
    return add_list(items);
  };
  Op op{.signature = model.signature,
        .thread = model.thread,
        .site = model.site,
        .is_short = model.is_short,
        .has_many_operands = model.has_many_operands};
  if (op.is_opaque()) {
    op.operands = {list_again(model.operands[Op::kReads]), list_again(model.operands[Op::kWrites]), int(numbers.size()),
                   int(calls.size())};
    calls.push_back(old.calls[model.operands[Op::kCall]]);
    std::copy_n(old.numbers.begin() + model.operands[Op::kFloats], calls.back()->floats.size(),
                std::back_inserter(numbers));
  }
  for (int at = 0; at < kMaxArguments; ++at) {
    const Kind kind = op.signature->type.args[at].kind;
    if (kind >= Kind::Scalar) {
      op.operands[at] = kind == Kind::List ? list_again(model.operands[at]) : again(model.operands[at]);
    } else if (kind != Kind::Absent) {
      op.operands[at] = numbers.size();
      numbers.push_back(old.number(model, at, row));
    }
  }
  op.output = again(model.output);
  append(op);
}

}  // namespace fb
