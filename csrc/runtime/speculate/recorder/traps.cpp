// Swaps the C pointers of the trapped functions and properties while any thread is in a speculation.
#include "speculate/recorder/traps.h"

#include "core/hooks.h"
#include "speculate/recorder/numbers.h"
#include "watch/frames.h"

namespace fb {
namespace {

py::handle tensor_hash_code;

// Gives the call's arguments as a tuple if one of them is a lazy number, or a tensor that would give one. It gives null
// for any other call, and for one with keywords.
py::object lazy_arguments(int flags, const Call& call) {
  PyObject* const* items = reinterpret_cast<PyObject* const*>(&call.a);
  size_t count = 1;
  if (flags & METH_FASTCALL) {
    if (flags & METH_KEYWORDS && call.c) return {};
    items = static_cast<PyObject* const*>(call.a);
    count = reinterpret_cast<size_t>(call.b);
  } else if (flags & METH_VARARGS) {
    if (flags & METH_KEYWORDS && call.b) return {};
    items = PySequence_Fast_ITEMS(static_cast<PyObject*>(call.a));
    count = PyTuple_GET_SIZE(static_cast<PyObject*>(call.a));
  }
  const auto is_unknown = [](PyObject* item) {
    if (!is_tensor_or_dtensor(item)) return tensor_of_lazy(item) || is_group_number(item);
    const Value* const value = recorder()->find(local_tensor(item));
    return value && (value->is_symbolic || value->origin == Value::kStack) && THPVariable_Unpack(item).numel() == 1;
  };
  if (std::none_of(items, items + count, is_unknown)) return {};
  py::tuple given(count);
  for (size_t at = 0; at < count; ++at) given[at] = py::handle(items[at]);
  return given;
}

// Gives null with no error set if the function itself is to run.
PyObject* run_lazily(py::handle replacement, int flags, const Call& call) {
  const py::object arguments = lazy_arguments(flags, call);
  py::object result = arguments ? owned(PyObject_Call(replacement.ptr(), arguments.ptr(), nullptr)) : py::object();
  return result.ptr() == Py_NotImplemented ? nullptr : result.release().ptr();
}

bool is_in_tensor_hash() {
  PyFrameObject* const frame = PyEval_GetFrame();
  return frame && owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame))).is(tensor_hash_code);
}

// The length of a stack is the number of representatives, so the step must not learn it.
bool is_stack(PyObject* object) {
  if (recorder()->stacks.empty() || !object || !THPVariable_Check(object)) return false;
  const Value* const value = recorder()->find(local_tensor(object));
  return value && value->origin == Value::kStack && THPVariable_Unpack(object).dim() > 0;
}

// The tensor is the object of a method, or the first argument of a function.
bool is_about_a_stack(const Call& call) {
  if (call.self && THPVariable_Check(call.self)) return is_stack(call.self);
  auto* const arguments = static_cast<PyObject*>(call.a);
  return PyTuple_GET_SIZE(arguments) == 0 || is_stack(PyTuple_GET_ITEM(arguments, 0));
}

// A tensor that the step has made lies in its storage just as in the plain run, so its offset may be read.
bool is_new_tensor(PyObject* object) {
  const Value* const value =
      object && THPVariable_CheckExact(object) ? recorder()->find(THPVariable_Unpack(object)) : nullptr;
  return value && value->origin == Value::kMade;
}

struct Trap : Hook {
  const Reason* reason;
  Trigger trigger;
  py::handle replacement;

  PyObject* enter(const Call& call) const {
    if (!speculation) return proceed(call);
    PyObject* const result = with_python_errors([&] { return intervene(call); });
    return result || PyErr_Occurred() ? result : proceed(call);
  }

