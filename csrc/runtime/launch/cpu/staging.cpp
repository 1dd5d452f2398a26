#include "launch/cpu/staging.h"

#include "launch/cpu/walk.h"

namespace fb {
namespace {

constexpr int64_t kBufferBytes = kPiece * sizeof(c10::complex<double>);
constexpr int64_t kLeastRun = 128;  // shorter slices are quicker to copy than to start on

// A fill may write 64 bytes too many.
template <bool kGather, class T>
C10_ALWAYS_INLINE void copy_run(T* __restrict__ buffer, T* __restrict__ slice, int64_t stride, int64_t length) {
  if (stride == 1 && length >= 8) {
    std::memcpy(kGather ? buffer : slice, kGather ? slice : buffer, length * sizeof(T));
  } else if (!kGather) {
    for (int64_t i = 0; i < length; ++i) slice[i * stride] = buffer[i];
  } else if (stride == 0 && sizeof(T) == sizeof(wchar_t) && length > 32) {  // the C library uses the widest stores
    std::wmemset(reinterpret_cast<wchar_t*>(buffer), *reinterpret_cast<const wchar_t*>(slice), length);
  } else if (stride == 0) {
    std::array<T, 16 / sizeof(T)> pattern;
    pattern.fill(*slice);
    for (T* at = buffer; at < buffer + length; at += 4 * pattern.size()) {
      _Pragma("GCC unroll 4") for (int k = 0; k < 4; ++k) std::memcpy(at + k * pattern.size(), &pattern, 16);
    }
  } else {
    for (int64_t i = 0; i < length; ++i) buffer[i] = slice[i * stride];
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
  with_item_of(operand.itemsize, [&](auto item) {
    using T = decltype(item);
    T *buffer = reinterpret_cast<T*>(words_[at]), *const memory = reinterpret_cast<T*>(data_[at]);
    const int64_t stride = walk.strides[0];
    if (operand.map != Map::Indexed) {
      return walk.for_each_run(position_, count_, [&](IntArrayRef position, int64_t length) {
        copy_run<kGather>(std::exchange(buffer, buffer + length), memory + walk.offset(position), stride, length);
      });
    }
    const Positions positions(kernel_, data_, layout_, at);
    const Walk& indices = positions.walk;
    const int64_t step = positions.step;
    walk.for_each_run(position_, count_, [&](IntArrayRef position, int64_t length) {
      T *const own = std::exchange(buffer, buffer + length), *const slice = memory + walk.offset(position);
      const int64_t first = indices.offset(position);
      if (indices.strides[0] == 0) return copy_run<kGather>(own, slice + positions[first] * step, stride, length);
      for (int64_t i = 0; i < length; ++i) {
        T& cell = slice[i * stride + positions[first + i * indices.strides[0]] * step];
        kGather ? own[i] = cell : cell = own[i];
      }
    });
  });
}

// One buffer of repeats serves every piece of the member.
Word Stager::repeated_slice(size_t at, size_t member) {
  char* const start = reinterpret_cast<char*>(buffer(at));
  if (std::exchange(repeated_for_[at], member) != member) {
    const int64_t itemsize = kernel_.operands[at].itemsize, slice = layout_[1] * itemsize;
    const int64_t bytes = std::min(kPiece * itemsize + slice, batch_.members[member].count * itemsize);
    std::memcpy(start, reinterpret_cast<const void*>(data_[at]), slice);
    for (int64_t done = slice; done < bytes; done *= 2) std::memcpy(start + done, start, std::min(done, bytes - done));
  }
  return reinterpret_cast<Word>(start);
}

void Stager::seek(size_t member, int64_t begin, int64_t count) {
  const int64_t layout = count ? batch_.members[member].layout : Batch::kDense;
  data_ = batch_.data(member), count_ = count;
  scattered_.clear();
  if (layout != Batch::kDense) {
    layout_ = batch_.extra.data() + layout;
    position_.resize(layout_[0]);
    for (int64_t dim = 0, rest = begin; dim < int64_t(layout_[0]); rest /= layout_[++dim])
      position_[dim] = rest % layout_[1 + dim];
  }
}

const Word* Stager::fetch(size_t member, int64_t begin, int64_t count, int64_t first) {
  const int64_t layout = count ? batch_.members[member].layout : Batch::kDense;
  seek(member, begin, count);
  for (size_t at = 0; at < words_.size(); ++at) {
    const Kernel::Operand& operand = kernel_.operands[at];
    const int64_t itemsize = operand.itemsize;
    Word& word = words_[at] = data_[at];
    if (operand.axes == Axes::None || operand.holds_positions || in_place_[at]) continue;
    if (operand.map == Map::Listed) {
      word = buffer(at);
      for (int64_t i = 0; i < count; ++i) {
        const Word item = batch_.extra[data_[at] + 1 + begin + i];
        std::memcpy(reinterpret_cast<void*>(word + i * itemsize), reinterpret_cast<void*>(item), itemsize);
      }
    } else if (!word) {
      word = buffer(at);
    } else if (operand.axes != Axes::All || layout == Batch::kDense) {
      word += (operand.axes == Axes::All ? begin : first) * itemsize;
    } else if (is_gathered(at, member)) {
      word = reinterpret_cast<Word>(gathered_[at].data() + begin * itemsize);
    } else if (const Walk walk(layout_, at); operand.map == Map::Strided && walk.is_run(position_, count)) {
      word += walk.offset(position_) * itemsize;
    } else if (operand.map == Map::Strided && !operand.stored && walk.repeats_a_slice() &&
               (walk.sizes[0] + kPiece) * itemsize <= kBufferBytes) {
      word = repeated_slice(at, member) + position_[0] * itemsize;
    } else {
      word = buffer(at);
      if (operand.loaded) copy<true>(at);
      if (operand.stored) scattered_.push_back(at);
    }
  }
  return words_.data();
}

// Chooses the operands that are read where they lie. Returns true if each splat has one value for each run.
bool Stager::choose_in_place(size_t member) {
  const Word *const data = batch_.data(member), *const layout = batch_.extra.data() + batch_.members[member].layout;
  bool splats = true;
  for (size_t at = 0; at < words_.size(); ++at)
    splats &= !kernel_.operands[at].splat || Walk(layout, at).strides[0] == 0;
  for (size_t at = 0; at < words_.size(); ++at) {
    const Kernel::Operand& operand = kernel_.operands[at];
    const bool in_runs =
        Walk(layout, at).strides[0] == 1 && (operand.index < 0 || Walk(layout, operand.index).strides[0] == 0);
    in_place_[at] = operand.is_array() && data[at] && !operand.holds_positions && !is_gathered(at, member) &&
                    (in_runs || (splats && operand.splat));
  }
  return splats;
}

Runs Stager::fetch_runs(size_t member, int64_t begin, int64_t count) {
  const int64_t layout = batch_.members[member].layout;
  if (layout == Batch::kDense || batch_.extra[layout + 1] < kLeastRun) {
    run_lengths_.assign({count, 0});
    return {fetch(member, begin, count), run_lengths_.data()};
  }
  const bool splats = choose_in_place(member);
  fetch(member, begin, count);
  const size_t operands = words_.size();
  run_lengths_.clear();
  run_words_.resize_for_overwrite((count / kLeastRun + 2) * operands);
  Word* words = run_words_.data();
  int64_t done = 0;
  Walk(layout_, 0).for_each_run(position_, count, [&](IntArrayRef position, int64_t length) {
    for (size_t at = 0; at < operands; ++at) {
      const Kernel::Operand& operand = kernel_.operands[at];
      int64_t offset = in_place_[at] ? Walk(layout_, at).offset(position) : operand.axes == Axes::All ? done : 0;
      if (in_place_[at] && operand.map == Map::Indexed) {
        const Positions positions(kernel_, data_, layout_, at);
        offset += positions[positions.walk.offset(position)] * positions.step;
      }
      *words++ = words_[at] + offset * operand.itemsize;
    }
    run_lengths_.push_back(length);
    done += length;
  });
  run_lengths_.push_back(0);
  std::ranges::fill(in_place_, false);
  return {run_words_.data(), run_lengths_.data(), splats};
}

void Stager::gather_ahead(size_t member) {
  const int64_t count = batch_.members[member].count;
  seek(member, 0, count);
  gathered_for_ = member;
  gathered_.resize(words_.size());
  for (size_t at = 0; at < words_.size(); ++at) {
    const Kernel::Operand& operand = kernel_.operands[at];
    bool is_written = false;
    for (size_t other = 0; other < words_.size(); ++other)
      is_written |= kernel_.operands[other].stored && data_[other] == data_[at];
    gathered_[at].clear();
    if (operand.map != Map::Indexed || !operand.loaded || !is_written) continue;
    gathered_[at].resize(count * operand.itemsize + 64);
    words_[at] = reinterpret_cast<Word>(gathered_[at].data());
    copy<true>(at);
  }
}

void Stager::put_back() {
  for (size_t at : scattered_) copy<false>(at);
}

}  // namespace fb
