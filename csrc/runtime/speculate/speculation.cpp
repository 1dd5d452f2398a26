#include "speculate/speculation.h"

#include <torch/csrc/Exceptions.h>

#include "core/memory.h"
#include "core/tensors.h"
#include "speculate/totals.h"
#include "trace/results.h"

namespace fb {
namespace {

// A loop that retries after a bare `except` would never end. After this many failures, each line raises.
constexpr int kMostFailures = 16;

// Torch 2.11 has no way to clear it. An explicit instantiation may name a private member.
bool& hidden_flag(c10::StorageImpl& storage);

template <auto kField>
struct StorageFields {
  friend bool& hidden_flag(c10::StorageImpl& storage) { return storage.*kField; }
};
template struct StorageFields<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

int raise_at_each_line(PyObject*, PyFrameObject*, int event, PyObject*) {
  return event == PyTrace_LINE ? PyErr_SetNone(dropped_speculation.ptr()), -1 : 0;
}

}  // namespace

void Speculation::fail(const Reason* why) {
  if (!reason) reason = why, site = events::current_site();
  const py::gil_scoped_acquire gil;
  if (++failures_ == kMostFailures) {
    users_tracer_ = PyThreadState_Get()->c_tracefunc;
    users_tracer_argument_ = borrowed(PyThreadState_Get()->c_traceobj);
    PyEval_SetTrace(raise_at_each_line, nullptr);
  }
  PyErr_SetString(dropped_speculation.ptr(),
                  c10::str("foreach_backend drops this recording, and will run the code again: ", why->text).c_str());
  python_error error;
  error.persist();
  throw std::move(error);
}

void Speculation::fail(const char* op, const Reason* why) {
  fail(keep_reason(c10::str("`", op, "` cannot be recorded: ", why->text), why->remedy));
}

void Speculation::stop_unwinding() {
  if (std::exchange(failures_, 0) >= kMostFailures) PyEval_SetTrace(users_tracer_, users_tracer_argument_.ptr());
}

void Speculation::add(Memory memory) {
  const int at = free_.empty() ? memories.size() : free_.back();
  index_.emplace(memory.storage.unsafeGetStorageImpl(), at);
  if (before_op && memory.origin == Memory::kMade) recent_.push_back(at);
  if (free_.empty()) return memories.push_back(std::move(memory));
  free_.pop_back();
  memories[at] = std::move(memory);
}

// A memory that has survived two calls is likely to be new optimizer state, and is not looked at again.
void Speculation::forget_dead_memories() {
  frozen.clear();
  std::vector<int> survivors;
  for (size_t at = 0; at < recent_.size(); ++at) {
    Memory& memory = memories[recent_[at]];
    if (!memory.storage.unique()) {
      if (at >= older_) survivors.push_back(recent_[at]);
      continue;
    }
    index_.erase(memory.storage.unsafeGetStorageImpl());
    memory = {{}, Memory::kMade};
    free_.push_back(recent_[at]);
  }
  recent_ = std::move(survivors);
  older_ = recent_.size();
}

Speculation::Memory* Speculation::find(const c10::Storage& storage) {
  const auto found = index_.find(storage.unsafeGetStorageImpl());
  return found == index_.end() ? nullptr : &memories[found->second];
}

bool Speculation::is_symbolic(const at::TensorBase& tensor) {
  const Memory* const memory = find(tensor);
  return memory && memory->symbolic;
}

bool Speculation::any_symbolic(c10::ArrayRef<Argument> args) {
  return std::ranges::any_of(args, [&](const Argument& arg) {
    const auto symbolic = [&](const at::Tensor* tensor) { return tensor && is_symbolic(*tensor); };
    return symbolic(arg.tensor) || std::ranges::any_of(arg.list, symbolic);
  });
}

void Speculation::freeze(const Memory& memory) {
  const c10::Storage copy = trace.freeze(memory.storage);
  if (copy && !copy.device().is_cpu())
    frozen[copy.unsafeGetStorageImpl()] = {.storage = copy, .history = memory.history};
}

void Speculation::log_shared_read(const at::Tensor& tensor) {
  shared_reads.push_back({tensor.storage(), byte_range(tensor)});
}

void Speculation::admit(c10::ArrayRef<Argument> args, const at::Tensor* destination) {
  if (before_op) before_op();
  int owner = kNone;
  const auto see = [&](const at::Tensor* tensor) {
    Memory* memory = find(*tensor);
    if (!memory) return log_shared_read(*tensor);
    memory->used = true;
    if (memory->bundle != kNone) fail(reasons::kJoinsRows);
    if (memory->is_open) totals->close(*memory), memory = find(*tensor);
    if (owner != memory->owner && !join_owners(owner, memory->owner)) fail(reasons::kJoinsRows);
  };
  for (const Argument& arg : args) {
    if (arg.tensor) see(arg.tensor);
    std::ranges::for_each(arg.list, see);
  }
  if (owner == kNone) fail(reasons::kMixesList);
  owners.push_back(owner);
  may_repeat.push_back(owner == everyone);
  if (destination) claim(*destination);
}

void Speculation::claim(const at::Tensor& destination) {
  Memory* const memory = find(destination);
  if (!memory || (owners.back() != everyone && (memory->origin == Memory::kKept || memory->owner == everyone)))
    fail(reasons::kWritesShared);
  if (!std::exchange(memory->symbolic, true)) freeze(*memory);
  ++memory->writes, memory->steps = kNone;
  memory->owner = owners.back();
}

bool Speculation::join_owners(int& owner, int other) {
  owner = resolve(owner), other = resolve(other);
  if (owner == kNone || (owner == everyone && other != kNone)) owner = other;
  if (other == kNone || other == everyone || owner == other) return true;
  if (owner < other) std::swap(owner, other);
  if (other > kNone) return false;
  provisional_[kNone - 1 - other] = owner;
  return --unresolved_, true;
}

void Speculation::resolve_owners() {
  if (provisional_.empty()) return;
  for (Memory& memory : memories) memory.owner = resolve(memory.owner);
  for (int& owner : owners) owner = resolve(owner);
  for (Draw& draw : draws) draw.owner = resolve(draw.owner);
}

void Speculation::add_draw(Draw draw, const at::Tensor& values) {
  if (!groups.empty()) fail(reasons::kDrawsAndCommunicates);
  draw.owner = running_row;
  if (running_row == kNone) draw.owner = provisional_.emplace_back(kNone - 1 - provisional_.size()), ++unresolved_;
  hide_memory(values.storage());
  add({.storage = values.storage(),
       .origin = Memory::kMade,
       .owner = draw.owner,
       .symbolic = true,
       .has_value = false,
       .drawn = true});
  draw.memory = index_of(values);
  draws.push_back(std::move(draw));
}

void Speculation::add_collective(const std::string& group) {
  if (!draws.empty()) fail(reasons::kDrawsAndCommunicates);
  if (!std::ranges::count(groups, group)) groups.push_back(group);
  owners.back() == everyone ? void(++collectives_of_everyone) : collectives.push_back({owners.back()});
}

void Speculation::add_result(const at::Tensor& result) {
  const c10::Storage& storage = result.storage();
  release_placeholder(storage);
  // What is everyone's has no column, and may outlive the speculation.
  owners.back() == everyone ? storage.set_data_ptr_noswap(allocate(storage.nbytes(), storage.device()))
                            : hide_memory(storage);
  add({storage, Memory::kMade, owners.back(), /*symbolic=*/true, /*has_value=*/false});
}

void Speculation::require(const at::Tensor& number, Range range) {
  requirements.push_back({index_of(number), number.scalar_type(), range});
}

void Speculation::touch(const at::Tensor& tensor, bool write) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
  if (!is_ordinary(tensor)) fail(reasons::kUsesOddTensor);
  Memory* const memory = find(tensor);
  if (!memory) return write ? fail(reasons::kWritesShared) : log_shared_read(tensor);
  if (memory->symbolic || memory->bundle != kNone) fail(reasons::kReadsToHost);
  memory->used = true;
  if (!write) return;
  ++memory->writes;
  freeze(*memory);
  if (!std::exchange(memory->changed, true) && memory->origin == Memory::kKept)
    memory->other_value = copy_of(memory->storage);
}

