#include "record/random_ops.h"

#include "core/planner.h"
#include "core/tensors.h"
#include "record/plain.h"
#include "record/record.h"
#include "trace/results.h"

namespace fb {
namespace {

// From this range on ATen takes 64 bits for each integer, and from this size on it cuts the tensor up.
constexpr double kMostRange = 1 << 28, kMostBytes = INT32_MAX;

thread_local bool is_probing = false;
std::mutex& verdict_mutex = *new std::mutex;
auto& verdicts = *new std::map<std::array<int, 4>, bool>;

bool is_exact(std::optional<RandomOp> random_op, c10::ScalarType dtype, c10::Device device) {
  if (is_probing) return true;
  const std::array<int, 4> key{random_op ? int(*random_op) : -1, int(dtype), int(device.type()), device.index()};
  if (const std::lock_guard lock(verdict_mutex); verdicts.contains(key)) return verdicts[key];
  if (random_op && backend_of(device).is_capturing(device)) return false;
  const auto ask = [&] {
    const py::gil_scoped_acquire gil;
    const py::object kind = random_op ? py::object(py::int_(int(*random_op))) : py::none();
    return planner.attr("random_ops").attr("is_exact")(kind, to_python(dtype), to_python(device)).cast<bool>();
  };
  // A speculation would take the probe's Python for the user's.
  std::optional<py::gil_scoped_release> released;
  if (speculation && PyGILState_Check()) released.emplace();
  const bool exact = speculation ? std::async(std::launch::async, ask).get() : ask();
  released.reset();
  const std::lock_guard lock(verdict_mutex);
  return verdicts[key] = exact;
}

// The generator's class decides which back end can move it on.
std::optional<PhiloxState> reserve_random(const at::Generator& generator, int64_t count, c10::Device device) {
  for (const DeviceType& known : kDeviceTypes) {
    if (!known.backend->reserve_random) continue;
    if (const auto state = known.backend->reserve_random(generator, count, device)) return state;
  }
  return {};
}

bool admits(RandomOp random_op, c10::ScalarType dtype, int64_t count, double a, double b) {
  if (count == 0 || double(count) * c10::elementSize(dtype) >= kMostBytes) return false;
  if (random_op == RandomOp::Bernoulli) return 0 <= a && a <= 1;
  if (random_op != RandomOp::Integers) {
    const double most = dtype == c10::kHalf ? 3e4 : 1e38;
    return std::abs(a) <= most && std::abs(b) <= most && b >= (random_op == RandomOp::Uniform ? a : 0);
  }
  // Every value must fit the dtype, and be exact in a double here.
  const int digits = dtype == c10::kFloat ? 24 : std::min<int>(8 * c10::elementSize(dtype) - (dtype != c10::kByte), 52);
  const double most = std::ldexp(1, digits);
  return a < b && b - a < kMostRange && a >= (dtype == c10::kByte ? 0 : -most) && b <= most;
}

struct RandomCall {
  RandomOp random_op;
  c10::Scalar a, b;
};

std::optional<RandomCall> read_call(const c10::OperatorName& name, c10::ArrayRef<c10::IValue> x) {
  if (name.name == "aten::uniform_") return RandomCall{RandomOp::Uniform, x[1].toDouble(), x[2].toDouble()};
  if (name.name == "aten::normal_") return RandomCall{RandomOp::Normal, x[1].toDouble(), x[2].toDouble()};
  if (name.name == "aten::bernoulli_" && x[1].isDouble()) return RandomCall{RandomOp::Bernoulli, x[1].toDouble(), 0.0};
  if (name.name != "aten::random_" || x.size() < 3 || !x[x.size() - 2].isInt()) return {};
  return RandomCall{RandomOp::Integers, x.size() == 3 ? 0 : x[1].toInt(), x[x.size() - 2].toInt()};
}

// Below this many, copying the generator's state costs more than is saved.
constexpr int64_t kLeastQuickIntegers = 4096;

// Random integers on the CPU: ATen's stream and values, without its cost for each element.
// `target` is a contiguous int32 or int64 tensor, and the range fits 28 bits. ATen divides in 64.
void fill_with_integers(const at::Tensor& target, int64_t low, uint32_t range, at::CPUGeneratorImpl& generator) {
  const std::lock_guard lock(generator.mutex_);
  at::mt19937 engine = generator.engine();
  const auto fill = [&, count = target.numel()](auto* values) {
    if (std::has_single_bit(range)) {
      for (int64_t i = 0; i < count; ++i) values[i] = low + (engine() & (range - 1));
    } else {
      for (int64_t i = 0; i < count; ++i) values[i] = low + engine() % range;
    }
  };
  target.scalar_type() == c10::kInt ? fill(target.mutable_data_ptr<int32_t>())
                                    : fill(target.mutable_data_ptr<int64_t>());
  generator.set_engine(engine);
}

// False if this torch draws in another way.
bool integers_are_atens() {
  static const bool agree = [] {
    const BareDispatch bare;
    at::Generator ours = at::make_generator<at::CPUGeneratorImpl>(7), theirs = ours.clone();
    const at::Tensor got = at::empty({kLeastQuickIntegers}, c10::kLong),
                     want = at::empty({kLeastQuickIntegers}, c10::kLong);
    constexpr int64_t kLow = -5, kRange = (1 << 28) - 1;
    fill_with_integers(got, kLow, kRange, *ours.get<at::CPUGeneratorImpl>());
    return got.equal(want.random_(kLow, kLow + kRange, theirs)) && ours.get_state().equal(theirs.get_state());
  }();
  return agree;
}

bool has_quick_integers(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.numel() >= kLeastQuickIntegers &&
         (tensor.scalar_type() == c10::kInt || tensor.scalar_type() == c10::kLong);
}

at::Generator generator_of(c10::ArrayRef<c10::IValue> arguments, c10::Device device) {
  return arguments.back().isGenerator() ? arguments.back().toGenerator() : at::globalContext().defaultGenerator(device);
}

// Gives nothing for a call that only ATen can make.
std::optional<RandomCall> read_usual_call(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::optional<RandomCall> call = read_call(op.handle.operator_name(), arguments);
  const at::Tensor& target = arguments[0].toTensor();
  const bool is_usual =
      call && target.dim() > 0 && is_canonical(strided(target)) &&
      admits(call->random_op, target.scalar_type(), target.numel(), call->a.toDouble(), call->b.toDouble());
  return is_usual ? call : std::nullopt;
}

bool is_quick(const RandomCall& call, const at::Tensor& target, const at::Generator& generator) {
  return call.random_op == RandomOp::Integers && has_quick_integers(target) &&
         dynamic_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl()) && integers_are_atens();
}

void fill_quickly(const RandomCall& call, const at::Tensor& target, const at::Generator& generator) {
  fill_with_integers(target, call.a.toLong(), call.b.toLong() - call.a.toLong(),
                     *generator.get<at::CPUGeneratorImpl>());
}

bool draw_on_cpu(const Operator& op, const RandomCall& call, const at::Tensor& target, const at::Generator& generator) {
  if (!is_quick(call, target, generator)) return false;
  {
    const TraceLock lock;
    flush_for_access(target, Access::ReadWrite);
    Trace::make_room();
  }
  fill_quickly(call, target, generator);
  bump_version(target);
  events::left_unfused(op.name, reasons::kRandomInOrder, events::current_site(), 1, target.nbytes());
  return true;
}

// ATen checks a draw's numbers in the same way for any size and device.
bool is_accepted(const Operator& op, torch::jit::Stack arguments, c10::ScalarType dtype) {
  thread_local const at::Generator scratch = at::make_generator<at::CPUGeneratorImpl>();
  const BareDispatch bare;
  arguments.front() = at::empty({1}, dtype), arguments.back() = scratch;
  try {
    return op.handle.callBoxed(arguments), true;
  } catch (const c10::Error&) {
    return false;
  }
}

void give_values(const at::Tensor& target, const at::Tensor& values) {
  if (!is_filling_a_new_tensor || !target.storage().unique()) return void(target.copy_(values));
  target.unsafeGetTensorImpl()->set_storage_keep_dtype(values.storage());
  bump_version(target);
}

Operator& operator_for(RandomOp random_op) {
  static std::array<Operator*, 4> known;
  Operator*& op = known[int(random_op)];
  return *(op = op ? op : &operator_named(kRandomOpNames[int(random_op)], ""));
}

// Needs the trace's lock.
const Reason* record_for_kernel(const RandomCall& call, const at::Tensor& like, PhiloxState state, at::Tensor& values) {
  const Argument args[] = {like, call.a, call.b, c10::Scalar(state.seed), c10::Scalar(state.offset)};
  const Reason* reason = nullptr;
  const Signature* const signature = identify(operator_for(call.random_op), args, {}, reason);
  return signature ? record(*signature, args, values) : reason;
}

// In a speculation no generator may move, so the draw itself waits for the commit.
void record_draw(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& target = arguments[0].toTensor();
  ArgType type;
  if (const Reason* reason = type_of(target, c10::GradMode::is_enabled(), type)) speculation->fail(op.name, reason);
  const at::Generator generator = generator_of(arguments, type.device);
  Draw draw{&op, arguments.vec(), speculation->trace.layouts.of(strided(target)), type.dtype, type.device};
  draw.arguments[0] = {};
  if (!generator.defined() || generator.device().type() != type.device.type() || !draw.layout->distinct ||
      !is_accepted(op, draw.arguments, type.dtype)) {
    speculation->fail(op.name, reasons::kRefused);
  }
  const std::optional<RandomCall> call = read_usual_call(op, arguments);
  draw.in_a_kernel =
      call && is_exact({}, c10::kFloat, type.device) && is_exact(call->random_op, type.dtype, type.device) &&
      !backend_of(type.device).is_capturing(type.device) && reserve_random(generator.clone(), 1, type.device);
  at::Tensor values =
      tensor_on(unallocated_storage(draw.layout->span * target.itemsize(), type.device), type.dtype, *draw.layout);
  speculation->add_draw(draw, values);
  if (draw.in_a_kernel) {
    const TraceLock lock;
    if (const Reason* reason = record_for_kernel(*call, at::Tensor(values), {}, values))
      speculation->fail(op.name, reason);
  }
  give_values(target, values);
}

}  // namespace

