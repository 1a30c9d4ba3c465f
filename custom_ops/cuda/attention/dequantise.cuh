// Turns a cache's codes into the model's dtype, for the kernels that copy keys out of it.
#pragma once

#include "cuda/common/codes.cuh"

namespace fda {

// For 8 channels of one head. T is the model's dtype.
template <class T>
class Dequantiser {
 public:
  FDA_DEVICE Dequantiser(Format format, const Pages& cache, int head, int channel)
      : format_(format), cache_(cache), head_(head), channel_(channel) {
    const Scales& scales = cache.scales;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int64_t index = scale_index(format, scales, 0, head, 0, channel + i);
      scales_[i] = by_token(format) ? 1 : load_float<T>(scales.read, index, scales.number);
      zeros_[i] = format == Format::kInt4 ? load_float<T>(scales.zero, index, 0) : 0;
    }
  }

  struct Stored {
    Codes codes;
    float scale;  // the token's, if it has one
  };

  FDA_DEVICE Stored load(int page, int offset) const {
    const uint8_t* from = cache_.at<uint8_t>(page, head_, offset) + channel_ * code_bits(format_) / 8;
    const Scales& scales = cache_.scales;
    return {format_ == Format::kInt4 ? Codes{*reinterpret_cast<const uint32_t*>(from)}
                                     : *reinterpret_cast<const Codes*>(from),
            by_token(format_)
                ? load_float<T>(scales.read, scale_index(format_, scales, page, head_, offset, 0))
                : 1};
  }

  // They are rounded to nearest. With a `dither`, of 16 bits that differ from key to key, they are rounded
  // away from 0 or towards it, so that the mean is exact.
  FDA_DEVICE uint4 values(Stored stored, int dither = -1) const {
    const auto scaled = [&](float value, int i) {
      if (format_ == Format::kInt4) value = value * kNibbleUnit - code_bias(format_) - zeros_[i];
      value *= by_token(format_) ? stored.scale : scales_[i];
      constexpr int kLostBits = kIsHalf<T> ? 13 : 16;
      if (dither >= 0 && isfinite(value))
        value = __uint_as_float((__float_as_uint(value) + (dither >> (16 - kLostBits))) & (~0u << kLostBits));
      constexpr float kLargestHalf = 65504;  // which quantising may have rounded up
      return kIsHalf<T> && fabsf(value) > kLargestHalf ? copysignf(kLargestHalf, value) : value;
    };
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<__half>(format_ == Format::kInt4 ? widen_pair<Format::kInt4>(stored.codes, i)
                                         : is_fp8(format_) ? widen_pair<Format::kFp8>(stored.codes, i)
                                                           : widen_pair<Format::kInt8>(stored.codes, i));
      pairs[i] = pack<T>(scaled(pair.x, 2 * i), scaled(pair.y, 2 * i + 1));
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

 private:
  const Format format_;
  const Pages& cache_;
  const int head_, channel_;
  float scales_[8], zeros_[8];
};

}  // namespace fda
