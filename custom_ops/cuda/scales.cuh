// Where a quantised cache's scales enter. Tiles are widened to 16 bits unscaled, which is exact, and the
// scales are applied in float32 on the side that has fewer values:
//
//                 K                                 V
//   by head       the scores' factor                the output's factor
//   by token      the scores                        the weights, after they are summed
//   by channel    as the tile is widened, rounded   the output; the zero point as the tile is widened
#pragma once

#include "cuda/attend.cuh"

namespace fda {

FDA_DEVICE float head_scale(const Pages& cache, const Item& item) {
  if (!kQuantised || kByChannel || kByToken) return 1;
  return load_float<Element>(cache.scales.read, item.kv_head, cache.scales.number);
}

// From a product of q and a widened key to an exponent of 2.
FDA_DEVICE float score_factor(const Params& p, const Item& item) {
  return kQuantised ? __fmul_rn(p.scale_log2, head_scale(p.key_cache, item)) : p.scale_log2;
}

// Two neighbouring channels' entries, or zeros past the head's end.
FDA_DEVICE float2 channel_pair(const Floats& floats, int kv_head, int dim, int channel) {
  const int at = kv_head * dim + channel;
  return channel < dim ? float2{load_float<Element>(floats, at), load_float<Element>(floats, at + 1)}
                       : float2{};
}

// Two channels of a row's result, from their accumulators. The sum with 0 leaves one kind of zero.
FDA_DEVICE uint32_t pack_output(const Params& p, const Item& item, int channel, float2 values, float factor) {
  if constexpr (kByChannel) {
    const float2 scales = channel_pair(p.value_cache.scales.read, item.kv_head, p.shape.v_dim, channel);
    values = {__fmul_rn(values.x, scales.x), __fmul_rn(values.y, scales.y)};
  }
  return kInvariant ? pack<Element>(fmaf(values.x, factor, 0), fmaf(values.y, factor, 0))
                    : pack<Element>(values.x * factor, values.y * factor);
}

// The scales of a tile's keys, with kByToken. V's are 0 where no key is live.
template <int kKeys>
struct alignas(16) TokenScales {
  float k[kByToken ? kKeys : 1], v[kByToken ? kKeys : 1];
};

// Widens the codes of 8 channels of one head, from `channel` on.
template <bool kIsK>
class ChunkWidener {
  using T = std::conditional_t<kIsK, Element, Weight>;
  static constexpr bool kScales = kByChannel && kIsK, kShifts = kFormat == Format::kInt4;

 public:
  FDA_DEVICE ChunkWidener(const Params& p, int kv_head, int channel) {
    const Scales& scales = (kIsK ? p.key_cache : p.value_cache).scales;
    const auto pair = [&](const Floats& floats, int i, float sign) {
      const float2 both =
          channel_pair(floats, kv_head, kIsK ? p.shape.qk_dim : p.shape.v_dim, channel + 2 * i);
      return pack<T>(sign * both.x, sign * both.y);
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kScales) scales_[i] = pair(scales.read, i, 1);
      if (kShifts) shifts_[i] = pair(scales.zero, i, -1);
    }
  }

  FDA_DEVICE static Codes load(uint32_t from) {
    Codes codes = {};
    if (kCacheBits == 4)
      asm volatile("ld.shared.b32 %0, [%1];" : "=r"(codes.x) : "r"(from) : "memory");
    else
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(codes.x), "=r"(codes.y) : "r"(from) : "memory");
    return codes;
  }

  FDA_DEVICE uint4 widen(Codes codes) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = widen_pair<kFormat, T>(codes, i);
      if (kShifts) pairs[i] = add_pairs<T>(pairs[i], shifts_[i]);
      if (kScales) pairs[i] = multiply_pairs<T>(pairs[i], scales_[i]);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

 private:
  uint32_t scales_[4], shifts_[4];
};

}  // namespace fda
