// Where each memory of a speculation lies for each row, and the flushes that run its ops there.
#pragma once

#include "speculate/order.h"
#include "speculate/speculation.h"

namespace fb {

// Rows that run in one flush.
class RowSet {
 public:
  explicit RowSet(const std::vector<Cohort>& cohorts) : cohorts_(cohorts) {}  // all of them, until one is added

  void add(Seat seat) { members_.resize(cohorts_.size()), members_[seat.cohort].push_back(seat.member); }
  bool is_whole() const { return members_.empty(); }
  size_t size(int cohort) const { return is_whole() ? cohorts_[cohort].rows.size() : members_[cohort].size(); }
  int member(int cohort, size_t at) const { return is_whole() ? at : members_[cohort][at]; }

 private:
  const std::vector<Cohort>& cohorts_;
  std::vector<std::vector<int>> members_;
};

class Placement {
 public:
  // Of a memory that is no row's tensor. With neither of the first two, it is a temporary.
  struct Place {
    std::vector<c10::Storage> own;  // for each row of its cohort
    c10::Storage cells;             // one element for each row, among those of other memories
    std::vector<int64_t> offsets;   // in `cells`
    c10::Storage on_host;           // a copy of `cells`, once the host has waited for them
    size_t known_before = 0;        // its values have been worked out, so its ops before this one need not run again
  };

  Placement(Speculation& speculation, Rows& rows, const std::vector<Cohort>& cohorts)
      : speculation_(speculation), rows_(rows), cohorts_(cohorts) {}

  Place& operator[](size_t memory) {
    if (places_.size() < speculation_.memories.size()) places_.resize(speculation_.memories.size());
    return places_[memory];
  }
  int memory_of(int view) const;  // of a view in the speculation's trace; kNone for shared memory
  const std::vector<Seat>& seats();

  void place_terms(const Speculation::Gather& gather);
  // For numbers that the host will read. Those of one device lie together, so that one wait fetches them all.
  void place_for_host(c10::ArrayRef<int> memories);
  void fetch(c10::ArrayRef<int> memories);
  Number number(int memory, size_t member, c10::ScalarType dtype) {
    return number_at((*this)[memory].on_host, places_[memory].offsets[member], dtype);
  }
  static Number number_at(const c10::Storage& on_host, int64_t offset, c10::ScalarType dtype);

  // Marks the ops that the marked memories need, and the memories that those ops need.
  std::vector<bool> needed_ops(std::vector<bool>& memories);

  // Makes the memory's buffer a column. With `moves`, the column takes over the storages.
  void widen(Trace& trace, size_t memory, const RowSet& part, bool moves);

  // Runs ops that have their widths, and of which one without a width is everyone's. Needs the GIL. Gives the
  // exception if planning was interrupted, after which the ops have run all the same.
  static std::exception_ptr run(Trace& trace, const std::vector<int>& ops);

 private:
  void place_number(size_t memory);

  Speculation& speculation_;
  Rows& rows_;
  const std::vector<Cohort>& cohorts_;
  std::vector<Place> places_;
  std::vector<Seat> seats_;
};

}  // namespace fb
