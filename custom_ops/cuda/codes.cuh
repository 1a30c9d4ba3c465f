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
  if constexpr (kIsHalf<T>)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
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
// (a & mask) ^ b. With two constants the compiler would take two instructions.
FDA_DEVICE uint32_t mask_and_flip(uint32_t a, uint32_t mask, uint32_t b) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// Channels 2i and 2i + 1 as a pair of T, unscaled and exactly. An integer goes into the low bits of a number
// whose last place is 1, and that number is then subtracted. An e4m3 goes into the low bits of the exponent.
template <Format kFormat, class T>
FDA_DEVICE uint32_t widen_pair(Codes codes, int i) {
  const uint32_t word = i < 2 ? codes.x : codes.y;
  if constexpr (kFormat == Format::kInt4) {
    const uint32_t nibbles = permute(codes.x, codes.x >> 4, 0x4400 + 0x1111 * i);
    return add_pairs<T>(mask_and_flip(nibbles, 0x000f000f, kIsHalf<T> ? 0x64006400 : 0x43004300),
                        kIsHalf<T> ? 0xe408e408 : 0xc308c308);  // -1032 and -136
  } else if constexpr (!is_fp8(kFormat)) {
    const uint32_t bytes = permute(word, 0x64, i % 2 ? 0x4342 : 0x4140);
    if (kIsHalf<T>) return add_pairs<T>(bytes, 0xe480e480);  // -1152
    // bfloat16 has room for 7 bits, and the eighth chooses between -256 and -128.
    return add_pairs<T>(mask_and_flip(bytes, 0x007f007f, 0x43004300),
                        mask_and_flip(bytes, 0x00800080, 0xc380c380));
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
