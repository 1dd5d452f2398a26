// Where each value of a record lies for each row. Dry runs and the commit share this, so that what a dry run has worked
// out is not worked out again.
#pragma once

#include "speculate/ir/record.h"

namespace fb {

// A value that is no tensor of a row has either `own` storages or `cells`. With neither, it is a temporary, and the
// planner decides whether it is stored at all.
struct Place {
  std::vector<c10::Storage> own;    // One for each row of the cohort.
  c10::Storage cells;               // It has an element for each row, among the elements of other values.
  std::vector<int64_t> offsets;     // Where those lie in `cells`.
  c10::Storage on_host;             // A copy of `cells`, once the host has waited for them.
  std::vector<PhiloxState> states;  // For a draw that a kernel makes: where each row's numbers begin.
  // If it is set, the storages hold only the one view that the remaining ops use, with these strides.
  std::optional<Geometry> window;
  size_t known_before = 0;  // A dry run has computed it, so its instructions before this one need not run again.
};

class Placement {
 public:
  Placement(const Record& record, Rows& rows) : record(record), rows(rows) {}

  Place& operator[](size_t value) {
    if (places_.size() < record.values.size()) places_.resize(record.values.size());
    return places_[value];
  }

  // Gives each row that lacks one a storage of its own for the value.
  void place_apart(int value);
  // Gives the storage that a row has for the value, and where in it the value begins.
  std::pair<const c10::Storage&, int64_t> memory_of(int value, int member);
  void place_terms(const Gather& gather);
  // Copies the rows' own Python floats into cells.
  void place_number(int value);
  // For numbers that the host will read. Those of one device lie together, so that one wait fetches them all.
  void place_for_host(c10::ArrayRef<int> values);
  void fetch(c10::ArrayRef<int> values);
  Number number(int value, size_t member, c10::ScalarType dtype) const {
    return number_at(places_[value].on_host, places_[value].offsets[member], dtype);
  }
  static Number number_at(const c10::Storage& on_host, int64_t offset, c10::ScalarType dtype);

  // Gives the instructions that the marked values still need, in order, and marks the values that those use.
  std::vector<int> instructions_for(std::vector<bool>& values);

  const Record& record;
  Rows& rows;
  std::deque<at::Tensor> kept_by_trial;     // What each all-to-all of results has brought, in order.
  int64_t shared_rows = 0, owned_rows = 0;  // How many rows had shared work, and how many of those this rank did.

 private:
  std::vector<Place> places_;
};

}  // namespace fb
