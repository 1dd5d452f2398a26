// The commonest calls are recorded straight from Python. Torch's argument parser and dispatcher cost twice as much
// as recording does. Any call that is not of the plainest kind takes the long way.

#include "core/hooks.h"
#include "intercept/dispatch.h"
#include "intercept/hooked.h"
#include "record/opaque.h"
#include "record/plain.h"
#include "record/record.h"

namespace fb {
namespace {

// One way to call a function, by its schema.
struct Overload {
  struct Parameter {
    PyObject* keyword;  // interned
    Number fallback;
    bool by_position;
    bool optional = false;
  };

  struct Option {
    enum Type { kDims, kFlag, kNumber, kOther };
    PyObject* keyword;
    Type type;
    bool by_position, required;
  };

  Operator* op;
  std::vector<Parameter> parameters;
  std::vector<Option> options;
  c10::SmallVector<c10::IValue, 4> defaults;  // of the options
};

bool is_unwatched() {
  static constexpr c10::DispatchKeySet kAutocast = keys_of_all_devices(&DeviceType::autocast);
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  return local.included_.has(kRecordKey) && !local.excluded_.has(kRecordKey) && local.excluded_.has_all(kAutocast) &&
         is_direct({}) && !at::impl::torch_function_mode_enabled() && !at::hasCallbacks();
}

const at::Tensor* exact_tensor(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  return is_ordinary(tensor) ? &tensor : nullptr;
}

Number exact_number(PyObject* object) {
  if (PyFloat_CheckExact(object)) return Number::of_real(PyFloat_AS_DOUBLE(object));
  int overflow = !PyLong_CheckExact(object);
  const int64_t integer = overflow ? 0 : PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow ? Number() : Number::of_integer(integer);
}

// Empty for anything but a list or a tuple.
c10::ArrayRef<PyObject*> exact_items(PyObject* object) {
  if (!object || !(PyList_CheckExact(object) || PyTuple_CheckExact(object))) return {};
  return {PySequence_Fast_ITEMS(object), size_t(PySequence_Fast_GET_SIZE(object))};
}

// The arguments of a call from Python, matched to one overload.
class Matcher {
 public:
  Matcher(PyObject* self, PyObject* positional, PyObject* keywords) : keywords_(keywords) {
    if (self) given_.push_back(self);
    for (Py_ssize_t at = 0; positional && at < PyTuple_GET_SIZE(positional); ++at) {
      given_.push_back(PyTuple_GET_ITEM(positional, at));
    }
  }

  bool match(const Overload& overload, bool wraps_numbers) {
    bound.args.clear();
    width = 0;
    if (given_.size() > overload.parameters.size() + overload.options.size()) return false;
    Py_ssize_t keywords_left = keywords_ ? PyDict_GET_SIZE(keywords_) : 0;
    for (size_t at = 0; at < overload.parameters.size(); ++at) {
      const Overload::Parameter& own = overload.parameters[at];
      PyObject* object = at < given_.size() ? given_[at] : nullptr;
      if (object && !own.by_position) return false;
      if (!object && keywords_left && own.keyword && (object = PyDict_GetItem(keywords_, own.keyword))) --keywords_left;
      Argument& arg = bound.args.emplace_back(own.fallback);
      if (object ? !read(object, overload.op->parameters[at], at, wraps_numbers, arg)
                 : !arg.number.defined() && !own.optional)
        return false;
    }
    options = overload.defaults;
    for (size_t at = 0, position = overload.parameters.size(); at < overload.options.size(); ++at, ++position) {
      const Overload::Option& own = overload.options[at];
      PyObject* object = position < given_.size() ? given_[position] : nullptr;
      if (object && !own.by_position) return false;
      if (!object && keywords_left && (object = PyDict_GetItem(keywords_, own.keyword))) --keywords_left;
      if (!object && own.required) return false;
      if (!object || (object == Py_None && !own.required && overload.defaults[at].isNone())) continue;
      if (chosen_.empty() || options.data() != chosen_.data()) chosen_ = overload.defaults, options = chosen_;
      if (!read_option(object, own.type, chosen_[at])) return false;
    }
    return keywords_left == 0;
  }

