// Splits the ops of a flush into sets that share nothing, and names each by its structure.
#pragma once

#include "trace/trace.h"

namespace fb {

// The fields of Place in foreach_backend/plan/program.py.
struct PlaceFacts {
  int dtype, shape, device, flags, first_segment, end_segment;
  enum Flags { kScalar = 1, kLive = 2, kFreshUnit = 4 };  // above the flags: 1 + the position of `fresh`, or 0
};

// And those that only rows and views need.
struct PlaceDetails {
  int twin, rank, ones, order, contiguous, expanded;
};

struct Component {
  // In the trace. A plan refers to them by their positions here. A whole list is one place, given as `~index`.
  c10::ArrayRef<int> ops, places;
  // Per op: its signature, then the position of each input and of the output.
  // Then each place's facts, and perhaps each one's details. Equal keys share a plan.
  c10::ArrayRef<int> key;
  size_t rows;
  bool joined;
};

// The result is valid until the next call.
const std::vector<Component>& find_components(const Trace& trace, const std::vector<int>& selected);

}  // namespace fb
