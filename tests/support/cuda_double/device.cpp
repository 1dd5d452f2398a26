// Gives torch a `cuda:0` whose tensors have the CUDA device type and lie in the driver double's memory. ATen's ops run
// as their CPU kernels on that memory. It knows nothing of CUDA's rounding, of work that overlaps, or of speed.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "device_draws.h"
#include "settings.h"

namespace {

using c10::DispatchKey;
using Values = c10::ArrayRef<c10::IValue>;

const c10::Device kDevice(c10::kCUDA, 0);
const c10::DispatchKeySet kOnDevice(DispatchKey::CUDA), kOnHost(DispatchKey::CPU);
Settings* settings;
c10::Allocator* allocator;
bool (*spans_segments)(const void* begin, size_t bytes);

void wait() {
  TORCH_CHECK(!settings->capturing, "the host cannot wait for a stream that is being captured");
  ++settings->waits;
}

// A stream is a number, which is also its handle.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  static inline thread_local c10::StreamId current = 0;
  static c10::Stream numbered(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return numbered(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return numbered(0); }
  c10::Stream getNewStream(c10::Device, int) const override {
    static std::atomic<c10::StreamId> last;
    return numbered(++last);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return numbered(std::exchange(current, stream.id()));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return reinterpret_cast<void*>(stream.id()); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeStream(const c10::Stream&) const override { wait(); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait(); }
};

const at::Generator& default_generator() {
  static const auto& generator = *new at::Generator(at::make_generator<CountingGenerator>(kDevice, &settings->reseeds));
  return generator;
}

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    TORCH_CHECK(!settings->capturing, "no generator can be made while a stream is being captured");
    return at::make_generator<CountingGenerator>(kDevice);
  }
};

at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj()), tensor._set_neg(model.is_neg());
  return tensor;
}

c10::DataPtr copy_to_device(const c10::Storage& storage) {
  c10::DataPtr data = allocator->allocate(storage.nbytes());
  std::memcpy(data.get(), storage.data(), storage.nbytes());
  return data;
}

// CPU tensors on the memory of a call's CUDA tensors.
class HostViews {
 public:
  c10::IValue to_host(const c10::IValue& value) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    return each_tensor(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_cuda()) return others.emplace_back(tensor);
      const c10::Storage& own = tensor.storage();
      // ATen copies with `cudaMemcpyAsync` where it can, which takes one allocation at a time.
      TORCH_CHECK(!spans_segments(own.data(), own.nbytes()), "a tensor spans several of the allocator's segments");
      const auto known = std::ranges::find_if(pairs_, [&](const auto& pair) { return pair.first.is_alias_of(tensor); });
      c10::Storage storage =
          known != pairs_.end() ? known->second.storage()
                                : c10::Storage({}, own.nbytes(), c10::DataPtr(const_cast<void*>(own.data()), c10::kCPU),
                                               c10::GetAllocator(c10::kCPU), true);
      return pairs_.emplace_back(tensor, tensor_like(tensor, std::move(storage), kOnHost)).second;
    });
  }

  // A kernel may have resized what it was given as `out=`.
  void follow_resizing() const {
    for (const auto& [tensor, view] : pairs_) {
      if (view.storage().data() != tensor.storage().data()) {
        tensor.storage().set_data_ptr_noswap(copy_to_device(view.storage()));
        tensor.storage().set_nbytes(view.storage().nbytes());
      }
      if (view.sizes() != tensor.sizes())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
    }
  }

  c10::IValue to_device(const c10::IValue& value) const {
    return each_tensor(value, [&](const at::Tensor& result) {
      for (const auto& [tensor, view] : pairs_) {
        if (view.is_same(result)) return tensor;
      }
      if (std::ranges::any_of(others, [&](const at::Tensor& other) { return other.is_same(result); })) return result;
      return tensor_like(result,
                         c10::Storage({}, result.storage().nbytes(), copy_to_device(result.storage()), allocator, true),
                         kOnDevice);
    });
  }

  std::vector<at::Tensor> others;  // that were on the CPU already

 private:
  template <class Convert>
  static c10::IValue each_tensor(const c10::IValue& value, const Convert& convert) {
    if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(each_tensor(item, convert));
    return list;
  }

  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
};

