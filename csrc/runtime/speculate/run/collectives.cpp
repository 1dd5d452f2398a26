// Runs a record by its CollectivePlan, with one coalesced call for each level, kind of collective, group and dtype.

#include "core/memory.h"
#include "speculate/passes/passes.h"
#include "speculate/run/executor.h"
#include "speculate/run/owners.h"
#include "trace/results.h"

namespace fb {
namespace {

// Makes one call for collectives that differ only in their tensors. Each of those tensors fills its storage.
class CoalescedCall {
 public:
  CoalescedCall(const RecordedCall& call, Role role) : call_(call), role_(role) {}

  bool takes(const RecordedCall& other) const {
    return other.handle == call_.handle && other.device == call_.device && other.operands[0].dtype == dtype_ &&
           std::equal(other.arguments.begin() + 1, other.arguments.end(), call_.arguments.begin() + 1);
  }

  void add(const c10::Storage& sent, const c10::Storage& received) {
    sent_.push_back(as_matrix(sent, role_ == Role::ReduceScatters || role_ == Role::AllToAlls));
    received_.push_back(received);
  }

  size_t size() const { return sent_.size(); }

  void run() {
    const at::Tensor packed = size() == 1 ? sent_[0] : at::cat(sent_, 1), result = communicate(packed.view(-1));
    const c10::Storage& whole = result.storage();
    if (size() == 1 && whole.nbytes() == received_[0].nbytes() && !same_storage(whole, packed.storage()))
      return received_[0].set_data_ptr_noswap(whole.set_data_ptr(c10::DataPtr(nullptr, whole.device())));
    std::vector<at::Tensor> parts;
    std::vector<int64_t> widths;
    for (const c10::Storage& storage : received_) {
      if (!storage.data()) storage.set_data_ptr_noswap(allocate(storage.nbytes(), call_.device));
      widths.push_back(
          parts.emplace_back(as_matrix(storage, role_ == Role::AllGathers || role_ == Role::AllToAlls)).size(1));
    }
    at::split_with_sizes_copy_out(parts, result.view({parts[0].size(0), result.numel() / parts[0].size(0)}), widths, 1);
  }

 private:
  at::Tensor as_matrix(const c10::Storage& storage, bool has_a_row_per_rank) const {
    const int64_t rows = !has_a_row_per_rank        ? 1
                         : role_ == Role::AllToAlls ? call_.operands[0].geometry.sizes[0]
                                                    : call_.arguments.end()[-2].toInt();
    return tensor_on(storage, dtype_, contiguous({rows, int64_t(storage.nbytes() / c10::elementSize(dtype_)) / rows}));
  }

  at::Tensor communicate(const at::Tensor& flat) const {
    torch::jit::Stack stack = call_.arguments;
    stack[0] = flat;
    return call_collective(call_.handle, std::move(stack));
  }

  const RecordedCall& call_;
  const Role role_;
  const c10::ScalarType dtype_ = call_.operands[0].dtype;
  std::vector<at::Tensor> sent_;
  std::vector<c10::Storage> received_;
};

class CollectiveRun {
 public:
  // With `keeper` it is a trial, which runs all instructions up to its end, and leaves its results there.
  CollectiveRun(Placement& placement, c10::ArrayRef<int> chosen, const Agreement& agreement,
                Placement* keeper = nullptr)
      : record_(placement.record), placement_(placement), chosen_(chosen), agreement_(agreement), keeper_(keeper) {
    for (size_t at = 0; at < plan_.lives.size(); ++at) {
      const Value& value = record_.values[at];
      Place& place = placement_[at];
      const bool is_stored = plan_.lives[at].is_stored() && value.origin == Value::kMade && value.owner.is_cohort();
      if ((is_stored && place.own.empty() && !place.cells) || (keeper && is_private_in_trial(record_, plan_, at))) {
        temporaries_.push_back(at);
        if (value.origin != Value::kRow) place.own.resize(record_.width(value.owner));
      }
    }
    for (const SharedWork& work : agreement.shares_work ? c10::ArrayRef(plan_.shared) : c10::ArrayRef<SharedWork>()) {
      shared_[work.cohort].push_back(&work);
      gathers_to_owners_.insert(work.gathers.begin(), work.gathers.end());
    }
  }

