// The recorded ops that have not run yet, of all threads, and the memory that they touch.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <map>

#include "core/events.h"
#include "eager/forecast.h"
#include "eager/forms.h"
#include "eager/operator.h"

namespace fb {

constexpr int kNone = -1;

// A storage. Holding no tensor leaves the user free to rebind, swap and drop theirs.
struct Buffer {
  c10::Storage storage;
  bool unborn = false;  // a result that has placeholder memory so far
  int uses = 0;         // by pending ops
  int first_place = kNone, place_count = 0;
  int reads = kNone, writes = kNone;  // lists of Use, newest first
  int write_count = 0, first_write = 0;
};

// A view of a buffer.
struct Place {
  int buffer;
  const Form* form;
  c10::ScalarType dtype;
  int64_t begin, end;   // in bytes
  uint32_t origin = 0;  // the lineage of the op that last wrote it

  bool overlaps(int64_t from, int64_t to) const { return begin < to && from < end; }
};

struct Op {
  const Signature* signature;
  std::array<int, kMaxArguments> operands;  // by the signature's Kind: a place, or an index in `numbers` or `lists`
  int output;
  uint32_t lineage;  // equal for the same step of different iterations
  int twin;          // an earlier op whose lineage may be the same
  const void* thread;
  events::Site site;
  Forecast::Context context;
  bool pending = true;
};

// Held while the trace or the operator tables are used. It gives up the GIL while it waits.
class TraceLock {
 public:
  TraceLock();
  TraceLock(const TraceLock&) = delete;
  ~TraceLock();
  static bool held();
  static void borrow();  // for a thread that works while the holder waits for it
};

class Trace {
 public:
  static Trace& get();
  static bool idle() { return !busy_; }  // needs no lock

  int find_buffer(const c10::Storage& storage) const;
  int place_of(const at::TensorBase& tensor, const Form* form, bool unborn = false);
  void append(Op op);
  void retire(int op);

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

  // True if something outside PyTorch, or another storage, may see the memory.
  bool is_shared(const c10::Storage& storage) const;
  void mark_exported(const c10::Storage& storage);
  void forget_exports() { exported_.clear(); }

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

  c10::ArrayRef<int> list(int index) const { return {lists.data() + index + 1, size_t(lists[index])}; }
  Buffer& buffer_of(int place) { return buffers[places[place].buffer]; }

  std::vector<Op> ops;
  std::vector<Place> places;
  std::vector<Buffer> buffers;
  std::vector<Number> numbers;
  std::vector<int> lists;            // a length, then places
  std::vector<c10::Stream> streams;  // that the pending CUDA work was issued on
  Forms forms;
  Forecast forecast;
  size_t deferred_bytes = 0;  // of temporaries that plain ops will need all at once

 private:
  struct Use {
    int op, place, next;
  };
  class Selection;
  static constexpr size_t kTwinLists = 1024;

  Trace() { twins_.fill(kNone); }
  void use(int op, int place, bool write);
  void run(const std::vector<int>& selected);
  void clear();

  static inline std::atomic<bool> busy_{false};
  int pending_ = 0;
  std::vector<Use> uses_;
  std::array<int, kTwinLists> twins_;
  ska::flat_hash_map<const c10::StorageImpl*, int> buffer_index_;
  std::map<std::tuple<int, int64_t, const Form*, int>, int> further_places_;
  std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> exported_;
  size_t unchecked_bytes_ = 0;
};

// Runs these pending ops, given in order, and retires them.
void flush(Trace& trace, const std::vector<int>& selected);

}  // namespace fb