  Arguments bound;
  c10::ArrayRef<c10::IValue> options;
  size_t width = 0;

 private:
  static bool read_option(PyObject* object, Overload::Option::Type type, c10::IValue& value) {
    if (type == Overload::Option::kFlag) return value = object == Py_True, PyBool_Check(object);
    if (type == Overload::Option::kNumber) {
      const Number number = exact_number(object);
      return number.defined() && (value = number.scalar(), true);
    }
    const c10::ArrayRef<PyObject*> items = PyLong_CheckExact(object) ? c10::ArrayRef(object) : exact_items(object);
    if (type != Overload::Option::kDims || items.empty() || items.size() > 7) return false;
    uint64_t key = 1;
    for (PyObject* item : items) {
      const Number dim = exact_number(item);
      if (dim.type != c10::kLong || dim.integer != int8_t(dim.integer)) return false;
      key = key << 8 | uint8_t(dim.integer);
    }
    // A list costs more to make than the rest of the call does. Guarded by the GIL.
    static auto& lists = *new ska::flat_hash_map<uint64_t, c10::IValue>;
    c10::IValue& known = lists[key];
    if (known.isNone()) {
      std::vector<int64_t> dims;
      for (PyObject* item : items) dims.push_back(exact_number(item).integer);
      known = dims;
    }
    return value = known, true;
  }

  bool read(PyObject* object, const Operator::Parameter& parameter, size_t at, bool wraps_numbers, Argument& arg) {
    arg = {};
    if (parameter.per_item) return read_list(object, parameter.takes_tensor, at, arg);
    if (parameter.takes_tensor && (arg.tensor = exact_tensor(object))) return true;
    if (parameter.takes_tensor && !(wraps_numbers && at == 1)) return false;
    return (arg.number = exact_number(object)).defined() ||
           (speculation && !(arg = speculation->group_number(object)).strange);
  }

  bool read_list(PyObject* object, bool of_tensors, size_t at, Argument& arg) {
    const c10::ArrayRef<PyObject*> items = exact_items(object);
    if (items.empty() || (width && items.size() != width)) return false;
    width = items.size();
    if (!of_tensors) {
      bound.numbers.clear();
      for (PyObject* item : items) {
        if (!bound.numbers.emplace_back(exact_number(item)).defined()) return false;
      }
      return arg.numbers = bound.numbers, true;
    }
    // Torch's parser may take a list of 0-dim tensors for one of numbers.
    if (const ReadingSizes reading;
        !THPVariable_CheckExact(items[0]) || (at > 0 && THPVariable_Unpack(items[0]).dim() == 0))
      return false;
    // Another thread may change the list while this one waits for the trace.
    PyObject* const kept = (held_[at] = owned(PySequence_Tuple(object))).ptr();
    bound.lists[at].resize(width);
    for (size_t row = 0; row < width; ++row) {
      PyObject* const item = PyTuple_GET_ITEM(kept, row);
      if (!THPVariable_CheckExact(item)) return false;
      bound.lists[at][row] = &THPVariable_Unpack(item);
    }
    return arg.list = bound.lists[at], true;
  }