void Speculation::add_if_new(const at::Tensor& result, bool is_empty, Word history) {
  if (!is_ordinary(result) || result.use_count() > 1 || !result.storage().unique() || !result.storage().resizable())
    return;
  // Rows are compared by what their new tensors hold, which must not be what happened to lie there.
  if (is_empty && result.is_cpu() && result.storage().nbytes())
    std::memset(result.storage().mutable_data(), 0, result.storage().nbytes());
  add({.storage = result.storage(), .origin = Memory::kMade, .history = history});
}

void Speculation::allow_rebinding(const at::Tensor& tensor) {
  const Memory* const memory = find(tensor);
  if (!memory || memory->origin == Memory::kKept || memory->borrowed) fail(reasons::kWritesShared);
  rebinds_state |= memory->origin == Memory::kRow && memory->node > 0;
}

static std::vector<std::unique_ptr<Trace>>& spare_traces = *new std::vector<std::unique_ptr<Trace>>;

SpareTrace::SpareTrace() {
  if (spare_traces.empty()) spare_traces.push_back(std::make_unique<Trace>(/*is_speculative=*/true));
  trace_ = std::move(spare_traces.back());
  spare_traces.pop_back();
  trace_->layouts.trim();
}

SpareTrace::~SpareTrace() {
  trace_->drop();
  spare_traces.push_back(std::move(trace_));
}

void hide_memory(const c10::Storage& storage, std::optional<std::string> message) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
}

void show_memory(const c10::Storage& hidden, c10::DataPtr data) {
  hidden_flag(*hidden.unsafeGetStorageImpl()) = false;
  hidden.set_data_ptr_noswap(std::move(data));
}

at::Tensor bytes_of(const c10::Storage& storage) {
  return tensor_on(storage, c10::kByte, contiguous({int64_t(storage.nbytes())}));
}

c10::Storage copy_of(const c10::Storage& storage) {
  const BareDispatch bare;
  return bytes_of(storage).clone().storage();
}

}  // namespace fb
