// What the recorder knows of an ATen operator and of its typed calls. Python supplies each fact once.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <array>
#include <deque>

#include "core/layout.h"
#include "core/number.h"

namespace fb {

// Mirrors Kind in foreach_backend/ops/context.py.
enum class Kind : uint8_t { Absent, Number, One, Scalar, Single, Array, List };

// How an operator that runs plainly touches its tensors. Mirrors Access in foreach_backend/eager/operators.py.
enum class Access { View, Metadata, Read, ReadWrite, Everything };

struct ArgType {
  Kind kind = Kind::Absent;
  c10::ScalarType dtype = c10::kBool;
  c10::Device device = c10::kCPU;
};

// A row's operands, then the tensor given as `out=`.
constexpr int kMaxArguments = 5;

struct CallType {
  std::array<ArgType, kMaxArguments> args;
  c10::ScalarType default_dtype;

  bool operator==(const CallType& other) const { return std::memcmp(this, &other, sizeof(CallType)) == 0; }
};
static_assert(sizeof(CallType) == 4 * kMaxArguments + 1, "it is compared as bytes");

struct Operator;

// Mirrors Signature in foreach_backend/signature.py.
struct Signature {
  const Operator* op;
  CallType type;
  std::vector<c10::IValue> options;
  const char* reason = nullptr;  // set if the call cannot be recorded, and then nothing below is
  bool refused = false;          // PyTorch raises

  void* python = nullptr;
  int id = 0;
  int destination = -1, divisor = -1;
  c10::ScalarType dtype = c10::kBool;
  c10::Device device = c10::kCPU;
  std::vector<Slot> slots;
  Shape shape = Shape::Broadcast;
  Layout layout = Layout::Contiguous;
  std::vector<LayoutInput> layout_inputs;
  int64_t min_numel = 0;
  std::vector<int64_t> dims;
  bool keepdim = false, even_list = false;
};

struct Operator {
  struct Parameter {
    int index;  // in the schema, or -1 if it has none and `fallback` stands in
    Number fallback;
    bool takes_tensor, per_item;
  };

  c10::OperatorHandle handle;
  const char* name;
  Access access;
  bool counted;  // as an unfused op
  bool composite;
  bool waits;  // on CUDA it may make the host wait for the stream

  // The rest is set if a row of the op table covers it.
  void* python = nullptr;
  std::vector<Parameter> parameters;
  std::vector<int> options;  // their indices in the schema
  int destination = -1;
  int unit = -1;  // the position of an `alpha` that may be Kind::One
  bool foreach = false;
  std::deque<Signature> signatures;
};

// One argument of a call in progress.
struct Argument {
  Argument() = default;
  Argument(const Number& number) : number(number) {}
  Argument(const c10::Scalar& scalar) : number(Number::of(scalar)), strange(!number.defined()) {}
  Argument(const at::Tensor& given);
  Argument(const c10::IValue& value);

  const at::Tensor* tensor = nullptr;
  Number number;
  c10::ArrayRef<c10::IValue> list;
  bool strange = false;
};

// These three need the trace's lock.
Operator& operator_of(const c10::OperatorHandle& handle);
const Signature& signature_of(Operator& op, const CallType& type, c10::ArrayRef<c10::IValue> options);
const char* keep_text(const std::string& text);

}  // namespace fb
