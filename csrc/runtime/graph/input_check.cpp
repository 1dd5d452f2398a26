// Checks at each call what the FX pass assumed of a graph's inputs. Dynamo does not guard on overlap.
#include "core/python.h"
#include "core/tensors.h"
#include "launch/executable.h"

namespace fb {
namespace {

// Read from Assumption in passes/emit/admission.py.
struct Assumption {
  int argument;
  c10::ScalarType dtype;
  c10::Device device;
  DimVector sizes, strides;  // negative where they may vary
  int cluster, same_as;
  bool written, may_need_grad;
};

DimVector to_dims(py::handle values) { return DimVector(IntArrayRef(values.cast<std::vector<int64_t>>())); }

Assumption to_assumption(py::handle input) {
  return {to_int(input.attr("argument")), to_dtype(input.attr("dtype")),      to_device(input.attr("device")),
          to_dims(input.attr("sizes")),   to_dims(input.attr("strides")),     to_int(input.attr("cluster")),
          to_int(input.attr("same_as")),  input.attr("written").cast<bool>(), input.attr("may_need_grad").cast<bool>()};
}

C10_ALWAYS_INLINE bool matches(IntArrayRef given, IntArrayRef assumed) {
  if (given.size() != assumed.size()) return false;
  for (size_t dim = 0; dim < given.size(); ++dim) {
    if (given[dim] != assumed[dim] && assumed[dim] >= 0) return false;
  }
  return true;
}

class InputCheck {
 public:
  explicit InputCheck(py::handle assumptions) : assumptions_(to_vector(assumptions, to_assumption)) {}

  // The reason why the rewritten graph must not run, or null.
  const char* operator()(const py::tuple& arguments) {
    bool moved = false;
    ranges_.resize(assumptions_.size());
    for (size_t input = 0; input < assumptions_.size(); ++input) {
      const Assumption& assumed = assumptions_[input];
      const at::Tensor* const tensor = unpack(arguments, assumed.argument);
      if (!tensor || !is_ordinary(*tensor) || tensor->scalar_type() != assumed.dtype ||
          tensor->device() != assumed.device) {
        return stale("an input's type differs from the one that the graph was rewritten for");
      }
      const Strided view = strided(*tensor);
      const int64_t elements = span(view);
      if (!matches(view.sizes, assumed.sizes) || !matches(view.strides, assumed.strides) ||
          !fits_storage(*tensor, elements)) {
        return stale("an input's layout differs from the one that the graph was rewritten for");
      }
      if (has_tangent(*tensor) || (!assumed.may_need_grad && tensor->requires_grad() && c10::GradMode::is_enabled())) {
        return stale("an input needs gradients");
      }
      const Word begin =
          reinterpret_cast<Word>(assumed.written ? tensor->mutable_data_ptr() : tensor->const_data_ptr());
      const Range range{begin, begin + elements * tensor->itemsize()};
      moved |= std::exchange(ranges_[input], range) != range;
      if (assumed.same_as >= 0) {
        const Strided other = strided(*unpack(arguments, assumptions_[assumed.same_as].argument));
        if (range != ranges_[assumed.same_as] || !same(view.sizes, other.sizes) || !same(view.strides, other.strides)) {
          return stale("inputs that were one tensor no longer are");
        }
      }
    }
    if (moved || !apart_) apart_ = clusters_are_apart();
    return apart_ ? nullptr : "inputs overlap in memory";
  }

 private:
  using Range = std::pair<Word, Word>;

  static const at::Tensor* unpack(const py::tuple& arguments, size_t index) {
    PyObject* const object = index < arguments.size() ? PyTuple_GET_ITEM(arguments.ptr(), index) : Py_None;
    return THPVariable_CheckExact(object) || THPVariable_Check(object) ? &THPVariable_Unpack(object) : nullptr;
  }

  const char* stale(const char* reason) {
    apart_ = false;
    return reason;
  }

  bool clusters_are_apart() const {
    std::vector<Extent> extents;
    extents.reserve(ranges_.size());
    for (size_t input = 0; input < ranges_.size(); ++input) {
      const Assumption& assumed = assumptions_[input];
      extents.push_back({ranges_[input].first, ranges_[input].second, assumed.cluster, assumed.written});
    }
    return are_apart(extents);
  }

  std::vector<Assumption> assumptions_;
  // From the last call, and guarded by the GIL.
  std::vector<Range> ranges_;
  bool apart_ = false;
};

}  // namespace

void bind_input_check(py::module_& module) {
  py::class_<InputCheck>(module, "InputCheck", py::module_local())
      .def(py::init<py::handle>())
      .def("__call__", &InputCheck::operator());
}

}  // namespace fb
