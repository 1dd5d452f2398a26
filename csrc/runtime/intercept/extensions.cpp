// An extension reads and writes tensor memory without the dispatcher. So each of its functions that Python can call is
// given a hook: pending work runs first, nothing is recorded inside, and a speculation is dropped.

#include "core/collector.h"
#include "core/hooks.h"
#include "intercept/block.h"
#include "intercept/hooked.h"
#include "intercept/libraries.h"
#include "intercept/overrides.h"
#include "trace/speculation.h"

namespace fb {
namespace {

// What a native function gives back, and so how it reports an error.
enum class Gives { kObject, kStatus };

// All but the last run code that we cannot see. The last is Python's, and an extension calls it.
enum class Purpose { kAny, kLoadsLibrary, kExecutesModule, kMakesFunction };

struct NativeFunction {
  Call::Entry original;
  Gives gives;
  Purpose purpose;

  PyObject* enter(const Call& call) const;
};

// Pybind11 and nanobind need a few for a whole library, and Cython one for each function.
using NativeFunctions = Thunks<NativeFunction, policy::kMaxNativeFunctions>;

// By the function that they stand in for. A thunk stands for itself, so that none is hooked twice.
ska::flat_hash_map<void*, void*>& thunk_of = *new ska::flat_hash_map<void*, void*>;
size_t hooked_extensions = 0;
py::handle harmless_caller;  // The code of a Python function whose native calls reach no tensor.

template <class Function>
void redirect(Function& slot, Gives gives, Purpose purpose = Purpose::kAny) {
  void* const original = reinterpret_cast<void*>(slot);
  if (!thunk_of.count(original)) {
    if (NativeFunctions::are_used_up()) return stop_recording(reasons::kTooManyNativeFunctions);
    const Call::Entry added = NativeFunctions::add({reinterpret_cast<Call::Entry>(original), gives, purpose});
    void* const thunk = reinterpret_cast<void*>(added);
    thunk_of.emplace(original, thunk);
    thunk_of.emplace(thunk, thunk);
  }
  extensions::overwrite(reinterpret_cast<void**>(&slot), thunk_of.at(original));
}

template <class Function>
void hook_slot(Function& slot, Gives gives = Gives::kObject) {
  if (extensions::contain(reinterpret_cast<void*>(slot))) redirect(slot, gives);
}

template <class... Functions>
void hook_each(Gives gives, Functions&... slots) {
  (hook_slot(slots, gives), ...);
}

// The slots that free and traverse an instance are left alone, since the collector calls them at any time.
void hook_slots(PyTypeObject& type) {
  hook_each(Gives::kObject, type.tp_new, type.tp_call, type.tp_vectorcall, type.tp_getattro, type.tp_descr_get,
            type.tp_richcompare, type.tp_iter, type.tp_iternext, type.tp_repr, type.tp_str);
  hook_each(Gives::kStatus, type.tp_init, type.tp_setattro, type.tp_descr_set);
  if (type.tp_as_buffer) hook_each(Gives::kStatus, type.tp_as_buffer->bf_getbuffer);
  if (PyMappingMethods* const mapping = type.tp_as_mapping) {
    hook_each(Gives::kObject, mapping->mp_subscript);
    hook_each(Gives::kStatus, mapping->mp_length, mapping->mp_ass_subscript);
  }
  if (PySequenceMethods* const sequence = type.tp_as_sequence) {
    hook_each(Gives::kObject, sequence->sq_item, sequence->sq_concat, sequence->sq_inplace_concat, sequence->sq_repeat,
              sequence->sq_inplace_repeat);
    hook_each(Gives::kStatus, sequence->sq_length, sequence->sq_ass_item, sequence->sq_contains);
  }
  if (PyNumberMethods* const number = type.tp_as_number) {
    for (void*& slot : std::span(reinterpret_cast<void**>(number), sizeof(PyNumberMethods) / sizeof(void*)))
      hook_slot(slot, &slot == reinterpret_cast<void**>(&number->nb_bool) ? Gives::kStatus : Gives::kObject);
  }
}

// Nanobind's own code may lie in a library of its own. The extension's is then named in the function's overloads.
bool has_items_in_an_extension(PyObject* object) {
  const PyTypeObject& type = *Py_TYPE(object);
  if (type.tp_itemsize == 0) return false;
  const size_t bytes = type.tp_basicsize + Py_SIZE(object) * type.tp_itemsize;
  return std::ranges::any_of(std::span(reinterpret_cast<void**>(object), bytes / sizeof(void*)), extensions::contain);
}

void hook_object(PyObject* object) {
  const PyTypeObject& type = *Py_TYPE(object);
  if (PyMethodDef* const definition = find_definition(object)) return hook_slot(definition->ml_meth);
  if (PyType_Check(object)) return hook_slots(*reinterpret_cast<PyTypeObject*>(object));
  if (&type == &PyGetSetDescr_Type) {
    PyGetSetDef& property = *reinterpret_cast<PyGetSetDescrObject*>(object)->d_getset;
    hook_slot(property.get);
    hook_slot(property.set, Gives::kStatus);
  } else if (type.tp_flags & Py_TPFLAGS_HAVE_VECTORCALL) {
    void*& slot = *reinterpret_cast<void**>(reinterpret_cast<char*>(object) + type.tp_vectorcall_offset);
    if (slot && (extensions::contain(slot) || has_items_in_an_extension(object))) redirect(slot, Gives::kObject);
  }
}

// A method such as `__call__` has its own copy of a slot, and a new subclass takes the slot from there.
void hook_slot_wrapper(PyObject* object) {
  if (!Py_IS_TYPE(object, &PyWrapperDescr_Type)) return;
  void*& wrapped = reinterpret_cast<PyWrapperDescrObject*>(object)->d_wrapped;
  if (const auto found = thunk_of.find(wrapped); found != thunk_of.end()) wrapped = found->second;
}

// A function or a class that an extension has just made was not there when its others were hooked.
void hook_result(PyObject* result, int depth = 2) {
  if (Py_TYPE(result)->tp_call) hook_object(result);
  if (depth == 0) return;
  if (PyTuple_Check(result) || PyList_Check(result)) {
    for (PyObject* item : std::span(PySequence_Fast_ITEMS(result), PySequence_Fast_GET_SIZE(result)))
      hook_result(item, depth - 1);
  }
  PyObject* const table = PyType_Check(result) ? reinterpret_cast<PyTypeObject*>(result)->tp_dict : result;
  if (!table || !PyDict_Check(table)) return;
  PyObject* value;
  for (Py_ssize_t at = 0; PyDict_Next(table, &at, nullptr, &value);) hook_result(value, depth - 1);
}

py::list subclasses_of(py::handle type) {
  return py::handle(reinterpret_cast<PyObject*>(&PyType_Type)).attr("__subclasses__")(type);
}

// A module need not be in `sys.modules`, and the collector lists neither native classes nor what has been frozen. So
// this follows references from all three. No Python runs until the caller is done with the result.
std::vector<PyObject*> all_objects() {
  struct Walk {
    std::vector<PyObject*> found;
    ska::flat_hash_set<PyObject*> seen;
  } walk;
  const visitproc reach = [](PyObject* object, void* given) {
    Walk& own = *static_cast<Walk*>(given);
    if ((PyObject_IS_GC(object) || Py_TYPE(object)->tp_call) && own.seen.insert(object).second)
      own.found.push_back(object);
    return 0;
  };
  const py::list tracked = py::module_::import("gc").attr("get_objects")();
  walk.seen.reserve(2 * tracked.size());
  for (py::handle object : tracked) reach(object.ptr(), &walk);
  reach(PyImport_GetModuleDict(), &walk);
  reach(reinterpret_cast<PyObject*>(&PyBaseObject_Type), &walk);
  for (size_t at = 0; at < walk.found.size(); ++at) {
    PyObject* const object = walk.found[at];
    if (PyObject_IS_GC(object)) Py_TYPE(object)->tp_traverse(object, reach, &walk);
    if (!PyType_Check(object)) continue;
    if (PyObject* const members = reinterpret_cast<PyTypeObject*>(object)->tp_dict) reach(members, &walk);
    for (py::handle subclass : subclasses_of(object)) reach(subclass.ptr(), &walk);
  }
  return std::move(walk.found);
}

void hook_all_objects() {
  const CollectorPause pause;
  const std::vector<PyObject*> objects = all_objects();
  std::ranges::for_each(objects, hook_object);
  std::ranges::for_each(objects, hook_slot_wrapper);
  // Pybind11 and the C API make all their later functions by one of these.
  for (void* maker : {reinterpret_cast<void*>(PyCMethod_New), reinterpret_cast<void*>(PyCFunction_NewEx)}) {
    for (void** slot : extensions::imports_of(maker)) redirect(*slot, Gives::kObject, Purpose::kMakesFunction);
  }
}

// A module makes its functions only as it is executed, which comes after its library is loaded.
void note_loading(PyObject* executed) {
  if (executed && PyModule_Check(executed) && extensions::contain(PyModule_GetDef(executed))) hooked_extensions = 0;
  if (any_block_is_open()) hook_new_extensions();
}

// Between that code and the native call there are at most two functions of ctypes.
bool is_called_by_harmless_code() {
  py::object frame = borrowed(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (int depth = 0; frame && depth < 3; ++depth) {
    PyFrameObject* const own = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(own))).is(harmless_caller)) return true;
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(own)));
  }
  return false;
}