  PyObject* const keywords_;
  c10::SmallVector<c10::IValue, 4> chosen_;
  c10::SmallVector<PyObject*, 6> given_;
  std::array<py::object, kMaxArguments> held_;
};

// A call has few keywords, and `PyDict_GetItemString` would make a string.
PyObject* keyword(PyObject* keywords, const char* name) {
  PyObject *key, *value;
  for (Py_ssize_t at = 0; keywords && PyDict_Next(keywords, &at, &key, &value);) {
    if (PyUnicode_Check(key) && PyUnicode_CompareWithASCIIString(key, name) == 0) return value;
  }
  return nullptr;
}

// For the opaque ops that have a fast path. Their tensors are matrices or come in a list, and are given by position.
bool read_arguments(const c10::FunctionSchema& schema, PyObject* self, const Call& call,
                    c10::SmallVector<c10::IValue, 6>& values) {
  PyObject *const positional = static_cast<PyObject*>(call.a), *const keywords = static_cast<PyObject*>(call.b);
  Py_ssize_t next = 0, keywords_left = keywords ? PyDict_GET_SIZE(keywords) : 0;
  for (const c10::Argument& argument : schema.arguments()) {
    PyObject* given = std::exchange(self, nullptr);
    if (!given && !argument.kwarg_only() && next < PyTuple_GET_SIZE(positional))
      given = PyTuple_GET_ITEM(positional, next++);
    const c10::TypeKind kind = argument.type()->kind();
    if (argument.is_out() && (given = keyword(keywords, "out"))) --keywords_left;
    if (argument.default_value()) {
      if (!given && keywords_left && (given = keyword(keywords, argument.name().c_str()))) --keywords_left;
      const Number number = given ? exact_number(given) : Number::of(argument.default_value()->toScalar());
      if (!number.defined() || (kind == c10::TypeKind::IntType && number.type != c10::kLong)) return false;
      values.emplace_back(number.scalar());
    } else if (kind == c10::TypeKind::TensorType) {
      const at::Tensor* const matrix = given ? exact_tensor(given) : nullptr;
      if (!matrix || matrix->dim() != 2) return false;
      values.emplace_back(*matrix);
    } else {
      const c10::ArrayRef<PyObject*> items = exact_items(given);
      if (items.empty()) return false;
      c10::List<at::Tensor> list;
      list.reserve(items.size());
      for (PyObject* item : items) {
        const at::Tensor* const array = exact_tensor(item);
        if (!array || array->dim() == 0) return false;
        list.push_back(*array);
      }
      values.emplace_back(std::move(list));
    }
  }
  return next == PyTuple_GET_SIZE(positional) && keywords_left == 0;
}

struct FastPath : Hook {
  std::vector<std::pair<std::string, std::string>> names;  // of its overloads
  bool wraps_numbers, is_method, gives_first, is_opaque;
  std::vector<Overload> overloads;
  std::array<Operator*, 2> opaque_forms = {};  // without `out=` and with it

  PyObject* enter(const Call& call) {
    if (names.empty() && speculation) {
      const bool is_fast = is_unwatched();
      const auto as_usual = [&] { return is_fast ? read_item(call) : proceed(call); };
      return with_python_errors(
          [&] { return speculation->item(is_fast ? exact_tensor(call.self) : nullptr, as_usual).release().ptr(); });
    }
    if (!is_unwatched()) return proceed(call);
    return with_python_errors([&] {
      return names.empty() ? read_item(call) : is_opaque ? record_opaque_call(call) : record_call(call);
    });
  }

  PyObject* read_item(const Call& call) const {
    const at::Tensor* const tensor = exact_tensor(call.self);
    if (!tensor || !tensor->is_cpu() || tensor->numel() != 1 || !fits_storage(*tensor, 1)) return proceed(call);
    const c10::ScalarType dtype = tensor->scalar_type();
    if (dtype != c10::kFloat && dtype != c10::kDouble) return proceed(call);
    if (!Trace::idle()) {
      const TraceLock lock;
      flush_for_access(*tensor, Access::Read);
    }
    const void* const data = tensor->const_data_ptr();
    return PyFloat_FromDouble(dtype == c10::kFloat ? *static_cast<const float*>(data)
                                                   : *static_cast<const double*>(data));
  }