  void run() {
    size_t next_share = 0;
    for (size_t at = 0; at < plan_.sections.size() && !(keeper_ && int(at) > plan_.end_of_trial.section); ++at) {
      const CollectivePlan::Section& section = plan_.sections[at];
      if (at % 2 == 0) {
        run_wave(section, {}, false);
        continue;
      }
      std::vector<std::pair<Seat, int64_t>> rows;
      for (const Seat& seat : seats_of(record_.cohorts))
        rows.emplace_back(seat, section.digests[seat.cohort] ? agreement_.shares.at(next_share++) : 0);
      // With rows of like cost in each wave, no rank waits long for another.
      std::ranges::stable_sort(rows, std::greater(), [&](const auto& row) { return multiplications(row.first, at); });
      std::vector<Seat> seats;
      std::vector<int64_t> costs;
      for (const auto& [seat, cost] : rows) {
        seats.push_back(seat);
        costs.push_back(cost);
      }
      for_each_wave(costs, CollectivePlan::kWholeWave, [&](size_t first, size_t end, int64_t cost) {
        run_wave(section, c10::ArrayRef(seats).slice(first, end - first), cost > CollectivePlan::kWholeWave);
      });
    }
  }

  std::exception_ptr interrupted;
  bool has_failed = false;  // Only a trial goes on after a failure.

 private:
  using Moment = CollectivePlan::Moment;
  using SharedWork = CollectivePlan::SharedWork;

  double multiplications(Seat seat, int section) const {
    double all = 0;
    for (const SharedWork* work : shared_[seat.cohort]) all += work->at.section == section ? work->multiplications : 0;
    return all;
  }

  // A section of uniform ops has no seats.
  void run_wave(const CollectivePlan::Section& section, c10::ArrayRef<Seat> seats, bool is_oversized) {
    RowSet rows(record_);
    for (const Seat& seat : seats) rows.add(seat);
    for (const auto& [now, instructions] : section.instructions) {
      if (keeper_ && now > plan_.end_of_trial) break;
      for (int index : temporaries_) {
        const CollectivePlan::Life& life = plan_.lives[index];
        if (now == (record_.values[index].origin == Value::kRow ? life.first_write : life.first))
          make_storages(index, rows);
      }
      std::vector<int> wanted;
      if (now.communicates()) {
        std::ranges::set_difference(instructions, gathers_to_owners_, std::back_inserter(wanted));
        communicate(wanted, seats, is_oversized);
      } else if (now.turn == CollectivePlan::kShared && agreement_.shares_work) {
        share_work(now, instructions, seats);
      } else {
        std::ranges::set_intersection(instructions, chosen_, std::back_inserter(wanted));
        compute(keeper_ ? instructions : wanted, rows);
      }
      for (int index : temporaries_) {
        if (plan_.lives[index].last == now || (keeper_ && now == plan_.end_of_trial)) free_storages(index, rows);
      }
    }
  }

  void make_storages(int index, const RowSet& rows) {
    const Value& value = record_.values[index];
    placement_[index].window.reset();
    placement_[index].own.resize(record_.width(value.owner));
    for (size_t at = 0; at < rows.width(value.owner); ++at) {
      const int member = rows.member(value.owner, at);
      c10::Storage& own = placement_[index].own[member];
      own = value.has_contents ? copy_of(value.storage)
                               : unallocated_storage(value.storage.nbytes(), value.storage.device());
      if (value.origin != Value::kRow) continue;
      const Communicating copying(record_);
      const auto [storage, begin] = keeper_->memory_of(index, member);
      own = bytes_of(storage).narrow(0, begin, own.nbytes()).clone().storage();
    }
  }

  void free_storages(int index, const RowSet& rows) {
    const Owner owner = record_.values[index].owner;
    // Until the next wave writes its copy of a row's tensor, it reads the real one.
    if (record_.values[index].origin == Value::kRow) return placement_[index].own.clear();
    for (size_t at = 0; at < rows.width(owner); ++at) placement_[index].own[rows.member(owner, at)] = {};
  }

  void compute(c10::ArrayRef<int> instructions, const RowSet& rows) {
    if (const std::exception_ptr error = execute(placement_, instructions, rows, {})) interrupted = error;
  }

