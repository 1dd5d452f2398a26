// What the runtime asks Python about process groups and DTensors.
#pragma once

#include "core/python.h"

namespace fb {

// The module foreach_backend/frontends/ranks.py.
inline py::handle ranks_helper;

// Gives this rank's place in the group, and the group's size.
inline std::pair<int, int> place_in_group(const std::string& name) {
  const py::gil_scoped_acquire gil;
  return ranks_helper.attr("place_in")(name).cast<std::pair<int, int>>();
}

}  // namespace fb
