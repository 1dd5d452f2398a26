// The order in which a record's ops run around its collectives, in a form that the ranks can agree on.
//
// Sections of uniform ops and of the rows' ops take turns. The rows go through a section in waves, and a wave goes
// through the section's levels. A level runs its local ops, and then all its collectives together.
#pragma once

#include "core/number.h"

namespace fb {

// A part of a tensor with more dimensions is sent as the whole tensor.
constexpr int kMostWindowDims = 6;

using ProcessGroup = std::pair<std::string, c10::Device>;  // Its name, and the device of its first collective.

struct CollectivePlan {
  // A level's shared work comes after the local ops that it needs, and before all others.
  enum Turn { kBeforeShared, kShared, kLocal, kCollectives };

  // When an instruction runs. Sections with odd numbers are those of the rows.
  struct Moment {
    int section = 0, level = 0;
    Turn turn = kLocal;

    bool communicates() const { return turn == kCollectives; }
    auto operator<=>(const Moment&) const = default;
  };
  static constexpr Moment kNever = {INT_MAX, INT_MAX, kCollectives};

  // From the first use of a value to its last.
  struct Life {
    Moment first = kNever, first_write = kNever, last;
    // True if the value must be in memory, and cannot stay inside one kernel.
    bool is_stored() const { return first < last || (first == last && last.communicates()); }
  };

  struct Section {
    std::map<Moment, std::vector<int>> instructions;
    std::vector<Word> digests;  // By the owner's slot: a hash of its collectives here, or 0 if it has none.
  };

  // Ops of one cohort and level that hold a product or a factorisation, and that would give the same values on all
  // ranks of a process group. One rank can do them for each row, and send the results to the others.
  struct SharedWork {
    struct Result {
      int value;
      int window;  // The only view of it that this rank uses afterwards, or kNone if the rank needs all of it.
    };

    int cohort, group;
    Moment at;
    int rank = 0, ranks = 0;  // This rank's place in the group, and the group's size.
    double multiplications = 0;
    Word digest = 0;
    std::vector<int> instructions;
    std::vector<int> gathers;  // The all-gathers that nothing else needs. Their shards go to that one rank alone.
    std::vector<Result> results;
  };

  static constexpr int64_t kWholeWave = 1 << 24;

  struct Waves {
    // For each section, and each of its rows that communicates: what part of kWholeWave the row takes up. If some rank
    // needs several waves, all ranks must agree on these.
    std::vector<int64_t> shares;
    bool are_several = false;
  };

  std::vector<Section> sections;
  std::vector<Life> lives;  // By value.
  Word digest = 0;          // Ranks with equal digests would issue the same coalesced calls.
  Waves waves;
  bool has_room = true;

  std::vector<SharedWork> shared;
  Word shared_digest = 0;  // It is 0 if there is no such work. Ranks can share it only if theirs are equal.
  Waves shared_waves;
  // The Solutions in shared work that may raise. All ranks try them up to `end_of_trial` before any rank writes.
  std::vector<int> tried;
  Moment end_of_trial;
  bool can_keep_trial = true;  // The results of the trial fit the allowance, so that the commit can use them.
};

}  // namespace fb
