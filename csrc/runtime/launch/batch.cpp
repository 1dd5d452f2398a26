#include "launch/batch.h"

#include <ATen/record_function.h>

#include <algorithm>

#include "core/events.h"

namespace fb {

Batch::Batch(const Kernel& kernel, size_t expected_members)
    : kernel(kernel), width_(kernel.operands.size() + kernel.numbers) {
  members.reserve(expected_members);
  words_.reserve(expected_members * width_);
}

void Batch::add(c10::ArrayRef<View> operands, c10::ArrayRef<Word> numbers) {
  TORCH_INTERNAL_ASSERT(operands.size() == kernel.operands.size() && int(numbers.size()) == kernel.numbers);
  members.push_back(place(operands));
  for (size_t at = 0; at < operands.size(); ++at) {
    const View& view = operands[at];
    const Kernel::Operand& operand = kernel.operands[at];
    Word word = reinterpret_cast<Word>(view.data);
    if (operand.role == Role::Stack || operand.role == Role::List) {
      word = extra.size();
      extra.push_back(view.items.size());
      extra.insert(extra.end(), view.items.begin(), view.items.end());
    } else if (operand.role != Role::Array) {
      TORCH_CHECK(view.geometry.sizes.empty(), "foreach_backend: this kernel was made for a 0-dim operand");
      if (operand.role == Role::Host) std::memcpy(&(word = 0), view.data, operand.itemsize());
    }
    words_.push_back(word);
  }
  for (Word number : numbers) words_.push_back(number);
}

Batch::Member Batch::place(c10::ArrayRef<View> operands) {
  const View* first = nullptr;
  for (size_t at = 0; at < operands.size(); ++at) {
    const View& view = operands[at];
    const Role role = kernel.operands[at].role;
    if (role == Role::Stack) return place_strided(operands);
    if (role != Role::Array || view.unwanted) continue;
    if (!first) first = &view;
    if (!view.canonical || !same(view.geometry.sizes, first->geometry.sizes)) return place_strided(operands);
  }
  return {first ? element_count(first->geometry.sizes) : 1, kDense};
}

Batch::Member Batch::place_strided(c10::ArrayRef<View> operands) {
  DimVector sizes;
  c10::SmallVector<size_t, 16> arrays;
  for (size_t at = 0; at < operands.size(); ++at) {
    const Role role = kernel.operands[at].role;
    const int64_t length = operands[at].items.size();
    if (role == Role::Array && !operands[at].unwanted) arrays.push_back(at);
    if (role != Role::Array && role != Role::Stack) continue;
    TORCH_CHECK(broadcast_into(sizes, role == Role::Stack ? IntArrayRef(length) : operands[at].geometry.sizes),
                "foreach_backend: the sizes of this kernel's operands must match or broadcast");
  }
  const int64_t count = element_count(sizes);
  const auto stride = [&](size_t at, size_t dim) { return broadcast_stride(operands[at].geometry, sizes, dim); };

  // Walk memory in the order of a written operand or, failing that, of a full-sized one.
  const View* guide = nullptr;
  for (size_t at : arrays) {
    const bool full = same(operands[at].geometry.sizes, sizes), stored = kernel.operands[at].stored;
    TORCH_CHECK(full || !stored, "foreach_backend: a written tensor must have the size of the result");
    if (full && (stored || !guide)) guide = &operands[at];
  }
  DimVector dims;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] != 1) dims.push_back(dim);
  }
  if (guide) {
    const IntArrayRef strides = guide->geometry.strides;
    std::stable_sort(dims.begin(), dims.end(), [&](int64_t a, int64_t b) { return strides[a] < strides[b]; });
  }

  DimVector kept, lengths;  // the dimensions left once neighbours that every operand steps through evenly are joined
  for (int64_t dim : dims) {
    const auto continues = [&](size_t at) { return stride(at, dim) == stride(at, kept.back()) * lengths.back(); };
    if (!kept.empty() && std::all_of(arrays.begin(), arrays.end(), continues)) {
      lengths.back() *= sizes[dim];
    } else {
      kept.push_back(dim);
      lengths.push_back(sizes[dim]);
    }
  }
  const auto unit = [&](size_t at) { return stride(at, kept[0]) == 1; };
  if (count <= 1 || (kept.size() == 1 && std::all_of(arrays.begin(), arrays.end(), unit))) return {count, kDense};

  const int64_t layout = extra.size();
  extra.push_back(kept.size());
  extra.insert(extra.end(), lengths.begin(), lengths.end());
  for (size_t at = 0; at < operands.size(); ++at) {
    for (int64_t dim : kept) extra.push_back(stride(at, dim));
  }
  return {count, layout};
}

void Batch::launch(int64_t ops) const {
  if (members.empty()) return;
  RECORD_FUNCTION(kernel.name, std::vector<c10::IValue>());
  const int64_t launches = kernel.launch(*this);
  events::launched(kernel.id, launches, members.size(), ops);
}

}  // namespace fb
