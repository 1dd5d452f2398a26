// Launches a kernel on memory that its check has laid out. No report or profile counts such a launch.
#include "core/python.h"
#include "launch/batch.h"

namespace fb {
namespace {

// These two are read from foreach_backend/backends/cuda/check/operands.py, which explains the fields.
using TrialOperand = std::tuple<Word, std::vector<int64_t>, std::vector<int64_t>, std::vector<Word>>;
using TrialMember = std::tuple<std::vector<TrialOperand>, std::vector<int64_t>, std::vector<int64_t>, uint32_t>;

void launch_trial(const Kernel& kernel, const std::vector<TrialMember>& members, bool acts_large, int drawing_threads) {
  Batch batch(kernel, members.size());
  for (const auto& [operands, numbers, shape, reduced] : members) {
    std::vector<BoundTensor> tensors;
    for (const auto& [address, sizes, strides, items] : operands) {
      const Strided geometry{sizes, strides};
      const bool canonical = items.empty() && is_canonical(geometry);
      tensors.push_back({reinterpret_cast<const void*>(address), geometry, canonical, /*unwanted=*/false, items});
    }
    batch.add(tensors, std::vector<Word>(numbers.begin(), numbers.end()), {shape, reduced});
  }
  batch.drawing_threads = drawing_threads;
  batch.acts_large = acts_large;
  if (acts_large) batch.elements = int64_t(1) << 40;  // chunks and bands grow with this
  kernel.launch(batch);
}

}  // namespace

void bind_trials(py::module_& module) {
  module.def("launch_trial", &launch_trial, py::call_guard<py::gil_scoped_release>());
}

}  // namespace fb
