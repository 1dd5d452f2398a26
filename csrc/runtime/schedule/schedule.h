// What to launch for a set of components. Python works it out the first time; later flushes look it up.
#pragma once

#include "launch/executable.h"
#include "schedule/components.h"

namespace fb {

// Read from Scratch in foreach_backend/frontends/eager/planner.py.
struct Scratch {
  std::vector<int> views;
  std::vector<std::vector<int>> live_sets;
  std::vector<int> cached, readers;
  std::optional<int> sorted_by;
};

struct Schedule {
  std::vector<const Reason*> reasons;  // per plan: why it runs as plain PyTorch, if it does
  Executable executable;
  std::vector<Scratch> scratch;  // per plan
  bool is_provisional;
};

struct Assignment {
  const Schedule* schedule;
  std::vector<std::vector<const Component*>> followers;  // of each plan
};

Assignment schedule_for(const Trace& trace, const std::vector<Component>& components);

void forget_schedules();

// True if the schedule's tasks for this plan do each op of the component once, on operands that the component has.
bool plan_fits(const Trace& trace, const Component& component, const Schedule& schedule, int plan);

// Runs the plans that are fused, and retires their ops. Throws Shortage if even one tensor's work does not fit.
void run_in_waves(Trace& trace, Assignment& assignment);

}  // namespace fb
