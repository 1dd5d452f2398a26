// Balances the rows of a wave among ranks, and packs and unpacks the two all-to-alls.
#include "speculate/run/owners.h"

#include "core/memory.h"
#include "trace/results.h"

namespace fb {
namespace {

// Each piece of a message begins where an element of any dtype may.
int64_t padded(int64_t bytes) { return (bytes + 15) / 16 * 16; }

c10::ScalarType dtype_of_size(int64_t itemsize) {
  constexpr c10::ScalarType kDtypes[] = {c10::kByte, c10::kShort, c10::kInt, c10::kLong, c10::kComplexDouble};
  return kDtypes[std::countr_zero(uint64_t(itemsize))];
}

// A device makes all of these copies in a few launches.
class CopyList {
 public:
  void add(at::Tensor to, at::Tensor from) {
    if (!to.numel()) return;
    to_.push_back(std::move(to));
    from_.push_back(std::move(from));
  }
  void run() {
    if (!to_.empty()) at::_foreach_copy_(to_, from_);
    to_.clear();
    from_.clear();
  }

 private:
  std::vector<at::Tensor> to_, from_;
};

// Gives the dimensions from the one with the largest stride to the one with the smallest.
DimVector order_in_memory(const Layout& layout) {
  DimVector order(layout.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return layout.strides[dim]; });
  return order;
}

Geometry without_gaps(const Layout& layout) {
  Geometry dense = layout;
  int64_t stride = 1;
  for (const DimVector order = order_in_memory(layout); int64_t dim : order | std::views::reverse)
    dense.strides[dim] = std::exchange(stride, stride * std::max<int64_t>(layout.sizes[dim], 1));
  return dense;
}

}  // namespace

at::Tensor call_collective(const c10::OperatorHandle& collective, torch::jit::Stack arguments) {
  static const auto wait = c10::Dispatcher::singleton().findSchemaOrThrow("_c10d_functional::wait_tensor", "");
  collective.callBoxed(arguments);
  wait.callBoxed(arguments);
  return arguments[0].toTensor();
}

// A wave lasts as long as its busiest rank, so the load in this wave counts first. The jobs come costliest first.
Handover::Handover(Placement& placement, std::vector<Job> jobs, std::vector<double>& loads, int label)
    : placement_(placement), jobs_(std::move(jobs)), label_(label) {
  loads.resize(ranks_);
  std::set<std::tuple<double, double, int>> idlest;
  for (int rank = 0; rank < ranks_; ++rank) idlest.emplace(0, loads[rank], rank);
  for (Job& job : jobs_) {
    const auto [in_wave, in_all, rank] = idlest.extract(idlest.begin()).value();
    job.rank = rank;
    idlest.emplace(in_wave + job.work->multiplications, loads[rank] += job.work->multiplications, rank);
  }
  std::ranges::stable_sort(jobs_, {}, &Job::rank);
  own_jobs_ = std::ranges::equal_range(jobs_, rank_, {}, &Job::rank);
}

bool Handover::Window::lies_within(int64_t all) const {
  if (begin < 0 || itemsize > 16 || !std::has_single_bit(uint64_t(itemsize)) || begin % itemsize || dims < 0 ||
      dims > kMostWindowDims)
    return false;
  double count = itemsize, end = double(begin) + itemsize;
  for (int64_t dim = 0; dim < dims; ++dim) {
    if (sizes[dim] < 1 || strides[dim] < 0) return false;
    count *= sizes[dim];
    end += double(sizes[dim] - 1) * strides[dim] * itemsize;
  }
  return count <= all && end <= all;
}

Handover::Window Handover::own_window(CollectivePlan::SharedWork::Result result) const {
  if (result.window == kNone)
    return {.sizes = {int64_t(record_.values[result.value].storage.nbytes())}, .strides = {1}};
  const View& view = record_.trace.views[result.window];
  if (!view.layout->count || view.layout->order)
    return {.begin = view.begin, .sizes = {view.layout->count * int64_t(c10::elementSize(view.dtype))}, .strides = {1}};
  Window window{view.begin, int64_t(c10::elementSize(view.dtype)), 0};
  for (int64_t dim : order_in_memory(*view.layout)) {
    window.sizes[window.dims] = view.layout->sizes[dim];
    window.strides[window.dims++] = view.layout->strides[dim];
  }
  return window;
}

at::Tensor Handover::empty_bytes(int64_t count) const { return bytes_of(allocated_storage(count, group_.second)); }

at::Tensor Handover::all_to_all(const at::Tensor& sent, const std::vector<int64_t>& sent_sizes,
                                const std::vector<int64_t>& arriving_sizes) const {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("_c10d_functional::all_to_all_single", "");
  events::launched(label_, 1, jobs_.size(), jobs_.size());
  return call_collective(op, {sent, arriving_sizes, sent_sizes, group_.first});
}

