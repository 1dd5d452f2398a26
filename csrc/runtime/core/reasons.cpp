#include "core/reasons.h"

namespace fb {
namespace {

// shared.h fills this while the library is loaded, when no Python may run yet.
std::map<std::string, Reason>& named_reasons() {
  static auto& reasons = *new std::map<std::string, Reason>;
  return reasons;
}

}  // namespace

const Reason* reason_named(const char* name) { return &named_reasons()[name]; }

void read_reasons(pybind11::handle module) {
  for (auto& [name, reason] : named_reasons()) {
    const pybind11::object given = module.attr(name.c_str());
    reason = *keep_reason(pybind11::str(given.attr("text")), pybind11::str(given.attr("remedy")));
  }
}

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
