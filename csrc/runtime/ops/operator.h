// What the recorder knows of an ATen operator and of its typed calls. Python supplies each fact once.
#pragma once

#include "core/geometry.h"
#include "core/number.h"

namespace fb {

struct ArgType {
  Kind kind = Kind::Absent;
  c10::ScalarType dtype = c10::kBool;
  c10::Device device = c10::kCPU;

  bool operator==(const ArgType&) const = default;
};

// A definition's operands, then the tensor given as `out=`.
constexpr int kMaxArguments = 5;

struct CallType {
  std::array<ArgType, kMaxArguments> args;
  c10::ScalarType default_dtype;

  bool operator==(const CallType& other) const { return std::memcmp(this, &other, sizeof(CallType)) == 0; }
};
static_assert(sizeof(CallType) == 4 * kMaxArguments + 1, "it is compared as bytes");

struct Operator;

// Read from Signature in foreach_backend/plan/signature.py.
struct Signature {
  const Operator* op;
  CallType type;
  std::vector<c10::IValue> options;
  const Reason* reason = nullptr;  // set if the call cannot be recorded, and then nothing below is
  bool is_opaque = false;          // it has no kernel, and of the fields below only an id, a device and a destination
  bool refused = false;            // PyTorch raises

  void* python = nullptr;
  int id = 0;
  int destination = -1, divisor = -1;
  c10::ScalarType dtype = c10::kBool;
  c10::Device device = c10::kCPU;
  std::vector<Slot> slots, lazy_slots;
  ShapeRule shape = ShapeRule::Broadcast;
  StrideRule stride_rule = StrideRule::Contiguous;
  std::vector<StrideInput> stride_inputs;
  int64_t min_numel = 0;
  std::vector<int64_t> dims;
  bool keepdim = false, even_list = false;
  std::shared_ptr<const Signature> accumulation;  // describes a run of this call as one op on (total, items)
  const Signature* step_signature = nullptr;      // in an accumulation, the call that it repeats
};

// How an op is recorded as several others, or as another one. Its tensors are ordinary, and need no gradients. It does
// not apply to what PyTorch might refuse.
struct Composition {
  bool (*applies)(c10::ArrayRef<c10::IValue> arguments);
  c10::SmallVector<c10::IValue, 2> (*run)(c10::ArrayRef<c10::IValue> arguments);
};

const Composition* composition_of(const c10::OperatorName& name);

struct Operator {
  struct Parameter {
    int index;  // in the schema, or -1 if it has none and `fallback` stands in
    Number fallback;
    bool takes_tensor, per_item, in_list;
  };

  c10::OperatorHandle handle;
  const char* name;
  Access access;
  Role role;
  bool counted;  // reports count it as an unfused op
  bool composite;
  bool waits;  // it may make the host wait for a stream
  bool random;
  bool is_opaque;  // it may be recorded where it has no kernel

  const Composition* composition = nullptr;
  Operator* functional = nullptr;  // of a product that writes a given tensor, once it has been needed

  // The rest is set if a definition in the op table covers it.
  void* python = nullptr;
  std::vector<Parameter> parameters;
  std::vector<int> options;  // their indices in the schema
  bool subscript = false;
  int destination = -1;
  int unit = -1;      // the position of an `alpha` that may be Kind::One
  int selector = -1;  // the position of a number whose known values have kernels of their own
  bool foreach = false, is_elementwise = false;
  const char* accumulates = nullptr;  // the name of the op, if it can form a running total
  std::deque<Signature> signatures;
  const Signature* latest = nullptr;
};

inline bool is_collective(Role role) {
  return role == Role::AllReduces || role == Role::AllGathers || role == Role::ReduceScatters ||
         role == Role::AllToAlls;
}

inline bool is_solver(Role role) { return role == Role::Solves || role == Role::SolvesOrRaises; }

// One argument of a call in progress.
struct Argument {
  Argument() = default;
  Argument(const Number& number) : number(number) {}
  Argument(const c10::Scalar& scalar);
  Argument(const at::Tensor& given);

  // The argument that one item of a foreach call gets.
  Argument item(size_t index) const {
    if (items) return items[index];
    return !list.empty() ? Argument(*list[index]) : !numbers.empty() ? Argument(numbers[index]) : *this;
  }

  const at::Tensor* tensor = nullptr;
  Number number;
  c10::ArrayRef<const at::Tensor*> list;
  c10::ArrayRef<Number> numbers;
  const Argument* items = nullptr;  // in place of `numbers`, if some of them are lazy
  int by_group = -1;  // the speculation's index of a number that differs among groups; `number` then has only a type
  bool strange = false;
  bool is_lazy = false;  // `tensor` holds a Python number, which is between the two parts of `number` if it is finite
};

// True for a symbolic number, or a list with one. It may take the GIL, so it must not be called with the trace's lock.
bool has_symbol(const c10::IValue& value);

// Is given the Python object of such a number, and makes a lazy argument or a strange one. Needs the GIL.
inline Argument (*lazy_argument)(PyObject* symbol);

// The arguments of a call, in the order of the operator's parameters, with room for their lists.
struct Arguments {
  c10::SmallVector<Argument, kMaxArguments> args;
  std::array<std::vector<const at::Tensor*>, kMaxArguments> lists;
  std::vector<Number> numbers;  // no op has two such lists
  std::vector<Argument> items;

  void add(const c10::IValue& value);
};

// These need the trace's lock.
Operator& operator_of(const c10::OperatorHandle& handle);
Operator& operator_named(const char* name, const char* overload);
const Signature& signature_of(Operator& op, const CallType& type, c10::ArrayRef<c10::IValue> options);
const Signature& opaque_signature_of(Operator& op, c10::Device device);
const char* keep_text(const std::string& text);

}  // namespace fb
