// Invariant mode's way to sum a row's segments (cuda/attention/schedule.h): a left fold, with the same
// arithmetic whether one worker ran them in turn or each had its own. It works on a warp's 16 rows, in the
// layout of cuda/attention/wide.cuh, 8 rows at a time.
// A stored strip is [half][value][lane] float4, then [half][lane] RowState.
#pragma once

#include "cuda/attention/merge.cuh"

namespace fda {

class StoredRows {
 public:
  static constexpr int kQuads = kVDim / 16;
  struct Eight {
    float4 quads[kQuads];
    float2 state;
  };

  FDA_DEVICE StoredRows(float* strips, int index)
      : data_(strips + index * (strip_pairs(kWide, kVDim) * 64)) {}

  FDA_DEVICE void store(const float (&out)[kVDim / 2], const RowState (&rows)[2], int live_rows) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (8 * r >= live_rows) break;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float* values = out + 8 * i + 2 * r;
        __stcg(quad(r, i), {values[0], values[1], values[4], values[5]});
      }
      __stcg(state(r), {rows[r].max, rows[r].sum});
    }
  }

  FDA_DEVICE float4* quad(int r, int i) const {
    return reinterpret_cast<float4*>(data_) + (r * kQuads + i) * 32 + lane_;
  }
  FDA_DEVICE float2* state(int r) const {
    return reinterpret_cast<float2*>(data_) + (4 * kQuads + r) * 32 + lane_;
  }

 private:
  float* const data_;
  const int lane_ = lane_id();
};

// The weights of two softmax states in their sum. The sum is the same whichever of them is `own`,
// and an empty state changes nothing.
struct Blend {
  float own, other;

  FDA_DEVICE Blend(RowState& row, float2 state) {
    const float max = fmaxf(row.max, state.x);
    own = carry_factor(row.max, max), other = carry_factor(state.x, max);
    row.max = max;
    add(row.sum, state.y);
  }
  FDA_DEVICE void add(float& value, float theirs) const {
    value = __fadd_rn(__fmul_rn(value, own), __fmul_rn(theirs, other));
  }
  FDA_DEVICE void add(float* values, float4 theirs) const {
    add(values[0], theirs.x), add(values[1], theirs.y), add(values[4], theirs.z), add(values[5], theirs.w);
  }
};

// For a segment of an unsplit unit. Returns true if `out` now holds the whole unit's result.
template <int kStripsPerSlot>
FDA_DEVICE bool fold_segment(const Params& p, const Item& item, int strip, float (&out)[kVDim / 2],
                             RowState (&rows)[2]) {
  const StoredRows total(p.schedule.totals, blockIdx.x * kStripsPerSlot + strip);
  const int live_rows = item.rows - strip * kWarpRows;
  if (item.split > 0) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (8 * r >= live_rows) break;
      const Blend blend(rows[r], __ldcg(total.state(r)));
#pragma unroll
      for (int i = 0; i < StoredRows::kQuads; ++i) blend.add(out + 8 * i + 2 * r, __ldcg(total.quad(r, i)));
    }
  }
  if (item.next >= 0) total.store(out, rows, live_rows);
  return item.next < 0;
}

// The same for a split: the last to arrive folds them all. The loads of kBatch splits are in flight together.
template <int kStripsPerSlot, int kBatch>
FDA_DEVICE bool fold_splits(const Params& p, const Item& item, int strip, float (&out)[kVDim / 2],
                            RowState (&rows)[2]) {
  const int live_rows = item.rows - strip * kWarpRows, stride = item.kind == kWide ? kStripsPerSlot : 1;
  const int first = item.first_slot * stride + strip, num_splits = item.num_splits;
  float* strips = item.kind == kWide ? p.schedule.partials[kWide] : p.schedule.partials[kNarrow];
  unsigned* counters = item.kind == kWide ? p.schedule.counters[kWide] : p.schedule.counters[kNarrow];
  StoredRows(strips, first + item.split * stride).store(out, rows, live_rows);
  if (!warp_arrives_last(counters + first, num_splits)) return false;

#pragma unroll
  for (float& value : out) value = 0;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows[r] = {-INFINITY, 0};
#pragma unroll 1
    for (int split = 0; split < num_splits && 8 * r < live_rows; split += kBatch) {
      StoredRows::Eight halves[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const StoredRows stored(strips, first + min(split + b, num_splits - 1) * stride);
        halves[b].state = __ldcg(stored.state(r));
        if (split + b >= num_splits) halves[b].state.x = -INFINITY;
#pragma unroll
        for (int i = 0; i < StoredRows::kQuads; ++i) halves[b].quads[i] = __ldcg(stored.quad(r, i));
      }
#pragma unroll
      for (const StoredRows::Eight& half : halves) {
        const Blend blend(rows[r], half.state);
#pragma unroll
        for (int i = 0; i < StoredRows::kQuads; ++i) blend.add(out + 8 * i + 2 * r, half.quads[i]);
      }
    }
  }
  return true;
}

}  // namespace fda
