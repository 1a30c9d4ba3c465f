// The decode loop's arithmetic. Each warp takes its own 16 keys of every tile and keeps its own online
// softmax, and the warps are summed once, at the item's end. The products are transposed (S' = K Q', O' = V'
// P'), so that keys fill the 16-row side of mma and the few query rows take the side of 8.
//
// In block b of 8 rows, a lane holds rows 8b + 2 * (lane % 4) and the next,
// at the keys or channels lane / 4 and lane / 4 + 8.
#pragma once

#include "cuda/attention/wide.cuh"

namespace fda {

// Shared memory in which kWarps warps sum their results, kRows rows at a time.
template <int kWarps, int kRows>
struct alignas(16) NarrowSums {
  float values[kWarps][kRows][kVDim + 4];  // padded against bank conflicts
  RowState states[kWarps][kRows];
};

// A *slice* is 16 keys of a tile. With more warps than slices, the warps of one slice divide V's channels.
template <int kBlocks, int kTileKeys, int kAllWarps>
class NarrowWarp {
  static constexpr int kSlices = kTileKeys / 16, kChannels = kVDim * kSlices / kAllWarps;

 public:
  // Reads Q from a tile of kQRows rows.
  template <int kQRows>
  FDA_DEVICE void start(const Params& p, const Item& item, uint32_t q_tile, int warp) {
    const int lane = lane_id();
    first_key_ = warp % kSlices * 16;
    first_channel_ = kChannels < kVDim ? warp / kSlices * kChannels : 0;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const uint32_t offset = tile_offset<kQRows>(8 * b + lane % 8, lane / 8);
#pragma unroll
      for (int i = 0; i < kQkDim / 32; ++i)
        load_matrices(q_[b] + 4 * i, q_tile + tile_advance<kQRows>(offset, 4 * i));
      if constexpr (kQuantised) {  // here a lane holds row lane / 4
        const float2 own = convert_query(p, item, [&](int i) -> uint32_t& { return q_[b][i]; });
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          factors_[b].of[r] = __shfl_sync(~0u, own.x, lane % 4 * 8 + 4 * r);
          if (kHasZeros) factors_[b].offsets[r] = __shfl_sync(~0u, own.y, lane % 4 * 8 + 4 * r);
        }
      }
#pragma unroll
      for (float& value : out_[b]) value = 0;
      rows_[b][0] = rows_[b][1] = {-INFINITY, 0};
    }
  }

  // For the item, or under a pattern for each of its runs.
  FDA_DEVICE void start_run(const Params& p, const Item& item) {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks * kSparse; ++i) {
      const int row = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      seen_[i / 2][i % 2] =
          keys_in_run(p, item, row, kMasksAny ? mask_of(p, item, row).keys : plain_keys_of(p, item, row));
    }
  }

  FDA_DEVICE int first_key() const { return first_key_; }  // within a tile

  FDA_DEVICE void score(uint32_t k_tile) {
    const uint32_t offset = tile_offset<kTileKeys>(first_key_ + lane_id() % 16, lane_id() / 16);
    float halves[kBlocks][2][4] = {};  // two chains of dependent products
#pragma unroll
    for (int i = 0; i < kQkDim / 16; ++i) {
      uint32_t k[4];
      load_matrices(k, k_tile + tile_advance<kTileKeys>(offset, 2 * i));
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) mma<Half>(halves[b][i % 2], k, q_[b] + 2 * i);
    }
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i)
      scores_[i / 4][i % 4] = halves[i / 4][0][i % 4] + halves[i / 4][1][i % 4];
  }

  // The warp's keys in this tile start at `first_key`, and those below `first_new` do not count.
  FDA_DEVICE void weigh(const Params& p, const Item& item, Range unmasked,
                        const TokenScales<kTileKeys>& scales, int first_key, int first_new = 0) {
    if constexpr (kListed) first_key = unpack_key<kTileKeys>(p, item.listing(), first_key).key;
    const int lane = lane_id();
    const auto row_at = [&](int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; };
    const auto place_at = [&](int i) { return first_key_ + scales.place(lane / 4 + i / 2 % 2 * 8); };
    const auto key_at = [&](int i) { return lane / 4 + i / 2 % 2 * 8; };
#pragma unroll
    for (int i = 0; i < 4 * kBlocks * kByToken; ++i) scores_[i / 4][i % 4] *= scales.k[place_at(i)];
#pragma unroll
    for (int i = 0; i < 4 * kBlocks * kHasZeros; ++i) scores_[i / 4][i % 4] += factors_[i / 4].offsets[i % 2];
#pragma unroll
    for (int b = 0; b < kBlocks * kOnlyCaps; ++b) cap_scores(p, true, scores_[b]);
    if constexpr (kAdjustsAny || kOnlyBiases) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) scale_and_cap<1>(p, factors_[b].or_plain(p), scores_[b]);
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        float& score = scores_[i / 4][i % 4];
        if (p.slopes.data)
          score = RowBias(p, item, row_at(i), sequence_key(p, item, first_key) + lane / 4)
                      .add_to(score, i / 2 % 2 * 8);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kBlocks * kByToken; ++i) {
      float& score = scores_[i / 4][i % 4];
      score = fmaf(score, kAdjustsAny ? 1.f : factors_[i / 4].of[i % 2], scales.v_log2[place_at(i)]);
    }
    if (first_key < max(unmasked.begin, first_new) || first_key + 16 > unmasked.end) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        const int key = first_key + key_at(i);
        const bool seen =
            kSparse     ? seen_[i / 4][i % 2].contains(key) &&
                              !(kMasksAny && mask_of(p, item, row_at(i)).hides(sequence_key(p, item, key)))
            : kMasksAny ? mask_of(p, item, row_at(i)).sees(key)
                        : plain_keys_of(p, item, row_at(i)).contains(key);
        if (!seen || key < first_new) scores_[i / 4][i % 4] = -INFINITY;
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kBlocks * kListed; ++i) {
      if (!(blocks_from(p, item, row_at(i), first_key) & 1)) scores_[i / 4][i % 4] = -INFINITY;
    }
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      float (&s)[4] = scores_[b];
      RowState(&rows)[2] = rows_[b];
      const auto factor = [&](int r) {
        return kOnlyBiases ? 1.f : after_adjusting(factors_[b].or_plain(p), r);
      };
      float peak[2] = {fmaxf(s[0], s[2]) * factor(0), fmaxf(s[1], s[3]) * factor(1)};
      if (__any_sync(~0u, peak[0] > rows[0].max + kMaxLag<Half> || peak[1] > rows[1].max + kMaxLag<Half>)) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#pragma unroll
          for (int step = 4; step < 32; step *= 2)
            peak[r] = fmaxf(peak[r], __shfl_xor_sync(~0u, peak[r], step));
          const float carry = follow_peak<Half>(rows[r], peak[r]);
