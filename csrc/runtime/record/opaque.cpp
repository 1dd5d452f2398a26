#include "record/opaque.h"

#include "core/blocks.h"
#include "core/memory.h"
#include "core/tensors.h"
#include "launch/opaque.h"
#include "record/record.h"
#include "record/sharing.h"
#include "trace/results.h"
#include "trace/speculation.h"

namespace fb {
namespace {

// A program whose sizes keep changing must not fill the memory.
constexpr size_t kMaxKnownCalls = 1 << 12;

bool describe_stack(RecordedCall& call) {
  const OpaqueCall::Operand& first = call.operands[0];
  const int64_t rank = first.geometry.sizes.size() + 1, dim = call.arguments[1].toInt();
  const auto is_alike = [&](const OpaqueCall::Operand& x) {
    return x.dtype == first.dtype && x.device == call.device && x.geometry.sizes == first.geometry.sizes &&
           !x.is_written;
  };
  // With four dimensions or five, ATen may choose a channels-last result.
  if (rank == 1 || dim < -rank || dim >= rank || element_count(first.geometry.sizes) == 0 ||
      (rank > 3 && !(is_canonical(first.geometry) && first.geometry.sizes.back() > 1)) ||
      !std::ranges::all_of(call.operands, is_alike)) {
    return false;
  }
  DimVector sizes = first.geometry.sizes;
  sizes.insert(sizes.begin() + (call.stack_dim = (dim + rank) % rank), call.operands.size());
  return call.add_contiguous_result(sizes), true;
}

// Its last argument names the process group.
bool describe_collective(OpaqueCall& call, Role role) {
  static constexpr std::string_view kReductions[] = {"sum", "avg", "product", "min", "max"};
  if (!call.arguments.back().isString() || c10::isComplexType(call.operands[0].dtype) ||
      (role != Role::AllGathers && role != Role::AllToAlls &&
       !std::ranges::count(kReductions, call.arguments[1].toStringRef()))) {
    return false;
  }
  DimVector sizes = call.operands[0].geometry.sizes;
  if (role != Role::AllReduces && role != Role::AllToAlls) {
    const int64_t ranks = call.arguments.end()[-2].toInt();
    if (sizes.empty()) sizes.push_back(1);
    if (ranks < 1 || (role == Role::ReduceScatters && sizes[0] % ranks)) return false;
    sizes[0] = role == Role::AllGathers ? sizes[0] * ranks : sizes[0] / ranks;
  }
  return call.add_contiguous_result(sizes), true;
}

struct KeptWarnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override { all.push_back(warning); }
  std::vector<c10::Warning> all;
};

// Makes the call on placeholder memory. Meta kernels would be cheaper, but their strides and checks are not always
// those of the device's. False if it does anything but write operands or give new tensors.
bool run_probe(RecordedCall& call, const Number* numbers, bool reads_values) {
  std::vector<at::Tensor> blanks;
  std::vector<char*> addresses;
  for (const OpaqueCall::Operand& x : call.operands) {
    blanks.push_back(unallocated_tensor(*Trace::get().layouts.of(x.geometry), x.dtype, x.device));
    const c10::Storage& storage = blanks.back().storage();
    if (x.is_written || reads_values) storage.set_data_ptr_noswap(allocate(storage.nbytes(), x.device));
    // Every solver accepts the identity, and pivots of 1.
    const bool is_matrix = x.geometry.sizes.size() > 1 && !c10::isIntegralType(x.dtype, true);
    if (reads_values) (is_matrix ? blanks.back().zero_().diagonal(0, -2, -1) : blanks.back()).fill_(1);
    addresses.push_back(static_cast<char*>(storage.mutable_data()));
  }
  const torch::jit::Stack arguments = call.bind(addresses, numbers);
  torch::jit::Stack returned = arguments;
  call.handle.callBoxed(returned);
  bool fits = true;
  size_t next = 0;
  for_each_operand(arguments, [&](const at::Tensor& tensor, size_t) {
    fits &= Layouts::equal(strided(tensor), call.operands[next++].geometry);
  });
  if (call.handle.schema().is_mutable()) {
    return fits && std::ranges::all_of(call.handle.schema().returns(), is_destination) &&
           size_t(std::ranges::count(call.operands, true, &OpaqueCall::Operand::is_written)) == returned.size();
  }
  call.results.clear();
  for_each_operand(returned, [&](const at::Tensor& x, size_t) {
    fits = fits && is_ordinary(x) && x.device() == call.device && x.use_count() == 1 && x.storage().unique() &&
           x.storage().resizable() && has_distinct_elements(strided(x));
    if (!fits) return;
    call.results.push_back({x.scalar_type(), geometry_of(strided(x)), first_byte(x), x.storage().nbytes()});
  });
  const bool is_list = returned.size() == 1 && returned[0].isTensorList();
  return fits && !call.results.empty() && (is_list || call.results.size() == returned.size());
}

// A call that raises or warns must do so at its line. Throws Shortage, which says nothing about the call.
bool probe(RecordedCall& call, const Number* numbers, bool reads_values) {
  const events::Stopwatch probing(/*counts=*/false);
  const BareDispatch bare;
  KeptWarnings first, second;
  const auto run = [&](KeptWarnings& warnings) {
    const c10::WarningUtils::WarningHandlerGuard keeping(&warnings);
    try {
      return run_probe(call, numbers, reads_values);
    } catch (const std::exception& error) {
      const auto* const own = dynamic_cast<const c10::Error*>(&error);
      return own && is_shortage(*own) ? throw Shortage{std::current_exception()} : false;
    }
  };
  const bool fits = run(first);
  if (first.all.empty()) return fits;
  // The plain call cannot give a warning that torch gives only once.
  run(second);
  if (second.all.empty()) std::ranges::for_each(first.all, c10::warn);
  return fits && second.all.empty();
}

class OpaqueRecorder {
 public:
  OpaqueRecorder(Operator& op, c10::ArrayRef<c10::IValue> arguments, const Reason* why_no_kernel)
      : op_(op), arguments_(arguments), why_no_kernel_(why_no_kernel) {
    for_each_operand(arguments, [&](const at::Tensor& tensor, size_t) { tensors_.push_back(&tensor); });
  }

