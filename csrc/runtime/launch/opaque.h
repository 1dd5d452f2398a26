// Opaque ops: ATen calls that have no kernel of ours, and run between launches.
#pragma once

#include "core/events.h"
#include "core/geometry.h"
#include "core/precision.h"

namespace fb {

struct CallRow;

// Takes a row's new tensor, which lies in `storage` from `base` on. Other rows' may lie there too, unless the row
// `needs_storage`.
using Delivery = c10::function_ref<void(const CallRow& row, size_t result, const c10::Storage& storage, char* base)>;

// Runs rows with one `batch_key` and equal numbers in few launches. Returns how many.
using BatchingRule = int64_t (*)(std::span<const CallRow* const> rows, Delivery deliver);

// A call, but for where its tensors lie and for the floats that cannot matter to its results' layouts.
struct OpaqueCall {
  using Key = c10::SmallVector<Word, 48>;

  struct Operand {
    int argument;
    c10::ScalarType dtype;
    c10::Device device;
    Geometry geometry;
    bool is_written;
  };
  struct Result {
    c10::ScalarType dtype;
    Geometry geometry;
    int64_t begin = 0;  // in bytes
    size_t bytes;       // of its storage
  };

  // Equal only for calls that one OpaqueCall stands for. Empty if an argument is of a type that cannot be kept.
  static Key key_of(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments);

  // Leaves the results to be found out. The name must outlive the process's reports.
  OpaqueCall(const c10::OperatorHandle& handle, const char* name, c10::ArrayRef<c10::IValue> arguments, Key key);

  // The arguments for tensors at these addresses, which they do not own.
  torch::jit::Stack bind(c10::ArrayRef<char*> addresses, const Number* numbers) const;
  void add_contiguous_result(IntArrayRef sizes);  // of the first operand's dtype
  // Why it runs row by row under torch's present settings, if it does.
  const Reason* why_alone() const { return !rule ? reason : obstacle ? obstacle(*this) : nullptr; }

  c10::OperatorHandle handle;
  const char* name;
  Key key;
  Precision precision = current_precision();
  c10::Device device = c10::kCPU;
  std::vector<c10::IValue> arguments;  // with None for a tensor or a float, and an empty list for a list of tensors
  std::vector<Operand> operands;       // in the order of the arguments
  std::vector<int> floats;             // the arguments that each row has numbers for
  std::vector<Result> results;         // the new tensors; none if it writes operands
  size_t workspace = 0;                // what ATen allocates while it runs for one row, where that is known
  BatchingRule rule = nullptr;
  const Reason* (*obstacle)(const OpaqueCall&) = nullptr;  // to the rule, in a setting that may change between runs
  Key batch_key = key;                                     // equal for the calls that the rule can take together
  const Reason* reason = reasons::kOpaque;                 // why it runs row by row, if it has no rule
};

struct CallRow {
  const OpaqueCall* call;
  const Number* numbers;
  c10::SmallVector<char*, 4> operands;  // the address of each one's first element
  uint32_t lasting = 0;                 // a bit for each result that outlives the other rows'
  events::Site site;
  c10::SmallVector<const void*, 4>
      allocations;  // for each operand, where the storage or the slab that it lies in begins
  Word unit = 0;    // only rows of one unit share a batch

  bool needs_storage(size_t result) const { return lasting >> std::min<size_t>(result, 31) & 1; }
};

inline bool is_destination(const c10::Argument& x) { return x.alias_info() && x.alias_info()->isWrite(); }

// The tensors among some values that are operands, which numbers in the form of tensors are not.
template <class Visit>
void for_each_operand(c10::ArrayRef<c10::IValue> values, Visit visit) {
  const auto see = [&](const c10::IValue& value, size_t at) {
    if (value.isTensor() && value.toTensor().defined() && !value.unsafeToTensorImpl()->is_wrapped_number())
      visit(value.toTensor(), at);
  };
  for (size_t at = 0; at < values.size(); ++at) {
    see(values[at], at);
    if (!values[at].isList()) continue;
    for (const c10::IValue& item : values[at].toListRef()) see(item, at);
  }
}

at::Tensor tensor_at(char* address, c10::ScalarType dtype, c10::Device device, Strided view);

// These two throw Shortage. The rows must be independent, and reports know their launches by `label`.
void run_alone(const CallRow& row, Delivery deliver);
void run_calls(std::span<const CallRow> rows, int label, Delivery deliver);

// For `mm`, `bmm`, `addmm` and `baddbmm`. Gives the call its result and, if it is small, its rule. False, with the call
// as it was, unless it is a product of floats that PyTorch surely accepts.
bool describe_product(OpaqueCall& call);

// For a factorisation, a solve or a sort whose results are known. Gives it its rule, if it is small.
void add_solver_rule(OpaqueCall& call, bool sorts);

// For a fused optimizer step with at most one tensor in each list. Gives it its rule, if PyTorch surely accepts it.
bool describe_list_step(OpaqueCall& call);

}  // namespace fb
