// One node of a rewritten graph: binds an executable's views to the node's arguments and to new tensors.

#include "core/tensors.h"
#include "launch/executable.h"

namespace fb {
namespace {

// These three are read from passes/emit/fused_call.py, which explains the fields.
struct Derivation {
  std::optional<std::vector<std::pair<std::optional<int>, int64_t>>> sizes;
  std::optional<std::vector<int64_t>> strides;
  StrideRule stride_rule;
  std::vector<std::optional<int>> operands;
  std::vector<StrideInput> stride_inputs;
};

struct GraphNumber {
  Word constant;
  int argument;
  Slot slot;
  py::object judge;
};

struct GraphMember {
  std::vector<Derivation> derivations;
  std::vector<GraphNumber> numbers;
};

GraphMember to_member(py::handle member) {
  const auto to_derivation = [](py::handle given) {
    return Derivation{given.attr("sizes").cast<decltype(Derivation::sizes)>(),
                      given.attr("strides").cast<decltype(Derivation::strides)>(),
                      StrideRule(to_int(given.attr("stride_rule"))),
                      given.attr("operands").cast<std::vector<std::optional<int>>>(),
                      to_vector(given.attr("stride_inputs"), to_stride_input)};
  };
  const auto to_graph_number = [](py::handle number) {
    const Slot slot = to_slot(number.attr("slot"));
    return GraphNumber{to_number(number.attr("constant").ptr()).word(slot.part), to_position(number.attr("argument")),
                       slot, number.attr("judge")};
  };
  return {to_vector(member.attr("derivations"), to_derivation), to_vector(member.attr("numbers"), to_graph_number)};
}

struct GraphCall {
  GraphCall(py::handle steps, py::handle members, std::vector<int> bumps, int64_t ops, size_t arity)
      : executable(steps),
        device((*steps.begin()).attr("kernel").cast<const Kernel&>().device),
        members(to_vector(members, to_member)),
        bumps(std::move(bumps)),
        ops(ops),
        arity(arity) {}

  Executable executable;
  c10::Device device;
  std::vector<GraphMember> members;
  std::vector<int> bumps;
  int64_t ops;
  size_t arity;
};

// The Binder of launch/executable.h. It also serves as the frame of the current member.
class ArgumentBinder {
 public:
  ArgumentBinder(const GraphCall& call, PyObject* arguments) : call_(call), arguments_(arguments) {}

  size_t rows(const Task&) const { return 1; }

  template <class Visit>
  void for_each_row(const Task& task, Visit visit) {
    member_ = &call_.members[task.plan];
    geometries_.clear();
    visit(*this);
  }

  void launch(const Step&, const Batch& batch) const {
    for (int index : call_.bumps) bump_version(index < 0 ? results[~index] : tensor(index));
    const py::gil_scoped_release released;
    batch.launch(call_.ops);
  }

  void begin(const Step&) const {}

  C10_ALWAYS_INLINE BoundTensor bind(const Task::Operand& binding, const Kernel::Operand& operand) {
    const BoundTensor found = bind(binding.first, operand, binding.stored);
    TORCH_CHECK(binding.like == Task::kNoView ||
                    (is_dense(found.geometry) && span(found.geometry) == span(geometry(binding.like))),
                "foreach_backend: this graph was rewritten for a tensor with another layout");
    return found;
  }

  Strided geometry(int view) {
    if (view < 0 && geometries_.empty()) derive();
    return known_geometry(view);
  }

  C10_ALWAYS_INLINE BoundTensor bind(int view, const Kernel::Operand& operand, bool stored) {
    if (view < 0) return allocate(geometry(view), operand.dtype);
    const at::Tensor& given = tensor(view);
    const c10::Device device = operand.map == Map::Host ? c10::Device(c10::kCPU) : call_.device;
    TORCH_CHECK(is_ordinary(given) && given.scalar_type() == operand.dtype && given.device() == device,
                "foreach_backend: this graph was rewritten for a dense ", operand.dtype, " tensor on ", device,
                ", but got ", given.toString(), " on ", given.device());
    const Strided own = strided(given);
    const bool canonical = is_canonical(own);
    TORCH_CHECK(fits_storage(given, canonical ? given.numel() : span(own)),
                "foreach_backend: a tensor is larger than its storage");
    TORCH_CHECK(!stored || canonical || has_distinct_elements(own),
                "unsupported operation: more than one element of the written-to tensor refers to a single memory "
                "location");
    return {stored ? given.mutable_data_ptr() : given.const_data_ptr(), own, canonical};
  }

