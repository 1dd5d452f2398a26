// A proxy for libcuda that runs kernels on the host, and refuses what a real driver or GPU would.
// Its results say nothing about speed, and are not GPU results.
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "abi.h"
#include "caching_allocator.h"
#include "settings.h"

namespace {

enum Status {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialised = 3,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNotFound = 500,
  kIllegalAddress = 700,
  kMisaligned = 716,
  kLaunchFailed = 719
};

Settings settings;
std::recursive_mutex mutex;
bool initialised = false;
constexpr int kDevices = 8;
char contexts[2 * kDevices];  // the primary one of each device, then a green one
thread_local std::vector<void*> context_stack;
int fault = kOk;

// Every tensor is allocated here while the double is on, so that accesses can be checked against exact bounds.
std::map<const char*, size_t> allocations;

// The typed device's blocks lie as torch's would. CPU tensors never touch, so that an access past an end is noticed.
BlockPlacer& placer = *new BlockPlacer;
size_t block_padding = 0;
bool refuses_pages = false;

struct TrackingAllocator : c10::Allocator {
  explicit TrackingAllocator(c10::Device device) : device(device) {}
  c10::DataPtr allocate(size_t bytes) override {
    const std::lock_guard lock(mutex);
    const int64_t held = settings.held_bytes + bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, !settings.most_bytes || held <= settings.most_bytes,
                     "the double is out of memory");
    char* const data = device.is_cpu() ? static_cast<char*>(std::aligned_alloc(256, bytes / 256 * 256 + 512))
                                       : placer.take(bytes + block_padding);
    settings.peak_bytes = std::max(settings.peak_bytes, settings.held_bytes = held);
    std::memset(data, 0xa5, std::min<size_t>(bytes, settings.dry ? 0 : 1 << 20));
    allocations[data] = bytes;
    return {data, data, release, device};
  }
  static void release(void* data) {
    const std::lock_guard lock(mutex);
    settings.held_bytes -= allocations.extract(static_cast<char*>(data)).mapped();
    char* const address = static_cast<char*>(data);
    placer.segment_of(address) ? placer.give_back(address) : std::free(data);
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  const c10::Device device;
} tracking(c10::kCPU), on_device({c10::kCUDA, 0});

struct Function {
  const Entry* entry;
  void* context;
};

struct Module {
  void *library, *context;
};

constexpr int kWarp = 32, kMaxThreads = 1024;

// One block. Threads that meet at barriers run as fibers.
struct Block {
  struct Barrier {
    int arrived = 0, generation = 0;
  };

  Device device;
  const Entry* entry;
  const void* parameter;
  int threads, running, progress;
  bool in_fibers;
  ucontext_t scheduler, fibers[kMaxThreads];
  bool done[kMaxThreads];
  unsigned exchange[kMaxThreads];
  Barrier all, warps[kMaxThreads / kWarp];
  std::vector<char> stacks;
  std::pair<const char*, const char*> recent;
} block;

struct Fault {};

void check_access(const void* address, size_t bytes, size_t alignment) {
  const char* const begin = static_cast<const char*>(address);
  settings.widest_access = std::max<int>(settings.widest_access, alignment);
  (alignment == 16 ? settings.wide_bytes : settings.narrow_bytes) += bytes;
  if (reinterpret_cast<size_t>(begin) % alignment) fault = kMisaligned;
  if (begin < block.recent.first || begin + bytes > block.recent.second) {
    auto found = allocations.upper_bound(begin);
    if (found != allocations.begin()) --found;
    block.recent = {found->first, found->first + found->second};
    if (begin < block.recent.first || begin + bytes > block.recent.second) fault = kIllegalAddress;
  }
  if (fault) throw Fault();
}

void meet(Block::Barrier& barrier, int parties) {
  if (!block.in_fibers) fault = kLaunchFailed, throw Fault();  // thread 0 has skipped this barrier
  const int generation = barrier.generation;
  ++block.progress;
  if (++barrier.arrived == parties) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&block.fibers[block.device.thread.x], &block.scheduler);
}

void sync_warp() { meet(block.warps[block.device.thread.x / kWarp], kWarp); }

