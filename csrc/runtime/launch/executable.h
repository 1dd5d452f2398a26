// A plan in the form that runs. Each way in makes one, and supplies a Binder that says where its places are.
#pragma once

#include <memory>

#include "core/python.h"
#include "launch/batch.h"

namespace fb {

// These two are read from the classes in foreach_backend/executable.py, which explains the fields.
struct Task {
  struct Operand {
    std::vector<int> places;
    int first;
    bool wanted, stored;
  };
  struct NumberRef {
    int op, position;
    Part part;
  };

  int plan;
  std::vector<int> ops;
  std::vector<Operand> operands;
  std::vector<NumberRef> numbers;
  std::vector<int> frees;
};

struct Step {
  std::shared_ptr<Kernel> kernel;
  std::vector<Task> tasks;
};

// A Binder has:
//   rows(task), for_each_row(task, visit)   how often the task is done, and a call of `visit` with each one's frame
//   launch(step, batch)
//   finish(step, task)                      runs the task if it has no kernel, and frees its temporaries
// A frame has:
//   view(place, operand, stored)            which allocates the place if it is new
//   addresses(places, operand, items)
//   number(ref)
class Executable {
 public:
  explicit Executable(py::handle steps);

  template <class Binder>
  void run(Binder& binder) const {
    for (const Step& step : steps_) {
      if (step.kernel) {
        size_t members = 0;
        for (const Task& task : step.tasks) members += binder.rows(task);
        Batch batch(*step.kernel, members);
        Member member(*step.kernel);
        for (const Task& task : step.tasks) {
          binder.for_each_row(task, [&](auto& frame) { member.add_to(batch, task, frame); });
        }
        binder.launch(step, batch);
      }
      for (const Task& task : step.tasks) binder.finish(step, task);
    }
  }

 private:
  struct Member {
    explicit Member(const Kernel& kernel) : views(kernel.operands.size()), numbers(kernel.numbers) {}

    template <class Frame>
    C10_ALWAYS_INLINE void add_to(Batch& batch, const Task& task, Frame& frame) {
      for (size_t at = 0; at < views.size(); ++at) {
        const Task::Operand& given = task.operands[at];
        const Kernel::Operand& operand = batch.kernel.operands[at];
        if (operand.role == Role::Stack || operand.role == Role::List) {
          lists.resize(views.size());
          lists[at].clear();
          frame.addresses(given.places, operand, lists[at]);
          views[at].items = lists[at];
        } else {
          views[at] = given.wanted ? frame.view(given.first, operand, given.stored) : View{.unwanted = true};
        }
      }
      for (size_t at = 0; at < numbers.size(); ++at) numbers[at] = frame.number(task.numbers[at]);
      batch.add(views, numbers);
    }

    c10::SmallVector<View, 16> views;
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