#pragma unroll
          for (int i = r; i < kChannels / 4; i += 2) out_[b][i] *= carry;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        s[i] = fast_exp2(fmaf(s[i], factor(i % 2), -exponent_base(rows[i % 2].max)));
        rows[i % 2].sum += kByToken ? s[i] * scales.v_inverse[place_at(i)] : s[i];
      }
      weights_[b][0] = transpose_matrix(pack<Half>(s[0], s[1]));
      weights_[b][1] = transpose_matrix(pack<Half>(s[2], s[3]));
    }
  }

  // V rows outside `live` may hold NaN, which a weight of 0 would not remove.
  FDA_DEVICE void accumulate(uint32_t v_tile, Range live, int first_key) {
    const int lane = lane_id();
    const uint32_t offset = tile_offset<kTileKeys>(first_key_ + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const auto multiply = [&](uint32_t keep_low, uint32_t keep_high) {
#pragma unroll
      for (int i = 0; i < kChannels / 16; ++i) {
        uint32_t v[4];
        load_matrices_transposed(v, v_tile + tile_advance<kTileKeys>(offset, first_channel_ / 8 + 2 * i));
#pragma unroll
        for (int j = 0; j < 4; ++j) v[j] &= j < 2 ? keep_low : keep_high;
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) mma<Half>(out_[b] + 4 * i, v, weights_[b]);
      }
    };
    const auto keep = [&](int key) {
      return (live.contains(key) ? 0xffffu : 0) | (live.contains(key + 1) ? 0xffff0000u : 0);
    };
    if (first_key >= live.begin && first_key + 16 <= live.end)
      multiply(~0u, ~0u);
    else
      multiply(keep(first_key + lane % 4 * 2), keep(first_key + lane % 4 * 2 + 8));
  }

  // Sums the warps, merges splits and stores. All kAllWarps warps call it.
  template <int kRows, class Sync>
  FDA_DEVICE void finish(const Params& p, const Item& item, int warp, NarrowSums<kSlices, kRows>& sums,
                         Sync sync) {
    const int lane = lane_id(), slice = warp % kSlices;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
#pragma unroll
      for (int step = 4; step < 32; step *= 2)
        rows_[i / 2][i % 2].sum += __shfl_xor_sync(~0u, rows_[i / 2][i % 2].sum, step);
    }
    // A warp ends the rows warp, warp + kAllWarps and so on. A lane has channels 64i + 2 * lane and the next.
    constexpr int kOwn = 8 * kBlocks / kAllWarps;
    float values[kOwn][kVDim / 32] = {};
    RowState states[kOwn];
