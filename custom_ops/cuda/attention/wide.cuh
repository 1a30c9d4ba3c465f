// Mask, softmax and output for 16 rows of a wide item, in the accumulator layout that mma and wgmma share:
// value i of a lane is row lane / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include "cuda/attention/fold.cuh"
#include "cuda/attention/join.cuh"
#include "cuda/attention/lists.cuh"
#include "cuda/common/lazy_max.cuh"

namespace fda {

// With kAdjustsAny or kByToken, adjusted scores are exponents already.
FDA_DEVICE float after_adjusting(const ScoreFactors& factors, int row) {
  return kAdjustsAny || kByToken ? 1.f : factors.of[row];
}

// Leaves scores as fractions of a small cap. Hopper's tanh is within 1e-5, which a 16-bit result hides and a
// log-sum-exp would not.
template <int kScores>
FDA_DEVICE void cap_scores(const Params& p, bool is_exact, float (&scores)[kScores]) {
  if (is_exact) {
#pragma unroll
    for (float& score : scores) score = capped_by_power(score * (2 * kLog2E * p.scale_over_cap), 1);
    return;
  }
#pragma unroll
  for (float& score : scores) asm("tanh.approx.f32 %0, %1;" : "=f"(score) : "f"(score * p.scale_over_cap));
}

// ALiBi for a tile that may hold a row's own key. Other tiles take half the instructions: see TileBias.
template <int kScores>
FDA_DEVICE void bias_scores(const Params& p, const Item& item, const ScoreFactors& factors, int first_row,
                            int first_key, float (&scores)[kScores]) {
  const int lane = lane_id();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float distance = first_key + lane % 4 * 2 - position_of(p, item, first_row + lane / 4 + 8 * r);
    const float slope = factors.slopes[r] * p.scale_reciprocal;
#pragma unroll
    for (int column = 0; column < kScores / 2; ++column) {
      float& score = scores[column / 2 * 4 + 2 * r + column % 2];
      score = fmaf(slope, distance + (column / 2 * 8 + column % 2), score);
    }
  }
}

// Scales scores to exponents and caps them. A lane's two rows alternate every kAlternation scores.
template <int kAlternation, int kScores>
FDA_DEVICE void scale_and_cap(const Params& p, const ScoreFactors& factors, float (&scores)[kScores]) {
  const float cap = p.soft_cap * kLog2E;
  if (p.soft_cap > 0 && p.soft_cap <= kSmallCap) {
    const float to_power = __fmul_rn(2 * kLog2E, fast_reciprocal(cap));
    const float of[2] = {__fmul_rn(factors.of[0], to_power), __fmul_rn(factors.of[1], to_power)};
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      scores[i] = capped_by_power(__fmul_rn(scores[i], of[i / kAlternation % 2]), cap);
    return;
  }
#pragma unroll
  for (int i = 0; i < kScores; ++i) scores[i] = __fmul_rn(scores[i], factors.of[i / kAlternation % 2]);
  if (p.soft_cap == 0) return;
#pragma unroll
  for (int i = 0; i < kScores; ++i) scores[i] = soft_capped(scores[i], cap);
}

// The entry, in an array of TokenScales, for a lane's value i.
FDA_DEVICE float of_column(const float* entries, int lane, int i) {
  const float4 four = reinterpret_cast<const float4*>(entries)[i / 8 * 4 + lane % 4];
  return i % 8 < 4 ? i % 2 ? four.y : four.x : i % 2 ? four.w : four.z;
}

// All that happens to scores before the mask, but for a cap or ALiBi alone. `first_row` is the warp's.
template <int kScores, class Scales>
FDA_DEVICE void adjust_scores(const Params& p, const Item& item, const ScoreFactors& factors,
                              const Scales& scales, int first_row, int first_key, float (&scores)[kScores]) {
  const int lane = kByToken || kAdjusts ? lane_id() : 0;
#pragma unroll
  for (int i = 0; i < kScores * kByToken; ++i) scores[i] = __fmul_rn(scores[i], of_column(scales.k, lane, i));
#pragma unroll
  for (int i = 0; i < kScores * kHasZeros; ++i) scores[i] = __fadd_rn(scores[i], factors.offsets[i / 2 % 2]);
  if constexpr (kAdjustsAny) scale_and_cap<2>(p, factors, scores);
  if (kAdjustsAny && p.slopes.data) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int origin = sequence_key(p, item, first_key);
      const RowBias bias(p, item, first_row + lane / 4 + 8 * r, origin + lane % 4 * 2);
#pragma unroll
      for (int column = 0; column < kScores / 2; ++column) {
        float& score = scores[column / 2 * 4 + 2 * r + column % 2];
        const int sixteen =
            kSparse ? sequence_key(p, item, first_key + column / 4 * 16) - origin : column / 4 * 16;
        score = bias.add_to(score, sixteen + column / 2 % 2 * 8 + column % 2);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kScores * kByToken; ++i)
    scores[i] = fmaf(scores[i], kAdjustsAny ? 1.f : factors.of[i / 2 % 2], of_column(scales.v_log2, lane, i));
}

