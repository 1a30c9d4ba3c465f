// Which of the CPU kernels this host can run.
#pragma once

#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fda::cpu {

#ifdef __x86_64__
// Linux lets a process use AMX's tiles only once it has asked.
inline bool can_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx512bf16") && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & kBf16AndTiles) == kBf16AndTiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

// Best first, and separated by spaces.
inline std::string families_here() {
  std::string names;
#ifdef __x86_64__
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names += can_use_amx() ? "amx avx512 " : "avx512 ";
  }
  if (avx2) names += "avx2 ";
#endif
  return names + "portable";
}

}  // namespace fda::cpu
