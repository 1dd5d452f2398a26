#include "launch/batch.h"

#include "core/backend.h"
#include "core/events.h"

namespace fb {
namespace {

// A kernel's arrays, broadcast to one size.
class Arrays {
 public:
  Arrays(const Kernel& kernel, c10::ArrayRef<BoundTensor> operands, IntArrayRef least = {})
      : sizes(least), operands_(operands) {
    for (size_t at = 0; at < operands.size(); ++at) {
      const Kernel::Operand& operand = kernel.operands[at];
      if (operand.axes != Axes::All) continue;
      const int64_t length = operands[at].items.size();
      if (operand.is_array() && !operands[at].unwanted) arrays_.push_back(at);
      TORCH_CHECK(broadcast_into(sizes, operand.is_array() ? operands[at].geometry.sizes : IntArrayRef(length)),
                  "foreach_backend: the sizes of this kernel's operands must match or broadcast");
    }
    for (size_t at : arrays_) {
      const bool full = same(operands[at].geometry.sizes, sizes), stored = kernel.operands[at].stored;
      if (kernel.operands[at].map == Map::Indexed || kernel.operands[at].holds_positions) continue;
      TORCH_CHECK(full || !stored, "foreach_backend: a written tensor must have the size of the result");
      if (full && (stored || !guide_)) guide_ = &operands[at];
    }
  }

  // Memory is walked in the order of a written operand or, failing that, of a full-sized one.
  int64_t pitch(int64_t dim) const {
    const int64_t stride = guide_ ? guide_->geometry.strides[dim] : sizes.size() - dim;
    return stride == 0 ? INT64_MAX : stride;
  }

  // Those of the mask that are longer than 1, from the last.
  DimVector dims(uint64_t mask) const {
    DimVector found;
    for (size_t dim = sizes.size(); dim-- > 0;) {
      if (sizes[dim] != 1 && (mask >> dim & 1)) found.push_back(dim);
    }
    return found;
  }

  DimVector by_pitch(uint64_t mask) const {
    DimVector found = dims(mask);
    std::ranges::sort(found, {}, [&](int64_t dim) { return std::pair(pitch(dim), -dim); });
    return found;
  }

  // Appends the layout that walks these dimensions, the first one fastest, unless it is dense and may be left out.
  int64_t describe(IntArrayRef order, std::vector<Word>& extra, bool always = false) const {
    DimVector kept, lengths;  // what is left once neighbours that every operand steps through evenly are joined
    for (int64_t dim : order) {
      const auto continues = [&](size_t at) { return stride(at, dim) == stride(at, kept.back()) * lengths.back(); };
      if (!kept.empty() && std::ranges::all_of(arrays_, continues)) {
        lengths.back() *= sizes[dim];
      } else {
        kept.push_back(dim);
        lengths.push_back(sizes[dim]);
      }
    }
    const auto unit = [&](size_t at) { return stride(at, kept[0]) == 1; };
    if (!always && (element_count(sizes) <= 1 || (kept.size() == 1 && std::ranges::all_of(arrays_, unit)))) {
      return Batch::kDense;
    }
    if (kept.empty()) kept = {0}, lengths = {1};
    const int64_t layout = extra.size();
    extra.push_back(kept.size());
    extra.insert(extra.end(), lengths.begin(), lengths.end());
    for (size_t at = 0; at < operands_.size(); ++at) {
      const bool is_array = std::ranges::count(arrays_, at);
      for (int64_t dim : kept) extra.push_back(is_array ? stride(at, dim) : 0);
    }
    return layout;
  }

  DimVector sizes;

 private:
  int64_t stride(size_t at, size_t dim) const { return broadcast_stride(operands_[at].geometry, sizes, dim); }

