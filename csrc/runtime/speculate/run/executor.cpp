// Copies the ops of a record into a trace, with a column of the rows' memory in place of each proxy, and flushes that.
#include "speculate/run/executor.h"

#include "ops/own_ops.h"
#include "ops/random.h"
#include "schedule/flush.h"

namespace fb {
namespace {

class Executor {
 public:
  Executor(Placement& placement, const RowSet& rows, RunOptions options)
      : record_(placement.record), placement_(placement), rows_(rows), options_(options) {}
  ~Executor() { trace_.drop(); }

  std::exception_ptr run(c10::ArrayRef<int> instructions) {
    trace_.streams = model_.streams;
    std::vector<size_t> ends;  // A gather is complete only once all ops before it have run.
    for (int at : instructions) {
      const Instruction& instruction = record_.instructions[at];
      if (instruction.as<Gather>() && !options_.dry_run_for) ends.push_back(trace_.ops.size());
      if (instruction.op != kNone && (instruction.owner.is_uniform() || rows_.width(instruction.owner))) add(at);
    }
    ends.push_back(trace_.ops.size());
    for (size_t at = 0; at < ends.size(); ++at) run_ops_between(at ? ends[at - 1] : 0, ends[at]);
    for (int value : kept_) placement_[value].known_before = record_.instructions.size();
    return interrupted_;
  }

 private:
  // What stands in this run for a buffer of the record's trace.
  struct Binding {
    int buffer = kNone;
    bool is_written = false;
  };

  void add(int at) {
    const Instruction& instruction = record_.instructions[at];
    const Op& op = model_.ops[instruction.op];
    for (int view : model_.outputs(op)) prepare_to_write(model_.views[view].buffer, instruction.op);
    trace_.append_copy(model_, op, 0, [&](int view) { return view_for(view); });
    trace_.ops.back().width = rows_.width(instruction.owner);
    if (op.listed != kNone) bind_group_number(trace_.ops.back(), op, instruction.owner);
    const Draw* const draw = at > 0 ? record_.instructions[at - 1].as<Draw>() : nullptr;
    if (draw && random_op_of(*op.signature->op))
      bind_random_states(trace_.ops.back(), instruction.owner, placement_[draw->result]);
  }

  // This is what keeps a dry run from the user's memory: it sends each write to a value that it keeps, or to scratch.
  void prepare_to_write(int buffer, size_t writer) {
    if (std::exchange(bindings_[buffer].is_written, true)) return;
    const Buffer& model = model_.buffers[buffer];
    const bool creates = model.unallocated && model.first_write == writer;
    const int index = record_.find(model.storage);
    const Value& value = record_.values[index];
    if (options_.dry_run_for && creates && value.writes == 0 &&
        ((*options_.dry_run_for)[index] || reduces(model_.ops[writer]))) {
      placement_.place_apart(kept_.emplace_back(index));
    } else if (options_.dry_run_for) {
      const int scratch =
          trace_.add_buffer(model.bytes, model.device, true, {rows_.width(value.owner), {}, model.bytes});
      if (!creates) copy_into(scratch, buffer, value.owner);
      bindings_[buffer].buffer = scratch;
      return;
    }
    buffer_for(buffer, creates);
  }

  // A dry run keeps what a reduction has given, so that the commit uses the very numbers that the guards saw.
  bool reduces(const Op& op) const {
    return model_.views[op.output].layout->count == 1 && model_.outputs(op).size() == 1 &&
           (op.is_opaque() || op.signature->shape != ShapeRule::Broadcast);
  }

