// Chooses the pending ops that must run before something else may touch memory.
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "speculate/speculation.h"

namespace fb {

// A set of pending ops that is closed under "must run first".
class Trace::Selection {
 public:
  explicit Selection(Trace& trace) : trace_(trace) {}

  void add(int op) {
    // Marked by hiding it, which also keeps the walks below short.
    if (std::exchange(trace_.ops[op].pending, false)) ops_.push_back(op);
  }

  void add_conflicts(int index, int64_t begin, int64_t end, bool for_write, int before) {
    // A result has no memory until its op has run, and a column runs whole.
    const Buffer& buffer = trace_.buffers[index];
    if (!for_write && buffer.write_count == 0) return;
    if (buffer.unborn || buffer.column != kNone) begin = -1, end = INT64_MAX;
    trace_.for_each_region(index, begin, end, [&](int region) {
      add_uses(trace_.regions[region].writes, begin, end, before);
      if (for_write) add_uses(trace_.regions[region].reads, begin, end, before);
    });
  }

  void run() {
    if (ops_.empty()) return;
    for (size_t i = 0; i < ops_.size(); ++i) {
      const int index = ops_[i];
      const auto before = [&](int at, bool write) {
        const Place& place = trace_.places[at];
        add_conflicts(place.buffer, place.begin, place.end, write, index);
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
  if (trial) trial->fail("it divides integers by a tensor, whose values must be checked");
  if (pending_ == 0) return;
  Selection selection(*this);
  if (const int found = find_buffer(storage); found != kNone) {
    selection.add_conflicts(found, begin, end, for_write, ops.size());
  } else if (!storage.resizable() && storage.device_type() != c10::kMeta) {
    select_by_address(selection, storage, begin, std::min<int64_t>(end, storage.nbytes()), for_write);
  }
  selection.run();
}

// It may be a second storage on the same memory, as from DLPack.
void Trace::select_by_address(Selection& selection, const c10::Storage& storage, int64_t begin, int64_t end,
                              bool for_write) {
  const auto address = [](const c10::Storage& of) { return reinterpret_cast<int64_t>(of.data()); };
  for (; addressed_ < buffers.size(); ++addressed_) {
    if (buffers[addressed_].unborn) continue;
    for_each_storage(buffers[addressed_], [&](const c10::Storage& held) {
      const int64_t from = address(held), to = from + held.nbytes();
      // What overlaps it has been freed since.
      auto old = by_address_.upper_bound(from);
      while (old != by_address_.end() && old->second.first < to) old = by_address_.erase(old);
      if (from < to) by_address_[to] = {from, addressed_};
    });
  }
  begin += address(storage), end += address(storage);
  for (auto at = by_address_.upper_bound(begin); at != by_address_.end() && at->second.first < end; ++at) {
    const auto [from, buffer] = at->second;
    if (buffers[buffer].uses > 0) selection.add_conflicts(buffer, begin - from, end - from, for_write, ops.size());
  }
}

void Trace::settle_thread() {
  is_closing = true;
  const auto reset = c10::make_scope_exit([&] { is_closing = false; });
  const auto foreign = [](const Op& op) { return op.pending && op.thread != TraceLock::thread(); };
  if (std::none_of(ops.begin(), ops.end(), foreign)) return settle_all();
  Selection selection(*this);
  for (size_t op = 0; op < ops.size(); ++op) {
    if (!foreign(ops[op])) selection.add(op);
  }
  selection.run();
}

void Trace::settle_all() {
  if (trial) trial->fail("it needs all earlier work to have run");
  std::vector<int> selected;
  selected.reserve(pending_);
  for (size_t op = 0; op < ops.size(); ++op) {
    if (ops[op].pending) selected.push_back(op);
  }
  run(selected);
}

void Trace::run(std::vector<int>& selected) {
  if (selected.empty()) return;
  const auto tidy = c10::make_scope_exit([&] {
    if (pending_ == 0) clear();
  });
  flush(*this, selected);
}

}  // namespace fb
