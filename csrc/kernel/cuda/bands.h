// How a CUDA block reduces the slices and the columns of a band in one read. It goes through the band in strips of
// columns. A thread keeps the totals of its N columns in registers, and the slices' totals lie in shared memory.
#pragma once

#include "cuda/merge.h"

namespace fb {

// Scratch holds each band's totals for all columns. A second launch of the same grid merges them, so that all of a
// matrix's blocks share that work.
template <class Body, int N>
class Band {
 public:
  FB_INLINE Band(const Word* data, const Word* extra, const Word* words, u32 block, u32* scratch, table::Stage stage)
      : slices(*reinterpret_cast<const table::Slices*>(words)),
        data_(data),
        extra_(extra),
        layout_(words + sizeof(table::Slices) / sizeof(Word)),
        scratch_(scratch),
        stage_(stage),
        band_(block),
        first_(block * slices.length),
        height_(minimum(slices.length, slices.results - first_)) {}

  // `fetch` loads the operands at a cursor. It returns the rest of the work, which takes the slice's and the columns'
  // totals.
  template <class Slice, class Column, class Fetch, class FinishSlice, class FinishColumn>
  FB_INLINE void run(Fetch fetch, FinishSlice finish_slice, FinishColumn finish_column) const {
    if (stage_ == table::kMergesColumns) return merge_columns<Column>(finish_column);
    __shared__ Packed<Slice> totals[kThreads];
    totals[threadIdx.x] = Packed<Slice>::of(Slice());
    __syncthreads();
#pragma unroll 1
    for (i64 strip = 0; strip < slices.reduced; strip += slices.team * N) run_strip<Column>(fetch, strip, totals);
    if (int(threadIdx.x) < height_) finish_slice(first_ + threadIdx.x, totals[threadIdx.x].partial());
  }

  const table::Slices& slices;

 private:
  // The blocks take runs of neighbouring columns in turn. With many bands, several threads share each column.
  template <class Column, class FinishColumn>
  FB_INLINE void merge_columns(FinishColumn finish_column) const {
    constexpr u32 kLoadsInFlight = 4;
    int sharers = 1;
    while (sharers * kLoadsInFlight < slices.segments && sharers * slices.team < kThreads) sharers *= 2;
    const int width = kThreads / sharers, rank = threadIdx.x / width;
#pragma unroll 1
    for (i64 run = i64(band_) * width; run < slices.reduced; run += i64(slices.segments) * width) {
      const i64 column = run + threadIdx.x % width;
      const u32 bands = column < slices.reduced ? slices.segments : 0;
      Several<Column, 1> total;
#pragma unroll 4
      for (u32 band = rank; band < bands; band += sharers)
        total[0].merge(Packed<Column>::read(words_of<Column>(band, column)));
      if (sharers > 1) merge_across_team(total, rank, sharers, width);
      if (rank == 0 && bands) finish_column(column, total[0]);
    }
  }

  // A thread past an edge loads the nearest elements and drops them, so that whole warps shuffle.
  template <class Column, class Fetch, class Slice>
  FB_INLINE void run_strip(Fetch fetch, i64 strip, Packed<Slice>* totals) const {
    const int size = slices.team, slots = kThreads / size, rank = threadIdx.x % size, slot = threadIdx.x / size;
    const i64 column = minimum(strip + rank * N, slices.reduced - N);
    const bool has_columns = strip + rank * N < slices.reduced;
    Several<Column, N> columns;
    const auto step = [&](i64 slice) {
      return [&, slice,
              work = fetch(cursor((first_ + minimum<i64>(slice, height_ - 1)) * slices.reduced + column))]() mutable {
        Slice partial;
        if (has_columns && slice < height_) work(partial, columns);
        merge_neighbours(partial, size);
        if (rank > 0 || slice >= height_) return;
        Slice total = totals[slice].partial();
        total.merge(partial);
        totals[slice] = Packed<Slice>::of(total);
      };
    };
    walk<(Body::kDepth > 1 ? 2 : 1)>(step, slot, (height_ + slots - 1) / slots * slots, slots);
    merge_across_team(columns, slot, slots, size);
    if (slot > 0 || !has_columns) return;
#pragma unroll
    for (int at = 0; at < N; ++at) Packed<Column>::of(columns[at]).write(words_of<Column>(band_, column + at));
  }

  FB_INLINE auto cursor(i64 index) const {
    if constexpr (N > 1) {
      return DenseCursor<N>{data_, extra_, index};
    } else {
      return StridedCursor<1, Body::kOperands>(data_, extra_, layout_, index);
    }
  }

  template <class Column>
  FB_INLINE u32* words_of(u32 band, i64 column) const {
    return scratch_ + (band * slices.reduced + column) * Packed<Column>::kWords;
  }

  const Word *const data_, *const extra_, *const layout_;
  u32* const scratch_;
  const table::Stage stage_;
  const u32 band_;
  const i64 first_;
  const int height_;
};

}  // namespace fb
