// Merges a unit's splits inside the attention kernel, one strip (schedule.h) to a warp.
// Each warp stores its result and counts itself in, and the last to arrive merges; nobody waits. Splits are
// folded by index, kMergeFanIn at a time, so the bits do not depend on who came last.
#pragma once

#include "cuda/attention/attend.cuh"

namespace fda {

// Counts a warp in among `members` once its stores are done.
FDA_DEVICE bool warp_arrives_last(unsigned* counter, unsigned members) {
  __syncwarp();
  const bool last = lane_id() == 0 && arrive_last(counter, members);
  __syncwarp();
  return uniform(last);
}

// Pair i of `values` belongs to states[i % kStates]. Returns true if they now hold the whole unit's result.
// A narrow item's warp takes a strip for each state, from `strip` on. The loads of kBatch splits are in
// flight together.
template <Kind kKind, int kStripsPerSlot, int kBatch, int kValues, int kStates>
FDA_DEVICE bool merge_splits(const Params& p, const Item& item, int strip, float (&values)[kValues],
                             RowState (&states)[kStates]) {
  constexpr int kPairs = kValues / 2, kStripPairs = strip_pairs(kKind, kVDim);
  static_assert(kStripPairs * (kKind == kWide ? 1 : kStates) == kPairs + kStates);
  const auto index_of = [&](int split) { return item.slot_of(split) * kStripsPerSlot + strip; };
  const auto stored = [&](int split) {
    return reinterpret_cast<float2*>(p.schedule.partials[kKind]) + index_of(split) * (kStripPairs * 32) +
           lane_id();
  };

  int split = item.split;
  for (int stride = 1; stride < item.num_splits; stride *= kMergeFanIn) {
    const int first = split & -(stride * kMergeFanIn),
              end = min(item.num_splits, first + stride * kMergeFanIn);
    if (first + stride >= end) continue;  // alone in its group
    float2* mine = stored(split);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) __stcg(mine + i * 32, {values[2 * i], values[2 * i + 1]});
#pragma unroll
    for (int s = 0; s < kStates; ++s) __stcg(mine + (kPairs + s) * 32, {states[s].max, states[s].sum});

    // A group uses its second member's counter. Its first member's would clash with the next level's group.
    const int members = (end - first + stride - 1) >> (__ffs(stride) - 1);
    if (!warp_arrives_last(p.schedule.counters[kKind] + index_of(first + stride), members)) return false;

#pragma unroll
    for (float& value : values) value = 0;
#pragma unroll
    for (RowState& state : states) state = {-INFINITY, 0};
#pragma unroll 1
    for (int member = first; member < end; member += kBatch * stride) {
      float carry[kStates], weights[kBatch][kStates];
      const float2* theirs[kBatch];
      float2 their_states[kBatch][kStates];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const bool exists = b == 0 || member + b * stride < end;
        theirs[b] = stored(exists ? member + b * stride : member);
#pragma unroll
        for (int s = 0; s < kStates; ++s) {
          their_states[b][s] = __ldcg(theirs[b] + (kPairs + s) * 32);
          if (!exists) their_states[b][s].x = -INFINITY;
        }
      }
#pragma unroll
      for (int s = 0; s < kStates; ++s) {
        float max = states[s].max;
#pragma unroll
        for (int b = 0; b < kBatch; ++b) max = fmaxf(max, their_states[b][s].x);
        carry[s] = carry_factor(states[s].max, max);
        states[s] = {max, states[s].sum * carry[s]};
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          weights[b][s] = carry_factor(their_states[b][s].x, max);
          states[s].sum += their_states[b][s].y * weights[b][s];
        }
      }
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        values[2 * i] *= carry[i % kStates];
        values[2 * i + 1] *= carry[i % kStates];
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          const float2 pair = __ldcg(theirs[b] + i * 32);
          values[2 * i] += pair.x * weights[b][i % kStates];
          values[2 * i + 1] += pair.y * weights[b][i % kStates];
        }
      }
    }
    split = first;
  }
  return true;
}

}  // namespace fda
