// One trial of a function on some rows, which is then either dropped or done for all of them.
#pragma once

#include "map/outcome.h"

namespace fb {

class Mapping {
 public:
  Mapping(std::shared_ptr<Rows> rows, bool every_row);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  // Calls `body` with a list of stand-in rows. It returns a list with a result for each. Afterwards `trial.reason` says
  // why the record is of no use, if so.
  void record(const py::object& body);
  void drop();

  // Does for every row what was recorded for its share, and gives the results.
  py::list commit();

  std::shared_ptr<Rows> rows;
  std::vector<Share> shares;
  std::unique_ptr<Trace> trace;
  Trial trial;
  bool kept_stand_ins = false;
  bool lacks_room = false;
  std::vector<Outcome> outcomes;  // by share

 private:
  py::list run_body(const py::object& body, std::vector<StandIns>& stand_ins);
  void check_nothing_is_kept();

  std::vector<py::object> spares_;
  bool is_spent_ = false;
};

// Throws a Refusal unless the rows may run side by side.
bool memory_suffices(const Mapping& mapping);
void check_rows_are_apart(const Mapping& mapping);

void bind_snapshot(py::module_& module);

struct Fingerprint {
  Word whole = 0;    // equal for shares that are treated alike
  Word outline = 0;  // without sizes, and of numbers only whether they are 0 or 1
};

// One for each share, and a last one for the kept tensors.
std::vector<Fingerprint> fingerprints(Mapping& mapping);

}  // namespace fb
