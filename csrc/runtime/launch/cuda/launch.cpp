// Packs a batch into the tables of kernel/cuda/abi.h, and launches each.

#include "launch/cuda/code.h"
#include "launch/cuda/driver.h"
#include "launch/cuda/grid.h"

namespace fb {
namespace {

// Longer lists go through device memory.
constexpr size_t kMaxInlineList = table::kSmallWords / 2;

constexpr int64_t kMostScratchWords = 4 << 20;  // of a launch with several tensors

bool is_list(const Kernel::Operand& operand) { return operand.map == Map::Listed; }

// Code is loaded once per context: the device's primary one, and any green one that a launch finds current.
CudaCode::Functions functions_in(const driver::Context& context, const Kernel& kernel) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (const CudaCode::Functions& known : cuda_code(kernel).loaded) {
    if (known.context == context.id()) return known;
  }
  void* const module = context.load_module(cuda_code(kernel).image);
  const bool uploads = std::ranges::any_of(kernel.operands, is_list);
  return cuda_code(kernel).loaded.emplace_back(
      CudaCode::Functions{context.id(), context.function(module, "foreach_small"),
                          cuda_code(kernel).large_table ? context.function(module, "foreach_large") : nullptr,
                          uploads ? context.function(module, "foreach_upload") : nullptr});
}

class CudaLaunch {
 public:
  explicit CudaLaunch(const Batch& batch)
      : batch_(batch),
        kernel_(batch.kernel),
        device_guard_(kernel_.device),
        context_(kernel_.device),
        functions_(functions_in(context_, kernel_)),
        capacity_(functions_.large ? table::kLargeWords : table::kSmallWords),
        chunk_(chunk_for(batch, context_.multiprocessors())) {}

