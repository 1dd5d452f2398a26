// The table that a CUDA launch passes by value, shared by the kernel and by the runtime that packs it.
//
//   header    kMembers, kChunk or kStage, kScratch
//   records   per tensor: its element count, its Links, one word per operand
//   extra     runs of numbers, layouts and lists, which the records point into
#pragma once

namespace fb::table {

enum Header { kMembers, kChunk, kStage = kChunk, kScratch, kHeaderWords };
// A kernel with crossing reductions has no chunks. It is launched twice with one table, once for each of these.
enum Stage { kReadsBands, kMergesColumns };
enum Record { kCount, kLinks, kRecordWords };

// The table of `foreach_upload`, which copies the words after this header to device memory.
enum Upload { kUploadAddress, kUploadCount, kUploadWords };

struct Links {
  unsigned int end_block;  // blocks up to and including this tensor's
  unsigned short numbers;
  unsigned short layout;
};

// Links::layout is the offset of a layout: ndim, the sizes, each operand's strides and, in a kernel with an indexed
// operand, each one's stride and size along the indexed dimension. Or it is kDense, plus how many
// elements come before the first aligned one, plus kShifted if some operand is misaligned even there.
constexpr unsigned short kDense = 0x8000, kShifted = 0x100, kHeadMask = 0xff;

// For a kernel with slices, Links::layout is the offset of one of these, which a layout follows. The record's count is
// then where the tensor's scratch begins, in 32-bit words.
// With crossing reductions, a block takes a band of whole slices instead of a segment.
struct Slices {
  long long results, reduced, inner;  // result k has the elements (k / inner * reduced + r) * inner + k % inner
  long long length;                   // of a segment: the part of the reduced axis that one block takes. Or of a band.
  unsigned int segments;
  unsigned short team;  // threads for each result
  unsigned short wide;  // all operands are dense, and every line of memory is aligned
};

constexpr int kThreads = 256;

// A thread that reads neighbouring columns has accumulators for each, and a block's must fit in shared memory.
constexpr bool has_wide_columns(int accumulator_bytes, int lanes) { return accumulator_bytes * (lanes + 1) <= 160; }

// Parameters may take 4,096 bytes, or 32,764 from CUDA 12.1.
constexpr int kSmallWords = 4096 / 8, kLargeWords = 32764 / 8;

}  // namespace fb::table