  // A dry run writes to a copy in place of the user's memory. Most kernels keep that copy in registers.
  void copy_into(int scratch, int buffer, Owner owner) {
    const Buffer& model = model_.buffers[buffer];
    const View& first = model_.views[model.first_view];
    const int64_t count = model.bytes / c10::elementSize(first.dtype);
    const bool is_whole = first.layout->order && first.layout->count == count;
    const Layout* const layout = is_whole ? first.layout : trace_.layouts.of(contiguous({count}));
    const TraceLock lock;
    const Signature* const signature =
        cast_signature({layout->sizes.empty() ? Kind::Scalar : Kind::Array, first.dtype, model.device}, first.dtype);
    if (!signature || model.bytes % c10::elementSize(first.dtype)) throw Refusal{reasons::kReadsToHost};
    trace_.append({.signature = signature,
                   .operands = {view_in(buffer_for(buffer), model, 0, layout, first.dtype)},
                   .output = view_in(scratch, model, 0, layout, first.dtype)});
    trace_.ops.back().width = rows_.width(owner);
  }

  int view_for(int at) {
    const View& view = model_.views[at];
    if (const Geometry* const window = window_on(view.buffer)) {
      const Layout* const layout = view.layout->count ? trace_.layouts.of(*window) : view.layout;
      return trace_.view_in(buffer_for(view.buffer), 0, layout, view.dtype);
    }
    return view_in(buffer_for(view.buffer), model_.buffers[view.buffer], view.begin, view.layout, view.dtype);
  }

  const Geometry* window_on(int buffer) const {
    const int index = record_.collective_plan ? record_.find(model_.buffers[buffer].storage) : kNone;
    return index != kNone && placement_[index].window ? &*placement_[index].window : nullptr;
  }

  // The planner sees the stand-in sizes of a ragged view, and a launch sees each row's own.
  int view_in(int buffer, const Buffer& model, int64_t begin, const Layout* layout, c10::ScalarType dtype) {
    const int index = record_.rows.merges_shapes ? record_.find(model.storage) : kNone;
    if (index == kNone || !record_.values[index].is_ragged) return trace_.view_in(buffer, begin, layout, dtype);
    const int view = trace_.view_in(buffer, begin, record_.workspace->stand_ins.of(*layout), dtype);
    if (!trace_.views[view].row_layouts)
      trace_.views[view].row_layouts = row_layouts(record_.values[index].owner, *layout);
    return view;
  }

  const Layout* const* row_layouts(Owner owner, const Layout& stand_in) {
    std::vector<const Layout*>& layouts = row_layouts_[{owner, &stand_in}];
    if (!layouts.empty()) return layouts.data();
    ska::flat_hash_map<const RowSizes*, const Layout*> known;
    known.reserve(std::min(rows_.width(owner), record_.cohorts[owner.cohort()].kind->shapes.size()));
    layouts.reserve(rows_.width(owner));
    while (layouts.size() < rows_.width(owner)) {
      const RowSizes& sizes = record_.rows.sizes_of(row_at(owner, layouts.size()));
      const Layout*& own = known[&sizes];
      layouts.push_back(own = own ? own : trace_.layouts.of(sizes.real(stand_in)));
    }
    return layouts.data();
  }

  int row_at(Owner owner, size_t at) const { return record_.cohorts[owner.cohort()].rows[rows_.member(owner, at)]; }

  void bind_group_number(Op& op, const Op& model, Owner owner) {
    const std::vector<Number>& numbers = record_.group_number_of(model).numbers;
    op.listed = model.listed;
    op.operands[op.listed] = trace_.numbers.size();
    for (int at = 0; at < op.width; ++at)
      trace_.numbers.push_back(numbers[record_.rows.place_of_group(row_at(owner, at))]);
  }

  // `is_created` says that an op of this run makes the buffer. Otherwise it has its memory already.
  int buffer_for(int buffer, bool is_created = false) {
    int& bound = bindings_[buffer].buffer;
    if (bound != kNone) return bound;
    const Buffer& model = model_.buffers[buffer];
    const int index = record_.find(model.storage);
    const Value* const value = index == kNone ? nullptr : &record_.values[index];
    // A dry run never writes the value itself, so one that starts alike in all rows needs no column.
    if (!value || !value->is_symbolic || value->owner.is_uniform() || (options_.dry_run_for && value->has_contents))
      return bound = trace_.buffer_at(model.storage, is_created);
    return bound =
               trace_.add_buffer(model.bytes, model.device, is_created && !placement_[index].cells, column_for(index));
  }

