// Follows the attention kernel: merges each unit's splits and each join's parts, and answers padding with
// zeros. One worker would take longer to read all splits of a row tile than the step takes, so this is a
// launch of its own.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/mla/variant.cuh"
#include "rules/softmax.h"

namespace fda::mla {

constexpr int kMergeWarps = 32, kSplitsInFlight = 4, kRowChunks = kLatentDim / 8;

FDA_DEVICE void store_chunk(const Params& p, unsigned row, int chunk, uint4 values, float lse) {
  const unsigned heads = p.shape.q_heads;
  reinterpret_cast<uint4*>(p.out.at<Element>(row / heads, row % heads))[chunk] = values;
  if (p.lse && chunk == 0) p.lse[row] = lse;
}

// Eight columns of a row.
struct MergedChunk {
  RowState state = {-INFINITY, 0};
  float sums[8] = {};

  FDA_DEVICE void raise_max(float max) {
    const float carry = carry_factor(state.max, max);
    state = {max, state.sum * carry};
    for (float& sum : sums) sum *= carry;
  }
  FDA_DEVICE void add(QuarterNote note, uint4 halves) {
    const float weight = carry_factor(note.lse, state.max), factor = weight * note.scale;
    const uint32_t pairs[] = {halves.x, halves.y, halves.z, halves.w};
    state.sum += weight;
    for (int i = 0; i < 4; ++i) {
      const float2 values = unpack<__half>(pairs[i]);
      sums[2 * i] += factor * values.x, sums[2 * i + 1] += factor * values.y;
    }
  }
  FDA_DEVICE void add_lane(int distance) {
    raise_max(fmaxf(state.max, __shfl_xor_sync(~0u, state.max, distance)));
    state.sum += __shfl_xor_sync(~0u, state.sum, distance);
    for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
  }
};

// A warp takes some chunks of a row. With fewer chunks than lanes, the lanes also divide the splits.
class RowMerger {
 public:
  FDA_DEVICE RowMerger(const Params& p, int gang, int first_chunk, int chunks_log2)
      : p_(p),
        gang_(gang),
        chunks_log2_(chunks_log2),
        chunk_(first_chunk + (lane_id() & ((1 << chunks_log2) - 1))) {}

  FDA_DEVICE void add(RowSplits splits) {
    const int step = 32 >> chunks_log2_;
    for (int first = lane_id() >> chunks_log2_; first < splits.count; first += kSplitsInFlight * step) {
      QuarterNote notes[kSplitsInFlight];
      uint4 values[kSplitsInFlight];
      float max = merged_.state.max;
#pragma unroll
      for (int i = 0; i < kSplitsInFlight; ++i) {
        const int split = first + i * step, at = splits.row_of(split, gang_);
        notes[i] = {-INFINITY, 0}, values[i] = {};
        if (split >= splits.count) continue;
        notes[i] = p_.schedule.split_notes[at * kQuarters + chunk_ * 8 / kQuarterColumns];
        values[i] = reinterpret_cast<const uint4*>(p_.schedule.split_values)[at * kRowChunks + chunk_];
      }
      for (const QuarterNote& note : notes) max = fmaxf(max, note.lse);
      merged_.raise_max(max);
#pragma unroll
      for (int i = 0; i < kSplitsInFlight; ++i)
        if (first + i * step < splits.count) merged_.add(notes[i], values[i]);
    }
  }

  FDA_DEVICE void store(int row) {
    const int chunks = 1 << chunks_log2_;
    for (int distance = chunks; distance < 32; distance *= 2) merged_.add_lane(distance);
    const Finish end = finish(merged_.state, -INFINITY);
    const auto pair = [&](int i) {
      return pack<Element>(merged_.sums[i] * end.factor, merged_.sums[i + 1] * end.factor);
    };
    if (lane_id() < chunks) store_chunk(p_, row, chunk_, {pair(0), pair(2), pair(4), pair(6)}, end.lse);
  }

 private:
  const Params& p_;
  const int gang_, chunks_log2_, chunk_;
  MergedChunk merged_;
};

// Lane i finds a joined row's part i.
FDA_DEVICE RowSplits own_part(const Params& p, int row) {
  const unsigned heads = p.shape.q_heads;
  const Join::Slots slots = p.schedule.joins[row / heads].slots[min(lane_id(), kMaxLevels)];
  return slots.count ? splits_of_part(p.schedule, slots.first, row % heads, heads) : RowSplits{};
}

// The schedule is final once this has started: see cuda/common/launch.cuh.
// Only a step that shares prefixes has joins, whose instructions would slow the others' loop.
template <bool kJoins>
__global__ void __launch_bounds__(kMergeWarps * 32, 1) merge_kernel(const __grid_constant__ Params p) {
  __shared__ Merge merges[kMostWorkers];
  if (threadIdx.x < p.schedule.workers) merges[threadIdx.x] = p.schedule.merges[threadIdx.x];
  const Totals totals = *p.schedule.totals;
  const int warp = threadIdx.x / 32 * gridDim.x + blockIdx.x, warps = gridDim.x * kMergeWarps;
  const int heads = p.shape.q_heads, merged_rows = totals.merges * totals.most_merged_rows;
  const int join_chunks = kJoins ? totals.joins * heads * kRowChunks : 0;
  const int all_chunks = merged_rows * kRowChunks + join_chunks;
  int chunks_log2 = 5;
  while (chunks_log2 > 2 && all_chunks >> (chunks_log2 - 1) <= warps) --chunks_log2;
  const int first = warp << chunks_log2, step = warps << chunks_log2;
  RowSplits part = kJoins && first < join_chunks ? own_part(p, first / kRowChunks) : RowSplits{};
  __syncthreads();
  // With nothing to do, one warp waits for all, and the next kernel starts sooner.
  if (all_chunks == 0 && !totals.has_padding) {
    allow_later();
    if (warp != warps - 1) return;
  }
  wait_for_earlier();
  allow_later();
  for (int at = first; at < merged_rows * kRowChunks; at += step) {
    const Merge& merge = merges[at / kRowChunks / totals.most_merged_rows];
    const int row = at / kRowChunks % totals.most_merged_rows;
    if (row >= merge.rows) continue;
    __builtin_assume(merge.first_gang >= 0);
    RowMerger merger(p, totals.gang, at % kRowChunks, chunks_log2);
    merger.add({row, merge.first_gang, merge.num_splits});
    merger.store(merge.first_row + row);
  }
  for (int at = first; kJoins && at < join_chunks; at += step) {
    const int row = at / kRowChunks;
    if (at != first) part = own_part(p, row);
    RowMerger merger(p, totals.gang, at % kRowChunks, chunks_log2);
#pragma unroll 1
    for (int i = 0; i <= kMaxLevels; ++i)
      merger.add({__shfl_sync(~0u, part.row, i), __shfl_sync(~0u, part.first_gang, i),
                  __shfl_sync(~0u, part.count, i)});
    merger.store(p.schedule.joins[row / heads].token * heads + row % heads);
  }
  if (kFormat == LatentFormat::kFp8 && warp == warps - 1) refuses_scale(p, lane_id() == 0);
  for (int token = warp; totals.has_padding && token < p.shape.tokens; token += warps) {
    if (plan_slots(p.plan, p.shape)[token].seq >= 0) continue;
    for (int i = lane_id(); i < heads * kRowChunks; i += 32)
      store_chunk(p, token * heads + i / kRowChunks, i % kRowChunks, {}, -INFINITY);
  }
}

}  // namespace fda::mla
