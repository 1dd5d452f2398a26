#include "launch/opaque.h"

#include "core/memory.h"
#include "core/python.h"
#include "core/tensors.h"

namespace fb {
namespace {

// A rate may change in every step. Where every dtype can hold a float, ATen's checks compare it only with 0 and 1.
bool is_free_float(const c10::IValue& value, const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments) {
  if (!value.isDouble() || !(std::abs(value.toDouble()) < 6e4)) return false;
  const std::optional<int> dtype = handle.schema().argumentIndexWithName("dtype");
  bool fits = !dtype || arguments[*dtype].isNone();
  for_each_operand(arguments, [&](const at::Tensor& x, size_t) { fits &= is_usual_float(x.scalar_type()); });
  return fits;
}

bool add_to_key(const c10::IValue& value, OpaqueCall::Key& key) {
  enum Tag : Word { kNone, kTensor, kNumber, kList, kString, kDevice };
  const auto add_number = [&](const Number& number, Tag tag) {
    key.append({tag, Word(number.type), number.word(Part::Integer), number.word(Part::Real), number.word(Part::Imag)});
    return number.defined();
  };
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return key.push_back(kNone), true;
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!is_ordinary(tensor)) return false;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      const BareDispatch bare;
      return !symbol_in(tensor) && add_number(Number::of(tensor.item()), kTensor);
    }
    key.push_back(kTensor | Word(tensor.scalar_type()) << 8 | Word(tensor.device().type()) << 16 |
                  Word(uint8_t(tensor.device().index())) << 24 | Word(tensor.dim() + 1) << 32);
    key.append(tensor.sizes().begin(), tensor.sizes().end());
    key.append(tensor.strides().begin(), tensor.strides().end());
    return true;
  }
  if (value.isScalar()) return add_number(Number::of(value.toScalar()), kNumber);
  if (value.isList()) {
    key.append({kList, value.toListRef().size()});
    return std::ranges::all_of(value.toListRef(), [&](const c10::IValue& item) {
      const bool is_operand =
          item.isTensor() && item.toTensor().defined() && !item.unsafeToTensorImpl()->is_wrapped_number();
      return (is_operand ? value.isTensorList() : item.isScalar()) && add_to_key(item, key);
    });
  }
  if (value.isString()) {
    key.append({kString, value.toStringRef().size()});
    return key.append(value.toStringRef().begin(), value.toStringRef().end()), true;
  }
  if (value.isDevice()) key.append({kDevice, Word(value.toDevice().type()), Word(value.toDevice().index())});
  return value.isDevice();
}

// What ATen gave may be laid out in another way than was recorded, or be a part of something else.
c10::Storage storage_for(const OpaqueCall::Result& wanted, const at::Tensor& given) {
  const c10::Storage& own = given.storage();
  if (own.unique() && own.resizable() && own.nbytes() == wanted.bytes && first_byte(given) == wanted.begin &&
      same(given.sizes(), wanted.geometry.sizes) && same(given.strides(), wanted.geometry.strides) &&
      given.scalar_type() == wanted.dtype && is_ordinary(given)) {
    return own;
  }
  TORCH_CHECK(same(given.sizes(), wanted.geometry.sizes) && given.scalar_type() == wanted.dtype,
              "foreach_backend: an op gave another result than it did for equal arguments, which is our fault");
  c10::Storage storage = allocated_storage(wanted.bytes, given.device());
  tensor_on(storage, wanted.dtype, wanted.geometry, wanted.begin / given.itemsize()).copy_(given);
  return storage;
}

int64_t bytes_in(const OpaqueCall& call) {
  int64_t bytes = 0;
  for (const OpaqueCall::Operand& x : call.operands)
    bytes += element_count(x.geometry.sizes) * c10::elementSize(x.dtype);
  return bytes;
}

bool have_equal_numbers(const CallRow& a, const CallRow& b) {
  return std::equal(a.numbers, a.numbers + a.call->floats.size(), b.numbers,
                    [](const Number& x, const Number& y) { return x.word(Part::Real) == y.word(Part::Real); });
}

}  // namespace

OpaqueCall::Key OpaqueCall::key_of(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments) {
  Key key{word_of(&handle.operator_name()), current_precision(),
          Word(c10::get_default_dtype_as_scalartype()) << 1 | at::globalContext().deterministicAlgorithms()};
  for (const c10::IValue& value : arguments) {
    if (is_free_float(value, handle, arguments)) {
      const double x = value.toDouble();
      key.push_back(~Word((x >= -1) + (x > -1) + (x >= 0) + (x > 0) + (x >= 1) + (x > 1)));
    } else if (!add_to_key(value, key)) {
      return {};
    }
  }
  return key;
}

