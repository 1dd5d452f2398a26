// One shared copy of each combination of sizes and strides, so that they compare as pointers.
#pragma once

#include "core/geometry.h"

namespace fb {

struct Layout : Geometry {
  const Layout* shape;  // the contiguous layout of these sizes
  int64_t count, span;
  bool canonical, distinct;
  const Layout* collision;

  const Layout* order = nullptr;  // the same for layouts without gaps that differ only in strides that are never taken
  bool contiguous = false;
  bool expanded = false;  // it has repeats, and no gaps

  // For numbering the shapes of one component, and its orders.
  struct Mark {
    uint64_t stamp = 0;
    int number = 0;
  };
  mutable Mark as_shape, as_order;
};

class Layouts {
 public:
  C10_ALWAYS_INLINE const Layout* of(Strided view) { return last_ && equal(*last_, view) ? last_ : find(view); }

  static bool equal(Strided a, Strided b) { return same(a.sizes, b.sizes) && same(a.strides, b.strides); }

  const Layout* find(Strided view) {
    uint64_t hash = view.sizes.size();
    for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
      hash = ((hash + view.sizes[dim]) * 0x9e3779b97f4a7c15u + view.strides[dim]) * 0xbf58476d1ce4e5b9u;
    }
    const auto found = index_.find(hash);
    const Layout* layout = found == index_.end() ? nullptr : found->second;
    while (layout && !equal(*layout, view)) layout = layout->collision;
    return last_ = layout ? layout : add(view, hash);
  }

  // Only while nothing refers to a layout.
  void trim() {
    if (layouts_.size() > kMaxLayouts) *this = {};
  }

 private:
  static constexpr size_t kMaxLayouts = 1 << 14;

  const Layout* add(Strided view, uint64_t hash) {
    const Geometry plain = fb::contiguous(view.sizes);
    const Layout* const shape = equal(plain, view) ? nullptr : of(plain);
    Layout& layout = layouts_.emplace_back(Layout{geometry_of(view), shape, element_count(view.sizes), span(view),
                                                  is_canonical(view), has_distinct_elements(view), index_[hash]});
    if (!shape) layout.shape = &layout;
    index_[hash] = &layout;
    layout.contiguous = is_contiguous(view);
    Geometry bare = layout;
    for (size_t dim = 0; dim < bare.sizes.size(); ++dim) {
      if (bare.sizes[dim] == 1 || layout.count == 0) bare.strides[dim] = 0;
    }
    if (is_dense(view)) {
      layout.order = find(bare);
    } else {
      for (size_t dim = 0; dim < bare.sizes.size(); ++dim) bare.sizes[dim] = bare.strides[dim] ? bare.sizes[dim] : 1;
      layout.expanded = is_dense(bare);
    }
    return &layout;
  }

  std::deque<Layout> layouts_;
  ska::flat_hash_map<uint64_t, const Layout*> index_;
  const Layout* last_ = nullptr;
};

}  // namespace fb
