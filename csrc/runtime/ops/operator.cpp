#include "ops/operator.h"

#include "core/planner.h"

namespace fb {
namespace {

py::object option_to_python(const c10::IValue& value, const std::string& name) {
  if (value.isNone()) return py::none();
  if (name == "dtype") return to_python(value.toScalarType());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return to_python(value.toDevice());
  if (value.isIntList()) return py::cast(value.toIntVector());
  return py::ellipsis();
}

void read_binding(Operator& op, py::object binding) {
  op.parameters = to_vector(binding.attr("parameters"), [](py::handle parameter) {
    const py::object fallback = parameter.attr("fallback");
    return Operator::Parameter{to_position(parameter.attr("position")),
                               fallback.is_none() ? Number() : to_number(fallback.ptr()),
                               parameter.attr("takes_tensor").cast<bool>(), parameter.attr("per_item").cast<bool>(),
                               parameter.attr("in_list").cast<bool>()};
  });
  TORCH_INTERNAL_ASSERT(op.parameters.size() <= kMaxArguments);
  op.options = to_vector(binding.attr("options"), to_int);
  op.destination = to_position(binding.attr("destination"));
  op.unit = to_position(binding.attr("unit"));
  op.selector = to_position(binding.attr("selector"));
  const py::object op_def = binding.attr("op_def");
  op.subscript = op_def.attr("subscript").cast<bool>();
  op.foreach = binding.attr("foreach").cast<bool>();
  op.is_elementwise = ShapeRule(to_int(op_def.attr("shape"))) == ShapeRule::Broadcast;
  if (!op_def.attr("accumulation").is_none()) op.accumulates = keep_text(op_def.attr("name").cast<std::string>());
  op.python = binding.release().ptr();
}

// Ids order plans and place predictions, so they follow from the call, and not from which calls the process saw first.
int id_for(const Signature& signature) {
  static auto& taken = *new std::unordered_set<int>;
  std::ostringstream text;
  text << signature.op->handle.operator_name();
  text.write(reinterpret_cast<const char*>(&signature.type), sizeof(CallType));
  for (const c10::IValue& option : signature.options) text << option << ',';
  int id = std::hash<std::string>()(text.str()) % (1 << 29);
  while (!taken.insert(id).second) ++id;
  return id;
}

void read_signature(Signature& signature, py::object found) {
  signature.id = id_for(signature);
  signature.destination = to_position(found.attr("destination"));
  signature.divisor = to_position(found.attr("divisor"));
  signature.dtype = to_dtype(found.attr("dtype"));
  signature.device = to_device(found.attr("device"));
  signature.slots = to_vector(found.attr("slots"), to_slot);
  signature.lazy_slots = to_vector(found.attr("lazy_slots"), to_slot);
  signature.shape = ShapeRule(to_int(found.attr("shape")));
  signature.stride_rule = StrideRule(to_int(found.attr("stride_rule")));
  signature.stride_inputs = to_vector(found.attr("stride_inputs"), to_stride_input);
  signature.min_numel = found.attr("min_numel").cast<int64_t>();
  signature.dims = found.attr("dims").cast<std::vector<int64_t>>();
  signature.keepdim = found.attr("keepdim").cast<bool>();
  signature.even_list = found.attr("even_list").cast<bool>();
  if (const py::object accumulation = found.attr("accumulation"); !accumulation.is_none()) {
    Signature whole{signature.op, signature.type};
    whole.type.args[1].kind = Kind::List;
    whole.type.args[2] = {};
    read_signature(whole, accumulation);
    whole.step_signature = &signature;
    signature.accumulation = std::make_shared<Signature>(std::move(whole));
  }
  signature.python = found.release().ptr();
}

bool same_options(c10::ArrayRef<c10::IValue> a, c10::ArrayRef<c10::IValue> b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const c10::IValue& x, const c10::IValue& y) {
    if (!x.isList() || !y.isList()) return x.isSameIdentity(y) || x == y;
    return std::ranges::equal(x.toListRef(), y.toListRef(),
                              [](const c10::IValue& i, const c10::IValue& j) { return i.isSameIdentity(j); });
  });
}

}  // namespace

Argument::Argument(const c10::Scalar& scalar) : number(Number::of(scalar)), strange(!number.defined()) {
  if (!scalar.isSymFloat() && !scalar.isSymInt()) return;
  const py::gil_scoped_acquire gil;
  const c10::SymNode node = scalar.isSymFloat() ? scalar.toSymFloat().toSymNodeImpl() : scalar.toSymInt().toSymNode();
  if (const auto* const in_python = dynamic_cast<torch::impl::PythonSymNodeImpl*>(node.get()))
    *this = lazy_argument(py::getattr(in_python->getPyObj(), "number", py::none()).ptr());
}

Argument::Argument(const at::Tensor& given) {
  if (!given.defined()) return;
  if (!given.unsafeGetTensorImpl()->is_wrapped_number() || !is_ordinary(given)) {
    tensor = &given;
    return;
  }
  if (symbol_in(given)) {
    const py::gil_scoped_acquire gil;
    *this = lazy_argument(symbol_in(given));
    return;
  }
  const void* const data = given.const_data_ptr();
  switch (given.scalar_type()) {
    case c10::kDouble:
      number = Number::of_real(*static_cast<const double*>(data));
      break;
    case c10::kLong:
      number = Number::of_integer(*static_cast<const int64_t*>(data));
      break;
    case c10::kBool:
      number = Number::of_integer(*static_cast<const bool*>(data), c10::kBool);
      break;
    case c10::kComplexDouble:
      number = Number::of(*static_cast<const c10::complex<double>*>(data));
      break;
    default:
      strange = true;
  }
}