OpaqueCall::OpaqueCall(const c10::OperatorHandle& handle, const char* name, c10::ArrayRef<c10::IValue> given, Key key)
    : handle(handle), name(name), key(std::move(key)) {
  for (const c10::IValue& value : given) {
    const bool is_free = is_free_float(value, handle, given);
    if (is_free) floats.push_back(arguments.size());
    // The caller may change a list later. A wrapped number would not stay one in a copy.
    arguments.push_back(is_free ? c10::IValue() : value.isList() ? c10::IValue(value.toList().copy()) : value);
  }
  for_each_operand(given, [&](const at::Tensor& tensor, size_t at) {
    operands.push_back({int(at), tensor.scalar_type(), tensor.device(), geometry_of(strided(tensor)),
                        is_destination(handle.schema().arguments()[at])});
    arguments[at] = given[at].isList() ? c10::IValue(c10::List<at::Tensor>()) : c10::IValue();
    if (!tensor.is_cpu()) device = tensor.device();
  });
}

torch::jit::Stack OpaqueCall::bind(c10::ArrayRef<char*> addresses, const Number* numbers) const {
  torch::jit::Stack stack = arguments;
  for (int at : floats) stack[at] = numbers++->real;
  for (size_t at = 0; at < operands.size(); ++at) {
    const Operand& operand = operands[at];
    at::Tensor tensor = tensor_at(addresses[at], operand.dtype, operand.device, operand.geometry);
    c10::IValue& value = stack[operand.argument];
    if (!value.isList()) {
      value = std::move(tensor);
      continue;
    }
    if (value.toListRef().empty()) value = c10::List<at::Tensor>();  // the kept one is shared
    value.toTensorList().push_back(std::move(tensor));
  }
  return stack;
}

void OpaqueCall::add_contiguous_result(IntArrayRef sizes) {
  const c10::ScalarType dtype = operands[0].dtype;
  results.push_back({dtype, contiguous(sizes), 0, element_count(sizes) * c10::elementSize(dtype)});
}

at::Tensor tensor_at(char* address, c10::ScalarType dtype, c10::Device device, Strided view) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), span(view) * c10::elementSize(dtype),
                       c10::DataPtr(address, device));
  return tensor_on(std::move(storage), dtype, view);
}

void run_alone(const CallRow& row, Delivery deliver) {
  const OpaqueCall& call = *row.call;
  torch::jit::Stack stack = call.bind(row.operands, row.numbers);
  try {
    const ScopedPrecision precision(call.precision);
    call.handle.callBoxed(stack);
  } catch (const c10::Error& error) {
    is_shortage(error) ? throw Shortage{std::current_exception()} : throw;
  }
  if (call.results.empty()) return;
  size_t next = 0;
  for_each_operand(stack, [&](const at::Tensor& given, size_t) {
    const c10::Storage storage = storage_for(call.results.at(next), given);
    deliver(row, next++, storage, static_cast<char*>(storage.mutable_data()));
  });
  TORCH_INTERNAL_ASSERT(next == call.results.size());
}

void run_calls(std::span<const CallRow> rows, int label, Delivery deliver) {
  const BareDispatch bare;
  std::map<std::vector<Word>, std::vector<const CallRow*>> alike;
  std::vector<const CallRow*>* last = nullptr;
  for (const CallRow& row : rows) {
    const OpaqueCall& call = *row.call;
    if (const Reason* const reason = call.why_alone()) {
      run_alone(row, deliver);
      if (events::listening) events::left_unfused(call.name, reason, row.site, 1, bytes_in(call));
      continue;
    }
    if (!last || last->back()->call != &call || last->back()->unit != row.unit ||
        !have_equal_numbers(*last->back(), row)) {
      std::vector<Word> key(call.batch_key.begin(), call.batch_key.end());
      for (size_t at = 0; at < call.floats.size(); ++at) key.push_back(row.numbers[at].word(Part::Real));
      key.push_back(row.unit);
      last = &alike[key];
    }
    last->push_back(&row);
  }
  for (const auto& [key, members] : alike) {
    const ScopedPrecision precision(members[0]->call->precision);
    events::launched(label, members[0]->call->rule(members, deliver), members.size(), members.size());
  }
}

}  // namespace fb
