// Binds an executable's views to those of the trace, for one wave.
#pragma once

#include "core/memory.h"
#include "core/tensors.h"
#include "schedule/schedule.h"
#include "trace/results.h"

namespace fb {

// Some rows of a component.
struct RowRange {
  const Component* component;
  size_t first, end;
};

// The rows of a wave that follow one plan.
struct PlanBatch {
  std::vector<RowRange> ranges;
  size_t rows = 0, scratch_bytes = 0;
};

// The rows of a wave whose first matrix has one shape are a unit. Rows without a batched op are of unit 0.
inline Word unit_of(const Trace& trace, const Scratch& scratch, const Component& component) {
  if (!scratch.sorted_by) return 0;
  const DimVector& sizes = trace.views[component.views[*scratch.sorted_by]].layout->sizes;
  return std::accumulate(sizes.begin(), sizes.end(), Word(1), mixed) | 1;
}

// The Binder of launch/executable.h. It also serves as the frame of the current row.
class TraceBinder {
 public:
  TraceBinder(Trace& trace, const Schedule& schedule, const std::vector<PlanBatch>& wave,
              std::vector<const Step*>& counted)
      : trace_(trace), schedule_(schedule), wave_(wave), counted_(counted), slabs_(wave.size()) {}

  size_t rows(const Task& task) const { return wave_[task.plan].rows; }

  template <class Visit>
  void for_each_row(const Task& task, Visit visit) {
    own_slabs_ = slabs_[task.plan].data(), member_ = 0;
    for (const auto& [component, first, end] : wave_[task.plan].ranges) {
      component_ = component;
      for (row_ = first; row_ < end; ++row_, ++member_) visit(*this);
      calls_ += task.ops.size() * (end - first);
      for (size_t at = 0; trace_.accumulation_steps >= policy::kMinAccumulation && at < task.ops.size(); ++at) {
        calls_ += trace_.calls_in(trace_.ops[component->ops[task.ops[at]]]) - component->rows;
      }
    }
  }

  // Allocates the results, and checks that the temporaries would fit, so that no shortage strikes between two kernels.
  void reserve(size_t for_copies) {
    for (const Step& step : schedule_.executable.steps()) {
      for (const Task& task : step.tasks) {
        for (const RowRange& range : wave_[task.plan].ranges) {
          for (const Task::Operand& operand : task.operands) {
            if (operand.stored && operand.first != Task::kNoView && operand.scratch == Task::kNoView) {
              give(trace_.buffer_of(range.component->views[operand.first]));
            }
          }
        }
      }
    }
    std::vector<c10::DataPtr> room;
    size_t workspace = 0;  // Calls run one after another, so the largest one's is enough.
    for (size_t plan = 0; plan < wave_.size(); ++plan) {
      if (wave_[plan].scratch_bytes)
        room.push_back(allocate(wave_[plan].scratch_bytes + std::exchange(for_copies, 0),
                                buffer_in(plan, wave_[plan].ranges[0], 0).device));
      if (const OpaqueCall* call = hungriest_call(plan); call && call->workspace > workspace)
        room.push_back(allocate(call->workspace - std::exchange(workspace, call->workspace), call->device));
    }
  }

  // Gives the plan's call with the largest workspace in this wave, if the plan has batches.
  const OpaqueCall* hungriest_call(size_t plan) const {
    if (!schedule_.scratch[plan].sorted_by) return nullptr;
    const OpaqueCall* found = nullptr;
    for (const RowRange& range : wave_[plan].ranges) {
      for (int at : range.component->ops) {
        const Op& op = trace_.ops[at];
        if (op.is_opaque() && (!found || trace_.call_of(op).workspace > found->workspace)) found = &trace_.call_of(op);
      }
    }
    return found;
  }

  // Gives back the results' memory. False if it is too late for that.
  bool undo() {
    if (has_launched_) return false;
    for (Buffer* buffer : given_) take_memory(trace_, *buffer);
    return true;
  }

