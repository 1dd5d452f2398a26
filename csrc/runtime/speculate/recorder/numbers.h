// Lazy numbers: what `item()` gives for a row's tensor in a speculation. Each stands for a 0-dim tensor, and Python's
// arithmetic on it is recorded as ops. Their classes are in foreach_backend/frontends/numbers.py.
#pragma once

#include "speculate/recorder/recorder.h"

namespace fb {

// True for a symbolic tensor of one element. A view of one element of a stack becomes that row's value first.
bool can_read_lazily(const at::Tensor& tensor);

// These two take such a tensor, and must not be called with the trace's lock. A bool becomes a guard, and a uniform
// number is worked out by a dry run, so Python gets a real value for both.
c10::Scalar read_as_scalar(const at::Tensor& element);
bool read_truth(const at::Tensor& element);

// These need the GIL. If the number is finite, it lies between `low` and `high`.
py::object lazy_number(Recorder& recorder, const at::Tensor& scalar, double low, double high);
const at::Tensor* tensor_of_lazy(PyObject* object);  // Gives null for any other object.
bool is_group_number(PyObject* object);

void bind_numbers(py::module_& module);

}  // namespace fb
