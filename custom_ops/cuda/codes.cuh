// Numbers on their way between memory and registers: arrays of floats, and a quantised cache's codes.
#pragma once

#include "cuda/ptx.cuh"
#include "rules/format.h"

namespace fda {

// T is the model's dtype.
template <class T>
FDA_DEVICE float load_float(const Floats& floats, int64_t i) {
  return floats.dtype == Dtype::kFloat32 ? static_cast<const float*>(floats.data)[i]
                                         : float(static_cast<const T*>(floats.data)[i]);
}
template <class T>
FDA_DEVICE float load_float(const Floats& floats, int64_t i, float if_absent) {
  return floats.data ? load_float<T>(floats, i) : if_absent;
}

// The codes of 8 channels. Those of kInt4 fill x alone.
using Codes = uint2;

// a * b + c on pairs, with one rounding.
template <class T>
FDA_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kIsHalf<T>)
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
template <class T>
FDA_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(a, kIsHalf<T> ? 0x3c003c00 : 0x3f803f80, b);
}
template <class T>
FDA_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(a, b, 0x80008000);
}

// Each nibble of `selector` picks a byte of a and b, or with its top bit set that byte's sign.
FDA_DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

// Channels 2i and 2i + 1 as a pair of T, unscaled and exactly. An integer goes into the low bits of a number
// whose last place is 1, and that number is then subtracted. An e4m3 goes into the low bits of the exponent.
// kInt4 then adds the pair `shift`.
template <Format kFormat, class T>
FDA_DEVICE uint32_t widen_pair(Codes codes, int i, uint32_t shift = 0) {
  const uint32_t word = i < 2 ? codes.x : codes.y;
  static_assert(kIsHalf<T> || is_fp8(kFormat));
  if constexpr (kFormat == Format::kInt4) {
    // Both halves get byte i. The high nibble then counts 16 times, and is scaled down.
    const uint32_t nibbles = permute(codes.x, 0x64, 0x4040 + 0x0101 * i) & 0xfff0ff0f;
    return fma_pairs<T>(add_pairs<T>(nibbles, 0xe480e408), 0x2c003c00,
                        shift);  // less 1032 and 1152; 1 and 1/16
  } else if constexpr (!is_fp8(kFormat)) {
    return add_pairs<T>(permute(word, 0x64, i % 2 ? 0x4342 : 0x4140), 0xe480e480);  // less 1152
  } else {
#if __CUDA_ARCH__ >= 890
    if constexpr (kIsHalf<T>) {
      uint16_t halves[2];
      uint32_t pair;
      asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[i % 2]));
      return pair;
    }
#endif
    const uint32_t extended = permute(word, 0, i % 2 ? 0xb3a2 : 0x9180);
    return kIsHalf<T> ? multiply_pairs<T>(extended << 7 & 0xbf80bf80, 0x5c005c00)   // 2^8
                      : multiply_pairs<T>(extended << 4 & 0x87f087f0, 0x7b807b80);  // 2^120
  }
}

}  // namespace fda