  int64_t run() {
    if (batch_.acts_large && functions_.large) extra_.resize(table::kSmallWords);
    for (size_t member = 0; member < batch_.members.size(); ++member) {
      // An empty tensor needs a block only to give its reductions their values.
      if (kernel_.passes ? !batch_.slices[member].results && !kernel_.crosses
                         : !batch_.members[member].count && !kernel_.partial_bytes)
        continue;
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
    int64_t count = batch_.members[member].count, blocks = std::max<int64_t>(divided_up(count, chunk_), 1);
    int64_t scratch_words = 0;
    std::vector<Word> layout;
    if (kernel_.passes) {
      const SliceGrid grid = grid_for(batch_, member, context_.multiprocessors());
      const table::Slices& slices = grid.slices;
      blocks = grid.blocks, count = scratch_words_, scratch_words = grid.scratch_words;
      if (members_ && scratch_words_ + scratch_words > kMostScratchWords) return false;
      layout.resize(sizeof(slices) / sizeof(Word));
      std::memcpy(layout.data(), &slices, sizeof(slices));
    }
    blocks += blocks_;
    const table::Links links{unsigned(blocks), append_numbers(member), append_layout(member, std::move(layout))};
    records_.push_back(count);
    std::memcpy(&records_.emplace_back(), &links, sizeof(links));
    for (size_t at = 0; at < kernel_.operands.size(); ++at) {
      const Word word = kernel_.operands[at].map == Map::Position ? drawing_threads(count) : batch_.data(member)[at];
      records_.push_back(is_list(kernel_.operands[at]) ? append_list(batch_.extra.data() + word) : word);
    }
    if (table::kHeaderWords + records_.size() + extra_.size() > capacity_ || blocks > INT32_MAX) {
      records_.resize(records);
      extra_.resize(extra);
      return false;
    }
    blocks_ = blocks;
    scratch_words_ += scratch_words;
    ++members_;
    return true;
  }

  int64_t drawing_threads(int64_t count) const {
    return batch_.drawing_threads ? batch_.drawing_threads : context_.drawing_threads(count);
  }

  unsigned short append(const Word* words, size_t count) {
    extra_.insert(extra_.end(), words, words + count);
    return extra_.size() - count;
  }

  // Neighbours mostly have the same hyperparameters, and then share one copy.
  unsigned short append_numbers(size_t member) {
    const Word* const numbers = batch_.numbers(member);
    const bool repeated = members_ && std::equal(numbers, numbers + kernel_.numbers, extra_.begin() + numbers_);
    return repeated ? numbers_ : numbers_ = append(numbers, kernel_.numbers);
  }

  // Appends `words` and then the member's layout. Tensors of one shape share a layout.
  unsigned short append_layout(size_t member, std::vector<Word> words) {
    const auto [count, layout] = batch_.members[member];
    const size_t operands = kernel_.operands.size();
    if (layout != Batch::kDense) {
      const Word* const own = batch_.extra.data() + layout;
      words.insert(words.end(), own, own + 1 + own[0] * (1 + operands) + kernel_.indexes * 2 * operands);
    } else if (words.empty()) {
      return dense_layout(kernel_, batch_.data(member));
    } else {
      words.insert(words.end(), {1, Word(count)});
      words.insert(words.end(), operands, 1);
    }
    const auto [known, fresh] = layouts_.try_emplace(std::move(words), 0);
    return fresh ? known->second = append(known->first.data(), known->first.size()) : known->second;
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
      context_.launch(functions_.upload, 1, table::kThreads, words);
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
    if (scratch_words_) {
      scratch = allocate(scratch_words_ * sizeof(unsigned));
      if (!kernel_.crosses) context_.zero(scratch, scratch_words_);  // bands have no counters
    } else if (!kernel_.passes && kernel_.partial_bytes && blocks_ > members_) {
      scratch = allocate(members_ * sizeof(unsigned) + blocks_ * kernel_.partial_bytes);
      context_.zero(scratch, members_);
    }
    const bool small = table::kHeaderWords + records_.size() + extra_.size() <= table::kSmallWords;
    std::vector<Word> words(small ? table::kSmallWords : table::kLargeWords);
    words[table::kMembers] = members_;
    words[table::kChunk] = kernel_.passes ? int64_t(table::kReadsBands) : chunk_;
    words[table::kScratch] = reinterpret_cast<Word>(scratch);
    std::copy(extra_.begin(), extra_.end(), std::copy(records_.begin(), records_.end(), &words[table::kHeaderWords]));
    const int64_t grid = kernel_.loops ? blocks_ : divided_up(members_, table::kThreads);
    void* const function = small ? functions_.small : functions_.large;
    context_.launch(function, grid, table::kThreads, words.data());
    if (kernel_.crosses) {
      words[table::kStage] = table::kMergesColumns;
      context_.launch(function, grid, table::kThreads, words.data());
    }
    ++launches_;
    records_.clear();
    extra_.clear();
    layouts_.clear();
    scratch_.clear();
    members_ = blocks_ = scratch_words_ = 0;
  }

  const Batch& batch_;
  const Kernel& kernel_;
  const c10::DeviceGuard device_guard_;
  const driver::Context context_;
  const CudaCode::Functions functions_;
  const size_t capacity_;
  const int64_t chunk_;
  int64_t launches_ = 0;
  std::vector<c10::DataPtr> scratch_;

  // The table being filled.
  std::vector<Word> records_, extra_;
  std::map<std::vector<Word>, unsigned short> layouts_;
  int64_t members_ = 0, blocks_ = 0, scratch_words_ = 0;
  unsigned short numbers_ = 0;
};

}  // namespace

void load_cuda_kernel(Kernel& kernel, const std::string& image, int lanes, bool large_table) {
  kernel.code = std::make_shared<CudaCode>(CudaCode{image, lanes, large_table});
  functions_in(driver::Context(kernel.device), kernel);
  kernel.launch = [](const Batch& batch) { return CudaLaunch(batch).run(); };
}

}  // namespace fb
