// The table that a CUDA launch passes by value, shared by the kernel and by the runtime that packs it.
//
//   header    kMembers, kChunk, kScratch
//   records   per tensor: its element count, its Links, one word per operand
//   extra     rows of numbers, layouts and lists, which the records point into
#pragma once

namespace fb::table {

enum Header { kMembers, kChunk, kScratch, kHeaderWords };
enum Record { kCount, kLinks, kRecordWords };

// The table of `foreach_upload`, which copies the words after this header to device memory.
enum Upload { kUploadAddress, kUploadCount, kUploadWords };

struct Links {
  unsigned int end_block;  // blocks up to and including this tensor's
  unsigned short numbers;
  unsigned short layout;
};

// Values of Links::layout other than offsets. A layout is ndim, the sizes, then each operand's strides.
constexpr unsigned short kAligned = 0xffff, kMisaligned = 0xfffe;

constexpr int kThreads = 256;

// Parameters may take 4,096 bytes, or 32,764 from CUDA 12.1.
constexpr int kSmallWords = 4096 / 8, kLargeWords = 32764 / 8;

}  // namespace fb::table
