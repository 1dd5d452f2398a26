// Adds values and instructions to the record, and works out which cohort each belongs to.
#include "speculate/recorder/recorder.h"

#include "speculate/recorder/ragged.h"
#include "watch/frames.h"

namespace fb {
namespace {

constexpr size_t kMostAuditedOps = 1024;  // An audit holds no more than these at once.
constexpr size_t kUsualSize = 256;        // Few steps have more values or instructions.

}  // namespace

Recorder::Recorder(Record& record, Names& names, Counters& counters, GuardChecker& checker)
    : Speculation(record.workspace->recorded), record(record), names(names), counters_(counters), checker_(checker) {
  const size_t size =
      record.is_audit ? record.rows.all_nodes().size() : std::min(kUsualSize, 24 * record.cohorts.size());
  has_stand_in_sizes = record.rows.merges_shapes;
  record.values.reserve(size);
  record.instructions.reserve(std::min(size, kUsualSize));
  record.index.max_load_factor(record.is_audit ? 0.8f : 0.5f);
  record.index.reserve(size);
}

int Recorder::add(Value value) {
  const int index = free_.empty() ? record.values.size() : free_.back();
  free_.empty() ? void(record.values.emplace_back()) : free_.pop_back();
  record.index.emplace(value.storage.unsafeGetStorageImpl(), index);
  if (record.is_audit && (value.origin == Value::kMade || value.origin == Value::kStack)) recent_.push_back(index);
  const Owner owner = value.owner;
  set_owner(record.values[index] = std::move(value), owner);
  return index;
}

void Recorder::append(Instruction instruction) {
  const Owner owner = instruction.owner;
  record.instructions.push_back(std::move(instruction));
  set_owner(record.instructions.size() - 1, owner);
}

void Recorder::set_owner(Value& value, Owner owner) {
  value.owner = owner;
  if (owner.is_undecided()) undecided_[owner.undecided_number()].values.push_back(index_of(value));
}

void Recorder::set_owner(size_t instruction, Owner owner) {
  record.instructions[instruction].owner = owner;
  if (owner.is_undecided()) undecided_[owner.undecided_number()].instructions.push_back(instruction);
}

bool Recorder::join(Owner& owner, Owner other) {
  if (owner.is_none() || (owner.is_uniform() && !other.is_none())) owner = other;
  if (other.is_none() || other.is_uniform() || owner == other) return true;
  const auto [loser, winner] = std::pair<Owner, Owner>(std::minmax(owner, other));
  if (!loser.is_undecided()) return false;
  const Undecided moved = std::move(undecided_[loser.undecided_number()]);
  for (int value : moved.values) set_owner(record.values[value], winner);
  for (int instruction : moved.instructions) set_owner(instruction, winner);
  --undecided_count_;
  owner = winner;
  return true;
}

void Recorder::admit(c10::ArrayRef<Argument> args, c10::ArrayRef<const at::Tensor*> written) {
  if (record.is_audit && trace.ops.size() >= kMostAuditedOps && knows_all_owners()) drop_older_ops();
  Owner owner;
  const auto see = [&](const at::Tensor* tensor) {
    Value* value = find(*tensor);
    if (!value) return record.shared_reads.push_back({tensor->storage(), byte_range(*tensor)});
    value->is_used = true;
    if (value->origin == Value::kStack) fail(reasons::kJoinsRows);
    if (value->owner.is_uniform() && totals.close_if_open(index_of(*value))) value = find(*tensor);
    if (owner != value->owner && !join(owner, value->owner)) fail(reasons::kJoinsRows);
  };
  for (const Argument& arg : args) {
    if (arg.tensor) see(arg.tensor);
    std::ranges::for_each(arg.list, see);
  }
  const auto is_by_group = [](const Argument& arg) { return arg.by_group != kNone; };
  if ((owner.is_none() || owner.is_uniform()) && std::ranges::any_of(args, is_by_group))
    fail(reasons::kNeedsRealNumber);
  if (owner.is_none()) fail(reasons::kMixesList);
  for (const at::Tensor* destination : written) {
    Value* const value = find(*destination);
    if (!value || (!owner.is_uniform() && (value->origin == Value::kCounter || value->owner.is_uniform())))
      fail(reasons::kWritesShared);
    check_write(*value);
    if (!std::exchange(value->is_symbolic, true)) freeze(*value);
    ++value->writes;
    totals.forget(index_of(*value));
    if (value->owner != owner) set_owner(*value, owner);
  }
  admitted_ = owner;
}

// A tensor that all turns of a loop over merged groups can write could count those turns.
void Recorder::check_write(const Value& value) {
  if (loop_start && !value.owner.is_cohort() && (index_of(value) < loop_start || value.origin == Value::kCounter))
    fail(reasons::kTellsGroupsApart);
}

void Recorder::add_result(at::Tensor& result, bool is_ragged) {
  if (is_ragged)
    result = ProxyImpl::ragged_copy(*result.getIntrusivePtr(), result.getIntrusivePtr()->version_counter());
  const c10::Storage& storage = result.storage();
  release_placeholder(storage);
  if (admitted_.is_uniform()) {
    // A uniform value has no column, so it is computed in its own storage, and may outlive the speculation there.
    storage.set_data_ptr_noswap(allocate(storage.nbytes(), storage.device()));
  } else {
    hide_memory(storage);
  }
  add({.storage = storage, .origin = Value::kMade, .owner = admitted_, .is_symbolic = true, .is_ragged = is_ragged});
}

void Recorder::add_draw(Draw draw, const at::Tensor& values) {
  if (!record.process_groups.empty()) fail(reasons::kDrawsAndCommunicates);
  const Owner owner = running_row.is_none() ? Owner::undecided(undecided_.size()) : running_row;
  if (owner.is_undecided()) {
    undecided_.emplace_back();
    ++undecided_count_;
  }
  has_draws_ = true;
  hide_memory(values.storage());
  draw.result = add({values.storage(), Value::kMade, owner, /*is_symbolic=*/true});
  append({owner, kNone, std::move(draw)});
}

void Recorder::require(const at::Tensor& number, Range range) {
  const Value& value = *find(number);
  append({value.owner, kNone, Requirement{index_of(value), number.scalar_type(), range}});
}

// The guess is the way that the cohort's rows went last time.
bool Recorder::add_guard(const at::Tensor& truth) {
  const Value& value = *find(truth);
  guard_counts_.resize(record.cohorts.size());
  const std::string& path = record.cohorts[value.owner.cohort()].kind->path;
  const size_t at = guard_counts_[value.owner.cohort()]++;
  const bool assumed = at < path.size() && path[at];
  append({value.owner, kNone, Guard{index_of(value), assumed}});
  return assumed;
}

Number Recorder::evaluate(const at::Tensor& total) {
  Word name = 0;
  if (total.defined()) {
    if (!knows_all_owners()) fail(reasons::kDrawsForNoRow);
    fingerprinter.add_instructions();
    name = names.identify(total.storage());
    if (const auto known = record.known_totals.find(name); known != record.known_totals.end()) return known->second;
    // An audit is given the totals of the step that it checks. Any other is one that the step did not read.
    if (record.is_audit) fail(reasons::kReadsPartialTotal);
  }
  const py::gil_scoped_acquire gil;
  try {
    // Planning runs Python of its own, and the ops must not be recorded again.
    const Suspension suspension;
    const Number number = checker_.check(total);
    if (total.defined()) record.known_totals[name] = number;
    return number;
  } catch (const Refusal& why) {
    fail(why.reason);
  }
}

void Recorder::freeze(const Value& value) {
  const c10::Storage copy = trace.freeze(value.storage);
  if (copy && !copy.device().is_cpu())
    names.frozen[copy.unsafeGetStorageImpl()] = {copy, names[index_of(value)].history};
}

void Recorder::touch(const at::Tensor& tensor, bool write) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
  if (!is_ordinary(tensor)) fail(reasons::kUsesOddTensor);
  Value* const value = find(tensor);
  if (!value && write) fail(reasons::kWritesShared);
  if (!value) return record.shared_reads.push_back({tensor.storage(), byte_range(tensor)});
  if (value->is_symbolic || value->origin == Value::kStack) fail(reasons::kReadsToHost);
  value->is_used = true;
  if (!write) return;
  check_write(*value);
  ++value->writes;
  freeze(*value);
  if (!std::exchange(value->is_changed, true) && value->origin == Value::kCounter) counters_.save(value->storage);
}

