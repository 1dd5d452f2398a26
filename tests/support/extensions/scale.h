// What the extensions do to a tensor's memory. It is defined in by_pybind11.cpp.
#pragma once

#include <Python.h>

extern "C" __attribute__((visibility("default"))) void scale_in_place(PyObject* tensor);
