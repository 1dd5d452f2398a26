// The order in which the plain loop would come to all rows, inferred from the rows that were shown.
#pragma once

#include "speculate/rows.h"
#include "speculate/speculation.h"

namespace fb {

// A step is taken to go over its rows several times, always from the first to the last. Only an audit can confirm that.
class DrawOrder {
 public:
  DrawOrder(const Speculation& speculation, const std::vector<Cohort>& cohorts);

  size_t passes() const { return passes_.size(); }

  // Visits (draw, row) for the rows from `first` up to `end`.
  template <class Visit>
  void for_each(int first, int end, Visit visit) const {
    for (const std::span<const Speculation::Draw> pass : passes_) {
      for (int row = first; row < end; ++row) {
        for (const auto& draw : std::ranges::equal_range(pass, seats[row].cohort, {}, &Speculation::Draw::owner))
          visit(draw, row);
      }
    }
  }

  struct Seat {
    int cohort, member;
  };
  std::vector<Seat> seats;  // by row

 private:
  std::vector<std::span<const Speculation::Draw>> passes_;
};

}  // namespace fb