  PyObject* record_opaque_call(const Call& call) {
    const bool has_out = !is_method && keyword(static_cast<PyObject*>(call.b), "out");
    Operator*& opaque = opaque_forms[has_out];
    if (!opaque) {
      const TraceLock lock;
      opaque = &operator_named(names[0].first.c_str(), has_out ? "out" : "");
    }
    c10::SmallVector<c10::IValue, 6> arguments;
    if ((has_out && opaque->role != Role::Multiplies) ||
        !read_arguments(opaque->handle.schema(), is_method ? call.self : nullptr, call, arguments))
      return proceed(call);
    if (opaque->composition && opaque->composition->applies(arguments)) return proceed(call);
    if (speculation) {
      c10::SmallVector<Argument, 4> tensors;
      for_each_tensor(arguments, [&](const at::Tensor& tensor) { tensors.emplace_back(tensor); });
      if (opaque->role == Role::Stacks || speculation->must_see(tensors, nullptr)) return proceed(call);
    }
    Returns returns;
    if (const TraceLock lock;
        const Reason* reason = record_opaque(*opaque, arguments, reasons::kNoFusedForm, returns)) {
      count_unfused(opaque->name, reason, c10::ArrayRef<c10::IValue>(arguments));
      for_each_tensor(arguments, [&](const at::Tensor& tensor) {
        flush_for_access(tensor, has_out ? Access::ReadWrite : Access::Read);
      });
      Trace::make_room();
    }
    if (!returns.empty()) return THPVariable_Wrap(std::move(returns[0]).toTensor());
    const NotRecording plain;
    return proceed(call);
  }

  void resolve() {
    std::vector<Overload> found;
    {
      const TraceLock lock;
      for (const auto& [name, overload] : names) {
        found.push_back({&operator_named(name.c_str(), overload.c_str())});
      }
    }
    for (Overload& overload : found) {
      TORCH_INTERNAL_ASSERT(overload.op->python, overload.op->name, " is not in the op table");
      const auto& arguments = overload.op->handle.schema().arguments();
      for (const Operator::Parameter& parameter : overload.op->parameters) {
        Overload::Parameter& own =
            overload.parameters.emplace_back(Overload::Parameter{nullptr, parameter.fallback, false});
        if (parameter.index < 0) continue;
        const c10::Argument& argument = arguments[parameter.index];
        own.by_position = !argument.kwarg_only();
        if (parameter.index > 0) own.keyword = PyUnicode_InternFromString(argument.name().c_str());
        const auto& fallback = argument.default_value();
        if (fallback && fallback->isScalar()) own.fallback = Number::of(fallback->toScalar());
        own.optional = fallback && fallback->isNone();
      }
      for (int index : overload.op->options) {
        using Option = Overload::Option;
        const c10::Argument& argument = arguments[index];
        const std::string type = argument.type()->str();
        overload.options.push_back({PyUnicode_InternFromString(argument.name().c_str()),
                                    type.starts_with("int[]") ? Option::kDims
                                    : type == "bool"          ? Option::kFlag
                                    : type == "Scalar"        ? Option::kNumber
                                                              : Option::kOther,
                                    !argument.kwarg_only(), !argument.default_value()});
        overload.defaults.push_back(argument.default_value().value_or(c10::IValue()));
      }
    }
    if (overloads.empty()) overloads = std::move(found);
  }

  PyObject* record_call(const Call& call) {
    if (overloads.empty()) resolve();
    const bool takes_arguments = !(definition->ml_flags & METH_NOARGS);
    PyObject* const positional = takes_arguments ? static_cast<PyObject*>(call.a) : nullptr;
    Matcher matcher(is_method ? call.self : nullptr, positional,
                    takes_arguments ? static_cast<PyObject*>(call.b) : nullptr);
    for (const Overload& overload : overloads) {
      if (!matcher.match(overload, wraps_numbers)) continue;
      return overload.op->foreach ? record_foreach(call, overload, matcher) : record_single(call, overload, matcher);
    }
    return proceed(call);
  }