// Replaces the scores of the keys that a row does not see, which may be NaN. `first_row` is the warp's.
template <int kScores>
FDA_DEVICE void mask_scores(const Params& p, const Item& item, Range unmasked, int first_row, int first_key,
                            float (&scores)[kScores]) {
  if (first_key >= unmasked.begin && first_key + 2 * kScores <= unmasked.end) return;
  const int lane = lane_id();
  // A bit for each of the lane's columns in a row, set below `key`. Testing bits halves the instructions.
  const auto columns_below = [&](int key) {
    const unsigned ahead = max(key - first_key - lane % 4 * 2, 0);
    return __funnelshift_lc(~0u, 0, ahead / 8 * 2 + min(ahead % 8, 2u));
  };
  constexpr bool kIsPlain = !kSparse && !kMasksAny;
  uint32_t behind[2] = {};  // a window or a chunk
  if (kIsPlain && __builtin_expect(first_key < unmasked.begin, 0)) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      behind[r] = columns_below(plain_keys_of(p, item, first_row + lane / 4 + 8 * r).begin);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + lane / 4 + 8 * r;
    const auto columns_of = [&](Range of_sequence) {
      const Range keys = keys_in_run(p, item, row, of_sequence);
      return columns_below(keys.end) & ~columns_below(keys.begin);
    };
    uint32_t seen;
    if (kAdjusting == Adjusts::kMask && p.has_only_ranges) {
      const int* range = p.mask.ranges + 2 * row_of(p, item, min(row, item.rows - 1)).token;
      const auto within = [&](int key) { return min(max(key, 0), item.kv_len); };
      seen = columns_of({within(range[0]), within(range[1])});
    } else if (kMasksAny && !p.mask.is_plain()) {
      const RowMask mask = mask_of(p, item, row);
      seen = columns_of(mask.keys);
      if (mask.may_hide_below(run_of(item).vertical() ? position_of(p, item, row)
                                                      : first_key + 2 * kScores)) {
#pragma unroll 2
        for (int column = 0; column < kScores / 2; ++column) {
          const int key = first_key + lane % 4 * 2 + column / 2 * 8 + column % 2;
          if (seen >> column & 1 && mask.hides(sequence_key(p, item, key))) seen ^= 1u << column;
        }
      }
    } else if (kIsPlain) {
      seen = columns_below(plain_keys_of(p, item, row).end) & ~behind[r];
    } else {
      seen = columns_of(plain_keys_of(p, item, row));
    }
#pragma unroll
    for (int column = 0; column < kScores / 2; ++column) {
      float& score = scores[column / 2 * 4 + 2 * r + column % 2];
      score = seen & 1u << column ? score : -INFINITY;
    }
  }
}

// Weights as A operands: registers 4k to 4k + 3 hold keys 16k to 16k + 15.
template <int kScores, int kPairs>
FDA_DEVICE void pack_weights(const float (&weights)[kScores], uint32_t (&packed)[kPairs]) {
#pragma unroll
  for (int i = 0; i < kScores / 2; ++i) packed[i] = pack<Half>(weights[2 * i], weights[2 * i + 1]);
}

// The online softmax of a lane's two rows, with the lazy maximum of cuda/common/lazy_max.cuh.
struct OnlineSoftmax {
  RowState rows[2] = {{-INFINITY, 0}, {-INFINITY, 0}};  // each lane sums its own columns until the end
  float carry[2];

  // Moves the maxima if these scores need it. Returns true, for the whole warp, if rescale() must follow.
  template <int kScores>
  FDA_DEVICE bool follow(const float (&scores)[kScores], const ScoreFactors& factors) {
    return may_move(scores, factors) && follow_exactly(scores, factors);
  }

  // follow()'s two halves. The bounds settle the matter unless a row's maximum is below -kMaxLag.
  template <int kScores>
  FDA_DEVICE bool may_move(const float (&scores)[kScores], const ScoreFactors& factors) const {
#if __CUDA_ARCH__ >= 900
    float peak[2];
    bound_peaks(scores, factors, peak);
    return any_too_high(peak);
#else
    return true;
#endif
  }
  template <int kScores>
  FDA_DEVICE bool follow_exactly(const float (&scores)[kScores], const ScoreFactors& factors) {
    float peak[2];
    find_peaks(scores, factors, peak);
    return follow_peaks(peak);
  }