bool fills_a_new_tensor(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.role != Role::FillsAtRandom) return false;
  c10::Device device = c10::kCPU;
  for (size_t at = 0; at < arguments.size(); ++at) {
    const c10::IValue& value = arguments[at];
    if (value.isTensor() && (at > 0 || !is_ordinary(value.toTensor()))) return false;
    if (value.isTensor() || value.isDevice()) device = value.isTensor() ? value.toTensor().device() : value.toDevice();
  }
  if (speculation) return true;
  if (device.is_cpu() && op.name == std::string_view("randint_like") && has_quick_integers(arguments[0].toTensor()))
    return true;
  if (!device.is_cpu() && !device.has_index()) device.set_index(0);
  return find_device_type(device) && is_exact({}, c10::kFloat, device);
}

bool record_random_op(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  if (speculation) {
    record_draw(op, arguments);
    return true;
  }
  const at::Tensor& target = arguments[0].toTensor();
  ArgType type;
  if (type_of(target, c10::GradMode::is_enabled(), type) || refuses_writes(target) ||
      !fits_storage(target, target.numel())) {
    return false;
  }
  const std::optional<RandomCall> call = read_usual_call(op, arguments);
  if (!call) return false;
  const at::Generator generator = generator_of(arguments, type.device);
  if (!generator.defined() || generator.device().type() != type.device.type()) return false;
  if (!is_exact({}, c10::kFloat, type.device)) return draw_on_cpu(op, *call, target, generator);
  if (!is_exact(call->random_op, type.dtype, type.device)) return false;
  const std::optional<PhiloxState> state = reserve_random(generator, target.numel(), type.device);
  if (!state) return false;
  at::Tensor values;
  const Reason* reason = nullptr;
  {
    const TraceLock lock;
    const at::Tensor like = unallocated_tensor(*Trace::get().layouts.of(strided(target)), type.dtype, type.device);
    reason = record_for_kernel(*call, like, *state, values);
  }
  if (reason) {
    events::left_unfused(op.name, reason, events::current_site(), 1, target.nbytes());
    const NotRecording plain;
    values = draw_by_aten(call->random_op, target, call->a, call->b, *state);
  }
  return give_values(target, values), true;
}

