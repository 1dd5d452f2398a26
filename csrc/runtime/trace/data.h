// What a trace holds: recorded ops, and the memory that they touch. Its parts refer to each other by
// index.
#pragma once

#include "core/events.h"
#include "core/predictor.h"
#include "launch/opaque.h"
#include "ops/operator.h"
#include "trace/layouts.h"

namespace fb {

constexpr int kNone = -1;

// The tensors that one operand of a wide op stands for.
struct Column {
  struct Row {
    c10::Storage storage;
    int64_t shift;         // in bytes, to add to a view's offsets
    const Layout* layout;  // null if it is the view's
  };

  bool has_sizes_of(const Column& other) const {
    return std::ranges::equal(rows, other.rows,
                              [](const Row& a, const Row& b) { return a.layout->shape == b.layout->shape; });
  }

  size_t width;
  std::vector<Row> rows;  // empty for a temporary that nothing holds
  size_t row_bytes = 0;   // the size of each row of such a temporary
  bool canonical = true, distinct = true;
  int64_t elements = 0, least = INT64_MAX;
};

// A storage, or a column of them. Holding no tensor leaves the user free to rebind, swap and drop theirs.
struct Buffer {
  c10::Storage storage;  // none for a column, or for a result that has been dropped before it had memory
  size_t bytes = 0;      // set for a result, which may have no storage
  c10::Device device;
  bool unallocated = false;  // a result that has placeholder memory so far
  bool split = false;        // it has several regions
  int column = kNone;
  int uses = 0;  // how often pending ops read or write it
  int region = kNone, first_view = kNone, view_count = 0;
  size_t retained_bytes = 0;  // that only pending ops kept alive when Retention last looked
  int write_count = 0;
  size_t first_write = 0;
};

// A range of a buffer that holds views which overlap, directly or not.
struct Region {
  int64_t begin, end;
  int first_view = kNone, view_count = 0;
  int uses = 0;
  int reads = kNone, writes = kNone;  // lists of Use
};

// Two dtypes of one class hold the same bits, so tensors that differ only in them are one view.
inline int dtype_class(c10::ScalarType dtype) { return keeps_bits(dtype) ? -int(c10::elementSize(dtype)) : int(dtype); }

// A view of a buffer.
struct View {
  int buffer, region, next;  // `next` is in the same region
  const Layout* layout;      // a list has a placeholder, which lists of equal sizes share
  c10::ScalarType dtype;
  int64_t begin, end;   // in bytes
  uint32_t origin = 0;  // the structural hash of the op that last wrote it
  int writer = kNone, readers = 0;
  bool has_fan_out = false;                    // it has had a value that belongs to the loop, not to one iteration
  const Layout* const* row_layouts = nullptr;  // if `layout` only stands in for those of a ragged column's rows

  ByteRange bytes() const { return {begin, end}; }
};

// One row's tensor at a view.
struct Cell {
  const c10::Storage& storage;
  int64_t begin;
  const Layout& layout;
};

struct RecordedCall : OpaqueCall {
  using OpaqueCall::OpaqueCall;
  int stack_dim = kNone;  // of a `stack` of like tensors, which a flush may spell in other ways
};

struct Op {
  // What `operands` holds for an opaque op: two indices in `lists`, one in `numbers` and one in `calls`.
  enum Field { kReads, kWrites, kFloats, kCall };

  const Signature* signature;
  std::array<int, kMaxArguments> operands;  // by the signature's Kind: a view, or an index in `numbers` or `lists`
  int output;                               // the first, if there are several
  int width = 0;                            // the rows that it stands for; 0 for a call on single tensors
  int listed = kNone;                       // the operand that has a number for each row
  uint32_t structural_hash;                 // equal for the same step of different iterations
  int previous_alike;                       // an earlier op whose structural hash may be the same
  const void* thread;
  events::Site site;
  Predictor::Context context = 0;
  bool pending = true;
  bool is_short = false;                                 // it reduces slices of up to policy::kMaxShortSlice elements
  bool has_fan_out = false, overwrites_fan_out = false;  // many ops read its result; many read what it overwrites
  bool has_many_operands = false;  // an opaque op that is likely to take a tensor from each iteration
  bool joined = false;             // a cut between phases ties it to the rest of a loop

