#include "schedule/components.h"

#include <algorithm>
#include <numeric>

namespace fb {
namespace {

// Its tables outlive a flush, and stamps tell which entries are current, so a small flush costs little.
class Splitter {
 public:
  const std::vector<Component>& split(const Trace& trace, const std::vector<int>& selected) {
    trace_ = &trace;
    if (places_.size() < trace.places.size()) places_.resize(trace.places.size());
    if (buffers_.size() < trace.buffers.size()) buffers_.resize(trace.buffers.size());
    survey(selected);
    cluster_overlapping_views();
    gather(selected);
    return components_;
  }

 private:
  struct BufferState {
    uint64_t flush = 0;
    int uses, places;
    bool written;
  };

  struct PlaceState {
    uint64_t flush = 0, component = 0, cluster_component = 0;
    int cluster;                     // the first place of those that it overlaps, directly or not
    int first_segment, end_segment;  // within the cluster
    int position;                    // within the component
    // Of a cluster's first place:
    int segments, owner, base;
    bool written = false;
  };

  // Leaves out the items of lists, which no op of the same phase writes.
  template <class Visit>
  C10_ALWAYS_INLINE void for_each_place(int index, Visit visit) const {
    const Op& op = trace_->ops[index];
    for (int at = 0; at < kMaxArguments; ++at) {
      const Kind kind = op.signature->type.args[at].kind;
      if (kind >= Kind::Scalar && kind != Kind::List) visit(op.operands[at]);
    }
    visit(op.output);
  }

  BufferState& buffer_of(int place) { return buffers_[trace_->places[place].buffer]; }

  void survey(const std::vector<int>& selected) {
    const uint64_t flush = ++stamp_;
    touched_.clear();
    for (int op : selected) {
      for_each_place(op, [&](int place) {
        BufferState& buffer = buffer_of(place);
        if (buffer.flush != flush) buffer = {flush, 0, 0, false};
        ++buffer.uses;
        if (places_[place].flush == flush) return;
        places_[place] = {flush, 0, 0, place, 0, 1, 0, 1, kNone, 0};
        ++buffer.places;
        touched_.push_back(place);
      });
      buffer_of(trace_->ops[op].output).written = places_[trace_->ops[op].output].written = true;
    }
  }

  void cluster_overlapping_views() {
    const auto& all = trace_->places;
    const auto alone = [&](int at) {
      return buffer_of(at).places == 1 || !buffer_of(at).written || all[at].begin == all[at].end;
    };
    touched_.erase(std::remove_if(touched_.begin(), touched_.end(), alone), touched_.end());
    std::sort(touched_.begin(), touched_.end(), [&](int a, int b) {
      return std::tie(all[a].buffer, all[a].begin) < std::tie(all[b].buffer, all[b].begin);
    });
    std::vector<int64_t> cuts;
    for (auto first = touched_.begin(), end = first; first != touched_.end(); first = end) {
      cuts.clear();
      for (int64_t reach = all[*first].end;
           end != touched_.end() && all[*end].buffer == all[*first].buffer && all[*end].begin < reach; ++end) {
        reach = std::max(reach, all[*end].end);
        cuts.insert(cuts.end(), {all[*end].begin, all[*end].end});
      }
      std::sort(cuts.begin(), cuts.end());
      cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
      const auto segment = [&](int64_t byte) {
        return int(std::lower_bound(cuts.begin(), cuts.end(), byte) - cuts.begin());
      };
      for (auto at = first; at != end; ++at) {
        places_[*at].cluster = *first;
        places_[*first].written |= places_[*at].written;
        places_[*at].first_segment = segment(all[*at].begin);
        places_[*at].end_segment = segment(all[*at].end);
      }
      places_[*first].segments = cuts.size() - 1;
    }
  }

