// One shared copy of each combination of sizes and strides, so that they compare as pointers.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>

#include "core/geometry.h"

namespace fb {

struct Form : Geometry {
  const Form* shape;  // the contiguous form of these sizes
  int64_t count, span;
  bool canonical, distinct;
  const Form* collision;

  const Form* order = nullptr;  // the same for forms without gaps that differ only in strides that are never taken
  bool contiguous = false;
  bool expanded = false;  // it has repeats, and no gaps

  // For numbering the shapes of one component, and its orders.
  struct Mark {
    uint64_t stamp = 0;
    int number = 0;
  };
  mutable Mark as_shape, as_order;
};

class Forms {
 public:
  C10_ALWAYS_INLINE const Form* of(Strided view) { return last_ && equal(*last_, view) ? last_ : find(view); }

  static bool equal(Strided a, Strided b) { return same(a.sizes, b.sizes) && same(a.strides, b.strides); }

  const Form* find(Strided view) {
    uint64_t hash = view.sizes.size();
    for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
      hash = ((hash + view.sizes[dim]) * 0x9e3779b97f4a7c15u + view.strides[dim]) * 0xbf58476d1ce4e5b9u;
    }
    const auto found = index_.find(hash);
    const Form* form = found == index_.end() ? nullptr : found->second;
    while (form && !equal(*form, view)) form = form->collision;
    return last_ = form ? form : add(view, hash);
  }

  // Only while nothing refers to a form.
  void trim() {
    if (forms_.size() > kMaxForms) *this = {};
  }

 private:
  static constexpr size_t kMaxForms = 1 << 14;

  const Form* add(Strided view, uint64_t hash) {
    const Geometry plain = fb::contiguous(view.sizes);
    const Form* const shape = equal(plain, view) ? nullptr : of(plain);
    Form& form = forms_.emplace_back(Form{{DimVector(view.sizes), DimVector(view.strides)},
                                          shape,
                                          element_count(view.sizes),
                                          span(view),
                                          is_canonical(view),
                                          has_distinct_elements(view),
                                          index_[hash]});
    if (!shape) form.shape = &form;
    index_[hash] = &form;
    form.contiguous = is_contiguous(view);
    Geometry bare = form;
    for (size_t dim = 0; dim < bare.sizes.size(); ++dim) {
      if (bare.sizes[dim] == 1 || form.count == 0) bare.strides[dim] = 0;
    }
    if (is_dense(view)) {
      form.order = find(bare);
    } else {
      for (size_t dim = 0; dim < bare.sizes.size(); ++dim) bare.sizes[dim] = bare.strides[dim] ? bare.sizes[dim] : 1;
      form.expanded = is_dense(bare);
    }
    return &form;
  }

  std::deque<Form> forms_;
  ska::flat_hash_map<uint64_t, const Form*> index_;
  const Form* last_ = nullptr;
};

}  // namespace fb
