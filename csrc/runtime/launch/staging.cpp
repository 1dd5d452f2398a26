#include "launch/staging.h"

#include <algorithm>
#include <cwchar>

namespace fb {
namespace {

constexpr int64_t kBufferBytes = kPiece * sizeof(c10::complex<double>);

// One operand's part of a layout in Batch::extra.
struct Walk {
  Walk(const Word* layout, size_t operand)
      : ndim(layout[0]), sizes(reinterpret_cast<const int64_t*>(layout) + 1), strides(sizes + ndim * (1 + operand)) {}

  // True if the `count` elements from `position` lie side by side in memory.
  bool is_run(IntArrayRef position, int64_t count) const {
    if (strides[0] == 1 && position[0] + count <= sizes[0]) return true;
    int64_t expected = 1;
    for (int dim = 0; dim < ndim; expected *= sizes[dim++]) {
      if (strides[dim] != expected) return false;
    }
    return true;
  }

  bool repeats_a_row() const {
    return ndim > 1 && strides[0] == 1 && std::all_of(strides + 1, strides + ndim, std::logical_not<>());
  }

  C10_ALWAYS_INLINE int64_t offset(IntArrayRef position) const {
    int64_t result = 0;
    for (int dim = 0; dim < ndim; ++dim) result += position[dim] * strides[dim];
    return result;
  }

  // Calls `visit(position, length)` for each stretch of the innermost dimension.
  template <class Visit>
  C10_ALWAYS_INLINE void for_each_run(DimVector position, int64_t count, Visit visit) const {
    while (count > 0) {
      const int64_t length = std::min(count, sizes[0] - position[0]);
      visit(position, length);
      count -= length;
      position[0] = 0;
      for (int dim = 1; dim < ndim && ++position[dim] == sizes[dim]; ++dim) position[dim] = 0;
    }
  }

