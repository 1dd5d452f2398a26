// Cuts a flush where the iterations of a loop meet, so that no plan depends on how many there are.

#include "core/memory.h"
#include "schedule/flush.h"

namespace fb {
namespace {

class AccumulationFinder {
 public:
  AccumulationFinder(Trace& trace, std::vector<int>& selected) : trace_(trace), selected_(selected) {
    for (int index : selected) {
      for (int view : trace.outputs(trace.ops[index])) last_write_[trace.views[view].region] = index;
    }
  }

  void run() {
    for (size_t at = 0; at < selected_.size(); ++at) follow(at);
    for (const Run& run : runs_) {
      if (run.steps.size() >= size_t(policy::kMinAccumulation)) replace(run);
    }
    std::erase(selected_, kNone);
  }

 private:
  struct Run {
    int start;               // the view that holds the first total
    std::vector<int> steps;  // positions in the selection
    std::vector<int> items;
  };

  bool is_alone(int view) const { return trace_.regions[trace_.views[view].region].view_count == 1; }

  bool is_final(int view, int op) const {
    const auto found = last_write_.find(trace_.views[view].region);
    return is_alone(view) && (found == last_write_.end() || found->second < op);
  }

  int take_run(int view) {
    const auto found = open_.find(view);
    if (found == open_.end()) return kNone;
    const int run = found->second;
    open_.erase(found);
    return run;
  }

  void follow(size_t at) {
    const int index = selected_[at];
    const Op& op = trace_.ops[index];
    int total = op.operands[0], item = op.operands[1];
    if (!op.signature->accumulation || op.width || total == item) {
      if (open_.empty()) return;
      trace_.for_each_input(op, [&](int view) { open_.erase(view); });
      for (int view : trace_.outputs(op)) open_.erase(view);
      return;
    }
    const bool in_place = op.signature->destination >= 0;
    int run = take_run(total);
    if (const int other = take_run(item); !in_place && run == kNone && other != kNone)
      std::swap(total, item), run = other;
    const bool typed =
        trace_.views[item].dtype == op.signature->dtype && trace_.views[total].dtype == op.signature->dtype;
    if (!typed || !is_final(item, index) || !(in_place ? is_alone(total) : is_final(total, index))) return;
    const Buffer& buffer = trace_.buffer_of(total);
    const bool vanishes = buffer.uses == 2 && trace_.is_unseen(buffer);
    if (run == kNone || trace_.ops[selected_[runs_[run].steps[0]]].signature != op.signature ||
        !(in_place || vanishes)) {
      run = runs_.size();
      runs_.push_back({total});
    }
    runs_[run].steps.push_back(at);
    runs_[run].items.push_back(item);
    open_[op.output] = run;
  }

  void replace(const Run& run) {
    const Op last = trace_.ops[selected_[run.steps.back()]];
    trace_.append({.signature = last.signature->accumulation.get(),
                   .operands = {run.start, trace_.add_list(run.items)},
                   .output = last.output,
                   .thread = last.thread,
                   .site = last.site});
    for (int at : run.steps) trace_.retire(std::exchange(selected_[at], kNone));
    selected_[run.steps.back()] = trace_.ops.size() - 1;
  }

  Trace& trace_;
  std::vector<int>& selected_;
  std::vector<Run> runs_;
  ska::flat_hash_map<int, int> last_write_;  // by region
  ska::flat_hash_map<int, int> open_;        // runs, by the view that holds the total so far
};

class Phaser {
 public:
  std::vector<std::vector<int>> split(Trace& trace, const std::vector<int>& selected) {
    trace_ = &trace, selected_ = &selected, ++stamp_;
    if (regions_.size() < trace.regions.size()) regions_.resize(trace.regions.size());
    nodes_.assign(selected.size(), {});
    edges_.clear(), reads_.clear();
    mark_heads();
    for (size_t at = 0; at < selected.size(); ++at) link(at);
    postpone();
    std::vector<std::vector<int>> phases;
    for (size_t at = 0; at < selected.size(); ++at) {
      if (phases.size() <= size_t(nodes_[at].phase)) phases.resize(nodes_[at].phase + 1);
      phases[nodes_[at].phase].push_back(selected[at]);
    }
    return phases;
  }

 private:
  struct Node {
    int phase = 0, latest = INT_MAX;
    bool hub = false;  // it is done once for the whole loop
  };
  struct Edge {
    int from, to;
    bool cut;
  };
  struct Read {
    int op, next;
    bool listed;
  };
  struct RegionState {
    uint64_t stamp = 0;
    int writer, reads;
  };

  Op& op_at(int at) const { return trace_->ops[(*selected_)[at]]; }

  RegionState& state_of(int view) {
    RegionState& state = regions_[trace_->views[view].region];
    if (state.stamp != stamp_) state = {stamp_, kNone, kNone};
    return state;
  }

  // The op that starts a total, as `0 + first` does in sum(), joins the accumulation's phase. Otherwise the first
  // tensor's chain would differ from the rest.
  void mark_heads() {
    if (trace_->accumulation_steps < policy::kMinAccumulation) return;
    for (size_t at = 0; at < nodes_.size(); ++at) {
      const Op& op = op_at(at);
      if (const int head = op.signature->step_signature ? state_of(op.operands[0]).writer : kNone; head != kNone) {
        const Signature& first = *op_at(head).signature;
        nodes_[head].hub =
            !first.is_opaque && first.type.args[0].kind <= Kind::Scalar && first.type.args[1].kind <= Kind::Scalar;
      }
      for (int view : trace_->outputs(op)) state_of(view).writer = at;
    }
    ++stamp_;
  }