  // With `renamed`, the result becomes that tensor's new memory.
  const Reason* record(Returns& returns, const at::Tensor* renamed = nullptr) {
    if (!speculation && may_raise(op_, arguments_)) return reasons::kMayRaise;
    if (const Reason* reason = check_tensors()) return reason;
    const Signature& signature = opaque_signature_of(op_, device_);
    if (signature.reason) return signature.reason;
    if (!speculation && own_blocks) {
      context_ = own_blocks->predictor.advance(signature.id);
      if (own_blocks->predictor.expects_alone(tensors_[0]->numel())) return reasons::kAlone;
    }
    if (Trace::idle()) trace_.layouts.trim();
    if (!(call_ = find_call())) return why_no_kernel_;
    if (const Reason* reason = check_destinations()) return reason;
    if (renamed && !is_like_the_result(*renamed)) return reasons::kDestinationOfOtherSize;
    for (const at::Tensor* tensor : tensors_) {
      layouts_.push_back(trace_.layouts.of(strided(*tensor)));
      trace_.prepare(*tensor, layouts_.back(), false);
    }
    trace_.prepare_to_append(written_.empty() ? nullptr : written_[0], device_);
    if (speculation) {
      Argument all;
      all.list = tensors_;
      speculation->admit(all, written_);
    }
    append(signature, returns);
    if (!renamed) return nullptr;
    renamed->unsafeGetTensorImpl()->set_storage_keep_dtype(returns[0].toTensor().storage());
    bump_version(*renamed);
    returns[0] = *renamed;
    return nullptr;
  }

 private:
  bool is_like_the_result(const at::Tensor& tensor) const {
    const OpaqueCall::Result& result = call_->results[0];
    return tensor.scalar_type() == result.dtype && tensor.device() == device_ && tensor.storage_offset() == 0 &&
           tensor.storage().nbytes() == result.bytes && Layouts::equal(strided(tensor), result.geometry);
  }

  const Reason* check_tensors() {
    const auto is_on_a_device = [](const at::Tensor* x) { return !x->is_cpu(); };
    const auto elsewhere = std::ranges::find_if(tensors_, is_on_a_device);
    if (elsewhere != tensors_.end()) device_ = (*elsewhere)->device();
    const bool grad_mode = c10::GradMode::is_enabled();
    for (const at::Tensor* tensor : tensors_) {
      ArgType type;
      if (const Reason* reason = type_of(*tensor, grad_mode, type)) return reason;
      if (type.device != device_ && !(type.kind == Kind::Scalar && tensor->is_cpu())) return reasons::kMovesData;
      if (const Reason* reason = check_storage(*tensor, span(strided(*tensor)))) return reason;
    }
    const auto names_another = [&](const c10::IValue& x) { return x.isDevice() && x.toDevice() != device_; };
    if (tensors_.empty() || std::ranges::any_of(arguments_, names_another)) return why_no_kernel_;
    // Autocast would reach the calls that it makes.
    const bool is_off = c10::impl::tls_is_dispatch_key_excluded(device_type_of(device_).autocast);
    return is_off || !can_probe() ? nullptr : reasons::kAutocast;
  }

