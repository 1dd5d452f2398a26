// Packs a batch into the tables of kernel/cuda_table.h, and launches each.
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "../kernel/cuda_table.h"
#include "launch/batch.h"
#include "launch/driver.h"

namespace fb {
namespace {

// Enough blocks to fill the card several times over, so that the last wave is a small share of the work.
constexpr int64_t kBlocksPerMultiprocessor = 32;
constexpr int64_t kMaxChunk = 16384;
// Longer lists go through device memory.
constexpr size_t kMaxInlineList = table::kSmallWords / 2;

bool is_list(const Kernel::Operand& operand) { return operand.role == Role::Stack || operand.role == Role::List; }

class CudaLaunch {
 public:
  explicit CudaLaunch(const Batch& batch)
      : batch_(batch),
        kernel_(batch.kernel),
        device_guard_(kernel_.device),
        context_(kernel_.device),
        capacity_(kernel_.cuda.large ? table::kLargeWords : table::kSmallWords),
        chunk_(table::kThreads * kernel_.cuda.lanes) {
    int64_t total = 0;
    for (const Batch::Member& member : batch.members) total += member.count;
    const int64_t wanted_blocks = context_.multiprocessors() * kBlocksPerMultiprocessor;
    while (chunk_ < kMaxChunk && total / chunk_ > 2 * wanted_blocks) chunk_ *= 2;
  }

  int64_t run() {
    for (size_t member = 0; member < batch_.members.size(); ++member) {
      // An empty tensor needs a block only to give its reductions their values.
      if (batch_.members[member].count == 0 && !kernel_.partial_bytes) continue;
      if (try_append(member)) continue;
      submit();
      TORCH_CHECK(try_append(member), "foreach_backend: one tensor's operands exceed this driver's parameter limit");
    }
    submit();
    return launches_;
  }

 private:
  bool try_append(size_t member) {
    const size_t records = records_.size(), extra = extra_.size();
    const auto [count, layout] = batch_.members[member];
    const int64_t blocks = blocks_ + std::max<int64_t>((count + chunk_ - 1) / chunk_, 1);
    const table::Links links{unsigned(blocks), append_numbers(member), append_layout(member)};
    records_.push_back(count);
    std::memcpy(&records_.emplace_back(), &links, sizeof(links));
    for (size_t at = 0; at < kernel_.operands.size(); ++at) {
      const Word word = batch_.data(member)[at];
      records_.push_back(is_list(kernel_.operands[at]) ? append_list(batch_.extra.data() + word) : word);
    }
    if (table::kHeaderWords + records_.size() + extra_.size() > capacity_ || blocks > INT32_MAX) {
      records_.resize(records);
      extra_.resize(extra);
      return false;
    }
    blocks_ = blocks;
    ++members_;
    return true;
  }

  unsigned short append(const Word* words, size_t count) {
    extra_.insert(extra_.end(), words, words + count);
    return extra_.size() - count;
  }

  // Neighbours mostly have the same hyperparameters, and then share a row.
  unsigned short append_numbers(size_t member) {
    const Word* const numbers = batch_.numbers(member);
    const bool repeated = members_ && std::equal(numbers, numbers + kernel_.numbers, extra_.begin() + numbers_);
    return repeated ? numbers_ : numbers_ = append(numbers, kernel_.numbers);
  }

  unsigned short append_layout(size_t member) {
    if (const int64_t layout = batch_.members[member].layout; layout != Batch::kDense) {
      const Word* const words = batch_.extra.data() + layout;
      return append(words, 1 + words[0] * (1 + kernel_.operands.size()));
    }
    for (size_t at = 0; at < kernel_.operands.size(); ++at) {
      const Kernel::Operand& operand = kernel_.operands[at];
      const Word alignment = std::min<int64_t>(operand.itemsize() * kernel_.cuda.lanes, 16);
      if (operand.role == Role::Array && batch_.data(member)[at] % alignment) return table::kMisaligned;
    }
    return table::kAligned;
  }

  // A long list is written to the device by kernels, which unlike a copy from the host survive graph capture.
  Word append_list(const Word* list) {
    const size_t length = 1 + list[0];
    if (length <= kMaxInlineList) return append(list, length);
    const Word address = reinterpret_cast<Word>(allocate(length * sizeof(Word)));
    constexpr size_t kRoom = table::kSmallWords - table::kUploadWords;
    for (size_t done = 0; done < length; done += kRoom) {
      Word words[table::kSmallWords] = {};
      words[table::kUploadAddress] = address + done * sizeof(Word);
      words[table::kUploadCount] = std::min(kRoom, length - done);
      std::copy_n(list + done, words[table::kUploadCount], words + table::kUploadWords);
      context_.launch(kernel_.cuda.upload, 1, table::kThreads, words);
    }
    return address;
  }

  // The caching allocator keeps freed memory for the stream that it was taken on, so this may go once launched.
  void* allocate(size_t bytes) {
    return scratch_.emplace_back(c10::GetAllocator(kernel_.device.type())->allocate(bytes)).get();
  }

  void submit() {
    if (members_ == 0) return;
    void* scratch = nullptr;
    if (kernel_.partial_bytes && blocks_ > members_) {
      scratch = allocate(members_ * sizeof(unsigned) + blocks_ * kernel_.partial_bytes);
      context_.zero(scratch, members_);
    }
    const bool small = table::kHeaderWords + records_.size() + extra_.size() <= table::kSmallWords;
    std::vector<Word> words(small ? table::kSmallWords : table::kLargeWords);
    words[table::kMembers] = members_;
    words[table::kChunk] = chunk_;
    words[table::kScratch] = reinterpret_cast<Word>(scratch);
    std::copy(extra_.begin(), extra_.end(), std::copy(records_.begin(), records_.end(), &words[table::kHeaderWords]));
    const int64_t grid = kernel_.loops ? blocks_ : (members_ + table::kThreads - 1) / table::kThreads;
    context_.launch(small ? kernel_.cuda.small : kernel_.cuda.large, grid, table::kThreads, words.data());
    ++launches_;
    records_.clear();
    extra_.clear();
    members_ = blocks_ = 0;
  }

  const Batch& batch_;
  const Kernel& kernel_;
  const c10::DeviceGuard device_guard_;
  const driver::Context context_;
  const size_t capacity_;
  int64_t chunk_, launches_ = 0;
  std::vector<c10::DataPtr> scratch_;

  // The table being filled.
  std::vector<Word> records_, extra_;
  int64_t members_ = 0, blocks_ = 0;
  unsigned short numbers_ = 0;
};

}  // namespace

void Kernel::load_cuda(const std::string& image, int lanes, bool large_table) {
  const driver::Context context(device);
  void* const module = context.load_module(image);
  cuda.small = context.function(module, "foreach_small");
  if (large_table) cuda.large = context.function(module, "foreach_large");
  if (std::any_of(operands.begin(), operands.end(), is_list)) cuda.upload = context.function(module, "foreach_upload");
  cuda.lanes = lanes;
}

int64_t launch_cuda(const Batch& batch) { return CudaLaunch(batch).run(); }

}  // namespace fb