  void share_work(Moment now, c10::ArrayRef<int> instructions, c10::ArrayRef<Seat> seats) {
    std::map<int, std::vector<Handover::Job>> by_group;
    for (const Seat& seat : seats) {
      for (const SharedWork* work : shared_[seat.cohort]) {
        if (work->at == now) by_group[work->group].push_back({seat, work});
      }
    }
    for (auto& [group, jobs] : by_group) {
      const auto count = [&](const Handover::Job& job) { return job.work == shared_[job.seat.cohort][0]; };
      placement_.shared_rows += std::ranges::count_if(jobs, count);
      Handover handover(placement_, std::move(jobs), loads_[group], agreement_.label);
      placement_.owned_rows += std::ranges::count_if(handover.own_jobs(), count);
      const bool is_kept = !plan_.tried.empty() && agreement_.keeps_trial && now <= plan_.end_of_trial;
      at::Tensor results;
      if (is_kept && !keeper_) {
        results = std::move(placement_.kept_by_trial.front());
        placement_.kept_by_trial.pop_front();
      } else {
        results = work_as_owner(handover, instructions);
      }
      if (is_kept && keeper_) keeper_->kept_by_trial.push_back(results);
      const Communicating delivering(record_);
      handover.deliver(results);
    }
  }

  // After a failure a rank still takes part in every collective of the trial, or the others would wait for ever.
  at::Tensor work_as_owner(Handover& handover, c10::ArrayRef<int> instructions) {
    {
      const Communicating sending(record_);
      handover.send_shards();
    }
    RowSet rows(record_);
    for (const Handover::Job& job : handover.own_jobs()) rows.add(job.seat);
    try {
      if (!handover.own_jobs().empty() && !has_failed) compute(instructions, rows);
    } catch (const c10::Error&) {
      if (!keeper_) throw;
      has_failed = true;
    } catch (const Shortage&) {
      if (!keeper_) throw;
      has_failed = true;
    }
    const Communicating sending(record_);
    return handover.send_results(has_failed);
  }

  // A row that is over the limit of a wave by itself leaves no room to pack its operands, so each gets its own call.
  void communicate(const std::vector<int>& instructions, c10::ArrayRef<Seat> seats, bool is_oversized) {
    const Trace& trace = record_.trace;
    std::map<Owner, std::vector<const Op*>> by_owner;
    for (int at : instructions)
      by_owner[record_.instructions[at].owner].push_back(&trace.ops[record_.instructions[at].op]);
    std::deque<CoalescedCall> calls;
    const auto add_calls = [&](Owner owner, int member) {
      const auto storage_at = [&](int view) -> const c10::Storage& {
        return owner.is_uniform() ? trace.buffer_of(view).storage : placement_[record_.value_at(view)].own[member];
      };
      for (const Op* op : by_owner[owner]) {
        const RecordedCall& call = trace.call_of(*op);
        const auto found = std::ranges::find_if(calls, [&](const CoalescedCall& x) { return x.takes(call); });
        CoalescedCall& own =
            found == calls.end() || is_oversized ? calls.emplace_back(call, op->signature->op->role) : *found;
        own.add(storage_at(trace.list(op->operands[Op::kReads])[0]), storage_at(op->output));
      }
    };
    add_calls(Owner::uniform(), 0);
    for (const Seat& seat : seats) add_calls(Owner::of(seat.cohort), seat.member);
    const Communicating communicating(record_);
    for (; !calls.empty(); calls.pop_front()) {
      calls[0].run();
      events::launched(agreement_.label, 1, calls[0].size(), calls[0].size());
    }
  }

  const Record& record_;
  Placement& placement_;
  const c10::ArrayRef<int> chosen_;
  const Agreement& agreement_;
  Placement* const keeper_;
  const CollectivePlan& plan_ = *record_.collective_plan;
  std::vector<int> temporaries_;  // The values that have storages only while a later level or section needs them.
  std::vector<std::vector<const SharedWork*>> shared_{record_.cohorts.size()};
  std::set<int> gathers_to_owners_;
  std::map<int, std::vector<double>> loads_;  // By process group and rank.
};

void run_or_raise(CollectiveRun& run) {
  try {
    run.run();
  } catch (const Shortage& shortage) {
    std::rethrow_exception(shortage.error);
  }
}

}  // namespace

std::exception_ptr run_with_collectives(Placement& placement, c10::ArrayRef<int> chosen, const Agreement& agreement) {
  CollectiveRun run(placement, chosen, agreement);
  run_or_raise(run);
  return run.interrupted;
}

bool run_trial(Placement& placement, const Agreement& agreement) {
  Placement scratch(placement.record, placement.rows);
  for (const Instruction& instruction : scratch.record.instructions) {
    if (const Gather* const gather = instruction.as<Gather>()) scratch.place_terms(*gather);
  }
  CollectiveRun run(scratch, {}, agreement, &placement);
  run_or_raise(run);
  return !run.has_failed && !run.interrupted;
}

}  // namespace fb
