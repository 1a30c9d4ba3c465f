// The gates' functions, in each lane. None overflows on the way, and NaN stays NaN.
#pragma once

#include "cpu/common/simd.h"

namespace fda::cpu {

FDA_HOT Vec exp(Vec x) {
  const Vec power = x * 1.44269504f;
  return exp2(power > 128.f ? splat(128.f) : power);  // which is infinite
}

FDA_HOT Vec sigmoid(Vec x) {
  const Vec small = exp(-magnitudes(x));
  return (x < 0.f ? small : splat(1.f)) / (1.f + small);
}

FDA_HOT Vec silu(Vec x) { return x * sigmoid(x); }

// log(1 + e^x). For y up to 1, log(1 + y) = 2 atanh(y / (2 + y)), whose series gains a factor of 9 a term.
FDA_HOT Vec softplus(Vec x) {
  const Vec small = exp(-magnitudes(x)), t = small / (2.f + small);
  Vec series = splat(2.f / 13);
  FDA_UNROLL for (int n = 11; n > 0; n -= 2) series = mul_add(series, t * t, splat(2.f / n));
  return mul_add(series, t, max(x, Vec{}));
}

}  // namespace fda::cpu
