#include "core/reasons.h"

#include <pybind11/pybind11.h>

#include <map>

namespace fb {

const Reason* keep_reason(const std::string& text, const std::string& remedy) {
  const pybind11::gil_scoped_acquire gil;
  static auto& kept = *new std::map<std::pair<std::string, std::string>, Reason>;
  auto& [strings, reason] = *kept.try_emplace({text, remedy}).first;
  return &(reason = {strings.first.c_str(), strings.second.c_str()});
}

const Reason* with_details(const Reason* reason, const std::vector<std::string>& details) {
  std::string text = reason->text;
  size_t at = 0;
  for (const std::string& detail : details) {
    text.replace(at = text.find("{}", at), 2, detail);
    at += detail.size();
  }
  return keep_reason(text, reason->remedy);
}

}  // namespace fb
