// A vector of float32 as wide as the instruction set allows. This file, elements.h and codes.h hold all the
// code that differs between instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// For the functions of an inner loop, whose accumulators must stay in registers.
#define FDA_HOT inline __attribute__((always_inline))
#define FDA_UNROLL _Pragma("GCC unroll 16")

namespace fda::cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using EachLane = std::make_integer_sequence<int, kLanes>;

template <class V = Vec>
FDA_HOT V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
FDA_HOT void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
FDA_HOT Vec splat(float x) { return x - Vec{}; }  // unlike x + 0, this is x for every x, so it costs nothing
FDA_HOT Vec max(Vec a, Vec b) { return a > b ? a : b; }
FDA_HOT Vec magnitudes(Vec v) { return Vec(Bits(v) & 0x7fffffff); }

// Stops the compiler from loading `v` again for each use, which would make loads outnumber the arithmetic.
// It also keeps a product from being fused into a later addition.
FDA_HOT Vec in_register(Vec v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm("" : "+w"(v));
#endif
  return v;
}

// a * b + c. Spelt out because some compiler tunings decline to fuse a chain of these.
FDA_HOT Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__FP_FAST_FMAF)
  FDA_UNROLL for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

template <int... kLane>
constexpr Ints lane_ids(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
constexpr Ints kLaneIds = lane_ids(EachLane{});

// The largest lane, in every lane.
FDA_HOT Vec max_of_lanes(Vec v) {
  FDA_UNROLL for (int step = 1; step < kLanes; step *= 2) v = max(v, __builtin_shuffle(v, kLaneIds ^ step));
  return v;
}

// `x` is padded with zeros to whole vectors.
inline float largest_magnitude(const float* x, int dim) {
  Vec largest = {};
  for (int c = 0; c < dim; c += kLanes) largest = max(magnitudes(load(x + c)), largest);
  return max_of_lanes(largest)[0];
}

FDA_HOT float sum_of_lanes(Vec v) {
  FDA_UNROLL for (int step = 1; step < kLanes; step *= 2) v += __builtin_shuffle(v, kLaneIds ^ step);
  return v[0];
}

// Lane i gets the sum of the lanes of v[i].
// Each level halves the vectors with one blend and one shuffle a pair.
template <int kCount = kLanes>
FDA_HOT Vec sum_of_each(const Vec* v) {
  if constexpr (kCount == 1) {
    return *v;
  } else {
    constexpr int kHalf = kCount / 2;
    const Vec a = sum_of_each<kHalf>(v), b = sum_of_each<kHalf>(v + kHalf);
    const Ints from_b = (kLaneIds & kHalf) * (kLanes / kHalf);
    return __builtin_shuffle(a, b, kLaneIds + from_b) + __builtin_shuffle(a, b, (kLaneIds ^ kHalf) + from_b);
  }
}

// 2^x for x <= 0, within 3e-7 and exactly 1 at 0. NaN stays NaN. Results under 2^-100 become 0: no float32
// sum would notice them, and their products with V would be subnormal, which some cores handle very slowly.
FDA_HOT Vec exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves round(x) + 127, a biased exponent, in the low bits
  constexpr float kTaylor[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f,
                               0.240226507f,   0.693147181f,   1.f};
  const Vec rounded = x + kRounder;
  const Vec fraction = x - (rounded - kRounder);
  Vec power = splat(1.54035304e-4f);
  FDA_UNROLL for (float coefficient : kTaylor) power = mul_add(power, fraction, splat(coefficient));
  return x < -100.f ? Vec{} : power * Vec(Bits(rounded) << 23);
}

// exponent_base() of rules/softmax.h, in each lane.
FDA_HOT Vec exponent_bases(Vec max) { return max == -__builtin_inff() ? Vec{} : max; }

}  // namespace fda::cpu
