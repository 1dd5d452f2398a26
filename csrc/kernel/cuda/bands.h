// How a CUDA block reduces the rows and the columns of a band in one read. It goes through the band in strips of
// columns. A thread keeps the totals of its N columns in registers, and the rows' totals lie in shared memory.
#pragma once

#include "cuda/merge.h"

namespace fb {

// Scratch holds a zeroed counter, and then each band's totals for all columns.
template <class Body, int N>
class Band {
 public:
  FB_INLINE Band(const Word* data, const Word* extra, const Word* words, u32 block, u32* scratch)
      : rows(*reinterpret_cast<const table::Rows*>(words)),
        data_(data),
        extra_(extra),
        layout_(words + sizeof(table::Rows) / sizeof(Word)),
        scratch_(scratch),
        band_(block),
        first_(block * rows.length),
        height_(minimum(rows.length, rows.results - first_)) {}

  // `fetch` loads the operands at a cursor. It returns the rest of the work, which takes the row's and the columns'
  // totals.
  template <class Row, class Column, class Fetch, class FinishRow, class FinishColumn>
  FB_INLINE void run(Fetch fetch, FinishRow finish_row, FinishColumn finish_column) const {
    __shared__ Packed<Row> totals[kThreads];
    totals[threadIdx.x] = Packed<Row>::of(Row());
    __syncthreads();
#pragma unroll 1
    for (i64 strip = 0; strip < rows.reduced; strip += rows.team * N) run_strip<Column>(fetch, strip, totals);
    if (int(threadIdx.x) < height_) finish_row(first_ + threadIdx.x, totals[threadIdx.x].partial());
    if (!arrives_last(scratch_, rows.segments)) return;
#pragma unroll 1
    for (i64 column = threadIdx.x; column < rows.reduced; column += kThreads) {
      Column total;
#pragma unroll 4
      for (u32 band = 0; band < rows.segments; ++band)
        total.merge(Packed<Column>::read(words_of<Column>(band, column)));
      finish_column(column, total);
    }
  }

  const table::Rows& rows;

 private:
  // A thread past an edge loads the nearest elements and drops them, so that whole warps shuffle.
  template <class Column, class Fetch, class Row>
  FB_INLINE void run_strip(Fetch fetch, i64 strip, Packed<Row>* totals) const {
    const int size = rows.team, slots = kThreads / size, rank = threadIdx.x % size, slot = threadIdx.x / size;
    const i64 column = minimum(strip + rank * N, rows.reduced - N);
    const bool has_columns = strip + rank * N < rows.reduced;
    Several<Column, N> columns;
    const auto step = [&](i64 row) {
      return
          [&, row, work = fetch(cursor((first_ + minimum<i64>(row, height_ - 1)) * rows.reduced + column))]() mutable {
            Row partial;
            if (has_columns && row < height_) work(partial, columns);
            merge_neighbours(partial, size);
            if (rank > 0 || row >= height_) return;
            Row total = totals[row].partial();
            total.merge(partial);
            totals[row] = Packed<Row>::of(total);
          };
    };
    walk<(Body::kDepth > 1 ? 2 : 1)>(step, slot, (height_ + slots - 1) / slots * slots, slots);
    share(columns, slot, slots, size);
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
    return scratch_ + 1 + (band * rows.reduced + column) * Packed<Column>::kWords;
  }

  const Word *const data_, *const extra_, *const layout_;
  u32* const scratch_;
  const u32 band_;
  const i64 first_;
  const int height_;
};

}  // namespace fb