PyObject* call_unrecorded(Call::Entry function, const Call& call) {
  if (!wants_recording() || TraceLock::held() || is_called_by_harmless_code()) return call.make(function);
  if (speculation) speculation->fail(reasons::kCallsNativeCode);
  if (events::listening) events::left_unfused("", reasons::kNativeCallee, events::current_site(), /*ops=*/0);
  flush_this_thread();
  open_block(&call, /*record=*/false);
  PyObject* const result = call.make(function);
  close_block(&call);
  return result;
}

PyObject* NativeFunction::enter(const Call& call) const {
  PyObject* result = gives == Gives::kObject ? nullptr : reinterpret_cast<PyObject*>(-1);
  with_python_errors([&] {
    // A thread that imports holds a lock that planning may need, so it must not wait.
    if (purpose == Purpose::kAny) wait_for_handoff();
    PyObject* const given = purpose == Purpose::kMakesFunction ? call.make(original) : call_unrecorded(original, call);
    expect_registrations();
    if (gives == Gives::kObject && given) hook_result(given);
    if (purpose == Purpose::kLoadsLibrary && given) note_loading(nullptr);
    if (purpose == Purpose::kExecutesModule && given) note_loading(static_cast<PyObject*>(call.a));
    return result = given;
  });
  return result;
}

}  // namespace

void hook_new_extensions() {
  const size_t count = extensions::count();
  if (count == hooked_extensions) return;
  hook_all_objects();
  hooked_extensions = count;
}

void hook_loader(py::handle function) {
  PyMethodDef& definition = *definition_of(function.ptr());
  // Only the one that executes a module takes a single argument.
  redirect(definition.ml_meth, Gives::kObject,
           definition.ml_flags & METH_O ? Purpose::kExecutesModule : Purpose::kLoadsLibrary);
}

void hook_instances_of(py::handle type, py::object harmless) {
  harmless_caller = harmless.release();
  const ternaryfunc call = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_call;
  for (std::vector<py::handle> types{type}; !types.empty();) {
    PyTypeObject& each = *reinterpret_cast<PyTypeObject*>(types.back().ptr());
    types.pop_back();
    if (each.tp_call == call) redirect(each.tp_call, Gives::kObject);
    for (py::handle subclass : subclasses_of(reinterpret_cast<PyObject*>(&each))) types.push_back(subclass);
  }
  hook_slot_wrapper(type.attr("__call__").ptr());
}

}  // namespace fb
