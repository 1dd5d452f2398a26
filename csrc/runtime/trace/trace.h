// The recorded ops that have not run yet, of all threads, and the memory that they touch.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <map>

#include "core/events.h"
#include "record/operator.h"
#include "record/predictor.h"
#include "trace/layouts.h"

namespace fb {

constexpr int kNone = -1;

// The tensors that one operand of a wide op stands for.
struct Column {
  struct Row {
    c10::Storage storage;
    int64_t shift;     // in bytes, to add to a place's offsets
    const Form* form;  // null if it is the place's
  };

  size_t width;
  std::vector<Row> rows;  // none yet for a temporary that nothing holds
  size_t row_bytes = 0;   // of such a temporary
  bool canonical = true, distinct = true;
  int64_t elements = 0, least = INT64_MAX;
};

// A storage, or a column of them. Holding no tensor leaves the user free to rebind, swap and drop theirs.
struct Buffer {
  c10::Storage storage;  // none for a column, or for a result that has been dropped before it had memory
  size_t bytes = 0;      // of a result
  c10::Device device;
  bool unborn = false;  // a result that has placeholder memory so far
  bool split = false;   // it has several regions
  int column = kNone;
  int uses = 0;  // by pending ops
  int region = kNone, first_place = kNone, place_count = 0;
  size_t orphan_bytes = 0;  // that only pending work kept alive when it was last looked at
  int write_count = 0;
  size_t first_write = 0;
};

// A stretch of a buffer that holds places which overlap, directly or not.
struct Region {
  int64_t begin, end;
  int first_place = kNone, place_count = 0;
  int uses = 0;
  int reads = kNone, writes = kNone;  // lists of Use
};

// Views as two dtypes of one class are one place.
inline int dtype_class(c10::ScalarType dtype) { return keeps_bits(dtype) ? -int(c10::elementSize(dtype)) : int(dtype); }

// A view of a buffer.
struct Place {
  int buffer, region, next;  // `next` is in the same region
  const Form* form;          // of a list: a stand-in that is the same for equal sizes
  c10::ScalarType dtype;
  int64_t begin, end;   // in bytes
  uint32_t origin = 0;  // the lineage of the op that last wrote it
  int writer = kNone, readers = 0;
  bool crowded = false;  // it has had a value that belongs to the loop, not to one iteration

  bool overlaps(int64_t from, int64_t to) const { return begin < to && from < end; }
};

// One row's tensor at a place.
struct Cell {
  const c10::Storage& storage;
  int64_t begin;
  const Form& form;
};

struct Op {
  const Signature* signature;
  std::array<int, kMaxArguments> operands;  // by the signature's Kind: a place, or an index in `numbers` or `lists`
  int output;
  int width = 0;       // the rows that it stands for; 0 for a call on single tensors
  int listed = kNone;  // the operand that has a number for each row
  uint32_t lineage;    // equal for the same step of different iterations
  int twin;            // an earlier op whose lineage may be the same
  const void* thread;
  events::Site site;
  Forecast::Context context = 0;
  bool pending = true;
  bool is_short = false;                        // of a reduction: its rows are
  bool crowded = false, follows_crowd = false;  // many ops read its result; many read what it overwrites
  bool joined = false;                          // a cut between phases ties it to the rest of a loop

  size_t rows() const { return width ? width : 1; }
  bool takes_list() const { return signature->shape == ShapeRule::Stack || signature->folded; }
};

// Held while the trace or the operator tables are used. It gives up the GIL while it waits.
class TraceLock {
 public:
  TraceLock();
  TraceLock(const TraceLock&) = delete;
  ~TraceLock();
  static bool held();
  static const void* thread();
  static void borrow();  // for a thread that works while the holder waits for it
};

class Trial;
// The one that this thread is recording, if any.
inline thread_local Trial* trial = nullptr;

class Trace {
 public:
  explicit Trace(bool for_trials = false) : for_trials_(for_trials) { twins_.fill(kNone); }

  static Trace& get();
  static bool idle() { return !busy_ && !trial; }  // needs no lock

