#include "speculate/traps.h"

#include <torch/csrc/Exceptions.h>

#include "core/hooks.h"
#include "speculate/speculation.h"
#include "watch/frames.h"

namespace fb {
namespace {

struct Trap : Hook {
  const Reason* reason;
  Trigger trigger;

  PyObject* enter(const Call& call) const {
    if (!speculation || (trigger == Trigger::OnProxies && std::ranges::count(speculation->proxies, call.a) == 0) ||
        (trigger == Trigger::OutsideOutput && !frame_watcher)) {
      return proceed(call);
    }
    try {
      speculation->fail(reason);
    } catch (const std::exception&) {
      return torch::translate_exception_to_python(std::current_exception()), nullptr;
    }
  }
};

using Traps = Hooks<Trap, 256>;

struct PropertyTrap {
  PyGetSetDescrObject* descriptor;
  PyGetSetDef *original, own;
  const Reason* reason;
  bool is_grad;

  // False with a Python error set.
  bool admits(PyObject* tensor) const {
    try {
      if (speculation) is_grad ? speculation->allow_rebinding(THPVariable_Unpack(tensor)) : speculation->fail(reason);
    } catch (const std::exception&) {
      return torch::translate_exception_to_python(std::current_exception()), false;
    }
    return true;
  }

  static PyObject* get(PyObject* tensor, void* closure) {
    const auto& wire = *static_cast<PropertyTrap*>(closure);
    return wire.is_grad || wire.admits(tensor) ? wire.original->get(tensor, wire.original->closure) : nullptr;
  }

  static int set(PyObject* tensor, PyObject* value, void* closure) {
    const auto& wire = *static_cast<PropertyTrap*>(closure);
    return wire.admits(tensor) ? wire.original->set(tensor, value, wire.original->closure) : -1;
  }
};

std::deque<PropertyTrap>& properties = *new std::deque<PropertyTrap>;
int open_speculations = 0;

}  // namespace

void add_trap(py::handle function, const Reason* reason, Trigger trigger) {
  if (Trap* const trap = Traps::add(function.ptr())) {
    trap->reason = reason;
    trap->trigger = trigger;
  }
  if (open_speculations > 0) Traps::arm();
}

void add_property_trap(py::handle given, const Reason* reason, bool is_grad) {
  TORCH_CHECK_TYPE(Py_IS_TYPE(given.ptr(), &PyGetSetDescr_Type), "not a native property");
  auto* const descriptor = reinterpret_cast<PyGetSetDescrObject*>(given.inc_ref().ptr());
  PyGetSetDef* const original = descriptor->d_getset;
  properties.push_back({descriptor, original, *original, reason, is_grad});
  PyGetSetDef& own = properties.back().own;
  own.get = PropertyTrap::get, own.closure = &properties.back();
  if (own.set) own.set = PropertyTrap::set;
}

void arm_traps() {
  if (open_speculations++ > 0) return;
  Traps::arm();
  for (PropertyTrap& wire : properties) wire.descriptor->d_getset = &wire.own;
}

void disarm_traps() {
  if (--open_speculations > 0) return;
  Traps::disarm();
  for (PropertyTrap& wire : properties) wire.descriptor->d_getset = wire.original;
}

}  // namespace fb