  void begin(const Step& step) {
    for (const Task& task : step.tasks) {
      for (const Task::Operand& operand : task.operands) {
        if (operand.scratch != Task::kNoView && rows(task)) make_slab(task.plan, operand.scratch);
      }
    }
  }

  void launch(const Step& step, const Batch& batch) {
    has_launched_ = true;
    const bool continues = std::ranges::count(counted_, &step);
    if (!continues) counted_.push_back(&step);
    batch.launch(std::exchange(calls_, 0), continues);
    free_slabs(step);
  }

  // An opaque op allocates its own results. The wave takes over that memory.
  void call(const Step& step) {
    struct Origin {
      const Task* task;
      const Op* op;
      size_t row, member;
    };
    std::vector<CallRow> calls;
    std::vector<Origin> origins;
    size_t count = 0;
    for (const Task& task : step.tasks)
      count += rows(task), slabs_[task.plan].resize(schedule_.scratch[task.plan].views.size());
    calls.reserve(count), origins.reserve(count);
    for (const Task& task : step.tasks) {
      for_each_row(task, [&](auto&) {
        const Op& op = trace_.ops[component_->ops[task.ops[0]]];
        calls.push_back(bind_call(task, op));
        origins.push_back({&task, &op, row_, member_});
      });
    }
    calls_ = 0, has_launched_ = true;
    run_calls(calls, step.label, [&](const CallRow& call, size_t result, const c10::Storage& storage, char* base) {
      const auto [task, op, row, member] = origins[&call - calls.data()];
      const c10::ArrayRef<int> outputs = trace_.outputs(*op);
      const int slot = (task->operands.end() - outputs.size())[result].scratch;
      if (slot == Task::kNoView) return adopt_storage(trace_, trace_.buffer_of(outputs[result]), row, storage);
      Slab& slab = slabs_[task->plan][slot];
      slab.rows.resize(rows(*task));
      slab.rows[member] = base;
      slab.allocations.resize(rows(*task));
      slab.allocations[member] = storage.data();
      if (slab.adopted.empty() || !same_storage(slab.adopted.back(), storage)) slab.adopted.push_back(storage);
    });
    free_slabs(step);
  }

  C10_ALWAYS_INLINE BoundTensor bind(const Task::Operand& binding, const Kernel::Operand&) {
    const int at = component_->views[binding.first];
    if (binding.scratch == Task::kNoView) return bind_at(at, binding.stored);
    const Slab& slab = own_slabs_[binding.scratch];
    const View& view = trace_.views[at];
    const Layout& layout = trace_.layout_at(view, row_);
    return {slab.rows[member_] + view.begin, layout, layout.canonical};
  }

  Strided geometry(int view) const { return trace_.layout_at(trace_.views[component_->views[view]], row_); }

  void addresses(c10::ArrayRef<int> views, const Kernel::Operand&, std::vector<Word>& items) {
    for (int item : trace_.list(~component_->views[views[0]])) {
      items.push_back(reinterpret_cast<Word>(bind_at(item, false).data));
    }
  }

  C10_ALWAYS_INLINE Word number(const Task::NumberRef& ref) const {
    return trace_.number(trace_.ops[component_->ops[ref.op]], ref.position, row_).word(ref.part);
  }

  static constexpr size_t kAlignment = 64;

 private:
  // One temporary, for all rows of a batch.
  struct Slab {
    c10::DataPtr memory;
    std::vector<c10::Storage> adopted;
    std::vector<char*> rows;
    std::vector<const void*> allocations;  // of each row, if the memory is adopted

    const void* allocation_of(size_t row) const { return allocations.empty() ? memory.get() : allocations[row]; }
  };

  void free_slabs(const Step& step) {
    for (const Task& task : step.tasks) {
      for (size_t at = 0; rows(task) && at < task.frees.size(); ++at) slabs_[task.plan][task.frees[at]] = {};
    }
  }

