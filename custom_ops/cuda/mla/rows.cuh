// Mask, online softmax and output for 16 rows of an item, in the accumulator layout that mma and wgmma share:
// value i of a lane is row lane / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "cuda/common/lazy_max.cuh"
#include "cuda/mla/variant.cuh"

namespace fda::mla {

// Entries below this are hidden from none of the item's rows.
FDA_DEVICE int causal_start(const Params& p, const Item& item) {
  return p.indices ? INT_MAX : item.first_token + item.shift + 1;
}

// `live` has a bit for each of the tile's entries that names a key. `first_row` is the warp's.
template <int kScores>
FDA_DEVICE void mask_scores(const Params& p, const Item& item, int first_row, int first_entry, uint64_t live,
                            float (&scores)[kScores]) {
  const int lane = lane_id();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int token = unsigned(item.first_row + first_row + lane / 4 + 8 * r) / p.shape.q_heads;
    const int count = p.indices ? kTileKeys : max(token + item.shift + 1 - first_entry, 0);
    const uint64_t seen = (count < kTileKeys ? live & ~(~0ull << count) : live) >> lane % 4 * 2;
#pragma unroll
    for (int column = 0; column < kScores / 2; ++column) {
      float& score = scores[column / 2 * 4 + 2 * r + column % 2];
      score = seen >> (column / 2 * 8 + column % 2) & 1 ? score : -INFINITY;
    }
  }
}

template <int kScores>
class Softmax {
 public:
  using Scores = float[kScores];

  // Gives take() the weights of each 16 keys, and returns the factors for the two rows'
  // outputs so far. No maximum is looked for unless the weights' sum shows that one may have to move. Then
  // take() gets them all again.
  template <class Take>
  FDA_DEVICE float2 weigh(const Scores& scores, float scale, Take take) {
    float2 sums = exponentiate(scores, scale, {rows_[0].max, rows_[1].max}, take), carry = {1, 1};
    constexpr float kLimit = 0.99f * (1 << int(kMaxLag<Element>));
    if (__any_sync(~0u, !(sums.x < kLimit && sums.y < kLimit))) {
      carry = {follow<0>(scores, scale), follow<1>(scores, scale)};
      sums = exponentiate(scores, scale, {exponent_base(rows_[0].max), exponent_base(rows_[1].max)}, take);
    }
    rows_[0].sum = __fadd_rn(rows_[0].sum, sums.x), rows_[1].sum = __fadd_rn(rows_[1].sum, sums.y);
    return carry;
  }

  // Returns the factors for the two rows' outputs. With `stores`, it stores their log-sum-exp.
  FDA_DEVICE float2 end(const Params& p, const Item& item, int first_row, bool stores) {
    const int lane = lane_id();
    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sum = rows_[r].sum + __shfl_xor_sync(~0u, rows_[r].sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      factors[r] = finish_factor({0, sum}) * kLatentDivisor * p.cache_scale();
      const float lse = rows_[r].max + fast_log2(sum);
      const int row = first_row + lane / 4 + 8 * r;
      if (!stores || row >= item.rows) continue;
      if (item.split_row >= 0)
        p.schedule.split_notes[(item.split_row + row) * kQuarters + lane % 4].lse = lse;
      else if (p.lse && lane % 4 == 0)
        p.lse[item.first_row + row] = lse * kLn2;
    }
    return {factors[0], factors[1]};
  }

 private:
  template <class Take>
  FDA_DEVICE static float2 exponentiate(const Scores& scores, float scale, float2 base, Take take) {
    float sums[2];
#pragma unroll
    for (int block = 0; block < kScores / 8; ++block) {
      float weights[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        weights[i] = fast_exp2(fmaf(scores[8 * block + i], scale, i / 2 % 2 ? -base.y : -base.x));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float pair = weights[2 * i] + weights[2 * i + 1];
        sums[i % 2] = block == 0 && i < 2 ? pair : sums[i % 2] + pair;
      }
      take(block, weights);
    }
    return {sums[0], sums[1]};
  }

  template <int kRow>
  FDA_DEVICE float follow(const Scores& scores, float scale) {
    float peak = -INFINITY;
#pragma unroll
    for (int i = 2 * kRow; i < kScores; i += 4) peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
    return follow_peak<Element>(rows_[kRow], __fmul_rn(over_columns(peak), scale));
  }

  RowState rows_[2] = {{-INFINITY, 0}, {-INFINITY, 0}};  // each lane sums its own columns until the end
};

template <int kValues>
FDA_DEVICE void rescale(float (&out)[kValues], float2 carry) {
  if (__all_sync(~0u, carry.x == 1 && carry.y == 1)) return;
#pragma unroll
  for (int i = 0; i < kValues; ++i) out[i] *= i / 2 % 2 ? carry.y : carry.x;
}

// Adding 0 leaves no -0, whose sign would depend on hidden keys.
template <class T>
FDA_DEVICE uint32_t finish_pair(float low, float high, float factor) {
  return pack<T>(fmaf(low, factor, 0.f), fmaf(high, factor, 0.f));
}

// Stores a warp's columns from `first_column`, which begins a quarter, to the output or to a split.
// Writer::write<T>(out, factors, rows_left, address) rounds them, and stores a lane's row r at address(r) if
// 8 * r is below rows_left.
template <class Writer, int kValues>
FDA_DEVICE void store_rows(const Params& p, const Item& item, int first_row, int first_column,
                           const float (&out)[kValues], float2 factors) {
  if (uniform(first_row >= item.rows)) return;
  const int lane = lane_id(), row = first_row + lane / 4, rows_left = item.rows - row;
  if (uniform(item.split_row < 0)) {
    return Writer::template write<Element>(out, factors, rows_left, [&](int r) {
      const unsigned own = item.first_row + row + 8 * r, heads = p.shape.q_heads;
      return p.out.at<Element>(own / heads, own % heads) + first_column;
    });
  }
  float largest[4] = {}, to_half[2];
#pragma unroll
  for (int i = 0; i < kValues; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(out[i]));
  const int split_row = item.split_row + row;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float magnitude = fmaxf(over_columns(fmaxf(largest[2 * r], largest[2 * r + 1])), FLT_MIN);
    to_half[r] = fast_divide(1, magnitude);
    QuarterNote* notes =
        p.schedule.split_notes + (split_row + 8 * r) * kQuarters + first_column / kQuarterColumns;
    if (lane % 4 < 2 * kValues / kQuarterColumns && 8 * r < rows_left)
      notes[lane % 4].scale = magnitude * (r ? factors.y : factors.x);
  }
  Writer::template write<__half>(out, {to_half[0], to_half[1]}, rows_left, [&](int r) {
    return p.schedule.split_values + (split_row + 8 * r) * kLatentDim + first_column;
  });
}

}  // namespace fda::mla
