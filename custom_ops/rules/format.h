// The arithmetic of quantised caches and outputs. A *code* is what is stored: a byte, or half of one.
//
//   kInt8, kInt8ByChannel   code = clamp(rne(x * write), -127, 127) + 128       x = (code - 128) * read
//   kInt4                   code = clamp(rne(x * write + zero), -8, 7) + 8      x = (code - 8 - zero) * read
//   kFp8, kFp8ByToken       code = e4m3(x * write), or e4m3(x / read)           x = e4m3's value * read
//
// Without `write`, x * write is x / read.
// kInt4 has scales by channel, and keeps channel 2i in the low half of byte i.
#pragma once

#include <cmath>
#include <cstring>

#include "rules/abi.h"

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

namespace fda {

constexpr float kFp8Max = 448;

FDA_INLINE constexpr bool is_fp8(Format f) { return f == Format::kFp8 || f == Format::kFp8ByToken; }
FDA_INLINE constexpr bool by_channel(Format f) { return f == Format::kInt8ByChannel || f == Format::kInt4; }
FDA_INLINE constexpr bool by_token(Format f) { return f == Format::kFp8ByToken; }
FDA_INLINE constexpr int code_bits(Format f) { return f == Format::kInt4 ? 4 : 8; }
FDA_INLINE constexpr int code_bias(Format f) { return f == Format::kInt4 ? 8 : 128; }  // of the integer ones

// Rounds to nearest even and saturates. NaN stays NaN.
FDA_INLINE uint8_t encode_e4m3(float x) {
#ifdef __CUDA_ARCH__
  return __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3);
#else
  const float size = std::fabs(x) < kFp8Max ? std::fabs(x) : kFp8Max;
  uint32_t bits;
  std::memcpy(&bits, &size, sizeof bits);
  const uint32_t normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const uint32_t code = size < 0x1p-6f ? uint32_t(std::nearbyint(size * 0x1p9f)) : normal;
  return std::isnan(x) ? 0x7f : code | std::signbit(x) << 7;
#endif
}

// A channel of a row of codes, before its zero point and scale. The tiled kernels have faster ways.
FDA_INLINE float decode(Format format, const uint8_t* row, int channel) {
  const int code = format == Format::kInt4 ? row[channel / 2] >> channel % 2 * 4 & 15 : row[channel];
  if (!is_fp8(format)) return code - code_bias(format);
  const int exponent = code >> 3 & 15, units = exponent ? (8 + code % 8) << (exponent - 1) : code % 8;
  return code % 128 == 127 ? NAN : units * (code < 128 ? 0x1p-9f : -0x1p-9f);
}

// Whether an entry of a tensor of scales, if there is one, is 0, negative, infinite or NaN.
FDA_INLINE bool is_bad_scale(const Floats& scales, int64_t i) {
  if (!scales.data) return false;
  if (scales.dtype == Dtype::kFloat32) return static_cast<const uint32_t*>(scales.data)[i] - 1 >= 0x7f7fffffu;
  return static_cast<const uint16_t*>(scales.data)[i] - 1u >=
         (scales.dtype == Dtype::kFloat16 ? 0x7bffu : 0x7f7fu);
}
FDA_INLINE bool is_bad_scale(const Scales& scales, int64_t i) {
  return is_bad_scale(scales.read, i) | is_bad_scale(scales.write, i);
}

// Looks at every `step`-th scale of K and V from `first` on. Scales by token are the write's own results.
FDA_INLINE bool has_bad_scale(const Shape& shape, const Pages& keys, const Pages& values, int first = 0,
                              int step = 1) {
  if (shape.format == Format::kPlain || by_token(shape.format)) return false;
  bool bad = false;
  for (int i = first; i < shape.kv_heads * keys.scales.head_stride; i += step)
    bad |= is_bad_scale(keys.scales, i);
  for (int i = first; i < shape.kv_heads * values.scales.head_stride; i += step)
    bad |= is_bad_scale(values.scales, i);
  return bad;
}

// Where a value's scale and zero point are.
FDA_INLINE int64_t scale_index(Format format, const Scales& scales, int page, int head, int offset,
                               int channel) {
  return page * scales.page_stride + head * scales.head_stride +
         (by_token(format)     ? offset
          : by_channel(format) ? channel
                               : 0);
}

// The scale that kFp8ByToken stores. Values are divided by it as stored, so its rounding costs nothing.
FDA_INLINE float token_scale(float largest_magnitude) { return largest_magnitude / kFp8Max; }

// x / read. A token of zeros has a scale of 0.
FDA_INLINE float divide_by_scale(float x, float read) { return x / fmaxf(read, 1e-12f); }

// `product` is x * write, rounded to the dtype of `write` as FastDeploy's kernels do.
FDA_INLINE uint8_t encode_integer(Format format, float product, float zero) {
  const float highest = code_bias(format) - 1, lowest = format == Format::kInt4 ? -8 : -127;
  const float sum = product + zero, clamped = sum > lowest ? sum < highest ? sum : highest : lowest;
  return uint8_t(int(rintf(clamped)) + code_bias(format));
}

// One value of attention's output. `shift` and `smooth` are 0 and 1 if they were not given.
FDA_INLINE uint8_t quantise_output(const QuantiseArgs& args, float x, float shift, float smooth) {
  const float scaled = (args.fp8 ? kFp8Max : 127.f) * ((x + shift) * smooth) * args.scale;
  const float clamped = fminf(fmaxf(args.fp8 ? scaled : rintf(scaled), args.lowest), args.highest);
  return args.fp8 ? encode_e4m3(clamped) : uint8_t(int8_t(clamped));
}

}  // namespace fda
