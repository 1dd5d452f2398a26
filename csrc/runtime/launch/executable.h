// A plan in the form that runs. Each way in makes one, and supplies a Binder that says where its views are.
#pragma once

#include "core/python.h"
#include "launch/batch.h"

namespace fb {

// These two are read from the classes in foreach_backend/plan/executable.py, which explains the fields.
struct Task {
  static constexpr int kNoView = INT_MIN;

  struct Operand {
    std::vector<int> views;
    int first, like, scratch;
    bool stored;
  };
  struct NumberRef {
    int op, position;
    Part part;
  };

  int plan;
  std::vector<int> ops;
  std::vector<Operand> operands;
  std::vector<NumberRef> numbers;
  int slices_like;
  uint32_t reduced;
  std::vector<int> frees;
};

struct Step {
  std::shared_ptr<Kernel> kernel;  // none for opaque ops
  std::vector<Task> tasks;
  int label;
};

// A Binder has:
//   rows(task), for_each_row(task, visit)   how often the task is done, and a call of `visit` with each one's frame
//   begin(step), launch(step, batch)        before the first binding, and after the last
//   call(step)                              if it has opaque ops
// A frame has:
//   bind(binding, operand)                  which allocates the view if it is new
//   geometry(view)                         which does not
//   addresses(views, operand, items)
//   number(ref)
class Executable {
 public:
  explicit Executable(py::handle steps);

  template <class Binder>
  void run(Binder& binder) const {
    for (const Step& step : steps_) {
      size_t members = 0;
      for (const Task& task : step.tasks) members += binder.rows(task);
      if (members == 0) continue;
      if constexpr (requires { binder.call(step); }) {
        if (!step.kernel) {
          binder.call(step);
          continue;
        }
      }
      binder.begin(step);
      Batch batch(*step.kernel, members);
      Member member(*step.kernel);
      for (const Task& task : step.tasks) {
        binder.for_each_row(task, [&](auto& frame) { member.add_to(batch, task, frame); });
      }
      binder.launch(step, batch);
    }
  }

  const std::vector<Step>& steps() const { return steps_; }

 private:
  struct Member {
    explicit Member(const Kernel& kernel) : tensors(kernel.operands.size()), numbers(kernel.numbers) {}

    template <class Frame>
    C10_ALWAYS_INLINE void add_to(Batch& batch, const Task& task, Frame& frame) {
      for (size_t at = 0; at < tensors.size(); ++at) {
        const Task::Operand& given = task.operands[at];
        const Kernel::Operand& operand = batch.kernel.operands[at];
        if (operand.map == Map::Listed) {
          lists.resize(tensors.size());
          lists[at].clear();
          frame.addresses(given.views, operand, lists[at]);
          tensors[at] = {.canonical = false, .items = lists[at]};
          continue;
        }
        BoundTensor& tensor = tensors[at] = given.first != Task::kNoView
                                                ? frame.bind(given, operand)
                                                : BoundTensor{.unwanted = given.like == Task::kNoView};
        if (given.like != Task::kNoView) tensor.canonical = is_canonical(tensor.geometry = frame.geometry(given.like));
      }
      for (size_t at = 0; at < numbers.size(); ++at) numbers[at] = frame.number(task.numbers[at]);
      const bool has_slices = task.slices_like != Task::kNoView;
      batch.add(tensors, numbers,
                has_slices ? SliceShape{frame.geometry(task.slices_like).sizes, task.reduced} : SliceShape());
    }

    c10::SmallVector<BoundTensor, 16> tensors;
    c10::SmallVector<Word, 16> numbers;
    std::vector<std::vector<Word>> lists;
  };

  std::vector<Step> steps_;
};

// Memory that one tensor of a call takes up.
struct Extent {
  Word begin, end;  // all devices share one address space
  int cluster;      // extents of one cluster may overlap: the plan knows of that
  bool written;
};

// True if rows may run side by side: nothing written overlaps another cluster. Sorts the extents.
bool are_apart(std::vector<Extent>& extents);

}  // namespace fb