  c10::ArrayRef<BoundTensor> operands_;
  c10::SmallVector<size_t, 16> arrays_;
  const BoundTensor* guide_ = nullptr;
};

void check_indices(const BoundTensor& index, int64_t itemsize, int64_t dim, int64_t bound,
                   const Kernel::Operand& indexed) {
  const std::optional<int64_t> stray =
      stray_index(index.data, itemsize, index.geometry, indexed.wraps ? -bound : 0, bound);
  if (!stray) return;
  const std::string message = c10::str("index ", *stray, " is out of bounds for dimension ", dim, " with size ", bound);
  TORCH_CHECK_INDEX(!indexed.by_vector, message);
  TORCH_CHECK(false, message);
}

}  // namespace

Batch::Batch(const Kernel& kernel, size_t expected_members)
    : kernel(kernel), width_(kernel.operands.size() + kernel.numbers) {
  members.reserve(expected_members);
  words_.reserve(expected_members * width_);
}

void Batch::add(c10::ArrayRef<BoundTensor> operands, c10::ArrayRef<Word> numbers, SliceShape shape) {
  TORCH_INTERNAL_ASSERT(operands.size() == kernel.operands.size() && int(numbers.size()) == kernel.numbers);
  members.push_back(kernel.passes    ? lay_out_slices(operands, shape)
                    : kernel.indexes ? lay_out_indexed(operands, numbers)
                                     : lay_out(operands));
  elements += members.back().count;
  for (size_t at = 0; at < operands.size(); ++at) {
    const BoundTensor& tensor = operands[at];
    const Kernel::Operand& operand = kernel.operands[at];
    Word word = reinterpret_cast<Word>(tensor.data);
    if (operand.map == Map::Listed) {
      word = extra.size();
      extra.push_back(tensor.items.size());
      extra.insert(extra.end(), tensor.items.begin(), tensor.items.end());
    } else if (operand.axes == Axes::None) {
      TORCH_CHECK(tensor.geometry.sizes.empty(), "foreach_backend: this kernel was made for a 0-dim operand");
      if (operand.map == Map::Host) std::memcpy(&(word = 0), tensor.data, operand.itemsize);
    }
    words_.push_back(word);
  }
  for (Word number : numbers) words_.push_back(number);
}

Batch::Member Batch::lay_out(c10::ArrayRef<BoundTensor> operands) {
  const BoundTensor* first = nullptr;
  for (size_t at = 0; at < operands.size(); ++at) {
    const BoundTensor& tensor = operands[at];
    if (kernel.operands[at].axes != Axes::All || tensor.unwanted) continue;
    if (!first) first = &tensor;
    if (!tensor.canonical || !same(tensor.geometry.sizes, first->geometry.sizes)) return lay_out_strided(operands);
  }
  return {first ? element_count(first->geometry.sizes) : 1, kDense};
}

Batch::Member Batch::lay_out_strided(c10::ArrayRef<BoundTensor> operands) {
  const Arrays arrays(kernel, operands);
  return {element_count(arrays.sizes), arrays.describe(arrays.by_pitch(~0ull), extra)};
}

// An indexed operand is seen with no extent along its dimension, and a vector of positions with none along the others.
Batch::Member Batch::lay_out_indexed(c10::ArrayRef<BoundTensor> given, c10::ArrayRef<Word> numbers) {
  c10::SmallVector<BoundTensor, 8> operands(given.begin(), given.end());
  c10::SmallVector<Geometry, 8> seen(given.size());
  c10::SmallVector<Word, 16> along(2 * given.size());
  for (size_t at = 0; at < given.size(); ++at) {
    const Kernel::Operand& operand = kernel.operands[at];
    if (operand.map != Map::Indexed) continue;
    const Strided own = given[at].geometry, index = given[operand.index].geometry;
    const int64_t rank = own.sizes.size(), dim = c10::maybe_wrap_dim(int64_t(numbers[operand.dim]), rank);
    TORCH_CHECK(int64_t(index.sizes.size()) == (operand.by_vector ? 1 : rank),
                "foreach_backend: an index has the wrong rank");
    along[2 * at] = own.strides[dim], along[2 * at + 1] = own.sizes[dim];
    seen[at] = {DimVector(operand.by_vector ? own.sizes : index.sizes), DimVector(own.strides)};
    seen[at].sizes[dim] = 1;
    for (int64_t other = 0; other < rank; ++other) {
      TORCH_CHECK(other == dim || seen[at].sizes[other] <= own.sizes[other], "foreach_backend: an index is too large");
    }
    seen[at].strides[dim] = 0;
    operands[at].geometry = seen[at];
    if (operand.by_vector) {
      seen[operand.index] = {DimVector(rank, 1), DimVector(rank, 0)};
      seen[operand.index].sizes[dim] = index.sizes[0], seen[operand.index].strides[dim] = index.strides[0];
      operands[operand.index].geometry = seen[operand.index];
    }
    // The recorder has checked them too, but a graph has not, and a stray index would write to any memory.
    if (backend_of(kernel.device).reads_indices_on_host) {
      check_indices(given[operand.index], kernel.operands[operand.index].itemsize, dim, own.sizes[dim], operand);
    }
  }
  const Arrays arrays(kernel, operands);
  const int64_t layout = arrays.describe(arrays.by_pitch(~0ull), extra, /*always=*/true);
  extra.insert(extra.end(), along.begin(), along.end());
  return {element_count(arrays.sizes), layout};
}

// Results keep their own order. The last of their dimensions become the inner axis if they lie closest in memory.
Batch::Member Batch::lay_out_slices(c10::ArrayRef<BoundTensor> operands, SliceShape shape) {
  const Arrays arrays(kernel, operands, shape.sizes);
  TORCH_CHECK(same(arrays.sizes, shape.sizes), "foreach_backend: an operand is larger than the reduced tensor");
  const DimVector kept = arrays.dims(~uint64_t(shape.reduced)),
                  reduced = kernel.crosses ? arrays.dims(shape.reduced) : arrays.by_pitch(shape.reduced);
  Slices own{1, 1, 1};
  size_t inner = 0;
  for (int64_t dim : kept) own.results *= shape.sizes[dim];
  for (int64_t dim : reduced) own.reduced *= shape.sizes[dim];
  for (; inner < kept.size() && (reduced.empty() || arrays.pitch(kept[inner]) < arrays.pitch(reduced[0])); ++inner) {
    own.inner *= shape.sizes[kept[inner]];
  }
  if (own.results == 0 || kernel.crosses || (own.inner < kernel.least_inner && own.inner < own.results))
    own.inner = 1, inner = 0;
  for (size_t at = 0; at < operands.size(); ++at) {
    const BoundTensor& tensor = operands[at];
    const Axes axis = kernel.operands[at].axes;
    if ((axis != Axes::Kept && axis != Axes::Reduced) || tensor.unwanted) continue;
    const int64_t length = axis == Axes::Kept ? own.results : own.reduced;
    TORCH_CHECK(element_count(tensor.geometry.sizes) == length && (tensor.canonical || is_contiguous(tensor.geometry)),
                "foreach_backend: this kernel was made for a contiguous operand with one element for each slice");
  }
  DimVector order(kept);
  order.insert(order.begin() + inner, reduced.begin(), reduced.end());
  slices.push_back(own);
  return {own.results * own.reduced, arrays.describe(order, extra)};
}

void Batch::launch(int64_t ops, bool continues) const {
  if (members.empty()) return;
  RECORD_FUNCTION(kernel.name, std::vector<c10::IValue>());
  const int64_t launches = kernel.launch(*this);
  events::launched(kernel.id, continues ? 0 : launches, members.size(), ops);
}

}  // namespace fb
