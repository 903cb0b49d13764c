// Lets torch's own C++ choose the attention backend for a GPU that is only described. Of the GPU
// it asks only whether it is there, and its compute capability. Both would start the driver.
#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace attention {

// cudaDeviceProp, whose start is the same in CUDA 11 to 13.
struct Properties {
  char before[360];
  int major, minor;
  char after[4096];
} properties;

Properties* get_properties() { return &properties; }

c10::DeviceIndex count_devices() { return 1; }

c10::DeviceIndex get_device() { return 0; }

// Later releases first ask for the current device, and then for the properties of that one.
const std::pair<const char*, void*> replacements[] = {
    {"_ZN2at4cuda26getCurrentDevicePropertiesEv", (void*)get_properties},
    {"_ZN2at4cuda19getDevicePropertiesEa", (void*)get_properties},
    {"_ZN3c104cuda12device_countEv", (void*)count_devices},
    {"_ZN3c104cuda14current_deviceEv", (void*)get_device},
};

void* replacement(const char* name) {
  for (auto [symbol, ours] : replacements) {
    if (!std::strcmp(name, symbol)) return ours;
  }
  return nullptr;
}

// Points libtorch_cuda's calls of those functions at ours. Returns whether it has them all.
int redirect(dl_phdr_info* library, size_t, void*) {
  if (!std::strstr(library->dlpi_name, "libtorch_cuda.so")) return 0;
  auto base = library->dlpi_addr;
  ElfW(Addr) table[DT_NUM] = {};
  for (auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
    if (part->p_type != PT_DYNAMIC) continue;
    for (auto* entry = (ElfW(Dyn)*)(base + part->p_vaddr); entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag < DT_NUM) table[entry->d_tag] = entry->d_un.d_ptr;
    }
  }
  size_t redirected = 0;
  auto* calls = (ElfW(Rela)*)table[DT_JMPREL];
  for (auto* call = calls; call < calls + table[DT_PLTRELSZ] / sizeof *call; ++call) {
    auto& symbol = ((ElfW(Sym)*)table[DT_SYMTAB])[ELF64_R_SYM(call->r_info)];
    auto* ours = replacement((const char*)table[DT_STRTAB] + symbol.st_name);
    if (!ours) continue;
    auto slot = base + call->r_offset;
    size_t page = sysconf(_SC_PAGESIZE);
    if (mprotect((void*)(slot / page * page), page, PROT_READ | PROT_WRITE)) return 0;
    *(void**)slot = ours;
    ++redirected;
  }
  return redirected == std::size(replacements);
}

// A build of torch without CUDA has no such choice. This follows the rules for usual inputs.
int64_t approximate(const at::Tensor& query, const at::Tensor&, const at::Tensor&,
                    const std::optional<at::Tensor>& mask, double, bool, std::optional<double>,
                    bool grouped) {
  auto& context = at::globalContext();
  auto width = query.dim() == 4 ? query.element_size() : 0;
  auto backend = at::SDPBackend::math;
  bool cudnn = width == 2 && context.userEnabledCuDNNSDP();
  if (cudnn && properties.major >= 9 && properties.major <= 10) {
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

void install(int major, int minor) {
  properties.major = major;
  properties.minor = minor;
  if (!dl_iterate_phdr(redirect, nullptr)) {
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(approximate);
  }
}

}  // namespace attention
