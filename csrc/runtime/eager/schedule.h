// What to launch for a set of components. Python works it out the first time; later flushes look it up.
#pragma once

#include "eager/components.h"
#include "launch/kernel.h"

namespace fb {

// These three mirror the classes in foreach_backend/eager/planner.py, which explains the fields.
struct Task {
  struct Operand {
    std::vector<int> places;  // none if the result is unwanted
    bool stored;
  };
  struct NumberRef {
    int op, position;
    Part part;
  };

  int plan;
  std::vector<int> ops;
  std::vector<Operand> operands;
  std::vector<NumberRef> numbers;
  std::vector<int> frees;
};

struct Step {
  std::shared_ptr<Kernel> kernel;
  std::vector<Task> tasks;
};

struct Schedule {
  std::vector<const char*> reasons;
  std::vector<Step> steps;
};

struct Assignment {
  const Schedule* schedule;
  std::vector<std::vector<const Component*>> followers;  // of each plan
};

Assignment schedule_for(const Trace& trace, const std::vector<Component>& components);

void forget_schedules();

}  // namespace fb