#pragma unroll
    for (RowState& state : states) state = {-INFINITY, 0};
#pragma unroll
    for (int first_row = 0; first_row < 8 * kBlocks; first_row += kRows) {
      if (first_row >= item.rows) break;
      const int b = first_row / 8, row = lane % 4 * 2 - first_row % 8;
      sync();
      if (row >= 0 && row < kRows) {
#pragma unroll
        for (int i = 0; i < kChannels / 4; ++i)
          sums.values[slice][row + i % 2][first_channel_ + i / 2 * 8 + lane / 4] = out_[b][i];
        if (lane < 4 && warp == slice)
          sums.states[slice][row] = rows_[b][0], sums.states[slice][row + 1] = rows_[b][1];
      }
      sync();
#pragma unroll
      for (int own = first_row / kAllWarps; own * kAllWarps < first_row + kRows; ++own) {
        const int r = own * kAllWarps + warp - first_row;
        if (0 <= r && r < min(kRows, item.rows - first_row)) sum_row(sums, r, values[own], states[own]);
      }
    }
    const int own_rows = uniform(ceil_div(item.rows - warp, kAllWarps));
    if (own_rows <= 0 ||
        !NarrowMerge<kOwn, kBlocks == 1>(p, item, warp * kOwn, own_rows, values, states).run())
      return;
    const OutputScales scales(p, item);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      if (own < own_rows) store_row(p, item, scales, own * kAllWarps + warp, values[own], states[own]);
    }
  }

 private:
  template <int kRows>
  FDA_DEVICE static void sum_row(const NarrowSums<kSlices, kRows>& sums, int r, float* values,
                                 RowState& state) {
    const int lane = lane_id();
#pragma unroll
    for (int w = 0; w < kSlices; ++w) state.max = fmaxf(state.max, sums.states[w][r].max);
#pragma unroll
    for (int w = 0; w < kSlices; ++w) {
      const float carry = carry_factor(sums.states[w][r].max, state.max);
      state.sum += sums.states[w][r].sum * carry;
#pragma unroll
      for (int i = 0; i < kVDim / 64; ++i) {
        const float2 pair = reinterpret_cast<const float2*>(sums.values[w][r])[32 * i + lane];
        values[2 * i] += pair.x * carry;
        values[2 * i + 1] += pair.y * carry;
      }
    }
  }

  FDA_DEVICE static void store_row(const Params& p, const Item& item, const OutputScales& scales, int row,
                                   const float* values, RowState state) {
    const int lane = lane_id();
    const auto pair = [&](int i, float factor) {
      return scales.of_own(i, {values[2 * i], values[2 * i + 1]}, state.sum, factor);
    };
    if (__builtin_expect(gives_parts(item), 0)) {
      float2* to = part_values(p, part_row(p, item, row)) + lane;
#pragma unroll
      for (int i = 0; i < kVDim / 64; ++i) __stcg(to + 32 * i, pair(i, head_scale(p.value_cache, item)));
      if (lane == 0) store_part_state(p, item, row, state);
      return;
    }
    const Row at = row_of(p, item, row);
    const float factor = finish_row(p, at, state, lane == 0) * head_scale(p.value_cache, item);
    uint32_t* target = reinterpret_cast<uint32_t*>(p.out.at<Element>(at.token, at.head));
#pragma unroll
    for (int i = 0; i < kVDim / 64; ++i) {
      const float2 both = pair(i, factor);
      if (64 * i + 2 * lane >= p.shape.v_dim) continue;
      const uint32_t packed = pack<Element>(both.x, both.y);
      target[32 * i + lane] = packed;
      note_if_spoilt(p, {packed});
    }
  }

  int first_key_, first_channel_;
  uint32_t q_[kBlocks][kQkDim / 8], weights_[kBlocks][2];
  ScoreFactors factors_[kBlocks];
  float scores_[kBlocks][4], out_[kBlocks][kChannels / 4];
  RowState rows_[kBlocks][2];
  Range seen_[kBlocks][2];  // of the run, with kSparse
};

}  // namespace fda
