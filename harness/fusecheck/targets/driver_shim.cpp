// Answers the questions that torch asks the CUDA driver from C++, out of Python's reach:
// in indexing, in the autograd engine, and when choosing convolution and attention backends.
#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>

using namespace c10;

namespace {

const Device gpu(kCUDA, 0);
bool prefers_cudnn = true;

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return gpu; }
  Device exchangeDevice(Device) const override { return gpu; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, gpu); }
  Stream getDefaultStream(Device) const override { return getStream(gpu); }
  Stream exchangeStream(Stream) const override { return getStream(gpu); }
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
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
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

extern "C" void install(int prefers_cudnn_attention) {
  prefers_cudnn = prefers_cudnn_attention;
  impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  // Torch creates its hooks once and has no setter. They hold no data, so replace them in place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}