bool has_symbol(const c10::IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), has_symbol);
  const bool is_wrapped = value.isTensor() && value.unsafeToTensorImpl()->is_wrapped_number();
  return is_wrapped ? symbol_in(value.toTensor()) != nullptr : value.isSymFloat() || value.isSymInt();
}

void Arguments::add(const c10::IValue& value) {
  auto& list = lists[args.size()];
  Argument& added = args.emplace_back();
  if (value.isTensor()) {
    added = value.toTensor();
  } else if (value.isScalar()) {
    added = value.toScalar();
  } else if (value.isList() && !value.toListRef().empty()) {
    if (value.toListRef()[0].isScalar() && has_symbol(value)) {
      for (const c10::IValue& item : value.toListRef()) items.emplace_back(item.toScalar());
      return void(added.items = items.data());
    }
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor()) {
        list.push_back(&item.toTensor());
      } else {
        added.strange |= !numbers.emplace_back(item.isScalar() ? Number::of(item.toScalar()) : Number()).defined();
      }
    }
    added.list = list;
    if (list.empty()) added.numbers = numbers;
  } else {
    added.strange = !value.isNone();
  }
}

const char* keep_text(const std::string& text) {
  static auto& kept = *new std::unordered_set<std::string>;
  return kept.insert(text).first->c_str();
}

Operator& operator_of(const c10::OperatorHandle& handle) {
  // ATen's operators are never unregistered, so their addresses are safe keys.
  static auto& known = *new ska::flat_hash_map<const void*, Operator*>;
  const c10::OperatorName& name = handle.operator_name();
  if (const auto found = known.find(&name); found != known.end()) return *found->second;

  auto op = std::make_unique<Operator>(Operator{handle});
  op->composite = handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  op->composition = composition_of(name);
  ask_python([&] {
    const py::object facts = planner.attr("classify")(name.name, name.overload_name);
    op->name = keep_text(facts.attr("name").cast<std::string>());
    op->access = Access(to_int(facts.attr("access")));
    op->role = Role(to_int(facts.attr("role")));
    op->counted = facts.attr("counted").cast<bool>();
    op->random = facts.attr("random").cast<bool>();
    op->is_opaque = facts.attr("is_opaque").cast<bool>();
    op->waits = facts.attr("waits").cast<bool>();
    if (const py::object binding = facts.attr("binding"); !binding.is_none()) read_binding(*op, binding);
  });
  return *(known[&name] = op.release());
}

Operator& operator_named(const char* name, const char* overload) {
  return operator_of(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
}

const Signature& opaque_signature_of(Operator& op, c10::Device device) {
  for (const Signature& known : op.signatures) {
    if (known.is_opaque && known.device == device) return known;
  }
  Signature signature{.op = &op, .type = {{ArgType{.device = device}}, c10::ScalarType::Undefined}, .is_opaque = true};
  signature.reason = ask_python([&] { return to_reason(planner.attr("why_unusable")(to_python(device))); });
  signature.id = id_for(signature);
  signature.destination = op.handle.schema().is_mutable() ? 0 : -1;
  signature.device = device;
  return op.signatures.emplace_back(std::move(signature));
}

const Signature& signature_of(Operator& op, const CallType& type, c10::ArrayRef<c10::IValue> options) {
  const auto suits = [&](const Signature& known) { return known.type == type && same_options(known.options, options); };
  if (op.latest && suits(*op.latest)) return *op.latest;
  for (const Signature& known : op.signatures) {
    if (suits(known)) return *(op.latest = &known);
  }
  Signature& signature = op.signatures.emplace_back(Signature{&op, type});
  auto forget = c10::make_scope_exit([&] { op.signatures.pop_back(); });
  for (const c10::IValue& option : options) signature.options.push_back(option.deepcopy());

  // Python makes the call on tiny tensors. That must happen on this thread's streams, which a graph may be capturing.
  std::vector<c10::Stream> streams;
  for (const ArgType& arg : type.args) {
    if (has_streams(arg.device)) streams.push_back(current_stream(arg.device));
  }
  const auto ask = [&] {
    py::list args, values;
    for (size_t at = 0; at < op.parameters.size(); ++at) {
      const ArgType& arg = type.args[at];
      args.append(py::make_tuple(int(arg.kind), to_python(arg.dtype), to_python(arg.device)));
    }
    for (size_t at = 0; at < options.size(); ++at) {
      values.append(option_to_python(options[at], op.handle.schema().arguments()[op.options[at]].name()));
    }
    const py::object found = planner.attr("describe_call")(py::handle(static_cast<PyObject*>(op.python)), args, values);
    if (PyExceptionInstance_Check(found.ptr())) {
      signature.reason = to_reason(found.attr("reason"));
      signature.refused = found.attr("refused").cast<bool>();
    } else {
      read_signature(signature, found);
    }
  };
  ask_python(ask, streams);
  forget.release();
  return signature;
}

}  // namespace fb
