#include "launch/cuda/grid.h"

#include "launch/cuda/code.h"

namespace fb {
namespace {

constexpr int64_t kWarp = 32, kBlocksPerMultiprocessor = 8;

int64_t power_above(int64_t count) { return std::bit_ceil<uint64_t>(count); }

// True if whole accesses fit its lines of memory, which have this length.
bool is_wide(const Batch& batch, size_t member, int64_t line, bool across_columns) {
  const Kernel& kernel = batch.kernel;
  const int lanes = cuda_code(kernel).lanes;
  return (!across_columns || table::has_wide_columns(kernel.slice_bytes + kernel.column_bytes, lanes)) &&
         line % lanes == 0 && batch.members[member].layout == Batch::kDense &&
         dense_layout(kernel, batch.data(member)) == table::kDense;
}

// Along slices, a team reads one run of memory. Down columns, neighbouring teams read 128 bytes of floats between them.
// Few results are cut into segments, so that blocks still fill the card.
SliceGrid in_teams(const Batch& batch, size_t member, int multiprocessors) {
  constexpr int64_t kBlockWork = 65536, kMostSegments = 1024;
  const Kernel& kernel = batch.kernel;
  const auto [results, reduced, inner] = batch.slices[member];
  const bool down = inner > 1, wide = is_wide(batch, member, down ? inner : reduced, down);
  const int64_t lanes = wide ? cuda_code(kernel).lanes : 1, across = down ? lanes : 1, along = down ? 1 : lanes;
  const int64_t teams = results / across, steps = reduced / along;
  const int64_t team =
      down             ? std::min(table::kThreads / std::min(wide ? 8 : kWarp, power_above(teams)), power_above(steps))
      : steps <= kWarp ? power_above(steps)
                       : std::clamp<int64_t>(std::bit_floor<uint64_t>(steps / 4), kWarp, table::kThreads);
  const int64_t slots = table::kThreads / team, groups = divided_up(teams, slots);
  const bool splits =
      kernel.passes == 1 && kernel.partial_bytes && groups <= kBlocksPerMultiprocessor * multiprocessors;
  const int64_t segments = splits ? std::clamp<int64_t>(slots * across * reduced / kBlockWork, 1, kMostSegments) : 1;
  const int64_t length = divided_up(divided_up(steps, segments), team) * team * along;
  return {{results, reduced, inner, length, unsigned(segments), uint16_t(team), wide},
          groups * segments,
          segments > 1 ? groups * (1 + segments * slots * across * kernel.slice_bytes / 4) : 0};
}

// Tall bands need less scratch, so they are as tall as they can be while blocks still fill the card.
SliceGrid in_bands(const Batch& batch, size_t member, int multiprocessors) {
  const Kernel& kernel = batch.kernel;
  const auto [results, reduced, inner] = batch.slices[member];
  const bool wide = is_wide(batch, member, reduced, true);
  const int64_t team = std::min(kWarp, power_above(reduced / (wide ? cuda_code(kernel).lanes : 1)));
  const int64_t fills = batch.elements / (kBlocksPerMultiprocessor * multiprocessors * std::max<int64_t>(reduced, 1));
  const int64_t height =
      std::clamp<int64_t>(power_above(fills), std::max(kWarp, table::kThreads / team), table::kThreads);
  const int64_t bands = std::max<int64_t>(divided_up(results, height), 1);
  return {{results, reduced, inner, height, unsigned(bands), uint16_t(team), wide},
          bands,
          bands * reduced * std::max(kernel.column_bytes / 4, 1)};
}

}  // namespace

// On an H100, elementwise kernels are fastest with chunks of 2,048 to 4,096 elements. A reducing block ends in a
// merge, and needs 16,384 to 65,536 to hide it. Chunks grow only while blocks still fill the card.
int64_t chunk_for(const Batch& batch, int multiprocessors) {
  int64_t chunk = table::kThreads * cuda_code(batch.kernel).lanes;
  const auto grow = [&](int64_t most, int blocks_per_multiprocessor) {
    while (chunk < most && batch.elements / (2 * chunk) >= multiprocessors * blocks_per_multiprocessor) chunk *= 2;
  };
  grow(4096, 32);
  if (batch.kernel.partial_bytes) grow(16384, 2), grow(65536, 32);
  return chunk;
}

// Starts the vector accesses where the most traffic is aligned. A shifted store costs more than a shifted load.
unsigned short dense_layout(const Kernel& kernel, const Word* data) {
  int best_head = 0, least = INT_MAX;
  for (int head = 0; head < cuda_code(kernel).lanes && least > 0; ++head) {
    int cost = 0;
    for (size_t at = 0; at < kernel.operands.size(); ++at) {
      const Kernel::Operand& operand = kernel.operands[at];
      if (!operand.is_array() || !data[at]) continue;
      const Word alignment = std::min<int64_t>(operand.itemsize * cuda_code(kernel).lanes, 16);
      if ((data[at] + head * operand.itemsize) % alignment) cost += 1 + 2 * operand.stored;
    }
    if (cost < least) best_head = head, least = cost;
  }
  return table::kDense + best_head + (least ? table::kShifted : 0);
}

SliceGrid grid_for(const Batch& batch, size_t member, int multiprocessors) {
  return batch.kernel.crosses ? in_bands(batch, member, multiprocessors) : in_teams(batch, member, multiprocessors);
}

}  // namespace fb
