#include "launch/executable.h"

namespace fb {
namespace {

Task to_task(py::handle task) {
  const auto to_operand = [](py::handle operand) {
    using Index = std::optional<int>;
    const auto [views, stored, like, scratch] = operand.cast<std::tuple<std::vector<int>, bool, Index, Index>>();
    const int first = views.empty() ? Task::kNoView : views[0];
    return Task::Operand{views, first, like.value_or(Task::kNoView), scratch.value_or(Task::kNoView), stored};
  };
  const auto to_ref = [](py::handle number) {
    const auto [op, position, part] = number.cast<std::tuple<int, int, int>>();
    return Task::NumberRef{op, position, Part(part)};
  };
  const auto [like, reduced] =
      task.attr("slices").cast<std::optional<std::pair<int, uint32_t>>>().value_or(std::pair(Task::kNoView, 0u));
  return {to_int(task.attr("plan")),
          to_vector(task.attr("ops"), to_int),
          to_vector(task.attr("operands"), to_operand),
          to_vector(task.attr("numbers"), to_ref),
          like,
          reduced,
          to_vector(task.attr("frees"), to_int)};
}

// Keeps the highest end of the extents so far, and the highest end among those of any other cluster.
struct Reach {
  Word farthest = 0, others = 0;
  int cluster = -1;

  Word outside(int own) const { return own == cluster ? others : farthest; }

  void add(const Extent& extent) {
    if (extent.end > farthest) {
      others = outside(extent.cluster);
      farthest = extent.end;
      cluster = extent.cluster;
    } else if (extent.cluster != cluster) {
      others = std::max(others, extent.end);
    }
  }
};

}  // namespace

Executable::Executable(py::handle steps)
    : steps_(to_vector(steps, [](py::handle step) {
        return Step{step.attr("kernel").cast<std::shared_ptr<Kernel>>(), to_vector(step.attr("tasks"), to_task),
                    to_int(step.attr("label"))};
      })) {}

bool are_apart(std::vector<Extent>& extents) {
  std::ranges::sort(extents, {}, &Extent::begin);
  Reach any, written;
  for (const Extent& extent : extents) {
    if (extent.begin == extent.end) continue;
    if ((extent.written ? any : written).outside(extent.cluster) > extent.begin) return false;
    any.add(extent);
    if (extent.written) written.add(extent);
  }
  return true;
}

}  // namespace fb
