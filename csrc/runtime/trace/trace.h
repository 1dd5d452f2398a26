// The recorded ops of all threads that have not run yet, and when they must.
#pragma once

#include <atomic>

#include "trace/aliasing.h"
#include "trace/lock.h"
#include "trace/streams.h"

namespace fb {

class Trial;
// The one that this thread is recording, if any.
inline thread_local Trial* trial = nullptr;

class Trace : public AliasedIr {
 public:
  explicit Trace(bool for_trials = false) : AliasedIr(for_trials) { twins_.fill(kNone); }

  static Trace& get();
  static bool idle() { return !busy_ && !trial; }  // needs no lock

  // Must come before the first `place_of` for an op. It may run pending work.
  void prepare(const at::TensorBase& tensor, const Form* form, bool in_list) {
    if ((has_tangles_ || !columns.empty()) && !for_trials_) untangle(tensor, form, in_list);
  }
  void drop_if_unused(int place);

  void append(Op op);
  void retire(int op);
  void drop();  // all ops of a trial

  // Each runs pending work, with all that it depends on.
  void settle(const c10::Storage& storage, ByteRange bytes, bool for_write);
  void settle_thread();
  void settle_all();
  // For when the host may wait for a stream. The program then counts on all that it has issued there being done.
  void settle_streams() {
    if (!streams.all().empty()) settle_all();
  }

  // Runs everything if one more op, which may update `stepped` in place, would hold too much back.
  void make_room(const at::TensorBase* stepped, c10::Device device);

  // The same before PyTorch allocates, if pending work keeps too much alive that the program has dropped.
  void make_room();

  int64_t bytes_in(const Op& op) const;  // of all its operands

  Streams streams;
  bool takes_columns = true;  // until a list is used item by item
  bool has_joins = false;     // iterations may be tied together
  int fold_steps = 0;

 private:
  class Selection;

  // The newest op with this lineage, or with one that collides.
  int& newest_twin(uint32_t lineage) { return twins_[lineage / 7 % twins_.size()]; }

  void untangle(const at::TensorBase& tensor, const Form* form, bool in_list);
  void dissolve_columns();
  void use(int op, int place, bool write);
  void run(std::vector<int>& selected);
  void clear();

  static inline std::atomic<bool> busy_{false};
  int pending_ = 0;
  size_t size_ = 0;  // of all ops, in rows
  bool has_stepped_ = false;
  std::array<int, 1024> twins_;
};

}  // namespace fb
