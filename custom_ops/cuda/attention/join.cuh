// Ends a step that has shared prefixes (rules/cascade.h). Its pieces' items store parts in place of results,
// and the workers merge those together once all items are done, in the same launch.
//
// A worker waits only when both queues are empty. Each ticket has then been drawn by a worker that is
// running, so the wait ends even if some CTAs have not started.
#pragma once

#include "cuda/attention/scales.cuh"

namespace fda {

// Where a row of an item keeps its part.
FDA_DEVICE int part_row(const Params& p, const Item& item, int row) {
  const Row at = row_of(p, item, row);
  return (item.slot + at.token - item.first_token) * p.shape.q_heads + at.head;
}
FDA_DEVICE float2* part_values(const Params& p, int part_row) {
  return reinterpret_cast<float2*>(p.schedule.part_values) + part_row * (kVDim / 2);
}

FDA_DEVICE float2* part_state(const Params& p, int part_row) {
  return reinterpret_cast<float2*>(p.schedule.part_states) + part_row;
}

// ALiBi has counted a prefix's keys from where its rows stand in the item, and not from their own positions.
FDA_DEVICE void store_part_state(const Params& p, const Item& item, int row, RowState state) {
  if (kAdjusts && p.slopes.data && item.gathered >= 0) {
    const Row at = row_of(p, item, row);
    const int token = p.schedule.gathered[item.gathered + at.token - item.first_token];
    const Sequence s = plan_sequences(p.plan)[plan_slots(p.plan, p.shape)[token].seq];
    const int position = s.first_position() + token - s.q_start;
    state.max += kLog2E * load_float<Element>(p.slopes, at.head) * (position_of(p, item, row) - position);
  }
  __stcg(part_state(p, part_row(p, item, row)), {state.max, state.sum});
}

// Merges 8 channels of a row, with the loads of kBatch parts in flight.
FDA_DEVICE void merge_parts(const Params& p, const Join& join, int head, int chunk) {
  constexpr int kBatch = 7;
  RowState state = {-INFINITY, 0};
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < join.parts; first += kBatch) {
    float2 states[kBatch];
    float4 values[kBatch][2];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int row = join.slot_of(first + b) * p.shape.q_heads + head;
      const float4* from = reinterpret_cast<const float4*>(part_values(p, row)) + 2 * chunk;
      states[b] = {-INFINITY, 0}, values[b][0] = values[b][1] = {};
      if (first + b < join.parts)
        states[b] = __ldcg(part_state(p, row)), values[b][0] = __ldcg(from), values[b][1] = __ldcg(from + 1);
    }
    float max = state.max;
#pragma unroll
    for (const float2& theirs : states) max = fmaxf(max, theirs.x);
    const float carry = carry_factor(state.max, max);
    state = {max, state.sum * carry};
#pragma unroll
    for (float& sum : sums) sum *= carry;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const float weight = carry_factor(states[b].x, max);
      state.sum += states[b].y * weight;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += reinterpret_cast<const float*>(values[b])[i] * weight;
    }
  }
  const float factor = finish_row(p, {join.token, head}, state, chunk == 0);
  const auto pair = [&](int i) { return pack<Element>(sums[i] * factor, sums[i + 1] * factor); };
  if (8 * chunk < p.shape.v_dim)
    reinterpret_cast<uint4*>(p.out.at<Element>(join.token, head))[chunk] = {pair(0), pair(2), pair(4),
                                                                            pair(6)};
}

// All kWarps warps of a worker that has ended its `tickets` call this, if the step has `joins`.
template <int kWarps, class Sync>
FDA_DEVICE void join_parts(const Params& p, int joins, int tickets, int warp, Sync sync) {
  constexpr unsigned kChunks = kVDim / 8;
  const unsigned heads = p.shape.q_heads, count = joins * heads * kChunks, step = gridDim.x * kWarps * 32;
  const auto join_at = [&](unsigned at) { return p.schedule.joins[min(at, count - 1) / kChunks / heads]; };
  JoinQueue& queue = *p.schedule.join_queue;
  const bool leads = warp == 0 && lane_id() == 0;
  unsigned at = (warp * gridDim.x + blockIdx.x) * 32 + lane_id();
  const int all_tickets = p.schedule.queues[kWide].tickets + p.schedule.queues[kNarrow].tickets;
  Join next = join_at(at);
  sync();
  if (leads) add_and_await(&queue.done, tickets, all_tickets);
  sync();
#pragma unroll 1
  for (; at < count; at += step) {
    const Join join = next;
    next = join_at(at + step);
    merge_parts(p, join, at / kChunks % heads, at % kChunks);
  }
  if (leads && atomicInc(&queue.left, gridDim.x - 1) == gridDim.x - 1) queue.done = 0;
}

}  // namespace fda