  size_t rows() const { return width ? width : 1; }
  bool takes_list() const {
    return signature->shape == ShapeRule::Stack || signature->step_signature || has_many_operands;
  }
  bool is_opaque() const { return signature->is_opaque; }
};

struct TraceData {
  template <class Visit>
  void for_each_input(const Op& op, Visit visit) const {
    if (op.is_opaque()) return void(std::ranges::for_each(list(op.operands[Op::kReads]), visit));
    for (int at = 0; at < kMaxArguments; ++at) {
      const Kind kind = op.signature->type.args[at].kind;
      if (kind == Kind::List) {
        for (int view : list(op.operands[at])) visit(view);
      } else if (kind >= Kind::Scalar) {
        visit(op.operands[at]);
      }
    }
  }

  c10::ArrayRef<int> outputs(const Op& op) const {
    return op.is_opaque() ? list(op.operands[Op::kWrites]) : c10::ArrayRef(op.output);
  }
  const RecordedCall& call_of(const Op& op) const { return *calls[op.operands[Op::kCall]]; }

  template <class Visit>
  void for_each_storage(const Buffer& buffer, Visit visit) const {
    if (buffer.storage) visit(buffer.storage);
    if (buffer.column == kNone) return;
    for (const Column::Row& row : columns[buffer.column].rows) visit(row.storage);
  }

  C10_ALWAYS_INLINE Cell cell(const View& view, size_t row) const {
    const Buffer& buffer = buffers[view.buffer];
    if (buffer.column == kNone) return {buffer.storage, view.begin, *view.layout};
    const Column::Row& own = columns[buffer.column].rows[row];
    return {own.storage, view.begin + own.shift,
            view.row_layouts ? *view.row_layouts[row]
            : own.layout     ? *own.layout
                             : *view.layout};
  }

  // Unlike `cell`, this works for a temporary that has no storages yet.
  C10_ALWAYS_INLINE const Layout& layout_at(const View& view, size_t row) const {
    if (view.row_layouts) return *view.row_layouts[row];
    const int column = buffers[view.buffer].column;
    return column == kNone || columns[column].rows.empty() ? *view.layout : cell(view, row).layout;
  }

  size_t row_bytes(const Buffer& buffer, size_t row) const {
    if (buffer.column == kNone) return buffer.bytes;
    const Column& column = columns[buffer.column];
    if (!column.rows.empty()) return column.rows[row].storage.nbytes();
    const View& whole = views[buffer.first_view];
    return whole.row_layouts ? whole.row_layouts[row]->span * c10::elementSize(whole.dtype) : column.row_bytes;
  }

  // True for a result that only pending ops can reach.
  bool is_unseen(const Buffer& buffer) const {
    bool unseen = buffer.unallocated;
    if (unseen) for_each_storage(buffer, [&](const c10::Storage& held) { unseen &= held.unique(); });
    return unseen;
  }

  C10_ALWAYS_INLINE void prefetch(const View& view, size_t row) const {
    const int column = buffers[view.buffer].column;
    if (column == kNone || row >= columns[column].width) return;
    const char* const storage = reinterpret_cast<char*>(columns[column].rows[row].storage.unsafeGetStorageImpl());
    __builtin_prefetch(storage + 16), __builtin_prefetch(storage + 64);
  }

  const Number& number(const Op& op, int position, size_t row) const {
    return numbers[op.operands[position] + (position == op.listed ? row : 0)];
  }

  size_t calls_in(const Op& op) const { return op.signature->step_signature ? list(op.operands[1]).size() : op.rows(); }

  c10::ArrayRef<int> list(int index) const { return {lists.data() + index + 1, size_t(lists[index])}; }
  template <class Views>
  int add_list(const Views& items) {
    lists.push_back(items.size());
    lists.insert(lists.end(), items.begin(), items.end());
    return lists.size() - items.size() - 1;
  }
  Buffer& buffer_of(int view) { return buffers[views[view].buffer]; }
  const Buffer& buffer_of(int view) const { return buffers[views[view].buffer]; }

  Layouts& layouts;  // Traces that copy ops from each other share these, since layouts are compared by address.
  std::vector<Op> ops;
  std::vector<View> views;
  std::vector<Region> regions;
  std::vector<Buffer> buffers;
  std::vector<Column> columns;
  std::vector<Number> numbers;
  std::vector<int> lists;  // a length, then views
  std::vector<std::shared_ptr<const RecordedCall>> calls;
};

}  // namespace fb