  // A value that the whole loop reads, such as a learning rate, ties nothing together.
  bool is_common(const Place& place, const Op& reader) const {
    return place.crowded || place.form->sizes.empty() ||
           (reader.width && trace_->buffers[place.buffer].column == kNone);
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
      for_each_place(selected[at], [&](int place) {
        ++uses;
        PlaceState& cluster = places_[places_[place].cluster];
        const Place& seen = trace_->places[place];
        const bool made_here = buffer_of(place).written && trace_->buffers[seen.buffer].unborn;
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
    op_facts_.clear(), place_facts_.clear(), details_.clear();
    // Components point into these, so they must not move.
    members_.reserve(uses + count), place_facts_.reserve(uses + count), details_.reserve(uses + count);
    op_facts_.reserve(count);
    for (int at = 0, begin = 0; at < count; ++at) {
      if (parents_[at] != at) continue;
      describe(c10::ArrayRef<int>(ops_).slice(begin, ends_[at] - begin));
      begin = ends_[at];
    }
  }

  void describe(c10::ArrayRef<int> ops) {
    const uint64_t component = ++stamp_;
    const size_t first_member = members_.size(), first_op = op_facts_.size(), first_detail = details_.size();
    bool joined = false, detailed = false;
    const auto add_member = [&](int place) {
      return members_.push_back(place), int(members_.size() - first_member - 1);
    };
    const auto position_of = [&](int place) {
      PlaceState& state = places_[place];
      if (std::exchange(state.component, component) != component) state.position = add_member(place);
      return state.position;
    };
    for (int index : ops) {
      const Op& op = trace_->ops[index];
      joined |= op.joined;
      detailed |= op.signature->shape == ShapeRule::Reduce && !trace_->places[op.output].form->sizes.empty();
      OpFacts& facts = op_facts_.emplace_back(OpFacts{op.signature->id, op.is_short});
      for (int at = 0; at < kMaxArguments; ++at) {
        const Kind kind = op.signature->type.args[at].kind;
        if (kind >= Kind::Scalar)
          facts.inputs[at] = kind == Kind::List ? add_member(~op.operands[at]) : position_of(op.operands[at]);
      }
      facts.output = position_of(op.output);
    }
    const auto places = c10::ArrayRef<int>(members_).slice(first_member);
    int shapes = 0, segments = 0;
    const auto describe_place = [&](const Place& place, int fresh, bool is_live, int first_segment, int end_segment) {
      const Form& shape = *place.form->shape;
      if (shape.as_shape.stamp != component) shape.as_shape = {component, shapes++};
      place_facts_.push_back({int(place.dtype), shape.as_shape.number, trace_->buffers[place.buffer].device.index(),
                              fresh, is_live, shape.sizes.empty(), first_segment, end_segment});
    };
    for (int at : places) {
      if (at < 0) {
        ++segments;
        describe_place(trace_->places[trace_->list(~at)[0]], kNone, true, segments - 1, segments);
        continue;
      }
      const Place& place = trace_->places[at];
      const Buffer& buffer = trace_->buffers[place.buffer];
      const PlaceState& state = places_[at];
      PlaceState& cluster = places_[state.cluster];
      if (std::exchange(cluster.cluster_component, component) != component) {
        cluster.base = std::exchange(segments, segments + cluster.segments);
      }
      const PlaceState& made = places_[buffer.first_place];
      const bool fresh = buffer.unborn && made.component == component;
      const bool live = !fresh || buffer.uses > buffer_of(at).uses || !trace_->is_unseen(buffer);
      describe_place(place, fresh ? made.position : kNone, live, cluster.base + state.first_segment,
                     cluster.base + state.end_segment);
      detailed |= buffer.place_count > 1 && trace_->regions[place.region].place_count > 1;
    }
    if (detailed) add_details(places, component);
    const Structure structure{c10::ArrayRef(op_facts_).slice(first_op), c10::ArrayRef(place_facts_).slice(first_member),
                              c10::ArrayRef(details_).slice(first_detail)};
    components_.push_back({ops, places, structure, trace_->ops[ops[0]].rows(), joined});
  }

  int twin_of(const Place& place, int twin, uint64_t component) const {
    if (place.form->sizes.empty() || !(place.form->order || place.form->expanded)) return twin;
    for (int at = trace_->regions[place.region].first_place; at != kNone; at = trace_->places[at].next) {
      const Place& other = trace_->places[at];
      if (places_[at].component == component && other.form->order && !other.form->sizes.empty() &&
          other.begin == place.begin && other.end == place.end &&
          dtype_class(other.dtype) == dtype_class(place.dtype)) {
        twin = std::min(twin, places_[at].position);
      }
    }
    return twin;
  }

  void add_details(c10::ArrayRef<int> places, uint64_t component) {
    int orders = 0;
    for (int position = 0; position < int(places.size()); ++position) {
      PlaceDetails details{position, 0, 0, kNone, false, false};
      if (places[position] >= 0) {
        const Place& place = trace_->places[places[position]];
        const Form& form = *place.form;
        if (form.order && form.order->as_order.stamp != component) form.order->as_order = {component, orders++};
        details = {twin_of(place, position, component),
                   int(form.sizes.size()),
                   0,
                   form.order ? form.order->as_order.number : kNone,
                   form.contiguous,
                   form.expanded};
        for (int dim = 0; dim < details.rank; ++dim) details.ones |= (form.sizes[dim] == 1) << dim;
      }
      details_.push_back(details);
    }
  }

  const Trace* trace_ = nullptr;
  uint64_t stamp_ = 0;
  std::vector<BufferState> buffers_;
  std::vector<PlaceState> places_;
  std::vector<int> touched_, parents_, ends_, ops_, members_;
  std::vector<OpFacts> op_facts_;
  std::vector<PlaceFacts> place_facts_;  // one for each of `members_`
  std::vector<PlaceDetails> details_;
  std::vector<Component> components_;
};

}  // namespace

bool Structure::operator<(const Structure& other) const {
  if (ops != other.ops) return std::ranges::lexicographical_compare(ops, other.ops);
  if (places != other.places) return std::ranges::lexicographical_compare(places, other.places);
  return std::ranges::lexicographical_compare(details, other.details);
}

const std::vector<Component>& find_components(const Trace& trace, const std::vector<int>& selected) {
  static Splitter& splitter = *new Splitter;
  return splitter.split(trace, selected);
}

}  // namespace fb
