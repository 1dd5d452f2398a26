#include "schedule/components.h"

namespace fb {
namespace {

// Its tables outlive a flush, and stamps tell which entries are current, so a small flush costs little.
class Splitter {
 public:
  const std::vector<Component>& split(const Trace& trace, const std::vector<int>& selected) {
    trace_ = &trace;
    if (views_.size() < trace.views.size()) views_.resize(trace.views.size());
    if (buffers_.size() < trace.buffers.size()) buffers_.resize(trace.buffers.size());
    scan(selected);
    cluster_overlapping_views();
    gather(selected);
    return components_;
  }

 private:
  struct BufferState {
    uint64_t flush = 0;
    int uses, views;
    bool written;
  };

  struct ViewState {
    uint64_t flush = 0, component = 0, cluster_component = 0;
    int cluster;                     // the first view of those that it overlaps, directly or not
    int first_segment, end_segment;  // within the cluster
    int position;                    // within the component
    // Of a cluster's first view:
    int segments, owner, base;
    bool written = false;
  };

  // Leaves out the items of lists, which no op of the same phase writes.
  template <class Visit>
  C10_ALWAYS_INLINE void for_each_view(int index, Visit visit) const {
    const Op& op = trace_->ops[index];
    if (op.is_opaque()) {
      for (int view : reads_of(op)) visit(view);
      for (int view : trace_->outputs(op)) visit(view);
      return;
    }
    for (int at = 0; at < kMaxArguments; ++at) {
      const Kind kind = op.signature->type.args[at].kind;
      if (kind >= Kind::Scalar && kind != Kind::List) visit(op.operands[at]);
    }
    visit(op.output);
  }

  c10::ArrayRef<int> reads_of(const Op& opaque) const {
    return opaque.takes_list() ? c10::ArrayRef<int>() : trace_->list(opaque.operands[Op::kReads]);
  }

  BufferState& buffer_of(int view) { return buffers_[trace_->views[view].buffer]; }

  void scan(const std::vector<int>& selected) {
    const uint64_t flush = ++stamp_;
    touched_.clear();
    for (int op : selected) {
      for_each_view(op, [&](int view) {
        BufferState& buffer = buffer_of(view);
        if (buffer.flush != flush) buffer = {flush, 0, 0, false};
        ++buffer.uses;
        if (views_[view].flush == flush) return;
        views_[view] = {flush, 0, 0, view, 0, 1, 0, 1, kNone, 0};
        ++buffer.views;
        touched_.push_back(view);
      });
      for (int view : trace_->outputs(trace_->ops[op])) buffer_of(view).written = views_[view].written = true;
    }
  }

  void cluster_overlapping_views() {
    const auto& all = trace_->views;
    const auto alone = [&](int at) {
      return buffer_of(at).views == 1 || !buffer_of(at).written || all[at].begin == all[at].end;
    };
    std::erase_if(touched_, alone);
    std::ranges::sort(touched_, {}, [&](int at) { return std::pair(all[at].buffer, all[at].begin); });
    std::vector<int64_t> cuts;
    for (auto first = touched_.begin(), end = first; first != touched_.end(); first = end) {
      cuts.clear();
      for (int64_t reach = all[*first].end;
           end != touched_.end() && all[*end].buffer == all[*first].buffer && all[*end].begin < reach; ++end) {
        reach = std::max(reach, all[*end].end);
        cuts.insert(cuts.end(), {all[*end].begin, all[*end].end});
      }
      std::ranges::sort(cuts);
      cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
      const auto segment = [&](int64_t byte) { return int(std::ranges::lower_bound(cuts, byte) - cuts.begin()); };
      for (auto at = first; at != end; ++at) {
        views_[*at].cluster = *first;
        views_[*first].written |= views_[*at].written;
        views_[*at].first_segment = segment(all[*at].begin);
        views_[*at].end_segment = segment(all[*at].end);
      }
      views_[*first].segments = cuts.size() - 1;
    }
  }

  // A value that the whole loop reads, such as a learning rate, ties nothing together.
  bool is_common(const View& view, const Op& reader) const {
    return view.has_fan_out || view.layout->sizes.empty() ||
           (reader.width && trace_->buffers[view.buffer].column == kNone);
  }