  void addresses(c10::ArrayRef<int> views, const Kernel::Operand& operand, std::vector<Word>& items) {
    for (int view : views) items.push_back(reinterpret_cast<Word>(bind(view, operand, false).data));
  }

  C10_ALWAYS_INLINE Word number(const Task::NumberRef& ref) const {
    const GraphNumber& spec = member_->numbers[ref.op];
    return spec.argument < 0 ? spec.constant : given_number(spec);
  }

  std::vector<at::Tensor> results;

 private:
  C10_ALWAYS_INLINE const at::Tensor& tensor(int index) const {
    PyObject* const object = PyTuple_GET_ITEM(arguments_, index);
    TORCH_CHECK_TYPE(THPVariable_CheckExact(object) || THPVariable_Check(object), "argument ", index, " is no tensor");
    return THPVariable_Unpack(object);
  }

  Word given_number(const GraphNumber& spec) const {
    PyObject* const object = PyTuple_GET_ITEM(arguments_, spec.argument);
    const Number number = to_number(object);
    TORCH_CHECK_TYPE(
        number.type != c10::kComplexDouble && (number.type == c10::kLong || spec.slot.part != Part::Integer),
        "foreach_backend: this graph was rewritten for another type of number");
    if (!number.fits(spec.slot)) spec.judge(spec.slot.position, py::handle(object));
    return number.word(spec.slot.part);
  }

  Strided known_geometry(int view) const { return view < 0 ? geometries_[~view] : strided(tensor(view)); }

  // Gives every op of the member the sizes and strides that PyTorch would.
  void derive() {
    geometries_.reserve(member_->derivations.size());
    for (const Derivation& op : member_->derivations) {
      DimVector sizes;
      if (op.sizes) {
        for (const auto& [view, dim] : *op.sizes) sizes.push_back(view ? known_geometry(*view).sizes.at(dim) : dim);
        geometries_.push_back(op.strides ? Geometry{sizes, DimVector(IntArrayRef(*op.strides))} : contiguous(sizes));
        continue;
      }
      c10::SmallVector<Strided, 4> operands;
      bool canonical = true;
      for (const std::optional<int> view : op.operands) {
        const Strided operand = view ? known_geometry(*view) : Strided();
        canonical = canonical && is_canonical(operand) &&
                    (operand.sizes.empty() || sizes.empty() || same(operand.sizes, sizes));
        TORCH_CHECK(broadcast_into(sizes, operand.sizes), "The sizes of tensors must match or broadcast");
        operands.push_back(operand);
      }
      geometries_.push_back(
          result_geometry(canonical ? StrideRule::Contiguous : op.stride_rule, sizes, operands, op.stride_inputs));
    }
  }

  BoundTensor allocate(Strided geometry, c10::ScalarType dtype) {
    c10::Allocator* const allocator = c10::GetAllocator(call_.device.type());
    const size_t bytes = span(geometry) * c10::elementSize(dtype);
    const at::Tensor& result =
        results.emplace_back(tensor_on(storage_of(bytes, allocator->allocate(bytes), allocator), dtype, geometry));
    return {result.mutable_data_ptr(), strided(result), is_canonical(strided(result))};
  }

  const GraphCall& call_;
  PyObject* const arguments_;
  const GraphMember* member_ = nullptr;
  std::vector<Geometry> geometries_;
};

py::list run_graph_call(const GraphCall& call, const py::tuple& arguments) {
  TORCH_CHECK_TYPE(arguments.size() == call.arity, "this fused call takes ", call.arity, " arguments");
  const c10::DeviceGuard device_guard(call.device);
  ArgumentBinder binder(call, arguments.ptr());
  call.executable.run(binder);
  py::list results(binder.results.size());
  for (size_t at = 0; at < binder.results.size(); ++at) {
    PyList_SET_ITEM(results.ptr(), at, to_python(std::move(binder.results[at])).release().ptr());
  }
  return results;
}

}  // namespace

void bind_graph_call(py::module_& module) {
  py::class_<GraphCall>(module, "GraphCall", py::module_local())
      .def(py::init<py::handle, py::handle, std::vector<int>, int64_t, size_t>())
      .def("__call__", &run_graph_call);
}

}  // namespace fb