  Column column_for(int index) {
    const Value& value = record_.values[index];
    if (value.origin == Value::kNumber) placement_.place_number(index);
    Place& place = placement_[index];
    Column column{rows_.width(value.owner), {}, value.storage.nbytes()};
    if (value.origin != Value::kRow && !place.cells && place.own.empty()) return column;
    const auto take = [&](c10::Storage& own) { return options_.is_last && !value.is_given ? std::move(own) : own; };
    column.rows.reserve(column.width);
    for (size_t at = 0; at < column.width; ++at) {
      const int member = rows_.member(value.owner, at);
      if (value.origin == Value::kRow && place.own.empty()) {
        Node& node = placement_.rows.nodes(row_at(value.owner, at))[value.node];
        column.rows.push_back({take(node.storage), node.begin - value.lead, nullptr});
      } else if (place.cells) {
        column.rows.push_back({place.cells, place.offsets[member], nullptr});
      } else {
        column.rows.push_back({take(place.own[member]), 0, nullptr});
      }
    }
    return column;
  }

  // The last two operands of a random op are the seed and the offset.
  void bind_random_states(Op& op, Owner owner, const Place& drawn) {
    trace_.numbers[op.operands[3]] = Number::of_integer(drawn.states[rows_.member(owner, 0)].seed);
    op.listed = 4;
    op.operands[op.listed] = trace_.numbers.size();
    for (int at = 0; at < op.width; ++at)
      trace_.numbers.push_back(Number::of_integer(drawn.states[rows_.member(owner, at)].offset));
  }

  // Uniform ops get a flush before the rows' ops. A flush of both would store the rows' temporaries in between.
  void run_ops_between(size_t first, size_t end) {
    std::vector<int> uniform, wide;
    for (size_t index = first; index < end; ++index) {
      Op& op = trace_.ops[index];
      const auto reads_its_output = [&](int earlier) {
        bool reads = false;
        trace_.for_each_input(trace_.ops[earlier], [&](int view) {
          for (int output : trace_.outputs(op)) reads |= trace_.views[view].buffer == trace_.views[output].buffer;
        });
        return reads;
      };
      op.joined = true;
      if (!op.width && op.signature->destination >= 0 && std::ranges::any_of(wide, reads_its_output)) {
        flush(std::exchange(uniform, {}));
        flush(std::exchange(wide, {}));
      }
      (op.width ? wide : uniform).push_back(index);
    }
    flush(std::move(uniform));
    flush(std::move(wide));
  }

  void flush(std::vector<int> ops) {
    if (ops.empty()) return;
    // Cutting the ops into phases would store the temporaries of all rows, so it is done only for an op on a list.
    trace_.has_joins = std::ranges::any_of(ops, [&](int op) { return trace_.ops[op].takes_list(); });
    try {
      const py::gil_scoped_release released;
      const TraceLock lock;
      const ScopedCause cause(kEndOfBlock);
      run_ops(trace_, ops);
    } catch (const py::error_already_set&) {
      interrupted_ = std::current_exception();
    }
  }

  const Record& record_;
  Placement& placement_;
  const RowSet& rows_;
  const RunOptions options_;
  const Trace& model_ = record_.trace;
  Trace& trace_ = record_.workspace->running;
  std::vector<Binding> bindings_{model_.buffers.size()};
  std::map<std::pair<Owner, const Layout*>, std::vector<const Layout*>> row_layouts_;
  std::vector<int> kept_;  // The values that a dry run leaves behind.
  std::exception_ptr interrupted_;
};

}  // namespace

std::exception_ptr execute(Placement& placement, c10::ArrayRef<int> instructions, const RowSet& rows,
                           RunOptions options) {
  return Executor(placement, rows, options).run(instructions);
}

}  // namespace fb
