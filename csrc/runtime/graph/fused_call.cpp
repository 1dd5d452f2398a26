// One node of a rewritten graph: gathers its members' operands from the arguments, and launches.
#include <c10/core/DeviceGuard.h>

#include "core/python.h"
#include "core/tensors.h"
#include "launch/batch.h"

namespace fb {
namespace {

// Mirrors passes/fused_call.py, which explains the fields.
enum class Source { Argument, Result, Unwanted, Arguments };

struct OperandSpec {
  Source source;
  std::vector<int> indices;
  int index;
  bool stored;
};

struct StepSpec {
  Shape shape;
  Layout layout;
  std::vector<std::optional<int>> operands;
  std::vector<LayoutInput> layout_inputs;
};

struct NumberSpec {
  int index, argument;
  Slot slot;
  py::object judge;
};

struct MemberSpec {
  std::vector<OperandSpec> operands;
  std::vector<StepSpec> steps;
  c10::SmallVector<Word, 8> constants;
  std::vector<NumberSpec> numbers;
};

MemberSpec to_member(py::handle member) {
  MemberSpec spec;
  spec.operands = to_vector(member.attr("operands"), [](py::handle operand) {
    const auto indices = to_vector(operand.attr("indices"), to_int);
    const int first = indices.empty() ? 0 : indices[0];
    return OperandSpec{Source(to_int(operand.attr("source"))), indices, first, operand.attr("stored").cast<bool>()};
  });
  spec.steps = to_vector(member.attr("steps"), [](py::handle step) {
    return StepSpec{Shape(to_int(step.attr("shape"))), Layout(to_int(step.attr("layout"))),
                    step.attr("operands").cast<std::vector<std::optional<int>>>(),
                    to_vector(step.attr("layout_inputs"), to_layout_input)};
  });
  for (py::handle number : member.attr("numbers")) {
    const Slot slot = to_slot(number.attr("slot"));
    if (const py::object argument = number.attr("argument"); !argument.is_none()) {
      spec.numbers.push_back({int(spec.constants.size()), to_int(argument), slot, number.attr("judge")});
    }
    spec.constants.push_back(to_number(number.attr("constant").ptr()).word(slot.part));
  }
  return spec;
}

class FusedCall {
 public:
  FusedCall(std::shared_ptr<Kernel> kernel, py::handle members, std::vector<int> bumps, int64_t ops, size_t arity)
      : kernel_(std::move(kernel)),
        members_(to_vector(members, to_member)),
        bumps_(std::move(bumps)),
        ops_(ops),
        arity_(arity) {}

  py::list operator()(const py::tuple& arguments) const {
    TORCH_CHECK_TYPE(arguments.size() == arity_, "this fused call takes ", arity_, " arguments");
    const c10::DeviceGuard device_guard(kernel_->device);
    Run run{*this, arguments.ptr(), Batch(*kernel_, members_.size())};
    for (const MemberSpec& member : members_) run.add(member);
    for (int index : bumps_) bump_version(run.tensor(index));
    {
      const py::gil_scoped_release released;
      run.batch.launch(ops_);
    }
    py::list results(run.results.size());
    for (size_t i = 0; i < run.results.size(); ++i) {
      PyObject* const result = THPVariable_Wrap(std::move(run.results[i]));
      if (!result) throw py::error_already_set();
      PyList_SET_ITEM(results.ptr(), i, result);
    }
    return results;
  }

 private:
  struct Run {
    const FusedCall& call;
    PyObject* arguments;
    Batch batch;
    std::vector<at::Tensor> results;
    c10::SmallVector<View, 16> views;
    c10::SmallVector<Word, 16> numbers;
    std::vector<Geometry> geometries;

    C10_ALWAYS_INLINE const at::Tensor& tensor(int index) const {
      PyObject* const object = PyTuple_GET_ITEM(arguments, index);
      TORCH_CHECK_TYPE(THPVariable_CheckExact(object) || THPVariable_Check(object), "argument ", index,
                       " is no tensor");
      return THPVariable_Unpack(object);
    }

