// A recording that may be dropped. It has a trace of its own, which nothing flushes, and it changes no memory that was
// there before it. Whatever would need more makes it fail.
#pragma once

#include "core/python.h"
#include "trace/trace.h"

namespace fb {

// The exception that ends a speculation. It is no `Exception`, so that the user's handlers let it through.
inline py::handle dropped_speculation;

class Totals;
class Bundles;

class Speculation {
 public:
  // A storage that belongs to the speculation. Any other is shared, and may only be read.
  struct Memory {
    // A kept one is an optimizer's own counter, which is put back on a drop. A number holds a float of its row.
    enum Origin { kRow, kMade, kKept, kNumber };

    c10::Storage storage;
    Origin origin;
    int owner = kNone;         // the cohort: the row that the function is shown, and those it stands for
    bool symbolic = false;     // it differs from row to row, so ops on it are recorded. Ops on the rest run at once.
    bool has_value = true;     // the storage holds what every row's does before the recorded ops
    bool changed = false;      // by an op that ran at once
    int node = kNone;          // if it belongs to a row: the first tensor on it,
    int64_t lead = 0;          // and how many bytes lie before that tensor
    int spares = 0;            // proxies on it that wait for another speculation
    c10::Storage other_value;  // once a kept one has changed: its old value, or after a swap its new one
    bool used = false;         // some op has read or written it
    bool drawn = false;        // it holds the numbers of a Draw
    bool borrowed = false;     // in an audit: it is the real tensor's, which serves as its own proxy
    int writes = 0;            // so far, recorded or not
    int steps = kNone;         // if it holds a running total: the last of its steps, for Totals
    bool is_open = false;      // that total has terms of several rows, and no op for it is recorded yet
    int bundle = kNone;        // for Bundles, if it has an element for each row that is shown
    Word name = 0;             // what fingerprints call it
    Word history = 0;          // on a device: the name of its values. See provenance.h.
  };

  struct SharedRead {
    c10::Storage storage;
    ByteRange bytes;
    bool written = false;
  };

  // A random op. The commit makes it for each row, in the order of the plain loop.
  struct Draw {
    const Operator* op;
    std::vector<c10::IValue> arguments;  // with None for the tensor that it fills
    const Layout* layout;
    c10::ScalarType dtype;
    c10::Device device;
    events::Site site = events::current_site();
    int owner = kNone, memory = kNone;
    int kernel_op = kNone;  // the recorded op that makes the numbers, if a kernel can. It lacks a seed and offsets.
  };

  // Python has branched on this 0-dim bool of a cohort's, and was told that it holds `assumed`.
  struct Guard {
    int memory;
    bool assumed;
  };
  // Outside this range a lazy number would make Python or PyTorch raise.
  struct Range {
    double low, high;
    bool may_be_infinite = false, may_be_zero = true, may_be_nan = true;
  };
  struct Requirement {
    int memory;
    c10::ScalarType dtype;
    Range range;
  };
  // One vector with an element for each term of each row, in the order of the plain loop.
  struct Gather {
    struct Term {
      int owner, memory;
    };
    std::vector<Term> terms;
    int memory;
    size_t first_reader;  // all ops before this one must have run before it does
  };

  struct Collective {
    int owner;
  };

  explicit Speculation(Trace& trace) : trace(trace) {}

  // Raises `dropped_speculation`. Only the first failure is kept. The user's code may catch it, but cannot undo that.
  [[noreturn]] void fail(const Reason* why);
  [[noreturn]] void fail(const char* op, const Reason* why);

  // Must follow the user's code, with the GIL.
  void stop_unwinding();

  void reserve(size_t count) { memories.reserve(count), index_.max_load_factor(0.8f), index_.reserve(count); }
  void add(Memory memory);
  // Lets go of the new memories that nothing else holds. For when no op is pending.
  void forget_dead_memories();
  Memory* find(const c10::Storage& storage);
  Memory* find(const at::TensorBase& tensor) { return tensor.has_storage() ? find(tensor.storage()) : nullptr; }
  int index_of(const at::TensorBase& tensor) { return find(tensor) - memories.data(); }
  bool is_symbolic(const at::TensorBase& tensor);
  bool is_row(int owner) const { return owner > kNone && owner != everyone; }
  bool any_symbolic(c10::ArrayRef<Argument> args);

