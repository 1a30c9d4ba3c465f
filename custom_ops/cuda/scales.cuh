// Where a quantised cache's scales enter. Tiles are widened to 16 bits unscaled, which is exact, and the
// scales are applied in float32 on the side that has fewer values:
//
//                 K                                 V
//   by head       the scores' factor                the output's factor
//   by token      the scores                        the weights, after they are summed
//   by channel    the query, which is rounded       the output
//
// A zero point is subtracted as the tile is widened.
#pragma once

#include "cuda/attend.cuh"

namespace fda {

FDA_DEVICE float head_scale(const Pages& cache, const Item& item) {
  if (!kQuantised || kByChannel || kByToken) return 1;
  return load_float<Element>(cache.scales.read, item.kv_head, cache.scales.number);
}

// The entries of an even channel and the next. Past the head's end, where nothing counts, they are its last.
// It has no branch, so that many can be in flight.
FDA_DEVICE float2 channel_pair(const Floats& floats, int kv_head, int dim, int channel) {
  const bool is_long = floats.dtype == Dtype::kFloat32;
  const uint32_t* words = static_cast<const uint32_t*>(floats.data) +
                          (unsigned(kv_head * dim + min(channel, dim - 2)) >> !is_long);
  const uint32_t first = words[0], second = words[is_long];
  return is_long ? float2{__uint_as_float(first), __uint_as_float(second)} : unpack<Element>(first);
}

// For each of a lane's two rows, the factor from a product of its query and a widened key to an exponent
// of 2.
struct ScoreFactors {
  float of[2];

  // Without a quantised K they are a constant, which takes no register.
  FDA_DEVICE ScoreFactors or_plain(const Params& p) const {
    return kQuantised ? *this : ScoreFactors{p.scale_log2, p.scale_log2};
  }
};

// Turns a row's query into a Query for a quantised K, and returns its score factor. Four neighbouring lanes
// share the row, and pair(i) is a reference to channel 8i + 2 * (lane % 4) and the next. A power of two
// brings the largest near the top of fp16's range, so bfloat16 loses nothing that counts.
template <int kUnroll, class Pair>
FDA_DEVICE float convert_query(const Params& p, const Item& item, Pair pair) {
  const float factor = __fmul_rn(p.scale_log2, head_scale(p.key_cache, item));
  if (kIsHalf<Element> && !kByChannel) return factor;
  const int kv_head = item.kv_head, channel = lane_id() % 4 * 2;
  const auto values = [&](int i) {
    const float2 q = unpack<Element>(pair(i));
    if (!kByChannel) return q;
    const float2 scales = channel_pair(p.key_cache.scales.read, kv_head, p.shape.qk_dim, 8 * i + channel);
    return float2{q.x * scales.x, q.y * scales.y};
  };
  float largest = 0;
#pragma unroll kUnroll
  for (int i = 0; i < kQkDim / 8; ++i)
    largest = fmaxf(largest, fmaxf(fabsf(values(i).x), fabsf(values(i).y)));
  largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
  largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
  const int shift = max(__float_as_int(largest) >> 23, 14) - 140;  // to 2^13 and up
  const float up = __int_as_float((127 - shift) << 23);
#pragma unroll kUnroll
  for (int i = 0; i < kQkDim / 8; ++i) pair(i) = pack<Query>(values(i).x * up, values(i).y * up);
  return fmaxf(factor * __int_as_float((127 + shift) << 23), 1e-37f);  // 0 would make a masked score NaN
}

// The same for a warp's 16 rows from `first_row` on, in a tile in shared memory.
template <int kTileRows>
FDA_DEVICE ScoreFactors convert_queries(const Params& p, const Item& item, char* tile, int first_row) {
  const auto convert = [&](int row) {
    const uint32_t offset = tile_offset<kTileRows>(row, 0) + lane_id() % 4 * 4;
    return convert_query<2>(p, item, [&](int i) -> uint32_t& {
      return *reinterpret_cast<uint32_t*>(tile + tile_advance<kTileRows>(offset, i));
    });
  };
  return {convert(first_row + lane_id() / 4), convert(first_row + lane_id() / 4 + 8)};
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
  using T = std::conditional_t<kIsK, Query, Weight>;
  static constexpr bool kShifts = kFormat == Format::kInt4;

 public:
  FDA_DEVICE ChunkWidener(const Params& p, int kv_head, int channel) {
    const Floats& zero = (kIsK ? p.key_cache : p.value_cache).scales.zero;
#pragma unroll
    for (int i = 0; i < 4 * kShifts; ++i) {
      const float2 both = channel_pair(zero, kv_head, kIsK ? p.shape.qk_dim : p.shape.v_dim, channel + 2 * i);
      shifts_[i] = pack<T>(-both.x, -both.y);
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
    const auto pair = [&](int i) { return widen_pair<kFormat, T>(codes, i, shifts_[i]); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

 private:
  uint32_t shifts_[4] = {};
};

}  // namespace fda