  FDA_DEVICE bool any_too_high(const float (&peak)[2]) const {
    return __any_sync(~0u,
                      !(peak[0] <= rows[0].max + kMaxLag<Half> && peak[1] <= rows[1].max + kMaxLag<Half>));
  }
  FDA_DEVICE bool follow_peaks(const float (&peak)[2]) {
    if (!any_too_high(peak)) return false;
#pragma unroll
    for (int r = 0; r < 2; ++r) carry[r] = follow_peak<Half>(rows[r], over_columns(peak[r]));
    return true;
  }

  // follow() for an item's first tile.
  template <int kScores>
  FDA_DEVICE void start(const float (&scores)[kScores], const ScoreFactors& factors) {
    float peak[2];
    find_peaks(scores, factors, peak);
#pragma unroll
    for (int r = 0; r < 2; ++r) rows[r] = {over_columns(peak[r]) - kHeadroom<Half>, 0};
  }

  // After start(): as if the tile had also had these exponents.
  FDA_DEVICE void start_from(float2 exponents) {
    rows[0].max = fmaxf(rows[0].max, exponents.x - kHeadroom<Half>);
    rows[1].max = fmaxf(rows[1].max, exponents.y - kHeadroom<Half>);
  }

  template <int kScores>
  FDA_DEVICE static void find_peaks(const float (&scores)[kScores], const ScoreFactors& factors,
                                    float (&peak)[2]) {
    float peaks[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kScores; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      peak[r] = __fmul_rn(fmaxf(peaks[2 * r], peaks[2 * r + 1]), after_adjusting(factors, r));
  }

  // The peaks, or 0 if that is more, in half the instructions: Hopper takes the maximum of three integers at
  // once, and floats from 0 up are in the order of their bits.
  template <int kScores>
  FDA_DEVICE static void bound_peaks(const float (&scores)[kScores], const ScoreFactors& factors,
                                     float (&peak)[2]) {
    int bits[4] = {};
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      bits[i / 2 % 4] =
          __vimax3_s32(bits[i / 2 % 4], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r)
      peak[r] = __fmul_rn(__int_as_float(max(bits[r], bits[r + 2])), after_adjusting(factors, r));
  }

  // Turns scores kBegin to kEnd - 1 into weights.
  template <int kBegin, int kEnd, int kScores>
  FDA_DEVICE void weigh(float (&scores)[kScores], const ScoreFactors& factors, const float* v_inverse) {
    const int lane = kByToken ? lane_id() : 0;
    float base[2] = {exponent_base(rows[0].max), exponent_base(rows[1].max)};
    // The next lane has the same bases. Reading them from it stops ptxas from hoisting these exponentials.
    if (kBegin > 0) base[0] = __shfl_xor_sync(~0u, base[0], 1), base[1] = __shfl_xor_sync(~0u, base[1], 1);
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], after_adjusting(factors, i / 2 % 2), -base[i / 2 % 2]));
      float& sum = rows[i / 2 % 2].sum;
      sum = kByToken ? fmaf(scores[i], of_column(v_inverse, lane, i), sum) : sum + scores[i];
    }
  }

  // Speculates: weighs and packs under the old maxima, with no follow(), and leaves the scores for accept().
  // A row that has no maximum yet overflows, which accept() sees in its sum.
  template <int kBegin, int kEnd, int kScores>
  FDA_DEVICE void try_weights(const float (&scores)[kScores], const ScoreFactors& factors, float (&sums)[2],
                              uint32_t* packed) const {
    float base[2] = {rows[0].max, rows[1].max};
    if (kBegin > 0) base[0] = __shfl_xor_sync(~0u, base[0], 1), base[1] = __shfl_xor_sync(~0u, base[1], 1);
#pragma unroll
    for (int i = kBegin; i < kEnd; i += 2) {
      const int r = i / 2 % 2;
      const float low = fast_exp2(fmaf(scores[i], factors.of[r], -base[r])),
                  high = fast_exp2(fmaf(scores[i + 1], factors.of[r], -base[r]));
      sums[r] = (i < 4 ? low : sums[r] + low) + high;
      packed[(i - kBegin) / 2] = pack<Half>(low, high);
    }
  }

  // Keeps the tried weights if their sums show that fp16 holds them,
  // or else moves the maxima and weighs anew.
  template <int kScores>
  FDA_DEVICE void accept(float (&scores)[kScores], const ScoreFactors& factors, const float (&sums)[2],
                         uint32_t (&packed)[kScores / 2], float (&out)[kVDim / 2]) {
    if (__all_sync(~0u, sums[0] + sums[1] <= 0x1p15f)) {
      rows[0].sum += sums[0], rows[1].sum += sums[1];
      return;
    }
#pragma unroll
    for (float& score : scores) asm volatile("" : "+f"(score));  // or the tried exponents would be kept too
    float peak[2];
    find_peaks(scores, factors, peak);
#pragma unroll
    for (int r = 0; r < 2; ++r) carry[r] = follow_peak<Half>(rows[r], over_columns(peak[r]), kHeadroom<Half>);
    weigh<0, kScores>(scores, factors, nullptr);
    pack_weights(scores, packed);
    rescale(out);
  }

  FDA_DEVICE void rescale(float (&out)[kVDim / 2]) const {
#pragma unroll
    for (int i = 0; i < kVComputed / 2; ++i) out[i] *= carry[i / 2 % 2];
  }
};

