// Finds out which rows may run side by side: those of which none writes what another uses. Rows that overlap, such as
// tied parameters, run in rounds, in the order of the plain loop.
#include "launch/executable.h"
#include "speculate/passes/passes.h"

namespace fb {
namespace {

// This set never grows and never erases, which makes it several times as fast as a general one.
class PointerSet {
 public:
  explicit PointerSet(size_t most) : slots_(std::bit_ceil(3 * most + 2)), shift_(std::countl_zero(slots_.size()) + 1) {}

  bool insert(const void* pointer) { return std::exchange(slot(pointer), pointer) == nullptr; }
  bool contains(const void* pointer) { return slot(pointer) != nullptr; }

 private:
  const void*& slot(const void* pointer) {
    size_t at = word_of(pointer) * 0x9e3779b97f4a7c15u >> shift_;
    while (slots_[at] && slots_[at] != pointer) at = (at + 1) & (slots_.size() - 1);
    return slots_[at];
  }

  std::vector<const void*> slots_;
  int shift_;
};

// How the step uses one node, or the memory that the node anchors, in all rows of a cohort.
struct NodeUse {
  const Cohort* cohort;
  int node;
  bool written;
  const Value* value = nullptr;
  bool steers = false;  // The row's Python may have seen what it holds, or has rebound it.
};

template <class Visit>
bool all_rows(const Rows& rows, const NodeUse& use, Visit visit) {
  return std::ranges::all_of(use.cohort->rows, [&](int row) { return visit(rows.nodes(row)[use.node]); });
}

// Gives the identities of the written nodes. It gives nothing if one of those is used a second time, in any row.
template <class Identify>
std::optional<PointerSet> distinct_writes(const Rows& rows, const std::vector<NodeUse>& uses, Identify identify) {
  size_t count = 0;
  for (const NodeUse& use : uses) count += use.written * use.cohort->rows.size();
  PointerSet written(count);
  for (bool writes : {true, false}) {
    const auto is_apart = [&](const Node& node) {
      return writes ? written.insert(identify(node)) : !written.contains(identify(node));
    };
    for (const NodeUse& use : uses) {
      if (count > 0 && use.written == writes && !all_rows(rows, use, is_apart)) return std::nullopt;
    }
  }
  return written;
}

bool edits_are_apart(const Record& record, const Watcher& watcher) {
  if (std::ranges::all_of(record.outcomes, [](const Outcome& outcome) { return outcome.edits.empty(); })) return true;
  std::vector<NodeUse> uses;
  for (size_t cohort = 0; cohort < record.cohorts.size(); ++cohort) {
    const size_t first = uses.size();
    for (size_t node = 0; node < record.cohorts[cohort].kind->nodes.size(); ++node) {
      uses.push_back({&record.cohorts[cohort], int(node), false});
    }
    for (const Edit& edit : record.outcomes[cohort].edits) uses[first + edit.node].written = true;
  }
  const auto is_private = [&](const Node& node) { return !watcher.has_reached(node.object.ptr()); };
  return distinct_writes(record.rows, uses, [](const Node& node) { return node.object.ptr(); }) &&
         std::ranges::all_of(
             uses, [&](const NodeUse& use) { return !use.written || all_rows(record.rows, use, is_private); });
}

// A parameter that is listed twice would find the state that its first turn has made.
bool new_states_are_apart(const Record& record) {
  const auto makes_state = [](const Outcome& outcome) { return outcome.result.object.ptr() != Py_None; };
  if (!record.rows.of_optimizer || std::ranges::none_of(record.outcomes, makes_state)) return true;
  std::vector<NodeUse> uses;
  for (size_t at = 0; at < record.cohorts.size(); ++at)
    uses.push_back({&record.cohorts[at], 0, makes_state(record.outcomes[at])});
  return distinct_writes(record.rows, uses, [](const Node& node) { return node.object.ptr(); }).has_value();
}

std::vector<NodeUse> uses_of_tensors(const Record& record) {
  const Trace& trace = record.trace;
  std::vector<size_t> widest(trace.buffers.size());
  for (const View& view : trace.views)
    widest[view.buffer] = std::max(widest[view.buffer], c10::elementSize(view.dtype));
  std::vector<NodeUse> uses;
  for (const Value& value : record.values) {
    if (value.origin != Value::kRow) continue;
    const int buffer = trace.find_buffer(value.storage);
    // `.data =` and `.grad =` count as writes, since code that reaches the tensor by another way would see them.
    const auto rebinds = [](const Edit& edit) { return edit.kind >= Edit::kGrad; };
    const bool is_rebound = std::ranges::any_of(record.outcomes[value.owner.cohort()].edits, rebinds);
    const bool written = value.is_changed || is_rebound || (buffer != kNone && trace.buffers[buffer].write_count > 0);
    const NodeUse& use = uses.emplace_back(
        NodeUse{&record.cohorts[value.owner.cohort()], value.node, written, &value, is_rebound || value.has_contents});
    size_t width = buffer == kNone ? 0 : widest[buffer];
    for (const TensorRecipe& recipe : record.outcomes[value.owner.cohort()].tensors) {
      if (&record.values[recipe.value] == &value) width = std::max(width, c10::elementSize(recipe.dtype));
    }
    if (width <= THPVariable_Unpack(record.rows.nodes(use.cohort->rows[0])[use.node].object.ptr()).itemsize()) continue;
    // The step views the tensor as a wider dtype, which is an error in a row that is not aligned for that dtype.
    const auto aligned = [&](const Node& node) { return (node.begin - value.lead) % width == 0; };
    if (!all_rows(record.rows, use, aligned)) throw Refusal{reasons::kMisalignedRow};
  }
  return uses;
}

// Who uses an extent of memory. The extent's `cluster` is an index into a list of these.
struct User {
  int row;  // It is kNone for memory that belongs to no row.
  bool steers;
};

// Gives each row the first round after those of the earlier rows that it conflicts with. The extents come sorted, and
// those that overlap, directly or through others, count as one place.
std::vector<int> order_by_overlap(const Record& record, const std::vector<Extent>& extents,
                                  const std::vector<User>& users) {
  struct Visit {
    int row, place;
    bool writes;
    auto operator<=>(const Visit&) const = default;
  };
  std::vector<Visit> visits;
  int places = 0;
  for (auto first = extents.begin(), end = first; first != extents.end(); first = end) {
    Word reach = first->end;
    for (++end; end != extents.end() && end->begin < reach; ++end) reach = std::max(reach, end->end);
    if (end - first == 1 || std::none_of(first, end, [](const Extent& x) { return x.written; })) continue;
    for (auto at = first; at != end; ++at) {
      if (users[at->cluster].steers) throw Refusal{reasons::kRowsOverlap};
      visits.push_back({users[at->cluster].row, places, at->written});
    }
    ++places;
  }
  std::ranges::sort(visits);
  std::vector<int> rounds(record.rows.size()), after_writes(places), after_all(places);
  for (auto first = visits.begin(), end = first; first != visits.end(); first = end) {
    int& round = rounds[first->row];
    for (; end != visits.end() && end->row == first->row; ++end) {
      if (end != first && end->place == end[-1].place) throw Refusal{reasons::kRowsOverlap};
      round = std::max(round, (end->writes ? after_all : after_writes)[end->place]);
    }
    for (auto at = first; at != end; ++at) {
      after_all[at->place] = std::max(after_all[at->place], round + 1);
      if (at->writes) after_writes[at->place] = round + 1;
    }
  }
  // A step that is not audited has one representative of each class, which may be too few to show the order of its ops.
  const bool is_row_by_row = !record.rows.of_optimizer || (record.rows.is_audited() && record.is_row_by_row);
  if (!is_row_by_row || size_t(std::ranges::max(rounds) + 1) * policy::kMinRowsPerRound > rounds.size())
    throw Refusal{reasons::kRowsOverlap};
  return rounds;
}

std::vector<int> rounds_by_memory(const Record& record, const Watcher& watcher) {
  const std::vector<NodeUse> uses = uses_of_tensors(record);
  std::vector<SharedUse> shared = record.shared_reads;
  bool writes_a_counter = false;
  for (const Value& value : record.values) {
    if (value.origin != Value::kCounter || !value.is_used) continue;
    shared.push_back({value.storage, {0, int64_t(value.storage.nbytes())}, value.is_changed || value.is_symbolic});
    writes_a_counter |= shared.back().is_written;
  }
  const auto storage_of_node = [](const Node& node) { return node.storage.unsafeGetStorageImpl(); };
  if (auto written = record.rows.has_foreign_memory || writes_a_counter
                         ? std::nullopt
                         : distinct_writes(record.rows, uses, storage_of_node)) {
    const auto is_clear = [&](const SharedUse& read) {
      return read.storage.resizable() && !written->contains(read.storage.unsafeGetStorageImpl());
    };
    if (std::ranges::all_of(shared, is_clear)) return {};
  }
  std::vector<Extent> extents;
  for (const auto& [begin, end] : watcher.arrays) extents.push_back({begin, end, 0, false});
  for (const SharedUse& read : shared) {
    extents.push_back({word_of(read.storage.data()) + read.bytes.begin, word_of(read.storage.data()) + read.bytes.end,
                       0, read.is_written});
  }
  std::vector<User> users{{kNone, true}};
  for (const NodeUse& use : uses) {
    for (int row : use.value->storage.nbytes() ? use.cohort->rows : std::vector<int>()) {
      const Node& node = record.rows.nodes(row)[use.node];
      const Word begin = word_of(node.storage.data()) + node.begin - use.value->lead;
      extents.push_back({begin, begin + record.bytes_of(*use.value, row), int(users.size()), use.written});
      users.push_back({row, use.steers});
    }
  }
  return are_apart(extents) ? std::vector<int>() : order_by_overlap(record, extents, users);
}

// True if the step can reach a row's object by another way too. An object is hashed by its address, so a table that
// holds the real one would not find the proxy.
bool reaches_an_object(const Record& record, const Watcher& watcher) {
  return record.rows.has_objects && std::ranges::any_of(record.rows.classes, [&](const RowClass& kind) {
           for (size_t node = 0; node < kind.nodes.size(); ++node) {
             const auto is_reached = [&](int row) {
               return watcher.has_reached(record.rows.nodes(row)[node].object.ptr());
             };
             if (kind.nodes[node].container == Container::Object && std::ranges::any_of(kind.rows, is_reached))
               return true;
           }
           return false;
         });
}

}  // namespace

std::vector<int> find_rounds(const Record& record, const Watcher& watcher, bool compares_identity) {
  const auto is_reached = [&](const Node& node) { return watcher.has_reached(node.object.ptr()); };
  if (compares_identity ? std::ranges::any_of(record.rows.all_nodes(), is_reached)
                        : reaches_an_object(record, watcher)) {
    throw Refusal{reasons::kComparesIdentity};
  }
  if (!edits_are_apart(record, watcher) || !new_states_are_apart(record)) throw Refusal{reasons::kEditsOverlap};
  return rounds_by_memory(record, watcher);
}

}  // namespace fb
