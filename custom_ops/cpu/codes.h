// Reading a quantised cache. rules/format.h says what its codes mean.
// widen() takes the shortest way from a code to a float32, and leaves the rest to HeadScales.
#pragma once

#include "cpu/elements.h"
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

constexpr float widened_unit(Format format) { return is_fp8(format) ? 256 : 1; }

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

#if defined(__AVX512F__)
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
FDA_HOT Vec widen(const Int4* from) {
  return __builtin_convertvector((Ints{} + load<int32_t>(from)) >> kLaneIds * 4 & 15, Vec) -
         code_bias(Format::kInt4);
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
FDA_HOT Vec widen(const Int4* from) {  // SSE2 cannot shift each lane by its own count
  const Ints in_place = (Ints{} + load<uint16_t>(from)) & Ints{0xf, 0xf0, 0xf00, 0xf000};
  return __builtin_convertvector(in_place, Vec) * Vec{1, 0x1p-4f, 0x1p-8f, 0x1p-12f} -
         code_bias(Format::kInt4);
}
#endif
#endif

FDA_HOT Vec widen(const Int8* from) {
  return __builtin_convertvector(bytes_as_ints(from) - code_bias(Format::kInt8), Vec);
}

// By way of float16, whose top exponent bit is set only for NaN. After the shift that bit repeats the sign,
// and adding one to the code flips it only for NaN.
FDA_HOT Vec widen(const Fp8* from) {
  const Halves shifted = signed_bytes_as_halves(from) << 7;
  const Halves halves = shifted ^ ((shifted + 0x80) & 0x4000);
  return widen(reinterpret_cast<const Float16*>(&halves));
}

// A row of any cache, as widen_row() does it.
template <class T>
FDA_HOT void widen_cache_row(const T* from, int dim, float* to) {
  if constexpr (sizeof(T) > 1) {
    widen_row(from, dim, to);
  } else {
    for (int c = 0; c < dim; c += kLanes) store(to + c, widen(from + elements<T>(c)));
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
      std::fill_n(factor, dim, read * widened_unit(format));
    }
    if (scales.zero.data) {
      widen_row(scales.zero, first, dim, zero);
    } else {
      std::fill_n(zero, dim, 0.f);
    }
  }
};

}  // namespace fda::cpu
