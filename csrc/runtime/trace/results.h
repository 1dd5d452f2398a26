// Results of recorded ops: tensors that get memory only once something will be written there.
#pragma once

#include "trace/trace.h"

namespace fb {

// Until then it points at shared placeholder pages, so that a stray raw access cannot crash.
at::Tensor unborn_tensor(const Form& form, c10::ScalarType dtype, c10::Device device);

// For a result that nothing can see until its op has run.
c10::Storage unborn_storage(size_t bytes, c10::Device device);

// Gives a storage again to a result that the trace has shed.
void revive(Buffer& buffer);

// Throws Shortage.
void give_memory(Trace& trace, Buffer& buffer);
void take_memory(Trace& trace, Buffer& buffer);

// Takes the memory of `computed` for the place if it can, and copies otherwise.
void adopt(Trace& trace, int place, size_t row, const at::Tensor& computed);

// Makes every later use of a result that could not be computed an error.
void spoil(Trace& trace, Buffer& buffer);

}  // namespace fb
