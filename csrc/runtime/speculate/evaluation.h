// Works out numbers that a speculation needs before its commit, by runs of its ops that write none of the user's
// memory.
#pragma once

#include "speculate/placement.h"

namespace fb {

// All of this needs the GIL, and throws a Refusal if the numbers cannot be had.
class Evaluator {
 public:
  Evaluator(Speculation& speculation, Placement& placement, const std::vector<Cohort>& cohorts)
      : speculation_(speculation), placement_(placement), cohorts_(cohorts) {}

  bool has_unchecked() const {
    return checked_guards_ < speculation_.guards.size() || checked_requirements_ < speculation_.requirements.size();
  }
  // Checks the guards and requirements so far, and gives the value of `wanted` if that is defined.
  Number evaluate(const at::Tensor& wanted = {});

  // The outcomes of each row's guards. Past one that was wrongly assumed they are only a good guess.
  Paths paths;
  bool guessed_wrong = false;

 private:
  void compute(std::vector<bool> memories);
  void run_dry(std::vector<bool> memories);
  bool can_keep(size_t memory, const std::vector<bool>& wanted, const Op& writer) const;
  c10::Storage copy_before_writing(Trace& trace, int buffer, size_t memory, std::vector<int>& owners);
  void check();

  Speculation& speculation_;
  Placement& placement_;
  const std::vector<Cohort>& cohorts_;
  size_t checked_guards_ = 0, checked_requirements_ = 0;
};

}  // namespace fb
