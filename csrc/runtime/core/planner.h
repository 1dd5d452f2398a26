// The Python side of eager mode, which is asked only about what has not been seen before.
#pragma once

#include "core/collector.h"
#include "core/lock.h"
#include "core/python.h"
#include "core/tensors.h"

namespace fb {

// The module foreach_backend.frontends.eager.planner.
inline py::handle planner;

// While the trace is locked, none of the user's Python may run: it could not be shown current values. Signal handlers
// run only on the main thread, so `work` gets a thread of its own. Finalizers wait until the collector is back on.
template <class Work>
auto ask_python(Work work, c10::ArrayRef<c10::Stream> streams = {}) {
  const events::Stopwatch planning(/*counts=*/false);
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  const auto ask = [&] {
    TraceLock::borrow();
    const c10::MultiStreamGuard on_streams(streams);
    const BareDispatch bare;
    const py::gil_scoped_acquire gil;
    const CollectorPause pause;
    return work();
  };
  return std::async(std::launch::async, ask).get();
}

// Calls each of `jobs` on one of a few new threads. Python's own pools refuse work once the main thread has returned.
inline py::list side_by_side(const py::list& jobs, size_t threads) {
  py::list results(jobs.size());
  size_t next = 0;  // guarded by the GIL
  const auto work = [&, borrows = TraceLock::held()] {
    if (borrows) TraceLock::borrow();
    const py::gil_scoped_acquire gil;
    for (size_t job; (job = next++) < jobs.size();) {
      const py::object result = jobs[job]();
      results[job] = result;
    }
  };
  threads = std::min(threads, jobs.size());
  {
    const py::gil_scoped_release released;
    std::vector<std::future<void>> workers;
    while (workers.size() < threads) workers.push_back(std::async(std::launch::async, work));
    for (auto& worker : workers) worker.get();
  }
  return results;
}

}  // namespace fb
