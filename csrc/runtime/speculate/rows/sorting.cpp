// Joins the rows' exact classes into the fewer classes that the code is run for, and chooses the representatives.
#include "speculate/rows/rows.h"

namespace fb {
namespace {

// The first word of a class's key says what stands in for its sizes.
enum StandIns : Word { kNoStandIns, kFlat, kBySize };

// Gives the stand-ins that all of the row's arrays can have, and the row's own sizes for those.
StandIns choose_stand_ins(const std::vector<NodeFacts>& nodes, c10::ArrayRef<Word> key, Merging shapes,
                          RowSizes& sizes) {
  IntArrayRef shape;
  bool is_flat = shapes == Merging::Alike;
  for (const NodeFacts& node : nodes) {
    if (node.container == Container::DTensor || (node.is_tensor() && node.anchor != &node - nodes.data()))
      return kNoStandIns;
    if (node.rank == 0) continue;
    const Strided own = node.geometry_in(key);
    is_flat &= is_canonical(own) && (shape.empty() || same(shape, own.sizes));
    shape = own.sizes;
  }
  if (shape.empty()) return kNoStandIns;
  if (is_flat) {
    sizes = RowSizes::flat(shape);
    return kFlat;
  }
  const auto has_stand_in = [&](const NodeFacts& node) {
    return sizes.stand_in_for(node.geometry_in(key)).has_value();
  };
  if (std::ranges::all_of(nodes, has_stand_in)) return kBySize;
  sizes = {};
  return kNoStandIns;
}

// Writes the exact key again without its group, and with the stand-ins in place of sizes and strides.
void write_look(const std::vector<NodeFacts>& nodes, c10::ArrayRef<Word> exact, StandIns kind, RowSizes& sizes,
                Words& key) {
  key.assign(1, kind);
  const Word* rest = exact.begin() + 1;
  for (const NodeFacts& node : nodes) {
    if (kind == kNoStandIns || node.rank == 0) continue;
    key.append(rest, exact.begin() + node.key_at - 1);
    rest = exact.begin() + node.key_at + 2 * node.rank;
    key.push_back(kind == kFlat ? 1 : node.rank);
    if (kind == kFlat) continue;
    const Geometry stand_in = *sizes.stand_in_for(node.geometry_in(exact));
    key.append(stand_in.sizes.begin(), stand_in.sizes.end());
    key.append(stand_in.strides.begin(), stand_in.strides.end());
  }
  key.append(rest, exact.end());
}

// NumPy's schedules give its own kind of float.
bool is_setting_number(PyObject* value) {
  return PyFloat_CheckExact(value) || PyLong_CheckExact(value) ||
         (PyFloat_Check(value) && std::strcmp(Py_TYPE(value)->tp_name, "numpy.float64") == 0);
}

// Steps branch on whether a setting is zero, so zeros keep groups apart even where other numbers do not.
void describe_setting(PyObject* value, Merging groups, Atoms& atoms, Words& words, int depth = 0) {
  if (is_setting_number(value)) {
    if (groups == Merging::Alike && PyObject_IsTrue(value)) return words.push_back(word_of(Py_TYPE(value)) + 1);
    atoms.describe(value, words);
  } else if (PyTuple_CheckExact(value) && depth < policy::kMaxRowDepth) {
    words.append({word_of(&PyTuple_Type), Word(PyTuple_GET_SIZE(value))});
    for (py::handle item : py::handle(value)) describe_setting(item.ptr(), groups, atoms, words, depth + 1);
  } else if (!PyUnicode_CheckExact(value) || !atoms.describe(value, words)) {
    words.push_back(word_of(value));
  }
}

bool is_setting(PyObject* key) {
  const auto is = [&](std::string_view name) {
    return PyUnicode_GET_LENGTH(key) == Py_ssize_t(name.size()) &&
           PyUnicode_CompareWithASCIIString(key, name.data()) == 0;
  };
  return !PyUnicode_CheckExact(key) || !(is("params") || is("param_names"));
}

// The two groups have the same keys in the same order. Equal values that are different objects count as differing.
void add_differing_keys(PyObject* group, PyObject* other, py::set& keys) {
  PyObject *key, *value, *others;
  for (Py_ssize_t at = 0, other_at = 0;
       PyDict_Next(group, &at, &key, &value) && PyDict_Next(other, &other_at, nullptr, &others);) {
    if (value != others && is_setting(key)) keys.add(py::handle(key));
  }
}

}  // namespace

// The rows of one exact class that take one path.
struct Rows::Part {
  int exact;
  std::string_view path;
  int look = 0;  // Parts that differ only in their group, or in what has stand-ins, have the same.
};

std::vector<Rows::Part> Rows::split_by_paths(const Paths* paths) {
  std::vector<Part> parts;
  class_of_ = exact_class_of_;
  if (!paths || paths->outcomes.size() != size()) {
    for (size_t exact = 0; exact < exact_classes_.size(); ++exact) parts.push_back({int(exact)});
    return parts;
  }
  std::map<std::pair<int, std::string_view>, int> known;
  for (size_t row = 0; row < size(); ++row) {
    const auto [entry, fresh] = known.try_emplace({class_of_[row], paths->outcomes[row]}, parts.size());
    if (fresh) parts.push_back({entry->first.first, entry->first.second});
    class_of_[row] = entry->second;
  }
  return parts;
}

// A step may act on a group by what it finds among the parameters. So groups are merged only if they would have the
// same representatives. The classes of torch.optim keep nothing in their groups, so for them the order does not matter.
void Rows::merge_groups(const std::vector<Part>& parts, Merging merging, const py::list& groups) {
  Keys kinds;
  std::vector<int> last_group_with(parts.size(), -1);
  Words key;
  auto part = parts.begin();
  for (size_t group = 0, end = 0; group < group_sizes.size(); ++group) {
    key.clear();
    for (; part != parts.end() && exact_classes_[part->exact].group == int(group); ++part) {
      if (std::exchange(last_group_with[part->look], group) != int(group)) key.push_back(part->look);
    }
    const size_t first = std::exchange(end, end + group_sizes[group]);
    if (!is_audited()) std::ranges::sort(key);
    for (size_t row = end; is_audited() && row-- > first;) {
      const bool is_active = has_gradient(row);
      if (is_active || row + 1 == end) key.push_back(parts[class_of_[row]].look);
      if (is_active) break;
    }
    key.push_back(-1);
    for_each_item(groups[group].ptr(), Container::Dict, [&](PyObject* name, PyObject* value) {
      if (!atoms.describe(name, key)) key.push_back(word_of(name));
      if (is_setting(name)) describe_setting(value, merging, atoms, key);
    });
    const size_t kind = kinds.number(key);
    if (kind == group_kinds.size()) group_kinds.emplace_back();
    auto& [members, differing] = group_kinds[kind];
    places_[group] = members.size();
    members.push_back(group);
    leaders_[group] = members[0];
    add_differing_keys(groups[members[0]].ptr(), groups[group].ptr(), differing);
  }
  merges_groups = group_kinds.size() < group_sizes.size();
  if (!merges_groups) group_kinds.clear();
}

void Rows::sort(const Sorting& wanted, const Paths* paths, const py::list& groups) {
  if (refusal) return;
  sorting = wanted;
  classes.clear();
  few_cohorts_.clear();
  merges_shapes = merges_groups = false;
  places_.assign(std::max<size_t>(group_sizes.size(), 1), 0);
  leaders_.resize(places_.size());
  std::iota(leaders_.begin(), leaders_.end(), 0);
  group_kinds.clear();

  std::vector<Part> parts = split_by_paths(paths);
  Keys looks;
  Words key;
  for (Part& part : parts) {
    ExactClass& exact = exact_classes_[part.exact];
    const c10::ArrayRef<Word> own = exact_keys_[part.exact];
    exact.sizes = {};
    const bool may_merge = sorting.shapes != Merging::None && exact_classes_.size() > 1;
    write_look(exact.nodes, own,
               may_merge ? choose_stand_ins(exact.nodes, own, sorting.shapes, exact.sizes) : kNoStandIns, exact.sizes,
               key);
    key.append(part.path.begin(), part.path.end());
    key.push_back(part.path.size());
    part.look = looks.number(key);
  }
  if (sorting.groups != Merging::None && group_sizes.size() > 1) merge_groups(parts, sorting.groups, groups);

  ska::flat_hash_map<Word, int> by_look_and_group;
  std::vector<int> class_of_part;
  for (const Part& part : parts) {
    ExactClass& exact = exact_classes_[part.exact];
    const int leader = leaders_[exact.group];
    const auto [entry, fresh] = by_look_and_group.emplace(Word(part.look) << 32 | leader, classes.size());
    if (fresh) classes.push_back({exact.nodes, {}, leader, std::string(part.path)});
    RowClass& kind = classes[class_of_part.emplace_back(entry->second)];
    for (size_t node = 0; node < kind.nodes.size(); ++node) kind.nodes[node].widen(exact.nodes[node]);
    kind.shapes.push_back(&exact.sizes);
    if (kind.is_ragged() || exact.sizes == *kind.shapes[0]) continue;
    merges_shapes = true;
    for (const NodeFacts& node : exact.nodes)
      kind.stand_ins.push_back(*exact.sizes.stand_in_for(node.geometry_in(exact_keys_[part.exact])));
  }
  for (size_t row = 0; row < size(); ++row) classes[class_of_[row] = class_of_part[class_of_[row]]].rows.push_back(row);
}

const std::vector<Cohort>& Rows::few_cohorts() {
  std::vector<Cohort>& cohorts = few_cohorts_;
  if (!cohorts.empty() || refusal) return cohorts;
  for (const RowClass& kind : classes) cohorts.push_back({&kind, kind.rows});
  if (!is_audited()) return cohorts;
  // A second representative of one class shows what depends on a row's position, or on other rows. So each group's last
  // row is one. Steps skip rows without a gradient, so if that row has none, the last row that has one is added too.
  bool wants_second = false;
  for (int row = size() - 1, group = -1; row >= 0; --row) {
    if (place_of_group(row) > 0) continue;
    const bool last = std::exchange(group, classes[class_of(row)].group) != classes[class_of(row)].group;
    wants_second |= last;
    if (!wants_second || cohorts[class_of(row)].rows[0] == row) continue;
    const bool active = has_gradient(row);
    if (!active && !last) continue;
    std::erase(cohorts[class_of(row)].rows, row);
    cohorts.push_back({&classes[class_of(row)], {row}});
    wants_second = !active;
  }
  std::ranges::sort(cohorts, {}, [](const Cohort& cohort) { return cohort.rows[0]; });
  return cohorts;
}

bool Rows::has_gradient(int row) const {
  return is_tensor_or_dtensor(item(row, 0)) && THPVariable_Unpack(item(row, 0)).grad().defined();
}

bool Rows::has_enough_alike() {
  size_t idle = 0;
  for (const RowClass& kind : classes) idle += !has_gradient(kind.rows[0]) * kind.rows.size();
  // A parameter without a gradient costs a block next to nothing.
  return policy::kMinRowsPerProxy * few_cohorts().size() <= size() - (idle < size()) * idle / 2;
}

std::vector<Cohort> Rows::a_cohort_per_row() const {
  std::vector<Cohort> cohorts;
  for (size_t row = 0; row < size(); ++row) cohorts.push_back({&classes[class_of(row)], {int(row)}});
  return cohorts;
}

}  // namespace fb
