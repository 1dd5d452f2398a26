// Results of recorded ops: tensors that get memory only once something will be written there.
#pragma once

#include "trace/trace.h"

namespace fb {

// An unallocated tensor points at shared placeholder pages, so that a stray raw access cannot crash.
c10::Storage placeholder_storage(size_t bytes, c10::Device device);
at::Tensor unallocated_tensor(const Layout& layout, c10::ScalarType dtype, c10::Device device);

// Where placeholders have to be real memory, a result lets go of it. Call these when its op is about to run.
void release_placeholder(const c10::Storage& storage);
void release_placeholders(Trace& trace, c10::ArrayRef<int> ops);

// This storage has no address at all, so nothing may see it until its op has run.
c10::Storage unallocated_storage(size_t bytes, c10::Device device);

// Gives an unallocated storage to a result whose own one the trace has let go of.
void revive(Buffer& buffer);

// Throws Shortage.
void give_memory(Trace& trace, Buffer& buffer);
void take_memory(Trace& trace, Buffer& buffer);

// Moves the memory of `source` into a row of the buffer.
void adopt_storage(Trace& trace, Buffer& buffer, size_t row, const c10::Storage& source);
// Takes the memory of `computed` for the view if it can, and copies otherwise.
void adopt(Trace& trace, int view, size_t row, const at::Tensor& computed);

// Makes every later use of a result that could not be computed an error.
void poison(Trace& trace, Buffer& buffer);

// Makes raw access to the storage an error, until it is shown again.
void hide_memory(const c10::Storage& storage, std::optional<std::string> message = {});
void show_memory(const c10::Storage& hidden, c10::DataPtr data);

at::Tensor bytes_of(const c10::Storage& storage);
c10::Storage copy_of(const c10::Storage& storage);

}  // namespace fb
