#include "launch/cuda/driver.h"

#include "core/backend.h"

namespace fb::driver {
namespace {

constexpr int kMultiprocessorCount = 16;  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
constexpr int kResidentThreads = 39;      // CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR
constexpr int kRelaxedCapture = 2;        // CU_STREAM_CAPTURE_MODE_RELAXED

struct Location {  // CUmemLocation
  int on_device = 1, ordinal;
};

struct AllocationProperties {  // CUmemAllocationProp
  int pinned = 1, handle_types = 0;
  Location location;
  void* windows_only = nullptr;
  Word flags = 0;
};

struct AccessRights {  // CUmemAccessDesc
  Location location;
  int read_write = 3;
};

std::atomic<void*> library{nullptr};

template <class... Args>
class Call {
 public:
  explicit Call(const char* name) : name_(name), function_(reinterpret_cast<int (*)(Args...)>(dlsym(library, name))) {
    TORCH_CHECK(function_, "the CUDA driver has no ", name);
  }

  int unchecked(Args... args) const { return function_(args...); }

  void operator()(Args... args) const {
    const int status = function_(args...);
    if (status == 0) return;
    const char* text = nullptr;
    const bool known = Call<int, const char**>("cuGetErrorString").unchecked(status, &text) == 0;
    TORCH_CHECK(false, "foreach_backend: ", name_, " failed with CUDA error ", status, ": ", known ? text : "unknown");
  }

 private:
  const char* name_;
  int (*function_)(Args...);
};

struct Api {
  Call<unsigned> init{"cuInit"};
  Call<int*> version{"cuDriverGetVersion"};
  Call<int*, int> get_device{"cuDeviceGet"};
  Call<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  Call<void**, int> retain_primary{"cuDevicePrimaryCtxRetain"};
  Call<void**> get_current{"cuCtxGetCurrent"};
  Call<int*> get_current_device{"cuCtxGetDevice"};
  Call<void*, Word*> get_context_id{"cuCtxGetId"};
  Call<void*> push{"cuCtxPushCurrent_v2"};
  Call<void**> pop{"cuCtxPopCurrent_v2"};
  Call<void**, const void*> load_module{"cuModuleLoadData"};
  Call<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  Call<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**> launch{
      "cuLaunchKernel"};
  Call<Word, unsigned, size_t, void*> set_words{"cuMemsetD32Async"};
  Call<size_t*, const AllocationProperties*, int> get_page_size{"cuMemGetAllocationGranularity"};
  Call<Word*, size_t, const AllocationProperties*, Word> create_memory{"cuMemCreate"};
  Call<Word*, size_t, size_t, Word, Word> reserve_addresses{"cuMemAddressReserve"};
  Call<Word, size_t> free_addresses{"cuMemAddressFree"};
  Call<Word, size_t, size_t, Word, Word> map{"cuMemMap"};
  Call<Word, size_t> unmap{"cuMemUnmap"};
  Call<Word, size_t, const AccessRights*, size_t> set_access{"cuMemSetAccess"};
  Call<void*, int*> get_capture_status{"cuStreamIsCapturing"};
  Call<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
};

const Api& api() {
  TORCH_INTERNAL_ASSERT(library.load(), "the CUDA driver is not open");
  static const Api calls;
  return calls;
}

struct DeviceState {
  void* context = nullptr;
  int handle = 0, multiprocessors = 0, resident_threads = 0;
};

DeviceState state_of(c10::Device device) {
  static std::mutex mutex;
  static std::array<DeviceState, 128> states;
  const int ordinal = std::max<int>(device.index(), 0);
  const std::lock_guard lock(mutex);
  DeviceState& state = states.at(ordinal);
  if (!state.context) {
    api().get_device(&state.handle, ordinal);
    api().get_attribute(&state.multiprocessors, kMultiprocessorCount, state.handle);
    api().get_attribute(&state.resident_threads, kResidentThreads, state.handle);
    api().retain_primary(&state.context, state.handle);
  }
  return state;
}

// Loading code and reserving memory are not stream work, and must not spoil a graph capture under way.
class OutsideCapture {
 public:
  OutsideCapture() { api().exchange_capture_mode(&mode_); }
  ~OutsideCapture() {
    if (api().exchange_capture_mode.unchecked(&mode_)) TORCH_WARN("foreach_backend: cannot restore the capture mode");
  }

