// Why work runs as plain PyTorch. The fixed reasons are those of foreach_backend/reasons.py.
#pragma once

#include "shared.h"

namespace fb {

// Gives the fixed reasons their texts. Python calls it before anything else.
void read_reasons(pybind11::handle module);

// A reason lives as long as the process does, so it is passed as a pointer, which is null if there is none.
const Reason* keep_reason(const std::string& text, const std::string& remedy);

// Fills each `{}` of the text.
const Reason* with_details(const Reason* reason, const std::vector<std::string>& details);

// Thrown when there can be no speculation, or its record is of no use.
struct Refusal {
  const Reason* reason;
};

}  // namespace fb