    C10_ALWAYS_INLINE View view(int index, const Kernel::Operand& operand, bool stored) const {
      const at::Tensor& given = tensor(index);
      const c10::Device device = operand.role == Role::Host ? c10::Device(c10::kCPU) : call.kernel_->device;
      TORCH_CHECK(is_ordinary(given) && given.scalar_type() == operand.dtype && given.device() == device,
                  "foreach_backend: this graph was rewritten for a dense ", operand.dtype, " tensor on ", device,
                  ", but got ", given.toString(), " on ", given.device());
      const Strided geometry = strided(given);
      const bool canonical = is_canonical(geometry);
      TORCH_CHECK(fits_storage(given, canonical ? given.numel() : span(geometry)),
                  "foreach_backend: a tensor is larger than its storage");
      TORCH_CHECK(!stored || canonical || has_distinct_elements(geometry),
                  "unsupported operation: more than one element of the written-to tensor refers to a single memory "
                  "location");
      return {stored ? given.mutable_data_ptr() : given.const_data_ptr(), geometry, canonical};
    }

    void add(const MemberSpec& member) {
      std::vector<std::vector<Word>> lists;
      views.clear();
      geometries.clear();
      for (const OperandSpec& spec : member.operands) {
        const Kernel::Operand& operand = call.kernel_->operands[views.size()];
        View& added = views.emplace_back();
        if (spec.source == Source::Argument) {
          added = view(spec.index, operand, spec.stored);
        } else if (spec.source == Source::Arguments) {
          auto& items = lists.emplace_back();
          for (int index : spec.indices) items.push_back(reinterpret_cast<Word>(view(index, operand, false).data));
          added.items = items;
        } else if (spec.source == Source::Result) {
          if (geometries.empty()) follow(member.steps);
          const at::Tensor& result = allocate(geometries[spec.index], operand.dtype);
          added = {result.mutable_data_ptr(), strided(result), is_canonical(strided(result))};
        } else {
          added.unwanted = true;
        }
      }
      if (member.numbers.empty()) return batch.add(views, member.constants);
      numbers.assign(member.constants.begin(), member.constants.end());
      for (const NumberSpec& spec : member.numbers) {
        PyObject* const object = PyTuple_GET_ITEM(arguments, spec.argument);
        const Number number = to_number(object);
        TORCH_CHECK_TYPE(
            number.type != c10::kComplexDouble && (number.type == c10::kLong || spec.slot.part != Part::Integer),
            "foreach_backend: this graph was rewritten for another type of number");
        if (!number.fits(spec.slot)) spec.judge(spec.slot.position, py::handle(object));
        numbers[spec.index] = number.word(spec.slot.part);
      }
      batch.add(views, numbers);
    }

    // Gives every op of the member the sizes and strides that PyTorch would.
    void follow(const std::vector<StepSpec>& steps) {
      geometries.reserve(steps.size());
      for (const StepSpec& step : steps) {
        DimVector sizes;
        c10::SmallVector<Strided, 4> operands;
        bool canonical = true;
        if (step.shape == Shape::Stack) sizes.push_back(step.operands.size());
        for (size_t at = 0; step.shape == Shape::Broadcast && at < step.operands.size(); ++at) {
          const std::optional<int> index = step.operands[at];
          const Strided operand = !index ? Strided() : *index < 0 ? geometries[~*index] : strided(tensor(*index));
          canonical = canonical && is_canonical(operand) &&
                      (operand.sizes.empty() || sizes.empty() || same(operand.sizes, sizes));
          TORCH_CHECK(broadcast_into(sizes, operand.sizes), "The sizes of tensors must match or broadcast");
          operands.push_back(operand);
        }
        geometries.push_back(
            result_geometry(canonical ? Layout::Contiguous : step.layout, sizes, operands, step.layout_inputs));
      }
    }

    const at::Tensor& allocate(const Geometry& geometry, c10::ScalarType dtype) {
      c10::Allocator* const allocator = c10::GetAllocator(call.kernel_->device.type());
      const size_t bytes = span(geometry) * c10::elementSize(dtype);
      return results.emplace_back(tensor_on(storage_of(bytes, allocator->allocate(bytes), allocator), dtype, geometry));
    }
  };

  std::shared_ptr<Kernel> kernel_;
  std::vector<MemberSpec> members_;
  std::vector<int> bumps_;
  int64_t ops_;
  size_t arity_;
};

}  // namespace

void bind_fused_call(py::module_& module) {
  py::class_<FusedCall>(module, "FusedCall", py::module_local())
      .def(py::init<std::shared_ptr<Kernel>, py::handle, std::vector<int>, int64_t, size_t>())
      .def("__call__", &FusedCall::operator());
}

}  // namespace fb