FDA_DEVICE void sum_over_columns(RowState (&rows)[2]) {
#pragma unroll
  for (RowState& row : rows) {
    row.sum += __shfl_xor_sync(~0u, row.sum, 1);
    row.sum += __shfl_xor_sync(~0u, row.sum, 2);
  }
}

// Stores finished rows through the warp's staging tile of kColumns, so that lanes write whole cache lines.
template <int kColumns>
FDA_DEVICE void store_rows(const Params& p, const Item& item, int first_row, const float (&out)[kVDim / 2],
                           const RowState (&rows)[2], uint32_t staging) {
  const int lane = lane_id();
  const OutputScales scales(p, item);
  float factor[2] = {finish_factor(rows[0]), finish_factor(rows[1])};
  if (p.sinks.data || p.lse) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + lane / 4 + 8 * r;
      factor[r] =
          finish_row(p, row_of(p, item, min(row, item.rows - 1)), rows[r], row < item.rows && lane % 4 == 0);
    }
  }
  if (kQuantised) {
    const float scale = head_scale(p.value_cache, item);
    factor[0] = __fmul_rn(factor[0], scale), factor[1] = __fmul_rn(factor[1], scale);
  }
  const RowChunks row_chunks(p, item, p.out_strides);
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
      for (int i = 0; i < 2; ++i)
        scales.of_quad(first / 8 + 2 * block + i, lane, values + 4 * i, rows, factor,
                       [&](int r, float2 pair) { pairs[2 * i + r] = pack<Element>(pair.x, pair.y); });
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
      // A hidden value spoils its column in all 16 rows.
      if (row == 0) note_if_spoilt(p, chunks[i], rows_left > 0 && column < columns_left);
    }
  }
}

FDA_DEVICE void store_parts(const Params& p, const Item& item, int first_row, const float (&out)[kVDim / 2],
                            const RowState (&rows)[2]) {
  const int lane = lane_id(), row = first_row + lane / 4;
  const OutputScales scales(p, item);
  const float scale = head_scale(p.value_cache, item), factors[2] = {scale, scale};
  float2* to[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    to[r] = part_values(p, part_row(p, item, row + 8 * r)) + lane % 4;
    if (row + 8 * r < item.rows && lane % 4 == 0) store_part_state(p, item, row + 8 * r, rows[r]);
  }
  const int rows_left = item.rows - row;
#pragma unroll
  for (int i = 0; i < kVDim / 8; ++i) {
    scales.of_quad(i, lane, out + 4 * i, rows, factors, [&](int r, float2 pair) {
      if (8 * r < rows_left) __stcg(to[r] + 4 * i, pair);
    });
  }
}

// Ends a warp's rows of an unsplit item that gives results, once their sums are whole.
template <int kTileRows, int kStagedColumns>
FDA_DEVICE void finish_unsplit(const Params& p, const Item& item, int first_row, float (&out)[kVDim / 2],
                               RowState (&rows)[2], uint32_t staging) {
  if (kInvariant && (first_row >= item.rows ||
                     !fold_segment<kTileRows / kWarpRows>(p, item, first_row / kWarpRows, out, rows)))
    return;
  store_rows<kStagedColumns>(p, item, first_row, out, rows, staging);
}

// Ends a warp's rows of any item. A merge may use kMergeBatch times as many registers as `out` has.
template <int kTileRows, int kStagedColumns, int kMergeBatch>
FDA_DEVICE void finish_wide(const Params& p, const Item& item, int first_row, float (&out)[kVDim / 2],
                            RowState (&rows)[2], uint32_t staging) {
  constexpr int kStrips = kTileRows / kWarpRows;
  if (first_row >= item.rows) return;
  sum_over_columns(rows);
  const int strip = first_row / kWarpRows;
  if constexpr (kInvariant) {
    if (!(item.num_splits > 1 ? fold_splits<kStrips, 2 * kMergeBatch - 1>(p, item, strip, out, rows)
                              : fold_segment<kStrips>(p, item, strip, out, rows)))
      return;
  } else if (uniform(is_partial(item))) {  // one jump over all this, which misses the instruction cache
    if (!merge_wide<kStrips, kMergeBatch>(p, item, strip, out, rows)) return;
    if (uniform(gives_parts(item))) return store_parts(p, item, first_row, out, rows);
  }
  store_rows<kStagedColumns>(p, item, first_row, out, rows, staging);
}

}  // namespace fda
