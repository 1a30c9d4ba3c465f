// How softmax states merge and finish. All in float32 and base 2: a key's weight is
// exp2(score * scale * log2(e) - max), and a row's output is its weighted sum of V times finish().factor.
#pragma once

#include <cmath>

#include "rules/abi.h"

namespace fda {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// The GPU's precise forms cost a subroutine call, which stalls wgmma. These are within 2 ulp.
#ifdef __CUDA_ARCH__
FDA_INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FDA_INLINE float fast_log2(float x) { return __log2f(x); }
FDA_INLINE float fast_divide(float a, float b) { return __fdividef(a, b); }
FDA_INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
FDA_INLINE float fast_exp2(float x) { return exp2f(x); }
FDA_INLINE float fast_log2(float x) { return log2f(x); }
FDA_INLINE float fast_divide(float a, float b) { return a / b; }
FDA_INLINE float fast_reciprocal(float x) { return 1 / x; }
#endif

// cap * tanh(x), from power = 2 * x * log2(e). It is within 4e-7 * cap, which is enough up to kSmallCap.
FDA_INLINE float capped_by_power(float power, float cap) {
  return fmaf(fast_reciprocal(1 + fast_exp2(power)), -2 * cap, cap);
}
constexpr float kSmallCap = 64;

// A score on its way to an exponent: z = scale * (q . k), then z = cap * tanh(z / cap), then ALiBi's
// slope * (key - position) is added. This is the second step, for z and cap in any one unit.
FDA_INLINE float soft_capped(float z, float cap) {
  const float x = z * fast_divide(1, cap), square = x * x, far = capped_by_power(x * (2 * kLog2E), cap);
  return square < 1.f / 64 ? z * (1 + square * (square * (2.f / 15) - 1.f / 3)) : far;
}

// {-inf, 0} for a row that has seen no key.
struct alignas(8) RowState {
  float max, sum;
};

// What to subtract from exponents under this maximum: -inf minus -inf would be NaN.
FDA_INLINE float exponent_base(float max) { return max == -INFINITY ? 0.f : max; }

// The factor that carries a state's sums from its own maximum to a larger one. 0 for an empty state.
FDA_INLINE float carry_factor(float max, float larger_max) {
  return fast_exp2(max - exponent_base(larger_max));
}

// finish().factor for a head with no sink.
FDA_INLINE float finish_factor(RowState state) {
  return state.sum == 0.f ? 0.f : fast_divide(1.f, state.sum);
}

// The same with a sink, and sooner than finish() has it. A sink that overflows leaves 0.
FDA_INLINE float finish_factor(RowState state, float sink) {
  return state.sum == 0.f ? 0.f : fast_reciprocal(state.sum + fast_exp2(sink * kLog2E - state.max));
}

struct Finish {
  float factor, lse;
};

// `sink` is the head's natural logit, or -inf. It enters here alone, so once however the keys were split.
FDA_INLINE Finish finish(RowState state, float sink) {
  const float sink_log2 = sink * kLog2E;
  const float max = fmaxf(state.max, sink_log2);
  const float carry = carry_factor(state.max, max);
  const float sum = state.sum * carry + carry_factor(sink_log2, max);
  if (sum == 0.f) return {0.f, -INFINITY};
  return {fast_divide(carry, sum), (max + fast_log2(sum)) * kLn2};
}

}  // namespace fda