  int root(int at) {
    while (parents_[at] != at) at = parents_[at] = parents_[parents_[at]];
    return at;
  }

  void gather(const std::vector<int>& selected) {
    const int count = selected.size();
    parents_.resize(count);
    std::iota(parents_.begin(), parents_.end(), 0);
    size_t uses = 0;
    for (int at = 0; at < count; ++at) {
      for_each_view(selected[at], [&](int view) {
        ++uses;
        ViewState& cluster = views_[views_[view].cluster];
        const View& seen = trace_->views[view];
        const bool made_here = buffer_of(view).written && trace_->buffers[seen.buffer].unallocated;
        if (!cluster.written && !made_here && is_common(seen, trace_->ops[selected[at]])) return;
        int& owner = cluster.owner;
        if (owner == kNone) owner = at;
        const int a = root(owner), b = root(at);
        parents_[std::max(a, b)] = std::min(a, b);
      });
    }
    ends_.assign(count + 1, 0);
    for (int at = 0; at < count; ++at) ++ends_[root(at) + 1];
    std::partial_sum(ends_.begin(), ends_.end(), ends_.begin());
    ops_.resize(count);
    for (int at = 0; at < count; ++at) ops_[ends_[root(at)]++] = selected[at];

    components_.clear();
    members_.clear();
    op_facts_.clear(), view_facts_.clear(), details_.clear(), operands_.clear();
    // Components point into these, so they must not move.
    members_.reserve(uses + count), view_facts_.reserve(uses + count), details_.reserve(uses + count);
    op_facts_.reserve(count), operands_.reserve(trace_->calls.empty() ? 0 : uses);
    for (int at = 0, begin = 0; at < count; ++at) {
      if (parents_[at] != at) continue;
      describe(c10::ArrayRef<int>(ops_).slice(begin, ends_[at] - begin));
      begin = ends_[at];
    }
  }

  void describe(c10::ArrayRef<int> ops) {
    const uint64_t component = ++stamp_;
    const size_t first_member = members_.size(), first_op = op_facts_.size(), first_detail = details_.size();
    const size_t first_operand = operands_.size();
    bool joined = false, detailed = false;
    const auto add_member = [&](int view) { return members_.push_back(view), int(members_.size() - first_member - 1); };
    const auto position_of = [&](int view) {
      ViewState& state = views_[view];
      if (std::exchange(state.component, component) != component) state.position = add_member(view);
      return state.position;
    };
    for (int index : ops) {
      const Op& op = trace_->ops[index];
      joined |= op.joined;
      const bool has_axes = op.signature->shape == ShapeRule::Reduce || op.signature->shape == ShapeRule::Slicewise;
      detailed |= has_axes && !trace_->views[op.output].layout->sizes.empty();
      OpFacts& facts = op_facts_.emplace_back(OpFacts{op.signature->id, op.is_short});
      for (int at = 0; at < kMaxArguments; ++at) {
        const Kind kind = op.signature->type.args[at].kind;
        if (kind >= Kind::Scalar)
          facts.inputs[at] = kind == Kind::List ? add_member(~op.operands[at]) : position_of(op.operands[at]);
      }
      if (op.is_opaque()) {
        facts.inputs = {int(reads_of(op).size()), int(trace_->outputs(op).size())};
        for_each_view(index, [&](int view) { operands_.push_back(position_of(view)); });
      }
      facts.output = position_of(op.output);
    }
    const auto views = c10::ArrayRef<int>(members_).slice(first_member);
    int shapes = 0, segments = 0;
    const auto describe_view = [&](const View& view, int fresh, bool is_live, int first_segment, int end_segment) {
      const Layout& shape = *view.layout->shape;
      if (shape.as_shape.stamp != component) shape.as_shape = {component, shapes++};
      view_facts_.push_back({int(view.dtype), shape.as_shape.number, trace_->buffers[view.buffer].device.index(), fresh,
                             is_live, shape.sizes.empty(), first_segment, end_segment});
    };
    for (int at : views) {
      if (at < 0) {
        ++segments;
        describe_view(trace_->views[trace_->list(~at)[0]], kNone, true, segments - 1, segments);
        continue;
      }
      const View& view = trace_->views[at];
      const Buffer& buffer = trace_->buffers[view.buffer];
      const ViewState& state = views_[at];
      ViewState& cluster = views_[state.cluster];
      if (std::exchange(cluster.cluster_component, component) != component) {
        cluster.base = std::exchange(segments, segments + cluster.segments);
      }
      const ViewState& made = views_[buffer.first_view];
      const bool fresh = buffer.unallocated && made.component == component;
      const bool live = !fresh || buffer.uses > buffer_of(at).uses || !trace_->is_unseen(buffer);
      describe_view(view, fresh ? made.position : kNone, live, cluster.base + state.first_segment,
                    cluster.base + state.end_segment);
      detailed |= buffer.view_count > 1 && trace_->regions[view.region].view_count > 1;
    }
    if (detailed) add_details(views, component);
    const Structure structure{c10::ArrayRef(op_facts_).slice(first_op), c10::ArrayRef(view_facts_).slice(first_member),
                              c10::ArrayRef(details_).slice(first_detail),
                              c10::ArrayRef(operands_).slice(first_operand)};
    components_.push_back({ops, views, structure, trace_->ops[ops[0]].rows(), joined});
  }

