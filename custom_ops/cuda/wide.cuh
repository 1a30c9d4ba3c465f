// Mask, softmax and output for 16 rows of a wide item, in the accumulator layout that mma and wgmma share:
// value i of a lane is row lane / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "cuda/merge.cuh"

namespace fda {

// A row keeps its maximum until a score exceeds it by this much, in base 2. Weights then reach 256, which
// 16-bit P holds as precisely as 1, and after the first tiles the output is almost never rescaled.
constexpr float kMaxLag = 8.f;

// Returns the factor for the row's output so far.
FDA_DEVICE float follow_peak(RowState& row, float peak) {
  const float max = peak > row.max + kMaxLag ? peak : row.max;
  const float carry = carry_factor(row.max, max);
  row = {max, row.sum * carry};
  return carry;
}

// Replaces the scores of the keys that a row does not see, which may be NaN. `first_row` is the warp's.
template <int kScores>
FDA_DEVICE void mask_scores(const Params& p, const Item& item, Range shared, int first_row, int first_key,
                            float (&scores)[kScores]) {
  if (first_key >= shared.begin && first_key + 2 * kScores <= shared.end) return;
  const int lane = lane_id();
  // One bit for each of the lane's columns in a row, set below `key`. Testing bits takes half the
  // instructions.
  const auto columns_below = [&](int key) {
    const unsigned ahead = max(key - first_key - lane % 4 * 2, 0);
    return __funnelshift_lc(~0u, 0, ahead / 8 * 2 + min(ahead % 8, 2u));
  };
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Range keys = keys_of_row(p, item, first_row + lane / 4 + 8 * r);
    const uint32_t seen = columns_below(keys.end) & ~columns_below(keys.begin);
#pragma unroll
    for (int column = 0; column < kScores / 2; ++column) {
      float& score = scores[column / 2 * 4 + 2 * r + column % 2];
      score = seen & 1u << column ? score : -INFINITY;
    }
  }
}

struct WideSoftmax {
  RowState rows[2] = {{-INFINITY, 0}, {-INFINITY, 0}};  // each lane sums its own columns until the end
  float carry[2];

  // Moves the maxima if these scores need it. Returns true, for the whole warp, if rescale() must follow.
  template <int kScores>
  FDA_DEVICE bool follow(const float (&scores)[kScores], float scale_log2) {
    const auto any_too_high = [&](const float (&peak)[2]) {
      return __any_sync(~0u, !(peak[0] <= rows[0].max + kMaxLag && peak[1] <= rows[1].max + kMaxLag));
    };
#if __CUDA_ARCH__ >= 900
    // Hopper takes the maximum of three integers at once, and floats from 0 up are in the order of their
    // bits. This bound settles the matter in half the instructions unless a row's maximum is below -kMaxLag.
    int bits[4] = {};
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      bits[i / 2 % 4] =
          __vimax3_s32(bits[i / 2 % 4], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    if (!any_too_high({__int_as_float(max(bits[0], bits[2])) * scale_log2,
                       __int_as_float(max(bits[1], bits[3])) * scale_log2})) {
      return false;
    }
#endif
    float peak[2];
    find_peaks(scores, scale_log2, peak);
    if (!any_too_high(peak)) return false;
#pragma unroll
    for (int r = 0; r < 2; ++r) carry[r] = follow_peak(rows[r], over_columns(peak[r]));
    return true;
  }

  // The same for an item's first tile.
  template <int kScores>
  FDA_DEVICE void start(const float (&scores)[kScores], float scale_log2) {
    float peak[2];
    find_peaks(scores, scale_log2, peak);
#pragma unroll
    for (int r = 0; r < 2; ++r) rows[r] = {over_columns(peak[r]), 0};
  }

  template <int kScores>
  FDA_DEVICE static void find_peaks(const float (&scores)[kScores], float scale_log2, float (&peak)[2]) {
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kScores; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) peak[r] = fmaxf(peaks[2 * r], peaks[2 * r + 1]) * scale_log2;
  }