  int ndim;
  const int64_t *sizes, *strides;
};

// A fill may write 64 bytes too many.
template <bool kGather, class T>
C10_ALWAYS_INLINE void copy_run(T* __restrict__ buffer, T* __restrict__ row, int64_t stride, int64_t length) {
  if (stride == 1 && length >= 8) {
    std::memcpy(kGather ? buffer : row, kGather ? row : buffer, length * sizeof(T));
  } else if (!kGather) {
    for (int64_t i = 0; i < length; ++i) row[i * stride] = buffer[i];
  } else if (stride == 0 && sizeof(T) == sizeof(wchar_t) && length > 32) {  // the C library uses the widest stores
    std::wmemset(reinterpret_cast<wchar_t*>(buffer), *reinterpret_cast<const wchar_t*>(row), length);
  } else if (stride == 0) {
    std::array<T, 16 / sizeof(T)> pattern;
    pattern.fill(*row);
    for (T* at = buffer; at < buffer + length; at += 4 * pattern.size()) {
      _Pragma("GCC unroll 4") for (int k = 0; k < 4; ++k) std::memcpy(at + k * pattern.size(), &pattern, 16);
    }
  } else {
    for (int64_t i = 0; i < length; ++i) buffer[i] = row[i * stride];
  }
}

template <class Visit>
void with_item_of(int64_t itemsize, Visit visit) {
  switch (itemsize) {
    case 1:
      return visit(uint8_t());
    case 2:
      return visit(uint16_t());
    case 4:
      return visit(uint32_t());
    case 8:
      return visit(uint64_t());
    default:
      return visit(std::array<uint64_t, 2>());
  }
}

}  // namespace

Word Stager::buffer(size_t operand) {
  constexpr int64_t kBytes = kBufferBytes + 320;  // odd, so that buffers share no cache sets
  if (!buffers_) {
    thread_local std::vector<char> memory;
    if (memory.size() < words_.size() * kBytes + 64) memory.resize(words_.size() * kBytes + 64);
    buffers_ = memory.data();
  }
  return (reinterpret_cast<Word>(buffers_) + 63) / 64 * 64 + operand * kBytes;
}

template <bool kGather>
void Stager::copy(size_t at) const {
  const Kernel::Operand& operand = kernel_.operands[at];
  const Walk walk(layout_, at);
  with_item_of(operand.itemsize(), [&](auto item) {
    using T = decltype(item);
    T *buffer = reinterpret_cast<T*>(words_[at]), *const memory = reinterpret_cast<T*>(data_[at]);
    const int64_t stride = walk.strides[0];
    if (operand.map != Map::Indexed) {
      return walk.for_each_run(position_, count_, [&](IntArrayRef position, int64_t length) {
        copy_run<kGather>(std::exchange(buffer, buffer + length), memory + walk.offset(position), stride, length);
      });
    }
    const Walk indices(layout_, operand.index);
    const int64_t step = layout_[1 + walk.ndim * (1 + words_.size()) + 2 * at];
    const bool is_long = kernel_.operands[operand.index].itemsize() == 8;
    const auto index_at = [&, base = data_[operand.index]](int64_t offset) -> int64_t {
      return is_long ? reinterpret_cast<const int64_t*>(base)[offset] : reinterpret_cast<const int32_t*>(base)[offset];
    };
    walk.for_each_run(position_, count_, [&](IntArrayRef position, int64_t length) {
      T *const own = std::exchange(buffer, buffer + length), *const row = memory + walk.offset(position);
      const int64_t first = indices.offset(position);
      if (indices.strides[0] == 0) return copy_run<kGather>(own, row + index_at(first) * step, stride, length);
      for (int64_t i = 0; i < length; ++i) {
        T& cell = row[i * stride + index_at(first + i * indices.strides[0]) * step];
        kGather ? own[i] = cell : cell = own[i];
      }
    });
  });
}

// One buffer of repeats serves every piece of the member.
Word Stager::repeated_row(size_t at, size_t member) {
  char* const start = reinterpret_cast<char*>(buffer(at));
  if (std::exchange(repeated_for_[at], member) != member) {
    const int64_t itemsize = kernel_.operands[at].itemsize(), row = layout_[1] * itemsize;
    const int64_t bytes = std::min(kPiece * itemsize + row, batch_.members[member].count * itemsize);
    std::memcpy(start, reinterpret_cast<const void*>(data_[at]), row);
    for (int64_t done = row; done < bytes; done *= 2) std::memcpy(start + done, start, std::min(done, bytes - done));
  }
  return reinterpret_cast<Word>(start);
}

const Word* Stager::fetch(size_t member, int64_t begin, int64_t count, int64_t first) {
  const int64_t layout = count ? batch_.members[member].layout : Batch::kDense;
  data_ = batch_.data(member), count_ = count;
  scattered_.clear();
  if (layout != Batch::kDense) {
    layout_ = batch_.extra.data() + layout;
    position_.resize(layout_[0]);
    for (int64_t dim = 0, rest = begin; dim < int64_t(layout_[0]); rest /= layout_[++dim])
      position_[dim] = rest % layout_[1 + dim];
  }
  for (size_t at = 0; at < words_.size(); ++at) {
    const Kernel::Operand& operand = kernel_.operands[at];
    const int64_t itemsize = operand.itemsize();
    Word& word = words_[at] = data_[at];
    if (operand.axes == Axes::None || operand.holds_positions) continue;
    if (operand.map == Map::Listed) {
      word = buffer(at);
      for (int64_t i = 0; i < count; ++i) {
        const Word item = batch_.extra[data_[at] + 1 + begin + i];
        std::memcpy(reinterpret_cast<void*>(word + i * itemsize), reinterpret_cast<void*>(item), itemsize);
      }
    } else if (!word) {
      word = buffer(at);
    } else if (operand.axes == Axes::Kept || layout == Batch::kDense) {
      word += (operand.axes == Axes::Kept ? first : begin) * itemsize;
    } else if (const Walk walk(layout_, at); operand.map == Map::Strided && walk.is_run(position_, count)) {
      word += walk.offset(position_) * itemsize;
    } else if (operand.map == Map::Strided && !operand.stored && walk.repeats_a_row() &&
               (walk.sizes[0] + kPiece) * itemsize <= kBufferBytes) {
      word = repeated_row(at, member) + position_[0] * itemsize;
    } else {
      word = buffer(at);
      if (operand.loaded) copy<true>(at);
      if (operand.stored) scattered_.push_back(at);
    }
  }
  return words_.data();
}

void Stager::put_back() {
  for (size_t at : scattered_) copy<false>(at);
}

}  // namespace fb
