#include "map/tripwires.h"

#include <torch/csrc/Exceptions.h>

#include "eager/hooks.h"
#include "eager/trial.h"

namespace fb {
namespace {

struct Tripwire : Hook {
  std::string reason;
  bool on_stand_ins;

  PyObject* enter(const Call& call) const {
    if (!trial || (on_stand_ins && std::ranges::count(trial->stand_ins, call.a) == 0)) return proceed(call);
    try {
      trial->fail(reason);
    } catch (const std::exception&) {
      return torch::translate_exception_to_python(std::current_exception()), nullptr;
    }
  }
};

using Tripwires = Hooks<Tripwire, 192>;

int trials_open = 0;

}  // namespace

void add_tripwire(py::handle function, const std::string& reason, bool on_stand_ins) {
  if (Tripwire* const tripwire = Tripwires::add(function.ptr())) {
    tripwire->reason = reason;
    tripwire->on_stand_ins = on_stand_ins;
  }
  if (trials_open > 0) Tripwires::arm();
}

void arm_tripwires() {
  if (trials_open++ == 0) Tripwires::arm();
}

void disarm_tripwires() {
  if (--trials_open == 0) Tripwires::disarm();
}

}  // namespace fb
