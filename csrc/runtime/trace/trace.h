// The recorded ops of all threads that have not run yet, and when they must.
#pragma once

#include "core/lock.h"
#include "trace/aliasing.h"
#include "trace/streams.h"

namespace fb {

class Speculation;
// The one that this thread is recording, if any.
inline thread_local Speculation* speculation = nullptr;

// Reports name the user's current line as the cause of a flush. While this lives, they name the given one.
class ScopedCause {
 public:
  explicit ScopedCause(events::Site site) : outer_(std::exchange(given_, site)) {}
  ScopedCause(const ScopedCause&) = delete;
  ~ScopedCause() { given_ = outer_; }

  static events::Site current() { return given_ ? *given_ : events::current_site(); }

 private:
  static inline thread_local std::optional<events::Site> given_;
  const std::optional<events::Site> outer_;
};

// The cause of work that would have run now in any case.
constexpr events::Site kEndOfBlock;

class Trace : public AliasedTrace {
 public:
  Trace(Layouts& layouts, bool is_speculative) : AliasedTrace(layouts, is_speculative) { newest_by_hash_.fill(kNone); }

  // A trace decides when ops must run, and this function of a higher layer runs them.
  static inline void (*runner)(Trace& trace, std::vector<int>& selected);

  static Trace& get();
  static bool idle() { return !busy_ && !speculation; }  // needs no lock

  // Must come before the first `view_of` for an op. It may run pending work.
  void prepare(const at::TensorBase& tensor, const Layout* layout, bool in_list) {
    if ((has_tangles_ || !columns.empty()) && !is_speculative_) untangle(tensor, layout, in_list);
  }
  void drop_if_unused(int view);

  void append(Op op);
  // Appends one row of another trace's op. `again` gives the view that stands here for each of that trace's views.
  void append_copy(const TraceData& old, const Op& model, size_t row, c10::function_ref<int(int)> again);
  void retire(int op);
  void drop();  // all ops of a speculation

  // Each runs pending work, with all that it depends on.
  void flush_dependencies(const c10::Storage& storage, ByteRange bytes, bool for_write);
  void flush_thread();
  void flush_all();
  // Call this before the host waits for a stream: afterwards the program assumes that all its work has finished.
  void flush_streams() {
    if (!streams.all().empty()) flush_all();
  }

  // Call this before an op is recorded. It flushes if the trace is full, if `stepped`, which the op updates in place,
  // shows that a new training step has begun, or if the op is on another stream than the pending ones.
  void prepare_to_append(const at::TensorBase* stepped, c10::Device device);

  // Call this before PyTorch allocates. It flushes if pending ops keep too much dropped memory alive.
  static void make_room();

  int64_t bytes_in(const Op& op) const;  // of all its operands

  Streams streams;
  bool takes_columns = true;  // until a list is used item by item
  bool has_joins = false;     // iterations may be tied together
  int accumulation_steps = 0;

 private:
  class Selection;

  // The newest op with this structural hash, or with one that collides.
  int& newest_with_hash(uint32_t structural_hash) {
    return newest_by_hash_[structural_hash / 7 % newest_by_hash_.size()];
  }

  void untangle(const at::TensorBase& tensor, const Layout* layout, bool in_list);
  void dissolve_columns();
  void use(int op, int view, bool write);
  void run(std::vector<int>& selected);
  void flush_at_a_limit();
  void clear();

  static inline std::atomic<bool> busy_{false};
  int pending_ = 0;
  size_t size_ = 0;  // of all ops, in rows
  bool has_stepped_ = false;
  std::array<int, 1024> newest_by_hash_;
};

}  // namespace fb
