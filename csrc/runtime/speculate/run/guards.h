// Checks a record's guards and requirements, and works out the totals that Python needs, before anything is written.
#pragma once

#include "speculate/run/placement.h"

namespace fb {

// All of this needs the GIL, and throws a Refusal if a check fails or the numbers cannot be had.
class GuardChecker {
 public:
  explicit GuardChecker(Placement& placement) : record_(placement.record), placement_(placement) {}

  // Checks all that has been recorded since the last call. If `total` is defined, it gives its value too.
  Number check(const at::Tensor& total = {});

  // Runs the factorisations that may raise. It comes last, since one may raise only in a branch that was wrongly
  // guessed.
  void solve();

  // Which way each row's guards went. Past one that was wrongly assumed, the rest are only a good guess.
  Paths paths;
  bool guessed_wrong = false;

 private:
  void compute(std::vector<bool> wanted);
  void run_dry(std::vector<bool> wanted);

  const Record& record_;
  Placement& placement_;
  size_t checked_ = 0;  // How many of the instructions have been looked at.
};

}  // namespace fb
