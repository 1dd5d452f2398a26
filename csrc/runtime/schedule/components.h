// Splits the ops of a flush into sets that share nothing, and names each by its structure.
#pragma once

#include "trace/trace.h"

namespace fb {

// These three are compared as bytes, so each field is an int. Views are given by their position in the component.
struct OpFacts {
  int signature, is_short;
  std::array<int, kMaxArguments> inputs;  // 0 for an operand that is no tensor. An opaque op has two counts here.
  int output;

  auto operator<=>(const OpFacts&) const = default;
};

// The fields of View in foreach_backend/plan/program.py.
struct ViewFacts {
  int dtype, shape, device, fresh, is_live, is_scalar, first_segment, end_segment;

  auto operator<=>(const ViewFacts&) const = default;
};

// Only reductions along axes and overlapping views need these.
struct ViewDetails {
  int alias, rank, ones, order, contiguous, expanded;

  auto operator<=>(const ViewDetails&) const = default;
};

// All that planning may know of a component. Components of equal structure share a plan.
struct Structure {
  c10::ArrayRef<OpFacts> ops;
  c10::ArrayRef<ViewFacts> views;
  c10::ArrayRef<ViewDetails> details;  // none, or one for each view
  c10::ArrayRef<int> operands;         // what each opaque op reads, and then writes

  bool operator==(const Structure& other) const { return bytes() == other.bytes(); }
  bool operator<(const Structure& other) const;
  std::array<std::string_view, 4> bytes() const {
    return {bytes_of(ops), bytes_of(views), bytes_of(details), bytes_of(operands)};
  }

 private:
  template <class Facts>
  static std::string_view bytes_of(c10::ArrayRef<Facts> facts) {
    static_assert(std::has_unique_object_representations_v<Facts>);
    return {reinterpret_cast<const char*>(facts.data()), facts.size() * sizeof(Facts)};
  }
};

struct Component {
  // In the trace. A plan refers to them by their positions here. A whole list is one view, given as `~index`.
  c10::ArrayRef<int> ops, views;
  Structure structure;
  size_t rows;
  bool joined;
};

// True for ops that are worth kernels even if no other tensor shares them, since that saves trips through memory.
bool is_large_chain(const Trace& trace, c10::ArrayRef<int> ops);

// The result is valid until the next call.
const std::vector<Component>& find_components(const Trace& trace, const std::vector<int>& selected);

}  // namespace fb