  // The task binds what the op reads, unless that is very much, and then what it writes.
  CallRow bind_call(const Task& task, const Op& op) {
    CallRow call{&trace_.call_of(op), trace_.numbers.data() + op.operands[Op::kFloats], {}, 0, op.site};
    for (int view : trace_.list(op.operands[Op::kReads])) {
      const size_t at = call.operands.size();
      const int slot = op.takes_list() ? Task::kNoView : task.operands[at].scratch;
      const void* const address = slot == Task::kNoView ? bind_at(view, call.call->operands[at].is_written).data
                                                        : own_slabs_[slot].rows[member_] + trace_.views[view].begin;
      call.operands.push_back(static_cast<char*>(const_cast<void*>(address)));
      call.allocations.push_back(slot == Task::kNoView ? trace_.cell(trace_.views[view], row_).storage.data()
                                                       : own_slabs_[slot].allocation_of(member_));
    }
    const size_t results = trace_.outputs(op).size();
    for (size_t at = 0; at < results; ++at)
      call.lasting |= uint32_t((task.operands.end() - results)[at].scratch == Task::kNoView)
                      << std::min<size_t>(at, 31);
    // When memory is short a wave is split between its units. That must not change a GPU's batches, and so its bits.
    if (has_streams(call.call->device)) call.unit = unit_of(trace_, schedule_.scratch[task.plan], *component_);
    return call;
  }

  Buffer& buffer_in(int plan, const RowRange& range, int slot) const {
    return trace_.buffer_of(range.component->views[schedule_.scratch[plan].views[slot]]);
  }

  // Rows of one size follow each other with no gap, so that their matrices are a batch as they lie. But PyTorch's bits
  // may depend on alignment, so a row that it gets by itself is aligned.
  void make_slab(int plan, int slot) {
    slabs_[plan].resize(schedule_.scratch[plan].views.size());
    Slab& slab = slabs_[plan][slot];
    if (!slab.rows.empty()) return;
    const int reader = schedule_.scratch[plan].readers[slot];
    std::vector<size_t> offsets;
    offsets.reserve(wave_[plan].rows);
    size_t total = 0, last = 0;
    for (const RowRange& range : wave_[plan].ranges) {
      const Buffer& buffer = buffer_in(plan, range, slot);
      const bool aligns = reader != kNone && trace_.call_of(trace_.ops[range.component->ops[reader]]).why_alone();
      for (size_t row = range.first; row < range.end; ++row) {
        const size_t bytes = trace_.row_bytes(buffer, row);
        if (std::exchange(last, bytes) != bytes || aligns) total = (total + kAlignment - 1) / kAlignment * kAlignment;
        offsets.push_back(std::exchange(total, total + bytes));
      }
    }
    slab.memory = allocate(total, buffer_in(plan, wave_[plan].ranges[0], slot).device);
    slab.rows.reserve(offsets.size());
    for (size_t offset : offsets) slab.rows.push_back(static_cast<char*>(slab.memory.get()) + offset);
  }

  void give(Buffer& buffer) {
    if (!buffer.unallocated) return;
    given_.push_back(&buffer);
    give_memory(trace_, buffer);
  }

  C10_ALWAYS_INLINE BoundTensor bind_at(int at, bool stored) {
    const View& view = trace_.views[at];
    if (Buffer& buffer = trace_.buffers[view.buffer]; buffer.unallocated) give(buffer);
    trace_.prefetch(view, row_ + 8);
    const Cell cell = trace_.cell(view, row_);
    const void* const base = stored ? cell.storage.mutable_data() : cell.storage.data();
    return {static_cast<const char*>(base) + cell.begin, cell.layout, cell.layout.canonical};
  }

  Trace& trace_;
  const Schedule& schedule_;
  const std::vector<PlanBatch>& wave_;
  std::vector<const Step*>& counted_;
  std::vector<std::vector<Slab>> slabs_;  // by plan and slot
  std::vector<Buffer*> given_;
  bool has_launched_ = false;
  const Slab* own_slabs_ = nullptr;
  const Component* component_ = nullptr;
  size_t row_ = 0, member_ = 0;
  int64_t calls_ = 0;  // that the next launch stands for
};

}  // namespace fb