 private:
  int mode_ = kRelaxedCapture;
};

// A device needs only one, so a larger reservation does not depend on memory being free by then.
Word page_of(const AllocationProperties& properties, size_t bytes) {
  static std::mutex mutex;
  static std::array<std::optional<Word>, 128> pages;
  const std::lock_guard lock(mutex);
  std::optional<Word>& page = pages.at(properties.location.ordinal);
  if (!page) {
    Word created = 0;
    api().create_memory(&created, bytes, &properties, 0);
    page = created;
  }
  return *page;
}

}  // namespace

int open(const std::string& name) {
  if (!library) library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(library.load(), dlerror());
  int version = 0;
  api().init(0);
  api().version(&version);
  return version;
}

Context::Context(c10::Device device) : device_(device) {
  const DeviceState state = state_of(device);
  void* current = nullptr;
  api().get_current(&current);
  if (current == state.context) return;
  if (int handle = 0; current && api().get_current_device.unchecked(&handle) == 0 && handle == state.handle) {
    api().get_context_id(current, &id_);
    ++id_;
    return;
  }
  api().push(state.context);
  pushed_ = true;
}

Context::~Context() {
  void* popped = nullptr;
  if (pushed_ && api().pop.unchecked(&popped)) TORCH_WARN("foreach_backend: cannot restore the CUDA context");
}

void* Context::load_module(const std::string& image) const {
  const OutsideCapture relaxed;
  void* module = nullptr;
  api().load_module(&module, image.c_str());
  return module;
}

void* Context::function(void* module, const char* name) const {
  const OutsideCapture relaxed;
  void* function = nullptr;
  api().get_function(&function, module, name);
  return function;
}

int Context::multiprocessors() const { return state_of(device_).multiprocessors; }

int64_t Context::drawing_threads(int64_t count) const {
  constexpr int64_t kBlock = 256;
  const DeviceState state = state_of(device_);
  return kBlock * std::min(state.multiprocessors * (state.resident_threads / kBlock), divided_up(count, kBlock));
}

bool Context::is_capturing() const {
  int status = 0;
  return api().get_capture_status.unchecked(stream(), &status) != 0 || status != 0;
}

void* Context::stream() const { return device_.is_cuda() ? current_stream(device_).native_handle() : nullptr; }

void Context::launch(void* function, unsigned blocks, unsigned threads, void* parameter) const {
  api().launch(function, blocks, 1, 1, threads, 1, 1, /*shared bytes=*/0, stream(), &parameter, nullptr);
}

void Context::zero(void* address, size_t words32) const {
  api().set_words(reinterpret_cast<Word>(address), 0, words32, stream());
}

void* Context::reserve(size_t bytes) const {
  const OutsideCapture relaxed;
  const Location here{.ordinal = std::max<int>(device_.index(), 0)};
  const AllocationProperties properties{.location = here};
  const AccessRights rights{here};
  size_t page = 0, mapped = 0;
  Word address = 0;
  api().get_page_size(&page, &properties, 0);
  bytes = (bytes + page - 1) / page * page;
  const Word memory = page_of(properties, page);
  api().reserve_addresses(&address, bytes, 0, 0, 0);
  auto undo = c10::make_scope_exit([&] {
    for (size_t offset = 0; offset < mapped; offset += page) api().unmap.unchecked(address + offset, page);
    api().free_addresses.unchecked(address, bytes);
  });
  for (; mapped < bytes; mapped += page) api().map(address + mapped, page, 0, memory, 0);
  api().set_access(address, bytes, &rights, 1);
  undo.release();
  return reinterpret_cast<void*>(address);
}

}  // namespace fb::driver
