// The order in which the plain loop would come to all rows, inferred from the rows that were shown.
#pragma once

#include "speculate/rows.h"

namespace fb {

// Where a row is among the cohorts.
struct Seat {
  int cohort, member;
};

inline std::vector<Seat> seats_of(const std::vector<Cohort>& cohorts) {
  std::vector<Seat> seats;
  for (size_t cohort = 0; cohort < cohorts.size(); ++cohort) {
    const std::vector<int>& rows = cohorts[cohort].rows;
    seats.resize(std::max<size_t>(seats.size(), rows.back() + 1));
    for (size_t member = 0; member < rows.size(); ++member) seats[rows[member]] = {int(cohort), int(member)};
  }
  return seats;
}

// For events, such as draws, that each have a cohort for an `owner`. Cohorts are numbered in the order of the rows
// shown. A step is taken to go over its rows in passes, each from the first to the last. Only an audit can confirm
// that.
template <class Event>
class Passes {
 public:
  explicit Passes(const std::vector<Event>& events) {
    for (auto first = events.begin(); first != events.end();) {
      const auto end = std::ranges::is_sorted_until(first, events.end(), {}, &Event::owner);
      passes_.emplace_back(std::exchange(first, end), end);
    }
  }

  size_t size() const { return passes_.size(); }

  // Visits (event, seat) for some consecutive rows.
  template <class Visit>
  void for_each(c10::ArrayRef<Seat> seats, Visit visit) const {
    for (const std::span<const Event> pass : passes_) {
      for (const Seat& seat : seats) {
        for (const Event& event : std::ranges::equal_range(pass, seat.cohort, {}, &Event::owner)) visit(event, seat);
      }
    }
  }

 private:
  std::vector<std::span<const Event>> passes_;
};

}  // namespace fb