  bool follows_hub(const Op& op) {
    bool any = false, all = true;
    trace_->for_each_input(op, [&](int view) {
      const int writer = state_of(view).writer;
      const bool hub = writer != kNone && nodes_[writer].hub && !op_at(writer).has_fan_out;
      any |= hub;
      all &= hub || (writer == kNone && trace_->views[view].layout->sizes.empty());
    });
    return any && all;
  }

  void link(int at) {
    Op& op = op_at(at);
    Node& node = nodes_[at];
    node.hub |= op.takes_list() || follows_hub(op);
    const auto after = [&](int earlier, bool cut) {
      if (earlier == kNone || earlier == at) return;
      cut |= nodes_[earlier].hub != node.hub || op_at(earlier).width != op.width;
      op.joined |= cut, op_at(earlier).joined |= cut;
      node.phase = std::max(node.phase, nodes_[earlier].phase + cut);
      edges_.push_back({earlier, at, cut});
    };
    const auto read = [&](int view, bool listed) {
      RegionState& state = state_of(view);
      after(state.writer, listed || (state.writer != kNone && op_at(state.writer).has_fan_out));
      reads_.push_back({at, std::exchange(state.reads, reads_.size()), listed});
    };
    if (op.is_opaque()) trace_->for_each_input(op, [&](int view) { read(view, op.takes_list()); });
    for (int position = 0; position < kMaxArguments; ++position) {
      const Kind kind = op.signature->type.args[position].kind;
      if (kind == Kind::List) {
        for (int item : trace_->list(op.operands[position])) read(item, true);
      } else if (kind >= Kind::Scalar) {
        read(op.operands[position], false);
      }
    }
    for (int view : trace_->outputs(op)) {
      RegionState& written = state_of(view);
      after(std::exchange(written.writer, at), false);
      for (int reader = std::exchange(written.reads, kNone); reader != kNone; reader = reads_[reader].next) {
        after(reads_[reader].op, reads_[reader].listed || op.overwrites_fan_out);
      }
    }
  }

  // Moves each op to the latest phase that it may run in, which saves a trip through memory. The edges are sorted by
  // their later op.
  void postpone() {
    const auto postpone_node = [](Node& node) {
      if (!node.hub && node.latest != INT_MAX) node.phase = node.latest;
    };
    for (auto edge = edges_.rbegin(); edge != edges_.rend(); ++edge) {
      postpone_node(nodes_[edge->to]);
      nodes_[edge->from].latest = std::min(nodes_[edge->from].latest, nodes_[edge->to].phase - edge->cut);
    }
    std::ranges::for_each(nodes_, postpone_node);
  }

  Trace* trace_ = nullptr;
  const std::vector<int>* selected_ = nullptr;
  uint64_t stamp_ = 0;
  std::vector<RegionState> regions_;
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<Read> reads_;
};

}  // namespace

void gather_accumulations(Trace& trace, std::vector<int>& selected) {
  if (trace.accumulation_steps >= policy::kMinAccumulation) AccumulationFinder(trace, selected).run();
}

std::vector<std::vector<int>> split_into_phases(Trace& trace, const std::vector<int>& selected) {
  static Phaser& phaser = *new Phaser;
  return phaser.split(trace, selected);
}

std::vector<std::vector<int>> split_to_fit(const Trace& trace, const std::vector<int>& selected,
                                           const std::vector<std::vector<int>>& phases) {
  struct Life {
    size_t phase, bytes;
    int uses;  // still to come
    bool crosses = false;
  };
  ska::flat_hash_map<int, Life> lives;  // of temporaries, by buffer
  size_t total = 0;
  for (size_t phase = 0; phase < phases.size(); ++phase) {
    for (int index : phases[phase]) {
      const Op& op = trace.ops[index];
      const auto see = [&](int view) {
        const auto life = lives.find(trace.views[view].buffer);
        if (life != lives.end() && life->second.phase < phase && !std::exchange(life->second.crosses, true))
          total += life->second.bytes;
      };
      if (phase > 0 && !lives.empty()) trace.for_each_input(op, see);
      for (int view : trace.outputs(op)) {
        const View& output = trace.views[view];
        const Buffer& buffer = trace.buffers[output.buffer];
        if (phase + 1 < phases.size() && !op.width && op.signature->destination < 0 && !output.layout->sizes.empty() &&
            trace.is_unseen(buffer)) {
          lives[output.buffer] = {phase, buffer.bytes, buffer.uses};
        }
      }
    }
  }
  size_t most = allowance_for(policy::kPhaseEighths);
  const c10::Device device = trace.ops[selected[0]].signature->device;
  while (total && most && !can_allocate(2 * std::min(total, most), device)) most /= 2;
  if (total <= most) return {};

  std::vector<std::vector<int>> windows(1);
  size_t held = 0, peak = 0, freed = 0;  // in the order of the program
  for (int index : selected) {
    const Op& op = trace.ops[index];
    const auto use = [&](int view, bool makes) {
      const auto life = lives.find(trace.views[view].buffer);
      if (life == lives.end() || !life->second.crosses) return;
      if (makes && freed > 0 && freed + life->second.bytes > most) windows.emplace_back(), freed = 0;
      peak = std::max(peak, held += makes * life->second.bytes);
      if (--life->second.uses == 0) held -= life->second.bytes, freed += life->second.bytes;
    };
    for (int view : trace.outputs(op)) use(view, op.signature->destination < 0);
    trace.for_each_input(op, [&](int view) { use(view, false); });
    windows.back().push_back(index);
  }
  if (total - peak <= most) windows.clear();
  return windows;
}

}  // namespace fb