  // Around the recording of a call.
  void admit(c10::ArrayRef<Argument> args, const at::Tensor* destination);
  void claim(const at::Tensor& destination);  // a further one
  void add_result(const at::Tensor& result);
  void add_draw(Draw draw, const at::Tensor& values);
  void add_collective(const std::string& group);  // the latest op is one

  // `torch.randn(shape)` names no row. So a draw gets a provisional owner, which becomes the first row that it meets.
  int resolve(int owner) const {
    while (owner < kNone && provisional_[kNone - 1 - owner] != owner) owner = provisional_[kNone - 1 - owner];
    return owner;
  }
  bool join_owners(int& owner, int other);  // false for two rows
  bool knows_all_owners() const { return unresolved_ == 0; }
  void resolve_owners();

  void require(const at::Tensor& number, Range range);

  // Around a call that runs at once.
  void touch(const at::Tensor& tensor, bool write);
  void add_if_new(const at::Tensor& result, bool is_empty, Word history);
  void allow_rebinding(const at::Tensor& tensor);
  void freeze(const Memory& memory);  // the recorded ops keep what it holds now

  Trace& trace;
  std::vector<Memory> memories;
  ska::flat_hash_map<const c10::StorageImpl*, Memory> frozen;  // the old values on a device that pending ops read
  std::vector<int> owners;                                     // of each op
  std::vector<bool> may_repeat;  // of each op: the number of such ops says nothing, so only its result is compared
  // The owner of what is the same for all rows and yet is not known, since it follows from a total.
  int everyone = INT_MAX;
  std::vector<Guard> guards;
  std::vector<Requirement> requirements;
  std::vector<Gather> gathers;
  std::vector<Collective> collectives;  // those of rows
  int collectives_of_everyone = 0;
  std::vector<std::string> groups;  // the process groups of both kinds, in the order of their first use
  Totals* totals = nullptr;         // these two are set for an optimizer
  Bundles* bundles = nullptr;
  // The outcome to assume for a cohort's next guard, and the value of a number of everyone's.
  std::function<bool(int owner)> assume;
  std::function<Number(const at::Tensor&)> evaluate;
  std::function<void()> check_guards;
  py::object number_mark;  // each lazy number holds it
  std::vector<Draw> draws;
  int running_row = kNone;  // the cohort, where the function is called for one at a time
  std::vector<SharedRead> shared_reads;
  std::vector<std::pair<const void*, const void*>> copies;  // of an optimizer's parts, each with its original
  bool hashes_proxies = false;
  std::vector<const void*> proxies;  // Python objects whose identity is not the row's
  const Reason* reason = nullptr;    // null unless it has failed
  events::Site site;
  bool rebinds_state = false;                // it has rebound or reshaped a row's tensor other than its first
  std::optional<Precision> outer_precision;  // once the function has set another
  py::object wanted_attribute;               // the name of one that it failed for
  std::function<void()> before_op;           // set in an audit, which keeps only a hash of the older ops

 private:
  void log_shared_read(const at::Tensor& tensor);

  ska::flat_hash_map<const c10::StorageImpl*, int> index_;
  std::vector<int> recent_, free_;  // in an audit: memories that may soon die, and slots that are to be had
  size_t older_ = 0;                // of the recent ones: those that have been looked at once
  std::vector<int> provisional_;    // what each such owner has been joined to, or itself
  int failures_ = 0, unresolved_ = 0;
  int (*users_tracer_)(PyObject*, PyFrameObject*, int, PyObject*) = nullptr;
  py::object users_tracer_argument_;
};

// A trace for speculative use. It keeps its layouts and its capacity, which makes the next use cheaper. Needs the GIL.
class SpareTrace {
 public:
  SpareTrace();
  ~SpareTrace();
  Trace& operator*() const { return *trace_; }
  Trace* operator->() const { return trace_.get(); }

 private:
  std::unique_ptr<Trace> trace_;
};

// Makes raw access an error.
void hide_memory(const c10::Storage& storage, std::optional<std::string> message = {});
void show_memory(const c10::Storage& hidden, c10::DataPtr data);

at::Tensor bytes_of(const c10::Storage& storage);
c10::Storage copy_of(const c10::Storage& storage);

}  // namespace fb