  std::shared_ptr<const RecordedCall> find_call() const {
    struct Known {
      std::shared_ptr<const RecordedCall> call;
      bool may_wait;
    };
    static auto& known = *new ska::flat_hash_map<Word, Known>;
    size_t written_bytes = 0;  // the probe needs real memory for those
    const auto count = [&](const at::Tensor& tensor, size_t at) {
      if (is_destination(op_.handle.schema().arguments()[at])) written_bytes += tensor.nbytes();
    };
    if (op_.handle.schema().is_mutable()) for_each_operand(arguments_, count);
    if (written_bytes > allowance_for(policy::kWaveEighths) && op_.role != Role::Multiplies && can_probe())
      return nullptr;
    OpaqueCall::Key key = OpaqueCall::key_of(op_.handle, arguments_);
    if (key.empty()) return nullptr;
    const Word hash = hash_of(key);
    if (const auto found = known.find(hash); found != known.end() && found->second.call->key == key)
      return found->second.may_wait ? found->second.call : nullptr;
    auto call = std::make_shared<RecordedCall>(op_.handle, op_.name, arguments_, std::move(key));
    call->reason = op_.role == Role::Stacks                  ? reasons::kUnsupportedStack
                   : why_no_kernel_ == reasons::kNoFusedForm ? reasons::kOpaque
                                                             : why_no_kernel_;
    bool may_wait = describe(*call);
    if (!may_wait && backend_of(device_).is_capturing(device_)) return nullptr;
    try {
      may_wait = may_wait || (can_probe() && probe(*call, floats_of(*call).data(), may_raise(op_, arguments_)));
    } catch (const Shortage&) {
      return nullptr;
    }
    if (may_wait && (is_solver(op_.role) || op_.role == Role::Sorts)) add_solver_rule(*call, op_.role == Role::Sorts);
    if (known.size() > kMaxKnownCalls) known.clear();
    known[hash] = {call, may_wait};
    return may_wait ? call : nullptr;
  }

  bool can_probe() const { return op_.role != Role::StepsLists && !is_collective(op_.role); }

  // For the ops whose results are known without a probe.
  bool describe(RecordedCall& call) const {
    if (op_.role == Role::Multiplies) return describe_product(call);
    if (op_.role == Role::Stacks) return describe_stack(call);
    if (op_.role == Role::StepsLists) return describe_list_step(call);
    return is_collective(op_.role) && describe_collective(call, op_.role);
  }

  c10::SmallVector<Number, 2> floats_of(const OpaqueCall& call) const {
    c10::SmallVector<Number, 2> numbers;
    for (int at : call.floats) numbers.push_back(Number::of_real(arguments_[at].toDouble()));
    return numbers;
  }

  // The call is made on addresses, so PyTorch will not see which of its tensors overlap.
  const Reason* check_destinations() {
    for (size_t at = 0; at < tensors_.size(); ++at) {
      if (!call_->operands[at].is_written) continue;
      const at::Tensor& own = *written_.emplace_back(tensors_[at]);
      if (own.device() != device_) return reasons::kMovesData;
      if (!has_distinct_elements(strided(own))) return reasons::kOverlapsItself;
      if (refuses_writes(own)) return reasons::kInferenceTensor;
      for (size_t other = 0; other < tensors_.size(); ++other) {
        const at::Tensor& x = *tensors_[other];
        const bool is_its_addend = op_.role == Role::Multiplies && other == 0 && tensors_.size() == 4 && x.is_same(own);
        if (is_its_addend) continue;
        if (other != at && same_storage(x.storage(), own.storage()) && byte_range(x).overlaps(byte_range(own)))
          return reasons::kOverlapsOperand;
      }
    }
    return nullptr;
  }