// The message to a rank has the windows of all its jobs, and then their shards.
void Handover::send_shards() {
  const Trace& trace = record_.trace;
  const auto op_at = [&](int gather) -> const Op& { return trace.ops[record_.instructions[gather].op]; };
  const auto shard_of = [&](int gather) { return record_.value_at(trace.list(op_at(gather).operands[Op::kReads])[0]); };
  const auto shard_bytes = [&](int gather) { return record_.values[shard_of(gather)].storage.nbytes(); };
  std::vector<Window> windows;
  std::vector<int64_t> headers(ranks_), sizes(ranks_);
  for (const Job& job : jobs_) {
    for (const auto result : job.work->results) windows.push_back(own_window(result));
    headers[job.rank] += job.work->results.size() * sizeof(Window);
    for (int gather : job.work->gathers) sizes[job.rank] += padded(shard_bytes(gather));
  }
  for (int rank = 0; rank < ranks_; ++rank) sizes[rank] += padded(headers[rank]);

  at::Tensor sent = empty_bytes(std::reduce(sizes.begin(), sizes.end()));
  const at::Tensor all_windows = tensor_at(reinterpret_cast<char*>(windows.data()), c10::kByte, c10::kCPU,
                                           contiguous({int64_t(windows.size() * sizeof(Window))}))
                                     .to(group_.second);
  CopyList copies;
  int64_t at = 0, next_window = 0;
  for (int rank = 0; rank < ranks_; ++rank) {
    copies.add(sent.narrow(0, at, headers[rank]), all_windows.narrow(0, next_window, headers[rank]));
    at += padded(headers[rank]);
    next_window += headers[rank];
    for (const Job& job : std::ranges::equal_range(jobs_, rank, {}, &Job::rank)) {
      for (int gather : job.work->gathers) {
        copies.add(sent.narrow(0, at, shard_bytes(gather)),
                   bytes_of(std::exchange(placement_[shard_of(gather)].own[job.seat.member], {})));
        at += padded(shard_bytes(gather));
      }
    }
  }
  copies.run();

  const at::Tensor arrived =
      all_to_all(std::exchange(sent, {}), sizes, std::vector(ranks_, sizes[rank_])).view({ranks_, sizes[rank_]});
  wanted_ = arrived.narrow(1, 0, headers[rank_]).clone(c10::MemoryFormat::Contiguous);
  at = padded(headers[rank_]);
  for (const Job& job : own_jobs_) {
    for (int gather : job.work->gathers) {
      const int64_t bytes = shard_bytes(gather);
      const at::Tensor whole = empty_bytes(bytes * ranks_);
      placement_[record_.value_at(op_at(gather).output)].own[job.seat.member] = whole.storage();
      copies.add(whole.view({ranks_, bytes}), arrived.narrow(1, at, bytes));
      at += padded(bytes);
    }
  }
  copies.run();
}

at::Tensor Handover::send_results(bool has_failed) {
  const at::Tensor on_host = wanted_.cpu();
  Window* window = static_cast<Window*>(on_host.mutable_data_ptr());
  // No message is empty, which some back ends refuse.
  std::vector<int64_t> sizes(ranks_, padded(1)), arriving = sizes;
  std::vector<std::tuple<const Window*, c10::Storage, int64_t>> pieces;
  for (int64_t rank = 0, start = 0; rank < ranks_; start += sizes[rank++]) {
    for (const Job& job : own_jobs_) {
      for (const auto result : job.work->results) {
        // It has come over the wire, and is about to be used as an address.
        if (!window->lies_within(record_.values[result.value].storage.nbytes())) *window = {};
        const auto [storage, begin] = placement_.memory_of(result.value, job.seat.member);
        window->begin += begin;
        pieces.emplace_back(window, storage, start + sizes[rank]);
        sizes[rank] += padded(window++->bytes());
      }
    }
  }
  for (const Job& job : jobs_) {
    for (const auto result : job.work->results) {
      arriving[job.rank] += padded(own_window(result).bytes());
      // A failed op leaves its results poisoned.
      Place& place = placement_[result.value];
      const size_t bytes = record_.values[result.value].storage.nbytes();
      if (result.window != kNone || has_failed) place.own[job.seat.member] = unallocated_storage(bytes, group_.second);
    }
  }
  const at::Tensor sent = empty_bytes(std::reduce(sizes.begin(), sizes.end()));
  if (has_failed) sent.zero_();
  CopyList copies;
  for (const auto& [own, storage, at] : std::exchange(pieces, {})) {
    if (has_failed || !own->bytes()) continue;
    const c10::ScalarType dtype = dtype_of_size(own->itemsize);
    copies.add(tensor_on(sent.storage(), dtype, contiguous(own->view().sizes), at / own->itemsize),
               tensor_on(storage, dtype, own->view(), own->begin / own->itemsize));
  }
  copies.run();
  return all_to_all(sent, sizes, arriving);
}

void Handover::deliver(const at::Tensor& arrived) {
  CopyList copies;
  int64_t at = 0;
  for (const Job& job : jobs_) {
    for (const auto result : job.work->results) {
      const int64_t bytes = own_window(result).bytes();
      if (Place& place = placement_[result.value]; result.window != kNone) {
        place.own[job.seat.member] = unallocated_storage(bytes, group_.second);
        place.window = without_gaps(*record_.trace.views[result.window].layout);
      }
      const auto [storage, begin] = placement_.memory_of(result.value, job.seat.member);
      if (!storage.data()) storage.set_data_ptr_noswap(allocate(storage.nbytes(), storage.device()));
      copies.add(bytes_of(storage).narrow(0, begin, bytes), arrived.narrow(0, at + (job.rank + 1) * padded(1), bytes));
      at += padded(bytes);
    }
  }
  copies.run();
}

}  // namespace fb
