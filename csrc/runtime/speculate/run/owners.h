// Runs shared work: gives each row to one rank of its process group, and moves the shards there and the results back.
#pragma once

#include "speculate/run/commit.h"

namespace fb {

// The shared work of one wave, level and process group. All ranks of the group must make the same calls.
class Handover {
 public:
  struct Job {
    Seat seat;
    const CollectivePlan::SharedWork* work;
    int rank = kNone;  // The one that does it.
  };

  // `loads` has the multiplications that each rank has been given so far, and these jobs are added.
  Handover(Placement& placement, std::vector<Job> jobs, std::vector<double>& loads, int label);

  std::span<const Job> own_jobs() const { return own_jobs_; }

  // One all-to-all brings each row's shards to its rank. With them goes which part of the results each rank wants.
  void send_shards();
  // Another sends those parts, and gives what has arrived. After a failure, what it sends means nothing.
  at::Tensor send_results(bool has_failed);
  void deliver(const at::Tensor& arrived);

 private:
  // Some elements of a value, in the order of their addresses. Ranks send it to each other as bytes.
  struct Window {
    int64_t begin = 0, itemsize = 1, dims = 1, sizes[kMostWindowDims] = {}, strides[kMostWindowDims] = {};

    Strided view() const { return {{sizes, size_t(dims)}, {strides, size_t(dims)}}; }
    int64_t bytes() const { return element_count(view().sizes) * itemsize; }
    bool lies_within(int64_t all) const;
  };

  Window own_window(CollectivePlan::SharedWork::Result result) const;
  at::Tensor all_to_all(const at::Tensor& sent, const std::vector<int64_t>& sent_sizes,
                        const std::vector<int64_t>& arriving_sizes) const;
  at::Tensor empty_bytes(int64_t count) const;

  Placement& placement_;
  const Record& record_ = placement_.record;
  std::vector<Job> jobs_;  // Sorted by their ranks.
  const int rank_ = jobs_[0].work->rank, ranks_ = jobs_[0].work->ranks, label_;
  const ProcessGroup& group_ = record_.process_groups[jobs_[0].work->group];
  std::span<const Job> own_jobs_;
  at::Tensor wanted_;  // A row for each rank, with a Window for each result of each of this rank's jobs.
};

// Makes a functional collective, and waits for it. The first argument is its tensor.
at::Tensor call_collective(const c10::OperatorHandle& collective, torch::jit::Stack arguments);

// While this lives, the thread may communicate.
struct Communicating {
  explicit Communicating(const Record& record) : streams(record.trace.streams.all()) {}

  const events::Stopwatch stopwatch{/*counts=*/false};
  const py::gil_scoped_release released;
  const BareDispatch bare;
  const c10::MultiStreamGuard streams;
};

}  // namespace fb
