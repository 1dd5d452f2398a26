// Places blocks as torch's CUDACachingAllocator does with its default settings, on one stream. So separate tensors
// touch, and where one lands depends on all that was allocated and freed before.
#pragma once

#include <c10/util/Exception.h>
#include <sys/mman.h>

#include <map>
#include <optional>
#include <set>
#include <utility>

class BlockPlacer {
 public:
  char* take(size_t bytes) {
    const size_t size = rounded_up(std::max<size_t>(bytes, 1), kMinBlock);
    const bool is_small = size <= kMaxSmallBlock;
    Pool& pool = pool_of(is_small);
    const auto best_fit = pool.lower_bound({size, nullptr});
    char* const address = best_fit == pool.end() ? add_segment(size, is_small) : pool.extract(best_fit).value().second;
    Block& block = blocks_.at(address);
    if (const size_t rest = block.size - size; is_small ? rest >= kMinBlock : rest > kMaxSmallBlock) {
      blocks_[address + size] = {rest, block.segment, is_small};
      pool.emplace(rest, address + size);
      block.size = size;
    }
    block.is_free = false;
    return address;
  }

  void give_back(char* address) {
    auto own = blocks_.find(address);
    own->second.is_free = true;
    // A card would keep the memory, but the host has little of it.
    if (own->second.size >= kMinOwnSegment) drop_pages(address, own->second.size);
    Pool& pool = pool_of(own->second.is_small);
    if (const auto next = std::next(own); next != blocks_.end() && can_merge(own->second, next->second)) {
      pool.erase({next->second.size, next->first});
      own->second.size += next->second.size;
      blocks_.erase(next);
    }
    if (own != blocks_.begin() && can_merge(std::prev(own)->second, own->second)) {
      const auto later = own--;
      pool.erase({own->second.size, own->first});
      own->second.size += later->second.size;
      blocks_.erase(later);
    }
    pool.emplace(own->second.size, own->first);
  }

  // A segment stands for one call of `cudaMalloc`. Gives nothing for an address outside all of them.
  std::optional<const char*> segment_of(const char* address) const {
    if (address < arena_ || address >= top_) return {};
    return std::prev(blocks_.upper_bound(address))->second.segment;
  }

 private:
  static constexpr size_t kMiB = 1 << 20, kMinBlock = 512, kMaxSmallBlock = kMiB, kSmallSegment = 2 * kMiB,
                          kSharedSegment = 20 * kMiB, kMinOwnSegment = 10 * kMiB, kPage = 2 * kMiB,
                          kArena = size_t(1) << 40;

  struct Block {
    size_t size;
    const char* segment;
    bool is_small, is_free = true;
  };
  using Pool = std::set<std::pair<size_t, char*>>;  // the free blocks, by size and then by address

  static size_t rounded_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
  static char* aligned_up(void* address) { return reinterpret_cast<char*>(rounded_up(size_t(address), kPage)); }
  static bool can_merge(const Block& a, const Block& b) { return a.is_free && b.is_free && a.segment == b.segment; }
  static void drop_pages(char* address, size_t size) {
    madvise(aligned_up(address), size / kPage * kPage - kPage, MADV_DONTNEED);
  }
  Pool& pool_of(bool is_small) { return is_small ? small_ : large_; }

  // Segments follow each other with no gap, as a driver's often do.
  char* add_segment(size_t block_size, bool is_small) {
    if (!arena_) {
      void* const pages = mmap(nullptr, kArena, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      TORCH_CHECK(pages != MAP_FAILED, "the double cannot reserve its addresses");
      top_ = arena_ = aligned_up(pages);
    }
    const size_t size = is_small                      ? kSmallSegment
                        : block_size < kMinOwnSegment ? kSharedSegment
                                                      : rounded_up(block_size, kPage);
    const bool fits = size <= kArena - kPage - (top_ - arena_) && mprotect(top_, size, PROT_READ | PROT_WRITE) == 0;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "the double is out of addresses");
    blocks_[top_] = {size, top_, is_small};
    return std::exchange(top_, top_ + size);
  }

  std::map<char*, Block, std::less<>> blocks_;
  Pool small_, large_;
  char *arena_ = nullptr, *top_ = nullptr;
};
