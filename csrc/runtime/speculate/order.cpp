#include "speculate/order.h"

namespace fb {

// Cohorts are numbered in the order of the rows shown.
DrawOrder::DrawOrder(const Speculation& speculation, const std::vector<Cohort>& cohorts) {
  for (size_t cohort = 0; cohort < cohorts.size(); ++cohort) {
    const std::vector<int>& rows = cohorts[cohort].rows;
    seats.resize(std::max<size_t>(seats.size(), rows.back() + 1));
    for (size_t member = 0; member < rows.size(); ++member) seats[rows[member]] = {int(cohort), int(member)};
  }
  for (auto first = speculation.draws.begin(); first != speculation.draws.end();) {
    const auto end = std::ranges::is_sorted_until(first, speculation.draws.end(), {}, &Speculation::Draw::owner);
    passes_.emplace_back(std::exchange(first, end), end);
  }
}

}  // namespace fb