  int find_buffer(const c10::Storage& storage) const {
    const auto found = buffer_index_.find(storage.unsafeGetStorageImpl());
    return found == buffer_index_.end() ? kNone : found->second;
  }

  // Must come before the first `place_of` for an op. It may run pending work.
  void prepare(const at::TensorBase& tensor, const Form* form, bool in_list) {
    if ((has_tangles_ || !columns.empty()) && !for_trials_) untangle(tensor, form, in_list);
  }
  int place_of(const at::TensorBase& tensor, const Form* form, bool unborn = false) {
    const c10::ScalarType dtype = tensor.scalar_type();
    return place_at(tensor.storage(), tensor.storage_offset() * c10::elementSize(dtype), form, dtype, unborn);
  }

  // The place of a new column, or kNone if a storage is in the trace already or comes twice.
  int add_column(Column column, const Form* form, c10::ScalarType dtype, bool unborn);
  void drop_if_unused(int place);
  const Form* list_shape();
  // If two columns have equal sizes in every row, makes their places say so.
  bool join_list_shapes(int place, int other);

  void append(Op op);
  void retire(int op);

  // For trials. The pending ops get a copy of the storage, which is about to change. Gives that, if any op needs it.
  c10::Storage freeze(const c10::Storage& storage);
  void widen(int buffer, Column column);
  void drop();

  // Each runs pending work, with all that it depends on.
  void settle(const c10::Storage& storage, int64_t begin, int64_t end, bool for_write);
  void settle_thread();
  void settle_all();
  // For when the host may wait for a stream. The program then counts on all that it has issued there being done.
  void settle_streams() {
    if (!streams.empty()) settle_all();
  }

  // Runs everything if one more op, which may update `stepped` in place, would hold too much back.
  void make_room(const at::TensorBase* stepped, c10::Device device);

  // The same before PyTorch allocates, if pending work keeps too much alive that the program has dropped.
  void make_room();

  template <class Visit>
  void for_each_input(const Op& op, Visit visit) const {
    for (int at = 0; at < kMaxArguments; ++at) {
      const Kind kind = op.signature->type.args[at].kind;
      if (kind == Kind::List) {
        for (int place : list(op.operands[at])) visit(place);
      } else if (kind >= Kind::Scalar) {
        visit(op.operands[at]);
      }
    }
  }

  template <class Visit>
  void for_each_storage(const Buffer& buffer, Visit visit) const {
    if (buffer.storage) visit(buffer.storage);
    if (buffer.column == kNone) return;
    for (const Column::Row& row : columns[buffer.column].rows) visit(row.storage);
  }

  C10_ALWAYS_INLINE Cell cell(const Place& place, size_t row) const {
    const Buffer& buffer = buffers[place.buffer];
    if (buffer.column == kNone) return {buffer.storage, place.begin, *place.form};
    const Column::Row& own = columns[buffer.column].rows[row];
    return {own.storage, place.begin + own.shift, own.form ? *own.form : *place.form};
  }

  // Also of a temporary that has no rows.
  C10_ALWAYS_INLINE const Form& form_at(const Place& place, size_t row) const {
    const int column = buffers[place.buffer].column;
    return column == kNone || columns[column].rows.empty() ? *place.form : cell(place, row).form;
  }

  size_t row_bytes(const Buffer& buffer, size_t row) const {
    if (buffer.column == kNone) return buffer.bytes;
    const Column& column = columns[buffer.column];
    return column.rows.empty() ? column.row_bytes : column.rows[row].storage.nbytes();
  }

  // True for a result that only pending ops can reach.
  bool is_unseen(const Buffer& buffer) const {
    bool unseen = buffer.unborn;
    if (unseen) for_each_storage(buffer, [&](const c10::Storage& held) { unseen &= held.unique(); });
    return unseen;
  }

