// The intermediate representation: recorded ops, and the memory that they touch. Its parts refer to each other by
// index.
#pragma once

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
  size_t retained_bytes = 0;  // that only pending ops kept alive when Retention last looked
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

  ByteRange bytes() const { return {begin, end}; }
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

struct Ir {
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

  c10::ArrayRef<int> list(int index) const { return {lists.data() + index + 1, size_t(lists[index])}; }
  Buffer& buffer_of(int place) { return buffers[places[place].buffer]; }

  std::vector<Op> ops;
  std::vector<Place> places;
  std::vector<Region> regions;
  std::vector<Buffer> buffers;
  std::vector<Column> columns;
  std::vector<Number> numbers;
  std::vector<int> lists;  // a length, then places
  Forms forms;
};

}  // namespace fb
