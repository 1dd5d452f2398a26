#include "speculate/placement.h"

#include <ATen/MethodOperators.h>

#include "core/memory.h"
#include "core/tensors.h"
#include "schedule/flush.h"

namespace fb {
namespace {

constexpr int64_t kCellBytes = 8;

}  // namespace

int Placement::memory_of(int view) const {
  const Speculation::Memory* const memory = speculation_.find(speculation_.trace.buffer_of(view).storage);
  return memory ? memory - speculation_.memories.data() : kNone;
}

const std::vector<Seat>& Placement::seats() { return seats_.empty() ? seats_ = seats_of(cohorts_) : seats_; }

void Placement::place_terms(const Speculation::Gather& gather) {
  if ((*this)[gather.terms[0].memory].cells) return;
  int64_t offset = 0;
  Passes(gather.terms).for_each(seats(), [&](const Speculation::Gather::Term& term, Seat) {
    places_[term.memory].offsets.push_back(
        std::exchange(offset, offset + speculation_.memories[term.memory].storage.nbytes()));
  });
  for (const auto& term : gather.terms) places_[term.memory].cells = speculation_.memories[gather.memory].storage;
}

void Placement::place_number(size_t index) {
  const Speculation::Memory& memory = speculation_.memories[index];
  Place& place = (*this)[index];
  if (place.cells) return;
  const std::vector<int>& rows = cohorts_[memory.owner].rows;
  place.on_host = place.cells = allocated_storage(rows.size() * kCellBytes, c10::kCPU);
  for (size_t at = 0; at < rows.size(); ++at) {
    static_cast<double*>(place.cells.mutable_data())[at] =
        PyFloat_AS_DOUBLE(rows_.nodes(rows[at])[memory.node].object.ptr());
    place.offsets.push_back(at * kCellBytes);
  }
}

void Placement::place_for_host(c10::ArrayRef<int> memories) {
  std::unordered_map<c10::Device, std::pair<int64_t, std::vector<int>>> by_device;
  for (int index : memories) {
    const Speculation::Memory& memory = speculation_.memories[index];
    if (memory.origin == Speculation::Memory::kNumber) place_number(index);
    Place& place = (*this)[index];
    if (!place.offsets.empty()) continue;
    auto& [count, own] = by_device[memory.storage.device()];
    own.push_back(index);
    place.offsets.resize(cohorts_[speculation_.resolve(memory.owner)].rows.size());
    for (int64_t& offset : place.offsets) offset = count++ * kCellBytes;
  }
  for (const auto& [device, placed] : by_device) {
    const c10::Storage cells = allocated_storage(placed.first * kCellBytes, device);
    for (int index : placed.second) places_[index].cells = cells;
  }
}

void Placement::fetch(c10::ArrayRef<int> memories) {
  std::vector<std::pair<c10::Storage, c10::Storage>> fetched;
  const BareDispatch bare;
  for (int index : memories) {
    Place& place = places_[index];
    if (place.cells.device().is_cpu()) place.on_host = place.cells;
    for (const auto& [cells, on_host] : fetched)
      place.on_host = same_storage(cells, place.cells) ? on_host : place.on_host;
    if (place.on_host) continue;
    const py::gil_scoped_release released;
    place.on_host = fetched.emplace_back(place.cells, bytes_of(place.cells).cpu().storage()).second;
  }
}

Number Placement::number_at(const c10::Storage& on_host, int64_t offset, c10::ScalarType dtype) {
  const void* const cell = static_cast<const char*>(on_host.data()) + offset;
  if (dtype == c10::kDouble) return Number::of_real(*static_cast<const double*>(cell));
  return Number::of_integer(dtype == c10::kBool ? *static_cast<const bool*>(cell) : *static_cast<const int64_t*>(cell),
                            dtype);
}

std::vector<bool> Placement::needed_ops(std::vector<bool>& memories) {
  const Trace& trace = speculation_.trace;
  std::vector<bool> needed(trace.ops.size());
  auto gather = speculation_.gathers.rbegin();
  for (size_t at = needed.size(); at-- > 0;) {
    for (; gather != speculation_.gathers.rend() && gather->first_reader > at; ++gather) {
      for (const auto& term : gather->terms) memories[term.memory] = memories[term.memory] || memories[gather->memory];
    }
    const Op& op = trace.ops[at];
    needed[at] = std::ranges::any_of(trace.outputs(op), [&](int view) {
      const int memory = memory_of(view);
      return memories[memory] && at >= (*this)[memory].known_before;
    });
    if (!needed[at]) continue;
    const auto mark = [&](int view) {
      if (const int memory = memory_of(view); memory != kNone) memories[memory] = true;
    };
    trace.for_each_input(op, mark);
    std::ranges::for_each(trace.outputs(op), mark);
  }
  return needed;
}

void Placement::widen(Trace& trace, size_t index, const RowSet& part, bool moves) {
  const Speculation::Memory& memory = speculation_.memories[index];
  const int buffer = trace.find_buffer(memory.storage), owner = speculation_.resolve(memory.owner);
  if (buffer == kNone && memory.origin != Speculation::Memory::kMade) return;
  if (memory.origin == Speculation::Memory::kNumber) place_number(index);
  Place& place = (*this)[index];
  if (buffer != kNone && (place.cells || place.known_before)) trace.buffers[buffer].unallocated = false;
  if (owner == speculation_.everyone) return;
  Column column{part.size(owner), {}, memory.storage.nbytes()};
  const bool of_row = memory.origin == Speculation::Memory::kRow;
  const size_t count = of_row || place.cells || !place.own.empty() ? column.width : 0;
  column.rows.reserve(count);
  const auto take = [&](c10::Storage& own) { return moves ? std::move(own) : own; };
  for (size_t at = 0; at < count; ++at) {
    const int member = part.member(owner, at);
    if (of_row) {
      Node& node = rows_.nodes(cohorts_[owner].rows[member])[memory.node];
      column.rows.push_back({take(node.storage), node.begin - memory.lead, nullptr});
    } else if (place.cells) {
      column.rows.push_back({place.cells, place.offsets[member], nullptr});
    } else {
      column.rows.push_back({take(place.own[member]), 0, nullptr});
    }
  }
  if (buffer != kNone) trace.widen(buffer, std::move(column));
}

// Everyone's ops get a flush before the rows'. A flush of both would store the rows' temporaries in between.
std::exception_ptr Placement::run(Trace& trace, const std::vector<int>& ops) {
  std::exception_ptr interrupted;
  std::vector<int> shared, wide;
  const auto flush = [&] {
    for (std::vector<int>* selected : {&shared, &wide}) {
      // Phases would store the temporaries of all rows, so only a list gets them.
      trace.has_joins = std::ranges::any_of(*selected, [&](int op) { return trace.ops[op].takes_list(); });
      try {
        const py::gil_scoped_release released;
        const TraceLock lock;
        const ScopedCause cause(kEndOfBlock);
        if (!selected->empty()) run_ops(trace, *selected);
      } catch (const py::error_already_set&) {
        interrupted = std::current_exception();
      }
      selected->clear();
    }
  };
  for (int index : ops) {
    const Op& op = trace.ops[index];
    const auto reads_its_output = [&](int earlier) {
      bool reads = false;
      trace.for_each_input(trace.ops[earlier], [&](int view) {
        for (int output : trace.outputs(op)) reads |= trace.views[view].buffer == trace.views[output].buffer;
      });
      return reads;
    };
    if (!op.width && op.signature->destination >= 0 && std::ranges::any_of(wide, reads_its_output)) flush();
    (op.width ? wide : shared).push_back(index);
    trace.ops[index].joined = true;
  }
  return flush(), interrupted;
}

}  // namespace fb
