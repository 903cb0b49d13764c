// Answers the questions that torch asks the CUDA driver from C++, out of Python's reach:
// in indexing, in the autograd engine, and when choosing a convolution backend.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <mutex>
#include <unordered_set>

using namespace c10;

namespace {

DeviceIndex count = 1;
thread_local DeviceIndex current = 0;
thread_local StreamId current_stream = 0;
StreamId last_stream = 0;
long cudnn_version = 91900, cudnn_frontend_version = 0;

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return count; }
  Device getDevice() const override { return Device(kCUDA, current); }
  Device exchangeDevice(Device gpu) const override {
    auto before = getDevice();
    setDevice(gpu);
    return before;
  }
  void setDevice(Device gpu) const override { uncheckedSetDevice(gpu); }
  void uncheckedSetDevice(Device gpu) const noexcept override {
    if (gpu.has_index()) current = gpu.index();
  }
  // A stream is only a number, and its work is done at once.
  Stream numbered(StreamId id, Device gpu) const {
    return Stream(Stream::UNSAFE, gpu.has_index() ? gpu : getDevice(), id);
  }
  Stream getStream(Device gpu) const override { return numbered(current_stream, gpu); }
  Stream getDefaultStream(Device gpu) const override { return numbered(0, gpu); }
  Stream getNewStream(Device gpu, int) const override { return numbered(++last_stream, gpu); }
  Stream getStreamFromGlobalPool(Device gpu, bool) const override { return getNewStream(gpu, 0); }
  Stream exchangeStream(Stream stream) const override {
    return numbered(std::exchange(current_stream, stream.id()), stream.device());
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool isStreamCapturing(const Stream&) const { return false; }  // Virtual in newer releases only.
};

// Ordinary memory that is known again, since DDP's reducer checks that its own is pinned.
struct PinnedAllocator : Allocator {
  static inline std::mutex mutex;
  static inline auto& addresses = *new std::unordered_set<const void*>;
  static void release(void* address) {
    std::lock_guard lock(mutex);
    addresses.erase(address);
    free_cpu(address);
  }
  DataPtr allocate(size_t size) override {
    void* address = alloc_cpu(size);
    std::lock_guard lock(mutex);
    addresses.insert(address);
    return {address, address, &release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} pinned;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    static auto generator = at::detail::createCPUGenerator();
    return generator;
  }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* address) const override {
    std::lock_guard lock(pinned.mutex);
    return address && pinned.addresses.count(address);
  }
  // The convolution backend, and with it the output's layout, follows from these.
  bool compiledWithCuDNN() const override { return true; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  long versionCuDNN() const override { return cudnn_version; }
  long versionRuntimeCuDNN() const { return cudnn_version; }  // Virtual in newer releases only.
  long versionCuDNNFrontend() const { return cudnn_frontend_version; }  // The same.
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

// DDP's reducer would time itself with the driver's events.
struct Timer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

void keep_versions(const auto& own) {
  cudnn_version = own.versionCuDNN();
  if constexpr (requires { own.versionCuDNNFrontend(); }) {
    cudnn_frontend_version = own.versionCuDNNFrontend();
  }
}

}  // namespace

extern "C" int current_device() { return current; }

extern "C" int exchange_device(int index) { return std::exchange(current, index); }

extern "C" int get_stream() { return current_stream; }

extern "C" void set_stream(int id) { current_stream = id; }

extern "C" void install(int major, int minor, int devices) {
  count = devices;
  if (at::detail::getCUDAHooks().compiledWithCuDNN()) keep_versions(at::detail::getCUDAHooks());
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  // Torch creates its hooks once and has no setter. They hold no data, so replace them in place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  auto timer = [](Device) -> std::unique_ptr<c10d::Timer> { return std::make_unique<Timer>(); };
  c10d::TimerRegistry()->Register(kCUDA, timer, REGISTRY_PREFERRED);
  attention::install(major, minor);
}
