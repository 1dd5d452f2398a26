// One node of a rewritten graph: independent matrix products, which their batching rule runs.

#include "core/memory.h"
#include "core/python.h"
#include "core/tensors.h"
#include "launch/opaque.h"

namespace fb {
namespace {

class ProductCalls {
 public:
  ProductCalls(const std::string& name, int label)
      : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), "")), label_(label) {}

  // `flat` has all arguments of each call in turn. Gives each one's result.
  py::list run(const py::tuple& flat) const {
    const size_t arity = handle_.schema().arguments().size(), count = flat.size() / arity;
    std::vector<c10::IValue> values;
    for (py::handle value : flat) {
      const bool is_tensor = THPVariable_Check(value.ptr());
      values.push_back(is_tensor ? c10::IValue(THPVariable_Unpack(value.ptr())) : to_number(value.ptr()).scalar());
    }
    std::vector<at::Tensor> results(count);
    {
      const py::gil_scoped_release released;
      multiply(values, arity, results);
    }
    py::list given;
    for (at::Tensor& result : results) given.append(to_python(std::move(result)));
    return given;
  }

 private:
  void multiply(c10::ArrayRef<c10::IValue> values, size_t arity, std::vector<at::Tensor>& results) const {
    std::deque<OpaqueCall> calls;
    std::vector<CallRow> rows;
    std::vector<size_t> positions;  // of each row among the results
    std::vector<Number> numbers;
    numbers.reserve(values.size());
    for (size_t at = 0; at < results.size(); ++at) {
      const c10::ArrayRef<c10::IValue> own = values.slice(at * arity, arity);
      const OpaqueCall* const call = describe(own, calls);
      if (!call) {  // the sizes may be others than were traced
        torch::jit::Stack stack = own.vec();
        handle_.callBoxed(stack);
        results[at] = stack[0].toTensor();
        continue;
      }
      CallRow& row = rows.emplace_back(CallRow{call, numbers.data() + numbers.size(), {}, /*lasting=*/1});
      positions.push_back(at);
      for (int argument : call->floats) numbers.push_back(Number::of_real(own[argument].toDouble()));
      for_each_operand(own, [&](const at::Tensor& tensor, size_t argument) {
        const bool is_written = call->operands[argument].is_written;
        if (is_written) bump_version(results[at] = tensor);
        row.operands.push_back(
            static_cast<char*>(is_written ? tensor.data_ptr() : const_cast<void*>(tensor.const_data_ptr())));
        row.allocations.push_back(tensor.storage().data());
      });
    }
    try {
      run_calls(rows, label_, [&](const CallRow& row, size_t, const c10::Storage& storage, char*) {
        const OpaqueCall::Result& result = row.call->results[0];
        results[positions[&row - rows.data()]] = tensor_on(storage, result.dtype, result.geometry);
      });
    } catch (const Shortage& shortage) {
      std::rethrow_exception(shortage.error);
    }
  }

  const OpaqueCall* describe(c10::ArrayRef<c10::IValue> arguments, std::deque<OpaqueCall>& known) const {
    OpaqueCall::Key key = OpaqueCall::key_of(handle_, arguments);
    bool fits = !key.empty();
    for_each_operand(arguments, [&](const at::Tensor& x, size_t) { fits = fits && fits_storage(x, span(strided(x))); });
    if (!fits) return nullptr;
    constexpr size_t kRecentCalls = 8;
    for (size_t back = 1; back <= std::min(known.size(), kRecentCalls); ++back) {
      if (known[known.size() - back].key == key) return &known[known.size() - back];
    }
    const char* const name = handle_.operator_name().name.c_str() + std::strlen("aten::");
    if (describe_product(known.emplace_back(handle_, name, arguments, std::move(key)))) return &known.back();
    return known.pop_back(), nullptr;
  }

  const c10::OperatorHandle handle_;
  const int label_;
};

}  // namespace

void bind_product_calls(py::module_& module) {
  py::class_<ProductCalls>(module, "ProductCalls", py::module_local())
      .def(py::init<const std::string&, int>())
      .def("__call__", &ProductCalls::run);
}

}  // namespace fb