  int alias_of(const View& view, int alias, uint64_t component) const {
    if (view.layout->sizes.empty() || !(view.layout->order || view.layout->expanded)) return alias;
    for (int at = trace_->regions[view.region].first_view; at != kNone; at = trace_->views[at].next) {
      const View& other = trace_->views[at];
      if (views_[at].component == component && other.layout->order && !other.layout->sizes.empty() &&
          other.begin == view.begin && other.end == view.end && dtype_class(other.dtype) == dtype_class(view.dtype)) {
        alias = std::min(alias, views_[at].position);
      }
    }
    return alias;
  }

  void add_details(c10::ArrayRef<int> views, uint64_t component) {
    int orders = 0;
    for (int position = 0; position < int(views.size()); ++position) {
      ViewDetails details{position, 0, 0, kNone, false, false};
      if (views[position] >= 0) {
        const View& view = trace_->views[views[position]];
        const Layout& layout = *view.layout;
        if (layout.order && layout.order->as_order.stamp != component) layout.order->as_order = {component, orders++};
        details = {alias_of(view, position, component),
                   int(layout.sizes.size()),
                   0,
                   layout.order ? layout.order->as_order.number : kNone,
                   layout.contiguous,
                   layout.expanded};
        for (int dim = 0; dim < details.rank; ++dim) details.ones |= (layout.sizes[dim] == 1) << dim;
      }
      details_.push_back(details);
    }
  }

  const Trace* trace_ = nullptr;
  uint64_t stamp_ = 0;
  std::vector<BufferState> buffers_;
  std::vector<ViewState> views_;
  std::vector<int> touched_, parents_, ends_, ops_, members_, operands_;
  std::vector<OpFacts> op_facts_;
  std::vector<ViewFacts> view_facts_;  // one for each of `members_`
  std::vector<ViewDetails> details_;
  std::vector<Component> components_;
};

}  // namespace

bool Structure::operator<(const Structure& other) const {
  if (ops != other.ops) return std::ranges::lexicographical_compare(ops, other.ops);
  if (views != other.views) return std::ranges::lexicographical_compare(views, other.views);
  if (details != other.details) return std::ranges::lexicographical_compare(details, other.details);
  return std::ranges::lexicographical_compare(operands, other.operands);
}

bool is_large_chain(const Trace& trace, c10::ArrayRef<int> ops) {
  const auto is_large = [&](int index) {
    const Op& op = trace.ops[index];
    if (op.is_opaque() && trace.call_of(op).stack_dim == kNone) return false;
    int64_t elements = trace.views[op.output].layout->count;
    if (op.signature->shape == ShapeRule::Reduce) elements = trace.views[op.operands[0]].layout->count;
    return elements >= policy::kMinLoneElements;
  };
  return ops.size() <= policy::kMaxLoneOps && std::ranges::count_if(ops, is_large) >= policy::kMinLoneOps;
}

const std::vector<Component>& find_components(const Trace& trace, const std::vector<int>& selected) {
  static Splitter& splitter = *new Splitter;
  return splitter.split(trace, selected);
}

}  // namespace fb
