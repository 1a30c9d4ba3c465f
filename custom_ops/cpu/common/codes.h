// Reading a quantised cache. rules/format.h says what its codes mean.
// widen() takes the shortest way from a code to a float32, and leaves the rest to HeadScales.
#pragma once

#include "cpu/common/elements.h"
#include "rules/format.h"

namespace fda::cpu {

enum class Int8 : uint8_t {};
enum class Fp8 : uint8_t {};
enum class Int4 : uint8_t {};  // two channels

// The elements that hold so many channels.
template <class T>
constexpr int elements(int channels) {
  return std::is_same_v<T, Int4> ? unsigned(channels) / 2 : channels;
}

// A quantised head is whole vectors for every instruction set.
template <class T>
constexpr bool kHasTails = kRowsHaveTails && sizeof(T) > 1;

// Calls f(T{}) with the element type of a cache.
template <class F>
void with_cache_element(const Shape& shape, F f) {
  if (shape.format == Format::kPlain) return with_element(shape.dtype, f);
  if (shape.format == Format::kInt4) return f(Int4{});
  return is_fp8(shape.format) ? f(Fp8{}) : f(Int8{});
}

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

#if defined(__AVX512F__)
constexpr Bits kInt4Places = Bits{} + 1;
FDA_HOT Ints bytes_as_ints(const void* from) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
FDA_HOT Halves signed_bytes_as_halves(const void* from) {
  return Halves(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}
FDA_HOT Vec widen(const Int4* from) {
  const Bits words = __builtin_shuffle(Bits(_mm512_set1_epi64(load<int64_t>(from))), Bits(kLaneIds) / 8);
  return __builtin_shuffle(__builtin_convertvector(kLaneIds - code_bias(Format::kInt4), Vec),
                           words >> Bits(kLaneIds) % 8 * 4);
}
#else
#if defined(__AVX2__)
FDA_HOT __m128i eight_bytes(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
FDA_HOT Ints bytes_as_ints(const void* from) { return Ints(_mm256_cvtepu8_epi32(eight_bytes(from))); }
FDA_HOT Halves signed_bytes_as_halves(const void* from) {
  return Halves(_mm_cvtepi8_epi16(eight_bytes(from)));
}
#else
FDA_HOT Ints bytes_as_ints(const void* from) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(__builtin_convertvector(load<Bytes>(from), Halves), Ints);
}
FDA_HOT Halves signed_bytes_as_halves(const void* from) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Halves);
}
#endif
// Each code stays where it lies in the word, which spares a shift.
constexpr Bits kInt4Places = (Bits{} + 1) << Bits(kLaneIds) * 4;
FDA_HOT Vec widen(const Int4* from) {
  const Bits word = Bits{} + load<std::conditional_t<kLanes == 8, uint32_t, uint16_t> >(from);
  return __builtin_convertvector(Ints((word & kInt4Places * 15) - kInt4Places * code_bias(Format::kInt4)),
                                 Vec);
}
#endif

FDA_HOT Vec widen(const Int8* from) {
  return __builtin_convertvector(bytes_as_ints(from) - code_bias(Format::kInt8), Vec);
}

// By way of float16, whose top exponent bit is set only for NaN. After the shift that bit repeats the sign,
// and adding one to the code flips it only for NaN.
template <class V>
FDA_HOT V fp8_as_float16(V sign_extended) {
  const V shifted = sign_extended << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}
FDA_HOT Vec widen(const Fp8* from) {
  const Halves halves = fp8_as_float16(signed_bytes_as_halves(from));
  return widen(reinterpret_cast<const Float16*>(&halves));
}

// widen_span() reads this many vectors at once. Every head is a whole number of spans.
template <class T>
constexpr int kSpan = std::is_same_v<T, Fp8> && kLanes == 8 ? 2 : 1;

template <class T>
FDA_HOT void widen_span(const T* from, Vec (&to)[1]) {
  to[0] = widen(from);
}
#if defined(__AVX2__) && !defined(__AVX512F__)
FDA_HOT void widen_span(const Fp8* from, Vec (&to)[2]) {
  using Wide = uint16_t __attribute__((vector_size(32)));
  const auto halves = __m256i(fp8_as_float16(Wide(_mm256_cvtepi8_epi16(load<__m128i>(from)))));
  to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  to[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}
#endif

// What widen() makes of a code that stands for 1, in each lane: a power of two.
inline Vec widened_one(Format format) {
  return format == Format::kInt4 ? __builtin_convertvector(kInt4Places, Vec)
                                 : splat(is_fp8(format) ? 0x1p-8f : 1);
}

// A row of any cache, as widen_row() does it.
template <class T>
FDA_HOT void widen_cache_row(const T* from, int dim, float* to) {
  if constexpr (sizeof(T) > 1) {
    widen_row(from, dim, to);
  } else {
    for (int c = 0; c < dim; c += kSpan<T> * kLanes) {
      Vec span[kSpan<T>];
      widen_span(from + elements<T>(c), span);
      FDA_UNROLL for (int i = 0; i < kSpan<T>; ++i) store(to + c + i * kLanes, span[i]);
    }
  }
}

// The scales of one head of a quantised cache that are the same for all its tokens: a value is
// (widen() - zero) * factor, times the token's scale if it has one.
struct HeadScales {
  float factor[kMaxDim], zero[kMaxDim];

  HeadScales(Format format, const Scales& scales, int head, int dim) {
    const int64_t first = scale_index(format, scales, 0, head, 0, 0);
    if (by_channel(format)) {
      widen_row(scales.read, first, dim, factor);
    } else {
      const float read = by_token(format)   ? 1
                         : scales.read.data ? widen_one(scales.read, first)
                                            : scales.number;
      std::fill_n(factor, dim, read);
    }
    if (scales.zero.data) {
      widen_row(scales.zero, first, dim, zero);
    } else {
      std::fill_n(zero, dim, 0.f);
    }
    const Vec one = widened_one(format), inverse = 1 / one;
    for (int c = 0; c < dim; c += kLanes) {
      store(factor + c, load(factor + c) * inverse);
      store(zero + c, load(zero + c) * one);
    }
  }
};

}  // namespace fda::cpu
