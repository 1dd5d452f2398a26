// Runs a record by its CollectivePlan, with one coalesced call for each level, kind of collective, group and dtype.

#include "core/memory.h"
#include "speculate/run/commit.h"
#include "speculate/run/executor.h"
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
    sent_.push_back(as_matrix(sent, role_ == Role::ReduceScatters));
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
      widths.push_back(parts.emplace_back(as_matrix(storage, role_ == Role::AllGathers)).size(1));
    }
    at::split_with_sizes_copy_out(parts, result.view({parts[0].size(0), result.numel() / parts[0].size(0)}), widths, 1);
  }

 private:
  at::Tensor as_matrix(const c10::Storage& storage, bool has_a_row_per_rank) const {
    const int64_t rows = has_a_row_per_rank ? call_.arguments.end()[-2].toInt() : 1;
    return tensor_on(storage, dtype_, contiguous({rows, int64_t(storage.nbytes() / c10::elementSize(dtype_)) / rows}));
  }

  at::Tensor communicate(const at::Tensor& flat) const {
    static const auto wait = c10::Dispatcher::singleton().findSchemaOrThrow("_c10d_functional::wait_tensor", "");
    torch::jit::Stack stack = call_.arguments;
    stack[0] = flat;
    call_.handle.callBoxed(stack);
    wait.callBoxed(stack);
    return stack[0].toTensor();
  }

  const RecordedCall& call_;
  const Role role_;
  const c10::ScalarType dtype_ = call_.operands[0].dtype;
  std::vector<at::Tensor> sent_;
  std::vector<c10::Storage> received_;
};

class CollectiveRun {
 public:
  CollectiveRun(Placement& placement, c10::ArrayRef<int> chosen, const Agreement& agreement)
      : record_(placement.record), placement_(placement), chosen_(chosen), agreement_(agreement) {
    for (size_t at = 0; at < plan_.lives.size(); ++at) {
      const Value& value = record_.values[at];
      Place& place = placement_[at];
      if (plan_.lives[at].is_stored() && value.origin == Value::kMade && value.owner.is_cohort() && place.own.empty() &&
          !place.cells) {
        temporaries_.push_back(at);
        place.own.resize(record_.width(value.owner));
      }
    }
  }

  std::exception_ptr run() {
    const std::vector<Seat> seats = seats_of(record_.cohorts);
    size_t next_share = 0;
    for (size_t at = 0; at < plan_.sections.size(); ++at) {
      const CollectivePlan::Section& section = plan_.sections[at];
      if (at % 2 == 0) {
        run_wave(section, {}, false);
        continue;
      }
      std::vector<int64_t> costs;
      for (const Seat& seat : seats)
        costs.push_back(section.digests[seat.cohort] ? agreement_.shares.at(next_share++) : 0);
      for_each_wave(costs, CollectivePlan::kWholeWave, [&](size_t first, size_t end, int64_t cost) {
        run_wave(section, c10::ArrayRef(seats).slice(first, end - first), cost > CollectivePlan::kWholeWave);
      });
    }
    return interrupted_;
  }

 private:
  // A section of uniform ops has no seats.
  void run_wave(const CollectivePlan::Section& section, c10::ArrayRef<Seat> seats, bool is_oversized) {
    RowSet rows(record_);
    for (const Seat& seat : seats) rows.add(seat);
    const auto set_storages = [&](int index, bool is_alive) {
      const Value& value = record_.values[index];
      for (size_t at = 0; at < rows.width(value.owner); ++at) {
        placement_[index].own[rows.member(value.owner, at)] =
            is_alive ? unallocated_storage(value.storage.nbytes(), value.storage.device()) : c10::Storage();
      }
    };
    for (const auto& [now, instructions] : section.instructions) {
      for (int index : temporaries_) {
        if (plan_.lives[index].first == now) set_storages(index, true);
      }
      std::vector<int> wanted;
      std::ranges::set_intersection(instructions, chosen_, std::back_inserter(wanted));
      if (now.communicates) {
        communicate(instructions, seats, is_oversized);
      } else if (const std::exception_ptr error = execute(placement_, wanted, rows, {})) {
        interrupted_ = error;
      }
      for (int index : temporaries_) {
        if (plan_.lives[index].last == now) set_storages(index, false);
      }
    }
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
    const events::Stopwatch communicating(/*counts=*/false);
    const py::gil_scoped_release released;
    const BareDispatch bare;
    const c10::MultiStreamGuard streams(trace.streams.all());
    try {
      for (; !calls.empty(); calls.pop_front()) {
        calls[0].run();
        events::launched(agreement_.label, 1, calls[0].size(), calls[0].size());
      }
    } catch (const Shortage& shortage) {
      std::rethrow_exception(shortage.error);
    }
  }

  const Record& record_;
  Placement& placement_;
  const c10::ArrayRef<int> chosen_;
  const Agreement& agreement_;
  const CollectivePlan& plan_ = *record_.collective_plan;
  std::vector<int> temporaries_;  // The values that have storages only while a later level or section needs them.
  std::exception_ptr interrupted_;
};

}  // namespace

std::exception_ptr run_with_collectives(Placement& placement, c10::ArrayRef<int> chosen, const Agreement& agreement) {
  return CollectiveRun(placement, chosen, agreement).run();
}

}  // namespace fb
