#include "speculate/traps.h"

#include <torch/csrc/Exceptions.h>

#include "core/hooks.h"
#include "speculate/speculation.h"
#include "watch/frames.h"

namespace fb {
namespace {

struct Tripwire : Hook {
  const Reason* reason;
  Trip trip;

  PyObject* enter(const Call& call) const {
    if (!trial || (trip == Trip::OnStandIns && std::ranges::count(trial->stand_ins, call.a) == 0) ||
        (trip == Trip::OutsideOutput && !frame_watcher)) {
      return proceed(call);
    }
    try {
      trial->fail(reason);
    } catch (const std::exception&) {
      return torch::translate_exception_to_python(std::current_exception()), nullptr;
    }
  }
};

using Tripwires = Hooks<Tripwire, 256>;

struct PropertyTripwire {
  PyGetSetDescrObject* descriptor;
  PyGetSetDef *original, own;
  const Reason* reason;
  bool is_grad;

  // False with a Python error set.
  bool admits(PyObject* tensor) const {
    try {
      if (trial) is_grad ? trial->allow_rebinding(THPVariable_Unpack(tensor)) : trial->fail(reason);
    } catch (const std::exception&) {
      return torch::translate_exception_to_python(std::current_exception()), false;
    }
    return true;
  }

  static PyObject* get(PyObject* tensor, void* closure) {
    const auto& wire = *static_cast<PropertyTripwire*>(closure);
    return wire.is_grad || wire.admits(tensor) ? wire.original->get(tensor, wire.original->closure) : nullptr;
  }

  static int set(PyObject* tensor, PyObject* value, void* closure) {
    const auto& wire = *static_cast<PropertyTripwire*>(closure);
    return wire.admits(tensor) ? wire.original->set(tensor, value, wire.original->closure) : -1;
  }
};

std::deque<PropertyTripwire>& properties = *new std::deque<PropertyTripwire>;
int trials_open = 0;

}  // namespace

void add_tripwire(py::handle function, const Reason* reason, Trip trip) {
  if (Tripwire* const tripwire = Tripwires::add(function.ptr())) {
    tripwire->reason = reason;
    tripwire->trip = trip;
  }
  if (trials_open > 0) Tripwires::arm();
}

void add_property_tripwire(py::handle given, const Reason* reason, bool is_grad) {
  TORCH_CHECK_TYPE(Py_IS_TYPE(given.ptr(), &PyGetSetDescr_Type), "not a native property");
  auto* const descriptor = reinterpret_cast<PyGetSetDescrObject*>(given.inc_ref().ptr());
  PyGetSetDef* const original = descriptor->d_getset;
  properties.push_back({descriptor, original, *original, reason, is_grad});
  PyGetSetDef& own = properties.back().own;
  own.get = PropertyTripwire::get, own.closure = &properties.back();
  if (own.set) own.set = PropertyTripwire::set;
}

void arm_tripwires() {
  if (trials_open++ > 0) return;
  Tripwires::arm();
  for (PropertyTripwire& wire : properties) wire.descriptor->d_getset = &wire.own;
}

void disarm_tripwires() {
  if (--trials_open > 0) return;
  Tripwires::disarm();
  for (PropertyTripwire& wire : properties) wire.descriptor->d_getset = wire.original;
}

}  // namespace fb
