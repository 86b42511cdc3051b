#include "cpu/isa.h"

#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "core/error.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace dwconv3d::cpu {
namespace {

std::vector<Isa> detect() {
  std::vector<Isa> found;
#ifdef __x86_64__
  // Older clangs do not know "f16c" as an argument of the builtin.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(Isa::kAvx512);
  }
  if (avx2) found.push_back(Isa::kAvx2);
#endif
  found.push_back(Isa::kPortable);
  return found;
}

}  // namespace

const char* name(Isa isa) {
  constexpr std::array kNames{"avx512", "avx2", "portable"};
  return kNames[static_cast<int>(isa)];
}

const std::vector<Isa>& available_isas() {
  static const std::vector<Isa> found = detect();
  return found;
}

Isa active_isa() {
  const char* wanted = std::getenv("DWCONV3D_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return available_isas().front();
  std::string allowed;
  for (const Isa isa : available_isas()) {
    if (std::string_view(wanted) == name(isa)) return isa;
    allowed += (allowed.empty() ? "" : ", ") + std::string(name(isa));
  }
  fail("DWCONV3D_CPU_ISA must be one of ", allowed, " on this processor, got '", wanted, "'");
}

const Kernels& kernels_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return kAvx512Kernels;
  if (isa == Isa::kAvx2) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace dwconv3d::cpu