  PyObject* record_single(const Call& call, const Overload& overload, const Matcher& matcher) const {
    const c10::ArrayRef<Argument> args = matcher.bound.args;
    const int written = overload.op->destination;
    if (speculation && speculation->must_see(args, written < 0 ? nullptr : args[written].tensor)) return proceed(call);
    at::Tensor result;
    bool recorded, may_be_opaque = false;
    {
      const TraceLock lock;
      recorded = record_or_flush(*overload.op, args, matcher.options, result,
                                 [&](const Reason*) -> const Reason* { return may_be_opaque = true, nullptr; });
      if (!recorded && overload.op->waits) Trace::get().flush_streams();
    }
    if (may_be_opaque) return proceed(call);
    if (!recorded) {
      const NotRecording plain;
      return proceed(call);
    }
    return written < 0 ? THPVariable_Wrap(std::move(result)) : Py_NewRef(call.self);
  }

  PyObject* record_foreach(const Call& call, const Overload& overload, const Matcher& matcher) const {
    std::vector<at::Tensor> results;
    const auto recorded = [&] {
      const TraceLock lock;
      const auto record = speculation ? record_items : record_list;
      return record(*overload.op, matcher.bound.args, matcher.options, matcher.width, results);
    };
    if (!recorded()) return proceed(call);
    if (overload.op->destination >= 0) {
      return Py_NewRef(gives_first ? PyTuple_GET_ITEM(static_cast<PyObject*>(call.a), 0) : Py_None);
    }
    py::tuple wrapped(results.size());
    for (size_t at = 0; at < results.size(); ++at) {
      PyTuple_SET_ITEM(wrapped.ptr(), at, to_python(std::move(results[at])).release().ptr());
    }
    return wrapped.release().ptr();
  }
};

using FastPaths = Hooks<FastPath, 320>;

PyGetSetDef* grad_property = nullptr;
getter original_grad = nullptr;

// Optimizers ask each parameter for it several times. For a leaf there is nothing to warn of.
PyObject* get_grad(PyObject* object, void* closure) {
  const c10::TensorImpl* const impl = THPVariable_Unpack(object).unsafeGetTensorImpl();
  const auto* const meta = impl ? static_cast<torch::autograd::AutogradMeta*>(impl->autograd_meta()) : nullptr;
  if (THPVariable_CheckExact(object) && meta && !meta->is_view_ && !meta->grad_fn_ && meta->grad_.defined() &&
      !at::impl::torch_function_mode_enabled()) {
    if (PyObject* const known = meta->grad_.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj()) return Py_NewRef(known);
  }
  return original_grad(object, closure);
}

}  // namespace

void add_fast_path(py::handle entry) {
  const py::object function = entry.attr("function");
  const int flags = definition_of(function.ptr())->ml_flags & ~METH_STATIC;
  if (flags != METH_NOARGS && flags != (METH_VARARGS | METH_KEYWORDS)) return;
  FastPath* const fast_path = FastPaths::add(function.ptr());
  if (!fast_path) return;
  fast_path->names = entry.attr("overloads").cast<decltype(fast_path->names)>();
  fast_path->wraps_numbers = entry.attr("wraps_numbers").cast<bool>();
  fast_path->gives_first = entry.attr("gives_first").cast<bool>();
  fast_path->is_opaque = entry.attr("is_opaque").cast<bool>();
  fast_path->is_method = PyObject_TypeCheck(function.ptr(), &PyMethodDescr_Type);
}

void add_grad_fast_path(py::handle descriptor) {
  TORCH_CHECK_TYPE(Py_IS_TYPE(descriptor.ptr(), &PyGetSetDescr_Type), "`grad` is not a native property");
  grad_property = reinterpret_cast<PyGetSetDescrObject*>(descriptor.ptr())->d_getset;
  original_grad = grad_property->get;
}

void arm_fast_paths() {
  FastPaths::arm();
  if (grad_property) grad_property->get = get_grad;
}

void disarm_fast_paths() {
  FastPaths::disarm();
  if (grad_property) grad_property->get = original_grad;
}

}  // namespace fb
