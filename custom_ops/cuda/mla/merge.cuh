// Follows the attention kernel: merges each unit's splits, and answers padding with zeros. One worker
// would take longer to read all splits of a row tile than the step takes, so this is a launch of its own.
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

// A warp takes `chunks` chunks of a row. With fewer chunks than lanes, the lanes also divide the splits.
FDA_DEVICE void merge_chunks(const Params& p, int gang, const Merge& merge, int row, int first_chunk,
                             int chunks_log2) {
  const int lane = lane_id(), chunks = 1 << chunks_log2, chunk = first_chunk + (lane & (chunks - 1));
  const int step = 32 >> chunks_log2;
  MergedChunk merged;
  for (int first = lane >> chunks_log2; first < merge.num_splits; first += kSplitsInFlight * step) {
    QuarterNote notes[kSplitsInFlight];
    uint4 values[kSplitsInFlight];
    float max = merged.state.max;
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i) {
      const int split = first + i * step, at = merge.split_row(split, gang) + row;
      notes[i] = {-INFINITY, 0}, values[i] = {};
      if (split >= merge.num_splits) continue;
      notes[i] = p.schedule.split_notes[at * kQuarters + chunk * 8 / kQuarterColumns];
      values[i] = reinterpret_cast<const uint4*>(p.schedule.split_values)[at * kRowChunks + chunk];
    }
    for (const QuarterNote& note : notes) max = fmaxf(max, note.lse);
    merged.raise_max(max);
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i)
      if (first + i * step < merge.num_splits) merged.add(notes[i], values[i]);
  }
  for (int distance = chunks; distance < 32; distance *= 2) merged.add_lane(distance);
  const Finish end = finish(merged.state, -INFINITY);
  const auto pair = [&](int i) {
    return pack<Element>(merged.sums[i] * end.factor, merged.sums[i + 1] * end.factor);
  };
  if (lane < chunks)
    store_chunk(p, merge.first_row + row, chunk, {pair(0), pair(2), pair(4), pair(6)}, end.lse);
}

// The schedule is final once this has started: see cuda/common/launch.cuh.
__global__ void __launch_bounds__(kMergeWarps * 32, 1) merge_kernel(const __grid_constant__ Params p) {
  __shared__ Merge merges[kMostWorkers];
  if (threadIdx.x < p.schedule.workers) merges[threadIdx.x] = p.schedule.merges[threadIdx.x];
  const Totals totals = *p.schedule.totals;
  const int warp = threadIdx.x / 32 * gridDim.x + blockIdx.x, warps = gridDim.x * kMergeWarps;
  const int all_chunks = totals.merges * totals.most_merged_rows * kRowChunks, heads = p.shape.q_heads;
  int chunks_log2 = 5;
  while (chunks_log2 > 2 && all_chunks >> (chunks_log2 - 1) <= warps) --chunks_log2;
  __syncthreads();
  wait_for_earlier();
  allow_later();
  for (int at = warp << chunks_log2; at < all_chunks; at += warps << chunks_log2) {
    const Merge& merge = merges[at / kRowChunks / totals.most_merged_rows];
    const int row = at / kRowChunks % totals.most_merged_rows;
    if (row < merge.rows) merge_chunks(p, totals.gang, merge, row, at % kRowChunks, chunks_log2);
  }
  if (kFormat == LatentFormat::kFp8 && warp == warps - 1) refuses_scale(p, lane_id() == 0);
  for (int token = warp; totals.has_padding && token < p.shape.tokens; token += warps) {
    if (plan_slots(p.plan, p.shape)[token].seq >= 0) continue;
    for (int i = lane_id(); i < heads * kRowChunks; i += 32)
      store_chunk(p, token * heads + i / kRowChunks, i % kRowChunks, {}, -INFINITY);
  }
}

}  // namespace fda::mla