// As on a card, a copy from ordinary host memory waits too.
bool waits(const c10::OperatorHandle& op, Values x) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::copy_") return x[0].toTensor().device() != x[1].toTensor().device() && !x[2].toBool();
  if (name == "aten::index") {
    return std::ranges::any_of(x[1].toListRef(), [](const c10::IValue& index) {
      return index.isTensor() && index.toTensor().defined() && index.toTensor().itemsize() == 1;
    });
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// The calls that would reach cuBLAS, a line for each: the op, the thread, and the size of its first factor.
struct BlasLog {
  // Gives false for any other call.
  bool add(const std::string& name, Values x) {
    static const std::set<std::string> kCalls = {"aten::dot", "aten::vdot",  "aten::mm",     "aten::addmm",
                                                 "aten::bmm", "aten::addmv", "aten::baddbmm"};
    if (!kCalls.contains(name)) return false;
    const std::lock_guard lock(mutex);
    lines += c10::str(name, ";", gettid(), ";", x[name.find("add") != std::string::npos].toTensor().sizes(), "\n");
    return true;
  }

  std::mutex mutex;
  std::string lines;
} blas_log;

// Those kernels never look at the device, or only call other ops.
bool suits_any_device(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::resize_" || name == "aten::set_") return true;
  if (!op.schema().is_mutable() && op.schema().hasAnyAliasInfo()) return true;
  return name != "aten::copy_" && !op.hasKernelForDispatchKey(DispatchKey::CPU);
}

at::Tensor allocate(Values x, bool has_strides) {
  const c10::IValue& type = x[1 + has_strides];
  const c10::ScalarType dtype = type.isNone() ? c10::get_default_dtype_as_scalartype() : type.toScalarType();
  if (has_strides)
    return at::detail::empty_strided_generic(x[0].toDimVector(), x[1].toDimVector(), allocator, kOnDevice, dtype);
  return at::detail::empty_generic(x[0].toDimVector(), allocator, kOnDevice, dtype,
                                   x[5].toOptional<c10::MemoryFormat>());
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::impl::ForceDispatchKeyGuard bare(
      c10::DispatchKeySet(DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const std::optional<int> at = op.schema().argumentIndexWithName("generator");
  if (at) {
    const at::Generator given = stack[*at].isNone() ? default_generator() : stack[*at].toGenerator();
    auto* const generator = dynamic_cast<CountingGenerator*>(given.unsafeGetGeneratorImpl());
    TORCH_CHECK(generator, "expected a 'cuda' generator");
    if (draw_on_grid(op.operator_name().name, stack, *generator)) return stack.resize(1);
    stack[*at] = cpu_generator_for(*generator);
  }
  op.redispatchBoxed(kOnHost, &stack);
}

void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.operator_name().name;
  const bool makes = name == "aten::empty" || name == "aten::empty_strided";
  if (!makes && suits_any_device(op)) return op.redispatchBoxed(kOnHost, stack);
  torch::jit::Stack own = torch::jit::pop(*stack, op.schema().arguments().size());
  if (makes) return stack->push_back(allocate(own, name == "aten::empty_strided"));
  if (waits(op, own)) wait();
  if (blas_log.add(name, own) && settings->dry && name.ends_with("mm")) {
    if (op.schema().is_mutable()) return stack->push_back(own.back());
    const size_t first = name.find("add") != std::string::npos;
    c10::DimVector sizes(own[first].toTensor().sizes());
    sizes.back() = own[first + 1].toTensor().size(-1);
    return stack->push_back(
        at::detail::empty_generic(sizes, allocator, kOnDevice, own[0].toTensor().scalar_type(), {}));
  }
  if (settings->dry && name.ends_with("_"))
    return void(stack->insert(stack->end(), op.schema().returns().size(), own[0]));
  HostViews views;
  for (c10::IValue& value : own) value = views.to_host(value);
  const bool may_mix = name == "aten::copy_" || name == "aten::index" || name == "aten::_index_put_impl_";
  for (const at::Tensor& other : views.others) {
    TORCH_CHECK(may_mix || other.dim() == 0, "Expected all tensors to be on the same device in ", name);
  }
  run_on_host(op, own);
  views.follow_resizing();
  for (const c10::IValue& result : own) stack->push_back(views.to_device(result));
}

}  // namespace

extern "C" PyObject* device_take_blas_log() {
  const std::lock_guard lock(blas_log.mutex);
  return PyUnicode_FromString(std::exchange(blas_log.lines, {}).c_str());
}

// Replaces all that torch's own CUDA library has registered, if it has one. Gives the default generator.
extern "C" PyObject* device_install(Settings* given_settings, c10::Allocator* given_allocator,
                                    decltype(spans_segments) given_check) {
  settings = given_settings;
  spans_segments = given_check;
  c10::SetAllocator(c10::kCUDA, allocator = given_allocator, 255);
  c10::impl::device_guard_impl_registry[int(c10::kCUDA)] = new Guard;
  // Torch has made its hooks by now and has no way to replace them. Neither class has any state.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  const auto kernel = [] { return torch::CppFunction::makeFromBoxedFunction<&run>(); };
  // These kernels stand for ATen's own, which the package tells from a user's by the file that registers them.
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, "aten/src/ATen/typed device", 0);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const c10::OperatorHandle op = *c10::Dispatcher::singleton().findOp(name);
    const bool has_kernel =
        op.hasKernelForDispatchKey(DispatchKey::CPU) || op.hasKernelForDispatchKey(DispatchKey::CUDA);
    if (name.name.starts_with("aten::") && (has_kernel || c10::toString(name) == "aten::copy_"))
      library.impl(c10::toString(name).c_str(), kernel());
  }
  return THPGenerator_Wrap(default_generator());
}
