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
  const int lane = lane_id(), own_key = first_key + lane % 4 * 2;
  if (first_key + 2 * kScores > shared.end) {
    const int ends[2] = {keys_of_row(p, item, first_row + lane / 4).end - own_key,
                         keys_of_row(p, item, first_row + lane / 4 + 8).end - own_key};
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = i / 4 * 8 + i % 2 < ends[i / 2 % 2] ? scores[i] : -INFINITY;
  }
  if (first_key < shared.begin) {
    const int begins[2] = {keys_of_row(p, item, first_row + lane / 4).begin - own_key,
                           keys_of_row(p, item, first_row + lane / 4 + 8).begin - own_key};
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = i / 4 * 8 + i % 2 >= begins[i / 2 % 2] ? scores[i] : -INFINITY;
  }
}

struct WideSoftmax {
  RowState rows[2] = {{-INFINITY, 0}, {-INFINITY, 0}};  // each lane sums its own columns until the end
  float carry[2];

  // Turns scores into weights. Returns true, for the whole warp, if rescale() must follow.
  template <int kScores>
  FDA_DEVICE bool weigh(float (&scores)[kScores], float scale_log2) {
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kScores; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], scores[i]);
    float peak[2] = {fmaxf(peaks[0], peaks[1]) * scale_log2, fmaxf(peaks[2], peaks[3]) * scale_log2};
    const bool moved = __any_sync(~0u, peak[0] > rows[0].max + kMaxLag || peak[1] > rows[1].max + kMaxLag);
    if (moved) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        peak[r] = fmaxf(peak[r], __shfl_xor_sync(~0u, peak[r], 1));
        peak[r] = fmaxf(peak[r], __shfl_xor_sync(~0u, peak[r], 2));
        carry[r] = follow_peak(rows[r], peak[r]);
      }
    }
    const float base[2] = {exponent_base(rows[0].max), exponent_base(rows[1].max)};
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale_log2, -base[i / 2 % 2]));
      rows[i / 2 % 2].sum += scores[i];
    }
    return moved;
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

constexpr int kStagingBytes = kWarpRows * 128;

// Stores finished rows through the warp's own kStagingBytes of shared memory, so that lanes write whole lines.
FDA_DEVICE void store_rows(const Params& p, const Item& item, int first_row, const float (&out)[kVDim / 2],
                           const RowState (&rows)[2], uint32_t staging) {
  const int lane = lane_id();
  float factor[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + lane / 4 + 8 * r;
    factor[r] = finish_row(p, row_of(p, item, min(row, item.rows - 1)), rows[r], row < item.rows && lane % 4 == 0);
  }
  Element* targets[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Row at = row_of(p, item, first_row + 4 * i + lane / 8);
    targets[i] = p.out.at<Element>(at.token, at.head) + lane % 8 * 8;
  }
  const int rows_left = item.rows - first_row - lane / 8;
#pragma unroll
  for (int column = 0; column < kVDim; column += 64) {
    __syncwarp();
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const float* values = out + column / 2 + 8 * block;
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack<Element>(values[2 * i] * factor[i % 2], values[2 * i + 1] * factor[i % 2]);
      store_block(staging, 2 * block, pairs);
    }
    __syncwarp();
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) chunks[i] = load_shared(staging + tile_offset<kWarpRows>(4 * i + lane / 8, lane % 8));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (4 * i < rows_left && column + lane % 8 * 8 < p.shape.v_dim) *reinterpret_cast<uint4*>(targets[i] + column) = chunks[i];
    }
  }
}

// Ends a warp's rows of an item, whole or a piece.
template <int kTileRows>
FDA_DEVICE void finish_wide(const Params& p, const Item& item, int first_row, float (&out)[kVDim / 2],
                            RowState (&rows)[2], uint32_t staging) {
  if (first_row >= item.rows) return;
  sum_over_columns(rows);
  if (merge_pieces<kWide, kTileRows / kWarpRows>(p, item, first_row / kWarpRows, out, rows)) {
    store_rows(p, item, first_row, out, rows, staging);
  }
}

}  // namespace fda
