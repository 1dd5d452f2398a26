// The order in which the plain loop would come to all rows, inferred from what it did to the representatives.
#pragma once

#include "speculate/rows/rows.h"

namespace fb {

// Where a row is: in which cohort, and at which position among that cohort's rows.
struct Seat {
  int cohort, member;
};

// Gives the seat of each row, in the order of the rows.
inline std::vector<Seat> seats_of(const std::vector<Cohort>& cohorts) {
  std::vector<Seat> seats;
  for (size_t cohort = 0; cohort < cohorts.size(); ++cohort) {
    const std::vector<int>& rows = cohorts[cohort].rows;
    seats.resize(std::max<size_t>(seats.size(), rows.back() + 1));
    for (size_t member = 0; member < rows.size(); ++member) seats[rows[member]] = {int(cohort), int(member)};
  }
  return seats;
}

// Something that was done for a cohort and whose order among the rows matters, such as a draw or a term of a total.
struct Event {
  int cohort;
  int subject;  // The index of an instruction or of a value.
};

// Cohorts are numbered in the order of their representatives. A step is taken to go over its rows in sweeps, each from
// the first row to the last, so a new sweep begins wherever the number falls. Only an audit can confirm that.
inline std::vector<std::span<const Event>> sweeps_of(std::span<const Event> events) {
  std::vector<std::span<const Event>> sweeps;
  for (auto first = events.begin(); first != events.end(); first += sweeps.back().size())
    sweeps.emplace_back(first, std::ranges::is_sorted_until(first, events.end(), {}, &Event::cohort));
  return sweeps;
}

// Visits (subject, seat) for some consecutive rows, in the order in which the plain loop would have those events.
template <class Visit>
void in_loop_order(std::span<const Event> events, c10::ArrayRef<Seat> seats, Visit visit) {
  for (const std::span<const Event> sweep : sweeps_of(events)) {
    for (const Seat& seat : seats) {
      for (const Event& event : std::ranges::equal_range(sweep, seat.cohort, {}, &Event::cohort))
        visit(event.subject, seat);
    }
  }
}

// Cuts the rows into waves of consecutive ones whose costs stay within the limit, and visits (first, end, cost). A row
// that is over the limit by itself shares its wave only with rows that cost nothing.
template <class Visit>
void for_each_wave(c10::ArrayRef<int64_t> costs, int64_t limit, Visit visit) {
  for (size_t first = 0, end = 0; first < costs.size(); first = end) {
    int64_t taken = 0;
    while (end < costs.size() && (!taken || !costs[end] || taken + costs[end] <= limit)) taken += costs[end++];
    visit(first, end, taken);
  }
}

}  // namespace fb
