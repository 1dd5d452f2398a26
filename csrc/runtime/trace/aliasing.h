// Alias analysis: finds or adds the view of each tensor, and knows which views may overlap.
#pragma once

#include "core/tensors.h"
#include "trace/data.h"
#include "trace/retention.h"

namespace fb {

// No step here takes time that grows with the number of a buffer's views.
class AliasedTrace : public TraceData {
 public:
  AliasedTrace(Layouts& layouts, bool is_speculative) : TraceData{layouts}, is_speculative_(is_speculative) {}

  int find_buffer(const c10::Storage& storage) const {
    const auto found = buffer_index_.find(storage.unsafeGetStorageImpl());
    return found == buffer_index_.end() ? kNone : found->second;
  }

  int buffer_at(const c10::Storage& storage, bool unallocated);
  // Adds a buffer that no storage leads to. It is a temporary, unless the column has rows.
  int add_buffer(size_t bytes, c10::Device device, bool unallocated, Column column);

  int view_in(int buffer, int64_t begin, const Layout* layout, c10::ScalarType dtype);
  int view_at(const c10::Storage& storage, int64_t begin, const Layout* layout, c10::ScalarType dtype,
              bool unallocated) {
    return view_in(buffer_at(storage, unallocated), begin, layout, dtype);
  }
  int view_of(const at::TensorBase& tensor, const Layout* layout, bool unallocated = false) {
    return view_at(tensor.storage(), first_byte(tensor), layout, tensor.scalar_type(), unallocated);
  }

  // The view of a new column, or kNone if a storage is in the trace already or comes twice.
  int add_column(Column column, const Layout* layout, c10::ScalarType dtype, bool unallocated);
  // For ops that a flush adds. With a width, the temporary is a column.
  int add_temporary(const Layout* layout, c10::ScalarType dtype, c10::Device device, int width);
  int add_part(int whole, int64_t begin, const Layout* layout);
  const Layout* list_shape();
  // If two columns have equal sizes in every row, makes their views say so.
  bool join_list_shapes(int view, int other);

  // For speculations. The pending ops get a copy of the storage, which is about to change. Gives that, if any op needs
  // it.
  c10::Storage freeze(const c10::Storage& storage);
  // The pending ops get another storage in place of this one.
  void replace(const c10::Storage& storage, const c10::Storage& other);

  template <class Visit>
  void for_each_region(int buffer, ByteRange bytes, Visit visit) {
    if (!buffers[buffer].split) {
      const int only = buffers[buffer].region;
      if (bytes.overlaps({regions[only].begin, regions[only].end})) visit(only);
      return;
    }
    for (auto at = region_index_.upper_bound({buffer, bytes.begin});
         at != region_index_.end() && at->first.first == buffer && regions[at->second].begin < bytes.end; ++at) {
      visit(at->second);
    }
  }

  // For a storage that may be a second one on some buffer's memory, as from DLPack. Visits each such buffer, with the
  // same bytes counted from its start.
  void for_each_buffer_under(const c10::Storage& storage, ByteRange bytes,
                             c10::function_ref<void(int, ByteRange)> visit);

  Retention retention;

 protected:
  // A read or a write of a view. Each region has a list of either kind, from the newest.
  struct Use {
    int op, view, next;
  };

  void add_use(int op, int view, bool write) {
    Region& region = regions[views[view].region];
    uses_.push_back({op, view, std::exchange(write ? region.writes : region.reads, uses_.size())});
    ++buffer_of(view).uses, ++region.uses;
  }
  void release_use(int view);
  void forget_buffer(Buffer& buffer);
  bool has_buffers() const { return !buffer_index_.empty(); }
  void forget_all_buffers();
  void clear();  // once all buffers are forgotten
  // Hands over all but the layouts, and is empty afterwards.
  TraceData take_data();

  const bool is_speculative_;
  bool has_tangles_ = false;  // some buffer has very many views
  std::vector<Use> uses_;

 private:
  int add_view(int buffer, int region, int64_t begin, int64_t end, const Layout* layout, c10::ScalarType dtype);
  int region_for(int buffer, int64_t begin, int64_t end);
  void absorb(int region, int other);
  void shed(Buffer& buffer);

  ska::flat_hash_map<const c10::StorageImpl*, int> buffer_index_;
  std::map<std::pair<int, int64_t>, int> region_index_;    // of split buffers, by where the region ends
  std::map<int64_t, std::pair<int64_t, int>> by_address_;  // where a storage ends: where it begins, and its buffer
  size_t addressed_ = 0;                                   // how many buffers are in there
  std::deque<Layout> list_shapes_;
};

}  // namespace fb