void fill_at_random(const Operator& op, torch::jit::Stack arguments) {
  const at::Tensor& target = arguments[0].toTensor();
  if (has_quick_integers(target)) {
    const std::optional<RandomCall> call = read_usual_call(op, arguments);
    const at::Generator generator = generator_of(arguments, target.device());
    if (call && is_quick(*call, target, generator)) return fill_quickly(*call, target, generator);
  }
  op.handle.callBoxed(arguments);
}

PhiloxState reserve_for_kernel(c10::ArrayRef<c10::IValue> arguments, int64_t count, c10::Device device) {
  return reserve_random(generator_of(arguments, device), count, device).value();
}

void bind_random_ops(py::module_& module) {
  module.def("trust_random_ops", [] { is_probing = true; });
  module.def("forget_random_probes", [] {
    const std::lock_guard lock(verdict_mutex);
    verdicts.clear();
  });
  module.def("admits_random_op", [](int random_op, py::handle dtype, int64_t count, double a, double b) {
    return admits(RandomOp(random_op), to_dtype(dtype), count, a, b);
  });
  module.def("is_capturing",
             [](py::handle device) { return backend_of(to_device(device)).is_capturing(to_device(device)); });
  module.def("reserve_random", [](int64_t count, py::handle given, py::handle generator) {
    const c10::Device device = to_device(given);
    TORCH_CHECK_TYPE(generator.is_none() || THPGenerator_Check(generator.ptr()), "expected a generator");
    const at::Generator own = generator.is_none() ? at::globalContext().defaultGenerator(device)
                                                  : reinterpret_cast<THPGenerator*>(generator.ptr())->cdata;
    const py::gil_scoped_release released;
    const PhiloxState state = reserve_random(own, count, device).value();
    return std::pair(state.seed, state.offset);
  });
  module.def("draw_by_aten",
             [](int random_op, py::handle like, py::handle a, py::handle b, int64_t seed, int64_t offset) {
               return to_python(draw_by_aten(RandomOp(random_op), THPVariable_Unpack(like.ptr()),
                                             to_number(a.ptr()).scalar(), to_number(b.ptr()).scalar(), {seed, offset}));
             });
}

}  // namespace fb