  void append(const Signature& signature, Returns& returns) {
    c10::SmallVector<int, 16> reads, writes;
    for (size_t at = 0; at < tensors_.size(); ++at) {
      reads.push_back(trace_.view_of(*tensors_[at], layouts_[at]));
      if (!call_->operands[at].is_written) continue;
      writes.push_back(reads.back());
      if (op_.role == Role::StepsLists) continue;
      bump_version(*tensors_[at]);
      returns.emplace_back(*tensors_[at]);
    }
    for (const OpaqueCall::Result& own : call_->results) {
      at::Tensor result = tensor_on(placeholder_storage(own.bytes, device_), own.dtype, own.geometry,
                                    own.begin / c10::elementSize(own.dtype));
      if (speculation) speculation->add_result(result);
      writes.push_back(trace_.view_of(result, trace_.layouts.of(own.geometry), /*unallocated=*/true));
      returns.emplace_back(std::move(result));
    }
    const Op op{.signature = &signature,
                .operands = {trace_.add_list(reads), trace_.add_list(writes), int(trace_.numbers.size()),
                             int(trace_.calls.size())},
                .output = writes[0],
                .site = events::current_site(),
                .context = context_,
                .has_many_operands = !speculation && reads.size() >= policy::kMaxOverlappingViews};
    std::ranges::copy(floats_of(*call_), std::back_inserter(trace_.numbers));
    trace_.calls.push_back(std::move(call_));
    trace_.append(op);
    if (returns.empty() || op_.handle.schema().returns()[0].type()->kind() != c10::TypeKind::ListType) return;
    c10::List<at::Tensor> list;
    for (c10::IValue& item : returns) list.push_back(std::move(item).toTensor());
    returns = {std::move(list)};
  }

  Trace& trace_ = Trace::get();
  Operator& op_;
  const c10::ArrayRef<c10::IValue> arguments_;
  const Reason* const why_no_kernel_;
  c10::SmallVector<const at::Tensor*, 16> tensors_, written_;
  c10::SmallVector<const Layout*, 16> layouts_;
  c10::Device device_ = c10::kCPU;
  std::shared_ptr<const RecordedCall> call_;
  Predictor::Context context_ = 0;
};

// True if no code can tell that the tensor's memory is replaced: it is new, and no other tensor lies on it.
bool can_be_renamed(const at::Tensor& tensor) {
  ArgType type;
  if (type_of(tensor, c10::GradMode::is_enabled(), type) || refuses_writes(tensor) || tensor.is_view()) return false;
  const c10::Storage& storage = tensor.storage();
  if (has_python_object(storage) || check_storage(tensor, 1)) return false;
  if (speculation) return speculation->is_private(storage);
  const Trace& trace = Trace::get();
  const int buffer = trace.find_buffer(storage);
  const auto is_it = [&](const auto& fresh) { return fresh._unsafe_get_target() == storage.unsafeGetStorageImpl(); };
  const bool is_new = (buffer != kNone && trace.buffers[buffer].unallocated) ||
                      (own_blocks && std::ranges::any_of(own_blocks->fresh, is_it));
  return is_new && storage.use_count() == 1u + (buffer != kNone) &&
         (buffer == kNone || trace.buffers[buffer].column == kNone);
}

// A product that overwrites a whole buffer is a new value. As one it can lie in a batch, and needs no memory until
// then.
bool record_as_a_new_value(Operator& op, c10::ArrayRef<c10::IValue> arguments, const Reason* why_no_kernel,
                           Returns& returns) {
  const c10::OperatorName& name = op.handle.operator_name();
  const bool is_in_place = name.name.ends_with('_');
  if (!is_in_place && name.overload_name != "out") return false;
  const at::Tensor& written = (is_in_place ? arguments.front() : arguments.back()).toTensor();
  const c10::ArrayRef<c10::IValue> inputs = arguments.slice(0, arguments.size() - !is_in_place);
  const c10::ArrayRef<c10::IValue> factors = inputs.slice(inputs.size() > 2, 2);
  if (written.is_same(factors[0].toTensor()) || written.is_same(factors[1].toTensor()) || !can_be_renamed(written))
    return false;
  if (!op.functional) op.functional = &operator_named(name.name.substr(0, name.name.size() - is_in_place).c_str(), "");
  return !OpaqueRecorder(*op.functional, inputs, why_no_kernel).record(returns, &written);
}

}  // namespace

bool may_raise(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.role != Role::Solves) return op.role == Role::SolvesOrRaises;
  const std::optional<int> checks = op.handle.schema().argumentIndexWithName("check_errors");
  return checks && arguments[*checks].toBool();
}

const Reason* record_opaque(Operator& op, c10::ArrayRef<c10::IValue> arguments, const Reason* why_no_kernel,
                            Returns& returns) {
  const events::Stopwatch recording;
  if (op.role == Role::Multiplies && record_as_a_new_value(op, arguments, why_no_kernel, returns)) return nullptr;
  return OpaqueRecorder(op, arguments, why_no_kernel).record(returns);
}

}  // namespace fb
