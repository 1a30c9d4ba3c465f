// Numbers on their way between memory and registers: arrays of floats, and a quantised cache's codes.
#pragma once

#include "cuda/common/ptx.cuh"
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

// a * b + c on pairs of fp16, with one rounding.
FDA_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
FDA_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) { return fma_pairs(a, 0x3c003c00, b); }

// Each nibble of `selector` picks a byte of a and b, or with its top bit set that byte's sign.
FDA_DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

// Channels 2i and 2i + 1 as a pair of fp16, exactly and unscaled. A byte goes into the low bits of 1024,
// whose last place is 1, and that is then subtracted with the bias. A nibble is taken as a subnormal: kInt4
// gives code / kNibbleUnit + shift, which takes one instruction for the bias and the zero point together.
constexpr float kNibbleUnit = 512;
template <Format kFormat>
FDA_DEVICE uint32_t widen_pair(Codes codes, int i, uint32_t shift = 0) {
  const uint32_t word = i < 2 ? codes.x : codes.y;
  if constexpr (kFormat == Format::kInt4) {
    const uint32_t nibbles = permute(codes.x & 0x0f0f0f0f, codes.x & 0xf0f0f0f0, 0x8480 + 0x0101 * i);
    return fma_pairs(nibbles, 0x68007800, shift);  // 2^15, and 2^11 for the high nibble
  } else if constexpr (!is_fp8(kFormat)) {
    return add_pairs(permute(word, 0x64, i % 2 ? 0x4342 : 0x4140), 0xe480e480);  // less 1152
  } else {
#if __CUDA_ARCH__ >= 890 && !defined(FDA_AS_SM80)
    uint16_t halves[2];
    uint32_t pair;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[i % 2]));
    return pair;
#else
    // Its exponent goes into the low bits of fp16's, and 2^8 makes up for their biases.
    return fma_pairs(permute(word, 0, i % 2 ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80, 0x5c005c00, 0x80008000);
#endif
  }
}

}  // namespace fda
