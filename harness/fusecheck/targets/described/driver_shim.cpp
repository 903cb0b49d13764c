// Answers the questions that torch asks the CUDA driver from C++, out of Python's reach:
// in indexing, in the autograd engine, and when choosing convolution and attention backends.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>

using namespace c10;

namespace {

DeviceIndex count = 1;
thread_local DeviceIndex current = 0;
bool prefers_cudnn = true;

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
  // Each GPU has one stream, on which all work is done at once.
  Stream getStream(Device gpu) const override {
    return Stream(Stream::DEFAULT, gpu.has_index() ? gpu : getDevice());
  }
  Stream getDefaultStream(Device gpu) const override { return getStream(gpu); }
  Stream getNewStream(Device gpu, int) const override { return getStream(gpu); }
  Stream getStreamFromGlobalPool(Device gpu, bool) const override { return getStream(gpu); }
  Stream exchangeStream(Stream stream) const override { return stream; }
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
  Allocator* getPinnedMemoryAllocator() const override { return GetAllocator(kCPU); }
  // The convolution backend, and with it the output's layout, follows from these.
  bool compiledWithCuDNN() const override { return true; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  long versionCuDNN() const override { return 91900; }
  long versionRuntimeCuDNN() const { return 91900; }  // Virtual in newer releases only.
  double batchnormMinEpsilonCuDNN() const override { return 0; }
};

int64_t choose_attention(const at::Tensor& query, const at::Tensor&, const at::Tensor&,
                         const std::optional<at::Tensor>& mask, double, bool,
                         std::optional<double>, bool grouped) {
  auto& context = at::globalContext();
  auto width = query.dim() == 4 ? query.element_size() : 0;
  auto backend = at::SDPBackend::math;
  bool cudnn = width == 2 && context.userEnabledCuDNNSDP();
  if (cudnn && prefers_cudnn) {
    backend = at::SDPBackend::cudnn_attention;
  } else if (width == 2 && !mask && context.userEnabledFlashSDP()) {
    backend = at::SDPBackend::flash_attention;
  } else if ((width == 2 || width == 4) && !grouped && context.userEnabledMemEfficientSDP()) {
    backend = at::SDPBackend::efficient_attention;
  } else if (cudnn && !context.userEnabledMathSDP()) {
    backend = at::SDPBackend::cudnn_attention;
  }
  return static_cast<int64_t>(backend);
}

}  // namespace

extern "C" int current_device() { return current; }

extern "C" int exchange_device(int index) { return std::exchange(current, index); }

extern "C" void install(int prefers_cudnn_attention, int devices) {
  count = devices;
  prefers_cudnn = prefers_cudnn_attention;
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  // Torch creates its hooks once and has no setter. They hold no data, so replace them in place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}
