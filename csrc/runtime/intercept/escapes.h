// Some of torch's Python functions reach memory without the dispatcher. While a block is open, each of them
// first runs the work that it would miss.
#pragma once

#include <Python.h>

#include "shared.h"

namespace fb {

void add_escape(PyObject* function, Escape kind);

// The same for the table of functions behind `__dlpack_c_exchange_api__`. Its hooks stay for good.
void add_dlpack_escapes(void* table);

// These need the GIL.
void arm_escapes();
void disarm_escapes();

}  // namespace fb
