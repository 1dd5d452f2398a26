// Joins the rows' exact classes into the fewer classes that the code is run for, and chooses the representatives.
#include "speculate/rows/rows.h"

namespace fb {
namespace {

// Marks the key of a class whose rows may differ in sizes.
enum StandIns : Word { kNoStandIns, kByPosition, kBySize };

// Puts stand-ins in place of the sizes and strides in the key, if all of the row's arrays can have them.
StandIns put_stand_ins(const std::vector<NodeFacts>& nodes, Merging shapes, Words& key, RowSizes& sizes) {
  c10::SmallVector<const NodeFacts*, 8> arrays;
  for (const NodeFacts& node : nodes) {
    if (node.container == Container::DTensor || (node.is_tensor() && node.anchor != &node - nodes.data()))
      return kNoStandIns;
    if (node.rank > 0) arrays.push_back(&node);
  }
  const auto is_like_the_first = [&](const NodeFacts* node) {
    return is_canonical(node->geometry_in(key)) &&
           same(node->geometry_in(key).sizes, arrays[0]->geometry_in(key).sizes);
  };
  const bool by_position = shapes == Merging::Alike && std::ranges::all_of(arrays, is_like_the_first);
  const Words exact = key;
  std::optional<Geometry> stand_in;
  for (const NodeFacts* node : arrays) {
    const Strided own = node->geometry_in(exact);
    if (!by_position || !stand_in)
      stand_in = by_position ? sizes.stand_in_by_position(own.sizes) : sizes.stand_in_by_size(own);
    if (!stand_in) {
      key = exact;
      sizes = {};
      return kNoStandIns;
    }
    std::ranges::copy(stand_in->strides, std::ranges::copy(stand_in->sizes, &key[node->key_at]).out);
  }
  return by_position ? kByPosition : kBySize;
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
  static PyObject* const kParams = PyUnicode_InternFromString("params");
  static PyObject* const kNames = PyUnicode_InternFromString("param_names");
  Keys kinds;
  std::vector<int> firsts, counts, last_group_with(parts.size(), -1);
  Words key;
  auto part = parts.begin();
  for (size_t group = 0, end = 0; group < group_sizes.size(); ++group) {
    key.clear();
    for (; part != parts.end() && exact_classes_[part->exact].group == int(group); ++part) {
      if (std::exchange(last_group_with[part->look], group) != int(group)) key.push_back(part->look);
    }
    end += group_sizes[group];
    if (!is_audited()) std::ranges::sort(key);
    if (is_audited() && group_sizes[group]) key.push_back(parts[class_of_[end - 1]].look);
    key.push_back(-1);
    for_each_item(groups[group].ptr(), Container::Dict, [&](PyObject* name, PyObject* value) {
      describe_setting(name, Merging::Equal, atoms, key);
      if (name != kParams && name != kNames) describe_setting(value, merging, atoms, key);
    });
    const size_t kind = kinds.number(key);
    if (kind == firsts.size()) {
      firsts.push_back(group);
      counts.push_back(0);
    }
    leaders[group] = firsts[kind];
    places_[group] = counts[kind]++;
  }
  merges_groups = firsts.size() < group_sizes.size();
}

void Rows::sort(const Sorting& wanted, const Paths* paths, const py::list& groups) {
  if (refusal) return;
  sorting = wanted;
  classes.clear();
  few_cohorts_.clear();
  merges_shapes = merges_groups = false;
  places_.assign(std::max<size_t>(group_sizes.size(), 1), 0);
  leaders.resize(places_.size());
  std::iota(leaders.begin(), leaders.end(), 0);

  std::vector<Part> parts = split_by_paths(paths);
  Keys looks;
  Words key;
  for (Part& part : parts) {
    ExactClass& exact = exact_classes_[part.exact];
    key.assign(exact_keys_[part.exact].begin(), exact_keys_[part.exact].end());
    exact.sizes = {};
    const bool may_merge = sorting.shapes != Merging::None && exact_classes_.size() > 1;
    key[0] = may_merge ? put_stand_ins(exact.nodes, sorting.shapes, key, exact.sizes) : kNoStandIns;
    key.append(part.path.begin(), part.path.end());
    key.push_back(part.path.size());
    part.look = looks.number(key);
  }
  if (sorting.groups != Merging::None && group_sizes.size() > 1) merge_groups(parts, sorting.groups, groups);

  ska::flat_hash_map<Word, int> by_look_and_group;
  std::vector<int> class_of_part;
  for (const Part& part : parts) {
    const ExactClass& exact = exact_classes_[part.exact];
    const int leader = leaders[exact.group];
    const auto [entry, fresh] = by_look_and_group.emplace(Word(part.look) << 32 | leader, classes.size());
    if (fresh) classes.push_back({looks[part.look].vec(), exact.nodes, {}, leader, std::string(part.path)});
    RowClass& kind = classes[class_of_part.emplace_back(entry->second)];
    for (size_t node = 0; node < kind.nodes.size(); ++node) kind.nodes[node].widen(exact.nodes[node]);
    kind.shapes.push_back(&exact.sizes);
    merges_shapes |= kind.is_ragged |= exact.sizes.sizes != kind.shapes[0]->sizes;
    kind.has_ones |= std::ranges::count(exact.sizes.sizes, 1) > 0;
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
