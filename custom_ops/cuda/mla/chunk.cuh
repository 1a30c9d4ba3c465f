// What MLA's write and its indexer do to a lane's chunk of 8 channels, in float32. T is the model's dtype.
#pragma once

#include "cuda/common/codes.cuh"
#include "rules/mla.h"

namespace fda {

struct Chunk {
  float x[8];

  template <class T>
  FDA_DEVICE static Chunk widen(uint4 bits) {
    const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y), c = unpack<T>(bits.z), d = unpack<T>(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  // Unlike rows, these need not be aligned.
  template <class T>
  FDA_DEVICE static Chunk load(const Floats& floats, int64_t first) {
    const bool wide = floats.dtype == Dtype::kFloat32;
    const char* from = static_cast<const char*>(floats.data) + first * (wide ? 4 : 2);
    if (uintptr_t(from) % 16 == 0) {
      if (!wide) return widen<T>(*reinterpret_cast<const uint4*>(from));
      const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
      return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    return of([&](int i) { return load_float<T>(floats, first + i); });
  }

  template <class F>
  FDA_DEVICE static Chunk of(F channel) {
    return {{channel(0), channel(1), channel(2), channel(3), channel(4), channel(5), channel(6), channel(7)}};
  }

  FDA_DEVICE float operator[](int i) const { return x[i]; }

  template <class T>
  FDA_DEVICE uint4 narrow() const {
    return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
  }

  FDA_DEVICE Codes encode() const {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({x[i], x[i + 1]}, __NV_SATFINITE, __NV_E4M3);
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }

  // `scale` is from index_scale(), and so has an exact inverse.
  FDA_DEVICE Codes index_codes(float scale) const {
    const float inverse = __uint_as_float(0x7f000000 - __float_as_uint(scale));
    return of([&](int i) { return x[i] * inverse; }).encode();
  }

  // Of kLanes neighbouring lanes. The whole warp calls this together.
  template <int kLanes>
  FDA_DEVICE float largest_magnitude() const {
    float largest = 0;
#pragma unroll
    for (float value : x) largest = fmaxf(largest, fabsf(value));
#pragma unroll
    for (int step = kLanes / 2; step; step /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
    return largest;
  }
};

// A channel after RoPE, rounded as in cuda/attention/write.cu.
FDA_DEVICE float turned(float x, float partner, float cos, float signed_sin) {
  return fmaf(x, cos, __fmul_rn(partner, signed_sin));
}
FDA_DEVICE void turn(float& a, float& b, float cos, float sin) {
  const float first = a;
  a = turned(a, b, cos, -sin), b = turned(b, first, cos, sin);
}

}  // namespace fda