  // Gives the result, or null if the function itself is to run.
  PyObject* intervene(const Call& call) const {
    if (trigger == Trigger::OnLazyNumbers) return run_lazily(replacement, definition->ml_flags, call);
    if (trigger == Trigger::OnGuesses) {
      // The function has an effect that cannot be undone, so it must not run in a branch that was wrongly guessed.
      if (!recorder()->record.is_audit && !TraceLock::held() && recorder()->record.has<Guard>()) recorder()->evaluate();
      return nullptr;
    }
    if (trigger == Trigger::OnStacks && !is_about_a_stack(call)) return nullptr;
    if (trigger == Trigger::OnOldTensors && is_new_tensor(call.self)) return nullptr;
    if (trigger == Trigger::OutsideOutput && !frame_watcher) return nullptr;
    if (trigger == Trigger::OnProxies || trigger == Trigger::OnIdentity) {
      const auto copy = std::ranges::find(recorder()->copies, call.a, &std::pair<const void*, const void*>::first);
      const bool is_copy = copy != recorder()->copies.end();
      if (is_copy && copy->second == Py_None) speculation->fail(reasons::kTellsGroupsApart);
      if (is_copy && trigger == Trigger::OnIdentity) return PyLong_FromVoidPtr(const_cast<void*>(copy->second));
      if (!is_copy && std::ranges::count(recorder()->proxies, call.a) == 0) return nullptr;
      // A set of proxies works just like a set of parameters, as long as the step reaches no set that holds real ones.
      // `find_rounds` checks that.
      if (is_in_tensor_hash()) {
        recorder()->hashes_proxies = true;
        return nullptr;
      }
    }
    speculation->fail(reason);
  }
};

// `__float__` has to give a real float. So to keep `float(x)` lazy, the call of the class itself is replaced.
vectorcallfunc float_constructor = nullptr;
py::handle float_replacement;

PyObject* construct_float(PyObject* type, PyObject* const* items, size_t count, PyObject* names) {
  const Call call{type, const_cast<PyObject**>(items), reinterpret_cast<void*>(PyVectorcall_NARGS(count)), names};
  const auto lazily = [&] { return run_lazily(float_replacement, METH_FASTCALL | METH_KEYWORDS, call); };
  PyObject* const result = speculation ? with_python_errors(lazily) : nullptr;
  return result || PyErr_Occurred() ? result : float_constructor(type, items, count, names);
}

using Traps = Hooks<Trap, 256>;

struct PropertyTrap {
  PyGetSetDescrObject* descriptor;
  PyGetSetDef *original, own;
  const Reason* reason;
  Trigger trigger;

  // False with a Python error set.
  bool admits(PyObject* tensor) const {
    try {
      if (!speculation || (trigger == Trigger::OnStacks && !is_stack(tensor))) return true;
      trigger == Trigger::OnRebinding ? recorder()->allow_rebinding(local_tensor(tensor)) : speculation->fail(reason);
    } catch (const std::exception&) {
      torch::translate_exception_to_python(std::current_exception());
      return false;
    }
    return true;
  }

  static PyObject* get(PyObject* tensor, void* closure) {
    const auto& trap = *static_cast<PropertyTrap*>(closure);
    return trap.trigger == Trigger::OnRebinding || trap.admits(tensor)
               ? trap.original->get(tensor, trap.original->closure)
               : nullptr;
  }

  static int set(PyObject* tensor, PyObject* value, void* closure) {
    const auto& trap = *static_cast<PropertyTrap*>(closure);
    return trap.admits(tensor) ? trap.original->set(tensor, value, trap.original->closure) : -1;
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

void add_replacement(py::handle function, py::object replacement) {
  if (function.ptr() == reinterpret_cast<PyObject*>(&PyFloat_Type)) {
    if (!float_constructor) float_constructor = PyFloat_Type.tp_vectorcall;
    float_replacement = replacement.release();
  } else if (Trap* const trap = Traps::add(function.ptr())) {
    trap->trigger = Trigger::OnLazyNumbers;
    trap->replacement = replacement.release();
  }
}

void allow_tensor_hash(py::object code) { tensor_hash_code = code.release(); }

void add_property_trap(py::handle given, const Reason* reason, Trigger trigger) {
  TORCH_CHECK_TYPE(Py_IS_TYPE(given.ptr(), &PyGetSetDescr_Type), "not a native property");
  auto* const descriptor = reinterpret_cast<PyGetSetDescrObject*>(given.inc_ref().ptr());
  PyGetSetDef* const original = descriptor->d_getset;
  properties.push_back({descriptor, original, *original, reason, trigger});
  PyGetSetDef& own = properties.back().own;
  own.get = PropertyTrap::get;
  own.closure = &properties.back();
  if (own.set) own.set = PropertyTrap::set;
}

void arm_traps() {
  if (open_speculations++ > 0) return;
  Traps::arm();
  if (float_constructor) PyFloat_Type.tp_vectorcall = construct_float;
  for (PropertyTrap& trap : properties) trap.descriptor->d_getset = &trap.own;
}

void disarm_traps() {
  if (--open_speculations > 0) return;
  Traps::disarm();
  if (float_constructor) PyFloat_Type.tp_vectorcall = float_constructor;
  for (PropertyTrap& trap : properties) trap.descriptor->d_getset = trap.original;
}

}  // namespace fb
