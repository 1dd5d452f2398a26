// Chooses the pending ops that must run before something else may touch memory.

#include "trace/speculation.h"

namespace fb {

// A set of pending ops that is closed under "must run first".
class Trace::Selection {
 public:
  explicit Selection(Trace& trace) : trace_(trace) {}

  void add(int op) {
    // A selected op is marked as not pending for now, so the walks below skip it.
    if (std::exchange(trace_.ops[op].pending, false)) ops_.push_back(op);
  }

  void add_conflicts(int index, ByteRange bytes, bool for_write, int before) {
    // A result has no memory until its op has run, and a column runs whole.
    const Buffer& buffer = trace_.buffers[index];
    if (!for_write && buffer.write_count == 0) return;
    if (buffer.unallocated || buffer.column != kNone) bytes = kWholeStorage;
    trace_.for_each_region(index, bytes, [&](int region) {
      add_uses(trace_.regions[region].writes, bytes, before);
      if (for_write) add_uses(trace_.regions[region].reads, bytes, before);
    });
  }

  void run() {
    if (ops_.empty()) return;
    for (size_t i = 0; i < ops_.size(); ++i) {
      const int index = ops_[i];
      const auto before = [&](int at, bool write) {
        const View& view = trace_.views[at];
        add_conflicts(view.buffer, view.bytes(), write, index);
      };
      trace_.for_each_input(trace_.ops[index], [&](int view) { before(view, false); });
      for (int view : trace_.outputs(trace_.ops[index])) before(view, true);
      add_later_iterations(index);
    }
    for (int op : ops_) trace_.ops[op].pending = true;
    std::ranges::sort(ops_);
    trace_.run(ops_);
  }

 private:
  // Iterations that were recorded ahead will soon be wanted too, and together they fuse.
  void add_later_iterations(int index) {
    const Op& op = trace_.ops[index];
    for (int* link = &trace_.newest_with_hash(op.structural_hash); *link > index;) {
      Op& other = trace_.ops[*link];
      if (other.structural_hash == op.structural_hash && other.thread == op.thread) add(*link);
      link = other.pending ? &other.previous_alike : &(*link = other.previous_alike);
    }
  }

  void add_uses(int& newest, ByteRange bytes, int before) {
    for (int* link = &newest; *link != kNone;) {
      Use& use = trace_.uses_[*link];
      if (use.op < before && trace_.views[use.view].bytes().overlaps(bytes)) add(use.op);
      link = trace_.ops[use.op].pending ? &use.next : &(*link = use.next);
    }
  }

  Trace& trace_;
  std::vector<int> ops_;
};

void Trace::flush_dependencies(const c10::Storage& storage, ByteRange bytes, bool for_write) {
  if (speculation) speculation->fail(reasons::kUncheckedDivisor);
  if (pending_ == 0) return;
  Selection selection(*this);
  const auto select = [&](int buffer, ByteRange own) { selection.add_conflicts(buffer, own, for_write, ops.size()); };
  if (const int found = find_buffer(storage); found != kNone) {
    select(found, bytes);
  } else if (!storage.resizable() && storage.device_type() != c10::kMeta) {
    for_each_buffer_under(storage, bytes, select);
  }
  selection.run();
}

void Trace::flush_thread() {
  const auto foreign = [](const Op& op) { return op.pending && op.thread != TraceLock::thread(); };
  if (std::ranges::none_of(ops, foreign)) return flush_all();
  Selection selection(*this);
  for (size_t op = 0; op < ops.size(); ++op) {
    if (!foreign(ops[op])) selection.add(op);
  }
  selection.run();
}

void Trace::flush_all() {
  if (speculation) speculation->fail(reasons::kNeedsFlush);
  forget_fresh_storages();
  std::vector<int> selected;
  selected.reserve(pending_);
  for (size_t op = 0; op < ops.size(); ++op) {
    if (ops[op].pending) selected.push_back(op);
  }
  run(selected);
}

// No line of the user's is to blame.
void Trace::flush_at_a_limit() {
  const ScopedCause cause(kEndOfBlock);
  flush_all();
}

void Trace::run(std::vector<int>& selected) {
  if (selected.empty()) return;
  const auto tidy = c10::make_scope_exit([&] {
    if (pending_ == 0) clear();
  });
  runner(*this, selected);
}

}  // namespace fb