  FDA_DEVICE static float over_columns(float peak) {
    peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
    return fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
  }

  // Turns scores kBegin to kEnd - 1 into weights.
  template <int kBegin, int kEnd, int kScores>
  FDA_DEVICE void weigh(float (&scores)[kScores], float scale_log2) {
    float base[2] = {exponent_base(rows[0].max), exponent_base(rows[1].max)};
    // The neighbour has the same bases. Taking them from it keeps ptxas from moving a later run up to the
    // first.
    if (kBegin > 0) base[0] = __shfl_xor_sync(~0u, base[0], 1), base[1] = __shfl_xor_sync(~0u, base[1], 1);
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -base[i / 2 % 2]));
      rows[i / 2 % 2].sum += scores[i];
    }
  }

  FDA_DEVICE void rescale(float (&out)[kVDim / 2]) const {
#pragma unroll
    for (int i = 0; i < kVDim / 2; ++i) out[i] *= carry[i / 2 % 2];
  }
};

// Weights as A operands: registers 4k to 4k + 3 hold keys 16k to 16k + 15.
template <int kScores, int kPairs>
FDA_DEVICE void pack_weights(const float (&weights)[kScores], uint32_t (&packed)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kScores / 2; ++i) packed[i] = pack<Element>(weights[2 * i], weights[2 * i + 1]);
}

FDA_DEVICE void sum_over_columns(RowState (&rows)[2]) {
#pragma unroll
  for (RowState& row : rows) {
    row.sum += __shfl_xor_sync(~0u, row.sum, 1);
    row.sum += __shfl_xor_sync(~0u, row.sum, 2);
  }
}

// Stores finished rows through the warp's own staging tile of kColumns, so that lanes write whole lines.
template <int kColumns>
FDA_DEVICE void store_rows(const Params& p, const Item& item, int first_row, const float (&out)[kVDim / 2],
                           const RowState (&rows)[2], uint32_t staging) {
  const int lane = lane_id();
  float factor[2] = {finish_factor(rows[0]), finish_factor(rows[1])};
  if (p.sinks || p.lse) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + lane / 4 + 8 * r;
      factor[r] =
          finish_row(p, row_of(p, item, min(row, item.rows - 1)), rows[r], row < item.rows && lane % 4 == 0);
    }
  }
  const RowChunks row_chunks(p, item, p.out);
  uint4* base = static_cast<uint4*>(p.out.data) + lane % 8;
  const int own_row = first_row + lane / 8, rows_left = item.rows - own_row,
            columns_left = p.shape.v_dim - lane % 8 * 8;
#pragma unroll
  for (int first = 0; first < kVDim; first += kColumns) {
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      const float* values = out + first / 2 + 8 * block;
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack<Element>(values[2 * i] * factor[i % 2], values[2 * i + 1] * factor[i % 2]);
      store_block(staging, lane, 2 * block, pairs);
    }
    __syncwarp();
    uint4 chunks[kColumns / 16];
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      chunks[i] =
          load_shared(staging + tile_offset<kWarpRows>(i % 2 * 4 + lane / 8, lane % 8) + i / 2 * 8 * 128);
    }
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      const int row = i % 4 * 4, column = first + i / 4 * 64;
      store_global(base + row_chunks.of(own_row + row) + column / 8, chunks[i],
                   row < rows_left && column < columns_left);
    }
  }
}

// Ends a warp's rows of an item, whole or a piece.
template <int kTileRows, int kStagedColumns, int kMergeBatch>
FDA_DEVICE void finish_wide(const Params& p, const Item& item, int first_row, float (&out)[kVDim / 2],
                            RowState (&rows)[2], uint32_t staging) {
  if (first_row >= item.rows) return;
  sum_over_columns(rows);
  if (merge_pieces<kWide, kTileRows / kWarpRows, kMergeBatch>(p, item, first_row / kWarpRows, out, rows)) {
    store_rows<kStagedColumns>(p, item, first_row, out, rows, staging);
  }
}

}  // namespace fda