void Recorder::allow_rebinding(const at::Tensor& tensor) {
  const Value* const value = find(tensor);
  if (!value || value->origin == Value::kCounter || value->is_borrowed) fail(reasons::kWritesShared);
  check_write(*value);
  record.rebinds_state |= value->origin == Value::kRow && value->node > 0;
}

void Recorder::finish_ops() {
  if (record.rows.is_audited()) fingerprinter.add_instructions();
  for (const Instruction& instruction : record.instructions) {
    if (instruction.op != kNone)
      record.is_row_by_row &= std::exchange(finished_owner_, instruction.owner) <= instruction.owner;
  }
}

// An audit records every row, so it keeps only the fingerprints of its older ops, and lets go of the values that
// nothing holds. A value that has survived this twice is likely to be new optimizer state, and is not looked at again.
void Recorder::drop_older_ops() {
  finish_ops();
  std::erase_if(record.instructions, [](const Instruction& x) { return !x.as<Draw>() && !x.as<Gather>(); });
  fingerprinter.skip_to_end();
  trace.drop();
  record.shared_reads.clear();
  names.frozen.clear();
  std::vector<int> survivors;
  for (size_t at = 0; at < recent_.size(); ++at) {
    const int index = recent_[at];
    Value& value = record.values[index];
    if (value.storage.unique()) {
      record.index.erase(value.storage.unsafeGetStorageImpl());
      value = {{}, Value::kMade};
      names[index] = {};
      totals.forget(index);
      free_.push_back(index);
    } else if (at >= older_) {
      survivors.push_back(index);
    }
  }
  recent_ = std::move(survivors);
  older_ = recent_.size();
}

}  // namespace fb
