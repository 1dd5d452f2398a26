// The order in which a record's ops run around its collectives, in a form that the ranks can agree on.
//
// Sections of uniform ops and of the rows' ops take turns. The rows go through a section in waves, and a wave goes
// through the section's levels. A level runs its local ops, and then all its collectives together.
#pragma once

#include "core/number.h"

namespace fb {

struct CollectivePlan {
  // When an instruction runs. Sections with odd numbers are those of the rows.
  struct Moment {
    int section = 0, level = 0;
    bool communicates = false;

    auto operator<=>(const Moment&) const = default;
  };
  static constexpr Moment kNever = {INT_MAX, INT_MAX, true};

  // From the first use of a value to its last.
  struct Life {
    Moment first = kNever, last;
    // True if the value must be in memory, and cannot stay inside one kernel.
    bool is_stored() const { return first < last || (first == last && last.communicates); }
  };

  struct Section {
    std::map<Moment, std::vector<int>> instructions;
    std::vector<Word> digests;  // By the owner's slot: a hash of its collectives here, or 0 if it has none.
  };

  static constexpr int64_t kWholeWave = 1 << 24;

  std::vector<Section> sections;
  std::vector<Life> lives;           // By value.
  std::vector<c10::Device> devices;  // Of each process group's first collective.
  Word digest = 0;                   // Ranks with equal digests would issue the same coalesced calls.
  // For each section, and each of its rows that communicates: what part of kWholeWave the row takes up. If some rank
  // needs several waves, all ranks must agree on these.
  std::vector<int64_t> shares;
  bool need_waves = false, has_room = true;
};

}  // namespace fb
