// The planner and the runtime each have their own view of a component. A launch trusts the plan's indices, so they are
// checked first: a disagreement must end in plain PyTorch, and never in a stray access.
#pragma once

#include "schedule/schedule.h"

namespace fb {

// True if the schedule's tasks for this plan do each op of the component once, on operands that the component has.
bool plan_fits(const Trace& trace, const Component& component, const Schedule& schedule, int plan);

}  // namespace fb
