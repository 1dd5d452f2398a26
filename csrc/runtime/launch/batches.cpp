#include "launch/batches.h"

#include "core/planner.h"

namespace fb {

void Copies::describe(IntArrayRef sizes, IntArrayRef to_strides, IntArrayRef from_strides) {
  to_ = geometry_of({sizes, to_strides});
  from_ = geometry_of({sizes, from_strides});
  bool is_block = !has_streams(device_) && is_dense(to_);
  for (size_t dim = 0; dim < sizes.size(); ++dim) is_block &= sizes[dim] == 1 || to_strides[dim] == from_strides[dim];
  block_bytes_ = is_block ? element_count(sizes) * c10::elementSize(dtype_) : 0;
}

void Copies::add(char* to, char* from) {
  if (block_bytes_) return blocks_.push_back({to, from, block_bytes_});
  targets_.push_back(tensor_at(to, dtype_, device_, to_));
  sources_.push_back(tensor_at(from, dtype_, device_, from_));
}

void Copies::run() {
  for (const Block& block : blocks_) std::memcpy(block.to, block.from, block.bytes);
  if (!targets_.empty()) at::_foreach_copy_(targets_, sources_);
}

void run_in_parts(c10::Device device, int64_t count, double work_of_each,
                  c10::function_ref<void(int64_t, int64_t)> run) {
  const Backend& backend = backend_of(device);
  const int64_t each = std::clamp<double>(backend.part_work / work_of_each, 2, std::max<int64_t>(count, 2));
  backend.share_out(divided_up(count, each),
                    [&](int64_t part) { run(part * each, std::min(each, count - part * each)); });
}

int64_t run_in_batches(CallRows rows, Delivery deliver, c10::function_ref<size_t(CallRows)> bytes_for,
                       c10::function_ref<void(CallRows)> run) {
  if (rows.size() == 1) {
    run_alone(*rows[0], deliver);
    return 1;
  }
  if (bytes_for(rows) <= BatchRoom::allowance_for(policy::kProductEighths, rows[0]->call->device)) {
    try {
      run(rows);
      return 1;
    } catch (const Shortage&) {
      warn_of_a_cut_batch();
    }
  }
  const int64_t calls = run_in_batches(rows.first(rows.size() / 2), deliver, bytes_for, run);
  return calls + run_in_batches(rows.subspan(rows.size() / 2), deliver, bytes_for, run);
}

void warn_of_a_cut_batch() {
  if (planner) ask_python([] { planner.attr("warn_of_a_cut_batch")(); });
}

}  // namespace fb
