// Finds memory for the values of a record, and fetches the numbers that the host needs.
#include "speculate/run/placement.h"

#include "trace/results.h"

namespace fb {
namespace {

constexpr int64_t kCellBytes = 8;

}  // namespace

void Placement::place_apart(int index) {
  const Value& value = record.values[index];
  Place& place = (*this)[index];
  while (!place.cells && place.own.size() < record.width(value.owner)) {
    const size_t bytes = record.bytes_of(value, record.cohorts[value.owner.cohort()].rows[place.own.size()]);
    place.own.push_back(value.has_contents ? copy_of(value.storage)
                                           : unallocated_storage(bytes, value.storage.device()));
  }
}

std::pair<const c10::Storage&, int64_t> Placement::memory_of(int index, int member) {
  if (const Place& place = (*this)[index]; !place.own.empty()) return {place.own[member], 0};
  const Value& value = record.values[index];
  const Node& node = rows.nodes(record.cohorts[value.owner.cohort()].rows[member])[value.node];
  return {node.storage, node.begin - value.lead};
}

void Placement::place_terms(const Gather& gather) {
  if ((*this)[gather.terms[0].subject].cells) return;
  int64_t offset = 0;
  in_loop_order(gather.terms, seats_of(record.cohorts), [&](int term, Seat) {
    places_[term].offsets.push_back(offset);
    offset += record.values[term].storage.nbytes();
  });
  for (const Event& term : gather.terms) places_[term.subject].cells = record.values[gather.result].storage;
}

void Placement::place_number(int index) {
  const Value& value = record.values[index];
  Place& place = (*this)[index];
  if (place.cells) return;
  place.on_host = place.cells = allocated_storage(record.width(value.owner) * kCellBytes, c10::kCPU);
  for (int row : record.cohorts[value.owner.cohort()].rows) {
    const size_t member = place.offsets.size();
    static_cast<double*>(place.cells.mutable_data())[member] =
        PyFloat_AS_DOUBLE(rows.nodes(row)[value.node].object.ptr());
    place.offsets.push_back(member * kCellBytes);
  }
}

void Placement::place_for_host(c10::ArrayRef<int> values) {
  std::unordered_map<c10::Device, std::pair<int64_t, std::vector<int>>> by_device;
  for (int index : values) {
    const Value& value = record.values[index];
    if (value.origin == Value::kNumber) place_number(index);
    Place& place = (*this)[index];
    if (!place.offsets.empty()) continue;
    auto& [count, own] = by_device[value.storage.device()];
    own.push_back(index);
    place.offsets.resize(record.width(value.owner));
    for (int64_t& offset : place.offsets) offset = count++ * kCellBytes;
  }
  for (const auto& [device, placed] : by_device) {
    const c10::Storage cells = allocated_storage(placed.first * kCellBytes, device);
    for (int index : placed.second) places_[index].cells = cells;
  }
}

void Placement::fetch(c10::ArrayRef<int> values) {
  std::vector<std::pair<c10::Storage, c10::Storage>> fetched;
  const BareDispatch bare;
  for (int index : values) {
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

std::vector<int> Placement::instructions_for(std::vector<bool>& values) {
  std::vector<int> needed;
  for (size_t at = record.instructions.size(); at-- > 0;) {
    bool is_needed = false;
    record.for_each_use(record.instructions[at], [&](int value, bool writes) {
      is_needed |= writes && values[value] && at >= (*this)[value].known_before;
    });
    if (!is_needed) continue;
    needed.push_back(at);
    record.for_each_use(record.instructions[at], [&](int value, bool) { values[value] = true; });
  }
  std::ranges::reverse(needed);
  return needed;
}

}  // namespace fb