unsigned shuffle(unsigned value, unsigned lane) {
  const int thread = block.device.thread.x;
  block.exchange[thread] = value;
  meet(block.warps[thread / kWarp], kWarp);
  if (lane < kWarp) value = block.exchange[thread / kWarp * kWarp + lane];
  meet(block.warps[thread / kWarp], kWarp);
  return value;
}

void run_thread() {
  try {
    block.entry->run(&block.device, block.parameter);
  } catch (const Fault&) {
  }
  block.done[block.device.thread.x] = true;
  --block.running, ++block.progress;
}

void start_fiber(int thread) {
  constexpr size_t kStack = 128 << 10;
  block.stacks.resize(kStack * block.threads);
  ucontext_t& fiber = block.fibers[thread];
  getcontext(&fiber);
  fiber.uc_stack = {.ss_sp = block.stacks.data() + thread * kStack, .ss_flags = 0, .ss_size = kStack};
  fiber.uc_link = &block.scheduler;
  makecontext(&fiber, run_thread, 0);
  block.done[thread] = false;
}

// Fibers are slow, so the other threads get them only if thread 0 stops at a barrier.
void run_block() {
  block.all = {};
  std::fill(std::begin(block.warps), std::end(block.warps), Block::Barrier());
  block.running = block.threads, block.in_fibers = true, block.device.thread.x = 0;
  start_fiber(0);
  swapcontext(&block.scheduler, &block.fibers[0]);
  block.in_fibers = !block.done[0];
  for (int thread = 1; thread < block.threads && !fault; ++thread) {
    block.device.thread.x = thread;
    block.in_fibers ? start_fiber(thread) : run_thread();
  }
  while (block.running > 0 && !fault) {
    block.progress = 0;
    for (int thread = block.threads - 1; thread >= 0; --thread) {
      block.device.thread.x = thread;
      if (!block.done[thread]) swapcontext(&block.scheduler, &block.fibers[thread]);
    }
    if (!block.progress) fault = kLaunchFailed;  // some threads wait at a barrier that others have skipped
  }
}

int number_of(void* context) { return static_cast<char*>(context) - contexts; }

void* current() { return context_stack.empty() ? nullptr : context_stack.back(); }

}  // namespace

extern "C" {

Settings* double_settings() { return &settings; }

void double_track_allocations(bool on) { c10::SetCPUAllocator(on ? &tracking : c10::GetDefaultCPUAllocator(), 255); }

c10::Allocator* double_device_allocator() { return &on_device; }

// With any padding, no two tensors of the typed device touch.
void double_pad_blocks(int bytes) { block_padding = bytes; }

bool double_spans_segments(const char* begin, size_t bytes) {
  const std::lock_guard lock(mutex);
  return bytes && placer.segment_of(begin) != placer.segment_of(begin + bytes - 1);
}

// As when torch's cache holds the whole card. Mapping a page takes memory too.
void double_refuse_pages(bool on) { refuses_pages = on; }

int cuInit(unsigned flags) { return flags ? kInvalidValue : (initialised = true, kOk); }

int cuDriverGetVersion(int* version) { return *version = settings.version, kOk; }

int cuGetErrorString(int status, const char** text) {
  *text = status == kIllegalAddress ? "illegal address"
          : status == kMisaligned   ? "misaligned address"
                                    : "refused by the double";
  return kOk;
}

int cuDeviceGet(int* device, int ordinal) { return initialised ? (*device = ordinal, kOk) : kNotInitialised; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  if (attribute == 39) return *value = 512, kOk;
  return attribute == 16 ? (*value = settings.multiprocessors, kOk) : kInvalidValue;
}

int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = &contexts[device], kOk; }

int cuCtxGetCurrent(void** context) { return *context = current(), kOk; }

void* double_green_context(int device) { return &contexts[kDevices + device]; }

int cuCtxGetDevice(int* device) {
  return current() ? (*device = number_of(current()) % kDevices, kOk) : kInvalidContext;
}

int cuCtxGetId(void* context, unsigned long long* id) { return *id = number_of(context), kOk; }

int cuCtxPushCurrent_v2(void* context) { return context_stack.push_back(context), kOk; }

int cuCtxPopCurrent_v2(void** context) {
  if (!(*context = current())) return kInvalidContext;
  return context_stack.pop_back(), kOk;
}

int cuStreamIsCapturing(void*, int* status) { return *status = settings.capturing, kOk; }

int cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int own = 0;
  return std::swap(own, *mode), kOk;
}

// Memory for placeholders: a file stands for the physical pages, so that all mappings of it show the same bytes.
int cuMemGetAllocationGranularity(size_t* bytes, const void*, int) { return *bytes = 2 << 20, kOk; }

int cuMemCreate(uint64_t* memory, size_t bytes, const void*, uint64_t) {
  if (refuses_pages) return kOutOfMemory;
  settings.placeholder_bytes += bytes;
  return ftruncate(*memory = memfd_create("placeholder", MFD_CLOEXEC), bytes) ? kInvalidValue : kOk;
}

int cuMemAddressReserve(void** address, size_t bytes, size_t, uint64_t, uint64_t) {
  *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *address == MAP_FAILED ? kInvalidValue : kOk;
}

int cuMemAddressFree(void* address, size_t bytes) { return munmap(address, bytes) ? kInvalidValue : kOk; }

int cuMemUnmap(void* address, size_t bytes) { return mprotect(address, bytes, PROT_NONE) ? kInvalidValue : kOk; }

int cuMemMap(void* address, size_t bytes, size_t offset, uint64_t memory, uint64_t) {
  if (refuses_pages) return kOutOfMemory;
  return mmap(address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, memory, offset) == MAP_FAILED ? kInvalidValue : kOk;
}

int cuMemSetAccess(void* address, size_t bytes, const void*, size_t) {
  return mprotect(address, bytes, PROT_READ | PROT_WRITE) ? kInvalidValue : kOk;
}

// The image is the path of the kernel as built for the host.
int cuModuleLoadData(void** module, const void* image) {
  if (!current()) return kInvalidContext;
  void* const library = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
  return library ? (*module = new Module{library, current()}, kOk) : kInvalidImage;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  const auto [library, context] = *static_cast<Module*>(module);
  const auto* const entry = static_cast<const Entry*>(dlsym(library, ("entry_" + std::string(name)).c_str()));
  if (!entry) return kNotFound;
  if (entry->parameter_bytes > (settings.version >= 12010 ? 32764u : 4096u)) return kInvalidValue;
  return *function = new Function{entry, context}, kOk;
}

int cuMemsetD32Async(unsigned long long address, unsigned value, size_t count, void*) {
  if (!current()) return kInvalidContext;
  const std::lock_guard lock(mutex);
  try {
    block.recent = {};
    check_access(reinterpret_cast<void*>(address), 4 * count, 4);
  } catch (const Fault&) {
    return std::exchange(fault, kOk);
  }
  return std::fill_n(reinterpret_cast<unsigned*>(address), settings.dry ? 0 : count, value), kOk;
}

int cuLaunchKernel(void* handle, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  const auto [entry, context] = *static_cast<Function*>(handle);
  if (current() != context) return kInvalidContext;
  const bool flat = grid_y == 1 && grid_z == 1 && threads_y == 1 && threads_z == 1;
  if (!flat || grid == 0 || grid > INT32_MAX || threads == 0 || threads > kMaxThreads || shared_bytes || extra)
    return kInvalidValue;
  const std::lock_guard lock(mutex);
  if (const int status = std::exchange(settings.fail_next_launch, 0)) return status;
  ++settings.launches;
  if (int64_t* const index = std::exchange(settings.spoil_before_launch, nullptr)) *index = -1;
  settings.last_grid = grid;
  settings.last_stream = reinterpret_cast<intptr_t>(stream);
  settings.last_context = number_of(context);
  settings.last_parameter_bytes = entry->parameter_bytes;
  if (settings.dry) return kOk;
  const auto* const words = static_cast<const unsigned long long*>(parameters[0]);
  const std::vector<unsigned long long> copy(words, words + entry->parameter_bytes / 8);

  block.device = {{}, {}, check_access, [] { meet(block.all, block.threads); }, sync_warp, shuffle};
  block.entry = entry, block.parameter = copy.data(), block.threads = threads, block.recent = {};
  std::vector<unsigned> order(grid);  // a GPU promises none
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(settings.launches));
  for (unsigned index : order) {
    block.device.block.x = index;
    run_block();
    if (fault) return std::exchange(fault, kOk);
  }
  return kOk;
}
}
