// A record says all that one run of the user's code did to the representatives, in a form that can be run for all rows.
// It is written while `Recording::of` runs, by the recorder and then with the results of the passes, and never after.
#pragma once

#include "speculate/ir/collective_plan.h"
#include "speculate/ir/instructions.h"
#include "speculate/ir/outcome.h"

namespace fb {

// The traces of one speculation. They are used again by later ones, which saves their allocations and their layouts.
struct Workspace {
  // Needs the GIL, as does the release of what it gives.
  static std::shared_ptr<Workspace> take();

  Layouts layouts;
  Layouts stand_ins;  // The executor keeps these apart, since a real shape may look like one of them.
  Trace recorded{layouts, /*is_speculative=*/true};
  Trace running{layouts,
                /*is_speculative=*/true};  // A flush uses up its trace, so the executor copies ops to this one.
};

// Bytes of memory that was there before the speculation, and that the step has used.
struct SharedUse {
  c10::Storage storage;
  ByteRange bytes;
  bool is_written = false;
};

// Two hashes of all that was done to a cohort, in terms that are the same for every row of its class.
struct Fingerprint {
  Word exact = 0;
  // This one leaves out sizes, and of numbers all but whether they are 0 or 1. It is a hash of the set of neighbouring
  // pairs of ops or edits, so that it stays the same while a deque in the state grows.
  Word coarse = 0;
};

struct Record {
  Record(const Rows& rows, bool is_audit) : rows(rows), is_audit(is_audit) {}

  // Gives kNone for memory that is not the speculation's.
  int find(const c10::Storage& storage) const {
    const auto found = index.find(storage.unsafeGetStorageImpl());
    return found == index.end() ? kNone : found->second;
  }
  int value_at(int view) const { return find(trace.buffer_of(view).storage); }

  // How many rows the owner stands for. What is uniform has no column, and a width of 0.
  size_t width(Owner owner) const { return owner.is_cohort() ? cohorts[owner.cohort()].rows.size() : 0; }
  size_t bytes_of(const Value& value, int row) const {
    return value.is_ragged ? rows.sizes_of(row).real(value.storage.nbytes()) : value.storage.nbytes();
  }
  // For an op that has one.
  const GroupNumber& group_number_of(const Op& op) const {
    return group_numbers[trace.number(op, op.listed, 0).integer];
  }
  // How many references to the value's storage there are outside this record.
  size_t other_holders(const Value& value) const {
    return value.storage.use_count() - 1 - (trace.find_buffer(value.storage) != kNone);
  }

  template <class... Kinds>
  bool has() const {
    return std::ranges::any_of(instructions, [](const Instruction& x) { return (x.as<Kinds>() || ...); });
  }
  bool has_uniform_ops() const { return std::ranges::count(instructions, Owner::uniform(), &Instruction::owner); }

  // The cohorts' instructions of one kind, in order.
  template <class Kind>
  std::vector<Event> events() const {
    std::vector<Event> found;
    for (size_t at = 0; at < instructions.size(); ++at) {
      const Instruction& own = instructions[at];
      if (own.as<Kind>() && own.owner.is_cohort()) found.push_back({own.owner.cohort(), int(at)});
    }
    return found;
  }

  // Visits (value, is_written) for what an instruction reads, and then for what it writes.
  template <class Visit>
  void for_each_use(const Instruction& instruction, Visit visit) const {
    if (instruction.op != kNone) {
      const auto see = [&](int view, bool is_written) {
        if (const int value = value_at(view); value != kNone) visit(value, is_written);
      };
      trace.for_each_input(trace.ops[instruction.op], [&](int view) { see(view, false); });
      for (int view : trace.outputs(trace.ops[instruction.op])) see(view, true);
    } else if (const Gather* const gather = instruction.as<Gather>()) {
      for (const Event& term : gather->terms) visit(term.subject, false);
      visit(gather->result, true);
    } else if (const Solution* const solution = instruction.as<Solution>()) {
      for (int value : solution->values) visit(value, false);
    } else if (const Draw* const draw = instruction.as<Draw>()) {
      visit(draw->result, true);
    } else {
      visit(instruction.as<Guard>() ? instruction.as<Guard>()->value : instruction.as<Requirement>()->value, false);
    }
  }

  const Rows& rows;
  const bool is_audit;  // The record of an audit cannot be run: it has dropped its older ops, and has no outcomes.
  const std::shared_ptr<Workspace> workspace = Workspace::take();
  const Trace& trace = workspace->recorded;

  std::vector<Cohort> cohorts;
  std::vector<Value> values;
  ska::flat_hash_map<const c10::StorageImpl*, int> index;  // Of the values, by their storages.
  std::vector<Instruction> instructions;
  std::vector<GroupNumber> group_numbers;
  std::vector<Outcome> outcomes;  // By cohort.
  std::vector<SharedUse> shared_reads;
  std::vector<ProcessGroup> process_groups;  // In the order in which the plain run first uses them.
  std::map<Owner, Word> chain_digests;       // Of the whole tensors that have taken the place of DTensor's collectives.
  bool is_row_by_row = true;                 // All ops of one representative come before those of the next.

  // These are the results of passes.
  std::vector<int> rounds;  // Empty unless rows overlap. For each row, how many rounds of rows must run before it.
  std::optional<CollectivePlan> collective_plan;

  size_t written_bytes = 0;  // Of the tensors that a map writes or gives. Its batches may take as much.

  // These are for audits.
  std::vector<Fingerprint> fingerprints;  // One for each cohort, and a last one for the optimizer's counters.
  std::map<Word, Number> known_totals;    // The uniform numbers that Python was given, by their names.
  Word switches = 0;                      // A hash of which code ran, and of the flags and strings that it could read.
  bool rebinds_state = false;             // The step has rebound or reshaped a row's tensor other than its first.
};

// Gives a line for each cohort and each instruction. docs/architecture.md explains an example.
std::string to_text(const Record& record);

// Raises an error that names the first instruction which breaks a rule of the form.
void verify(const Record& record);

}  // namespace fb
