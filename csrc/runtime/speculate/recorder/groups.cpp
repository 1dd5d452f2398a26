// Records what a step does with groups that are merged. foreach_backend/frontends/optimizer/groups.py has the other
// half.
#include "speculate/recorder/numbers.h"

namespace fb {

Argument Recorder::group_number(PyObject* object) {
  Argument given;
  given.strange = !record.rows.merges_groups || !is_group_number(object);
  if (given.strange) return given;
  const auto [entry, fresh] =
      group_number_index_.emplace(object, std::pair(int(record.group_numbers.size()), borrowed(object)));
  if (fresh) {
    GroupNumber& made = record.group_numbers.emplace_back(GroupNumber{py::handle(object).attr("_leader").cast<int>()});
    made.name = made.leader;
    for (py::handle value : py::handle(object).attr("_values")) {
      const Number& own =
          made.numbers.emplace_back(PyFloat_Check(value.ptr()) ? Number::of_real(PyFloat_AS_DOUBLE(value.ptr()))
                                                               : Number::of_integer(value.cast<int64_t>()));
      made.name = mixed(made.name, own.word(Part::Real));
      if (!std::isfinite(own.real)) continue;
      if (!made.least.defined() || own.real < made.least.real) made.least = own;
      if (!made.most.defined() || own.real > made.most.real) made.most = own;
    }
  }
  given.by_group = entry->second.first;
  // No shortcut for a known value applies to NaN, and only a kernel that takes it as a float accepts it.
  given.number = {record.group_numbers[given.by_group].numbers[0].type, INT64_MIN, NAN};
  return given;
}

void Recorder::check_group_numbers(const Signature& signature, c10::ArrayRef<Argument> args) {
  const auto is_by_group = [](const Argument& arg) { return arg.by_group != kNone; };
  const auto given = std::ranges::find_if(args, is_by_group);
  if (given == args.end()) return;
  const int position = given - args.begin();
  const GroupNumber& number = record.group_numbers[given->by_group];
  bool suits = position != signature.op->selector && std::none_of(given + 1, args.end(), is_by_group);
  for (const Slot& slot : signature.slots)
    suits &= slot.position != position || (number.least.fits(slot) && number.most.fits(slot));
  if (!suits) fail(reasons::kNeedsRealNumber);
}

}  // namespace fb