  C10_ALWAYS_INLINE void prefetch(const Place& place, size_t row) const {
    const int column = buffers[place.buffer].column;
    if (column == kNone || row >= columns[column].width) return;
    const char* const storage = reinterpret_cast<char*>(columns[column].rows[row].storage.unsafeGetStorageImpl());
    __builtin_prefetch(storage + 16), __builtin_prefetch(storage + 64);
  }

  const Number& number(const Op& op, int position, size_t row) const {
    return numbers[op.operands[position] + (position == op.listed ? row : 0)];
  }

  size_t calls_in(const Op& op) const { return op.signature->folded ? list(op.operands[1]).size() : op.rows(); }

  int64_t bytes_in(const Op& op) const;  // of all its operands

  c10::ArrayRef<int> list(int index) const { return {lists.data() + index + 1, size_t(lists[index])}; }
  Buffer& buffer_of(int place) { return buffers[places[place].buffer]; }

  std::vector<Op> ops;
  std::vector<Place> places;
  std::vector<Region> regions;
  std::vector<Buffer> buffers;
  std::vector<Column> columns;
  std::vector<Number> numbers;
  std::vector<int> lists;            // a length, then places
  std::vector<c10::Stream> streams;  // that the pending CUDA work was issued on
  Forms forms;
  size_t unchecked_bytes = 0;  // that have come into the trace since orphans were last counted
  bool takes_columns = true;   // until a list is used item by item
  bool has_joins = false;      // iterations may be tied together
  int fold_steps = 0;
  events::Site blamed;      // while an op runs at once because that line is expected to need it
  bool is_closing = false;  // what runs now would have run at the end of its block
  events::Site cause;       // otherwise, and if a report is open: the line that needs it

 private:
  struct Use {
    int op, place, next;
  };
  class Selection;
  static constexpr size_t kTwinLists = 1024;

  template <class Visit>
  void for_each_region(int buffer, int64_t begin, int64_t end, Visit visit);
  int place_at(const c10::Storage& storage, int64_t begin, const Form* form, c10::ScalarType dtype, bool unborn);
  int add_place(int buffer, int region, int64_t begin, int64_t end, const Form* form, c10::ScalarType dtype);
  int region_for(int buffer, int64_t begin, int64_t end);
  void absorb(int region, int other);
  void untangle(const at::TensorBase& tensor, const Form* form, bool in_list);
  void dissolve_columns();
  void shed(Buffer& buffer);
  bool holds_too_much();
  void use(int op, int place, bool write);
  void release(int place);
  void forget_buffer(Buffer& buffer);
  void select_by_address(Selection& selection, const c10::Storage& storage, int64_t begin, int64_t end, bool for_write);
  void run(std::vector<int>& selected);
  void clear();

  static inline std::atomic<bool> busy_{false};
  const bool for_trials_;
  int pending_ = 0;
  size_t size_ = 0;  // of all ops, in rows
  bool has_tangles_ = false, has_stepped_ = false;
  std::vector<Use> uses_;
  std::array<int, kTwinLists> twins_;
  ska::flat_hash_map<const c10::StorageImpl*, int> buffer_index_;
  std::map<std::pair<int, int64_t>, int> region_index_;    // of split buffers, by where the region ends
  std::map<int64_t, std::pair<int64_t, int>> by_address_;  // where a storage ends: where it begins, and its buffer
  size_t addressed_ = 0;                                   // how many buffers are in there
  std::deque<Form> list_shapes_;
  size_t orphan_bytes_ = 0, held_bytes_ = 0, counted_buffers_ = 0;
};

template <class Visit>
void Trace::for_each_region(int buffer, int64_t begin, int64_t end, Visit visit) {
  if (!buffers[buffer].split) {
    const int only = buffers[buffer].region;
    if (regions[only].begin < end && begin < regions[only].end) visit(only);
    return;
  }
  for (auto at = region_index_.upper_bound({buffer, begin});
       at != region_index_.end() && at->first.first == buffer && regions[at->second].begin < end; ++at) {
    visit(at->second);
  }
}

// Runs these pending ops, given in order, and retires them.
void flush(Trace& trace, std::vector<int>& selected);

}  // namespace fb
