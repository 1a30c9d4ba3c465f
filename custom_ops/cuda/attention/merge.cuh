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

// Takes a warp through the levels of its unit's merge: store(split) keeps its result, and load(first, stride,
// members) replaces that by the merge of a group. Returns true if it now holds the whole unit's.
template <class Counter, class Store, class Load>
FDA_DEVICE bool climb_splits(const Item& item, Counter counter_of, Store store, Load load) {
  const int num_splits = uniform(item.num_splits);
  int split = uniform(item.split);
#pragma unroll 1
  for (int stride = 1; stride < num_splits; stride *= kMergeFanIn) {
    const int first = split & -(stride * kMergeFanIn), end = min(num_splits, first + stride * kMergeFanIn);
    if (first + stride >= end) continue;  // alone in its group
    store(split);
    // A group uses its second member's counter. Its first member's would clash with the next level's group.
    const int members = (end - first + stride - 1) >> (__ffs(stride) - 1);
    if (!warp_arrives_last(counter_of(first + stride), members)) return false;
    load(first, stride, members);
    split = first;
  }
  return true;
}

// Pair i of `values` belongs to states[i % 2]. The loads of kBatch splits are in flight together.
template <int kStripsPerSlot, int kBatch>
FDA_DEVICE bool merge_wide(const Params& p, const Item& item, int strip, float (&values)[kVDim / 2],
                           RowState (&states)[2]) {
  constexpr int kPairs = kVDim / 4;
  const auto index_of = [&](int split) { return (item.first_slot + split) * kStripsPerSlot + strip; };
  const auto stored = [&](int split) {
    return reinterpret_cast<float2*>(p.schedule.partials[kWide]) +
           index_of(split) * (strip_pairs(kWide, kVDim) * 32) + lane_id();
  };
  const auto store = [&](int split) {
    float2* mine = stored(split);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) __stcg(mine + i * 32, {values[2 * i], values[2 * i + 1]});
#pragma unroll
    for (int s = 0; s < 2; ++s) __stcg(mine + (kPairs + s) * 32, {states[s].max, states[s].sum});
  };
  const auto load = [&](int first, int stride, int members) {
#pragma unroll
    for (float& value : values) value = 0;
    states[0] = states[1] = {-INFINITY, 0};
#pragma unroll 1
    for (int member = 0; member < members; member += kBatch) {
      float carry[2], weights[kBatch][2];
      const float2* theirs[kBatch];
      float2 their_states[kBatch][2];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const bool exists = b == 0 || member + b < members;
        theirs[b] = stored(first + (exists ? member + b : member) * stride);
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          their_states[b][s] = __ldcg(theirs[b] + (kPairs + s) * 32);
          if (!exists) their_states[b][s].x = -INFINITY;
        }
      }
#pragma unroll
      for (int s = 0; s < 2; ++s) {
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
        values[2 * i] *= carry[i % 2];
        values[2 * i + 1] *= carry[i % 2];
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          const float2 pair = __ldcg(theirs[b] + i * 32);
          values[2 * i] += pair.x * weights[b][i % 2];
          values[2 * i + 1] += pair.y * weights[b][i % 2];
        }
      }
    }
  };
  return climb_splits(
      item, [&](int split) { return p.schedule.counters[kWide] + index_of(split); }, store, load);
}

// Merges a warp's `rows` of a narrow item, up to kRows, which take the strips from `strip` on. A small step
// waits for this, so the loads of all members are in flight together, and lane i weighs member i.
// kMayBeOne is for items in which no warp need have a second row.
template <int kRows, bool kMayBeOne>
class NarrowMerge {
 public:
  FDA_DEVICE NarrowMerge(const Params& p, const Item& item, int strip, int rows,
                         float (&values)[kRows][kVDim / 32], RowState (&states)[kRows])
      : p_(p),
        item_(item),
        first_index_(uniform(item.first_slot) * kNarrowRows + strip),
        rows_(rows),
        values_(values),
        states_(states) {}

  FDA_DEVICE bool run() {
    return climb_splits(
        item_, [&](int split) { return p_.schedule.counters[kNarrow] + index_of(split); },
        [&](int split) { store(split); },
        [&](int first, int stride, int members) {
#pragma unroll
          for (int r = 0; r < kRows; r += kRowsAtOnce) {
            if (!has(r)) break;
            const Group group = {first, stride, members};
            !kMayBeOne || has(1) ? load<kRowsAtOnce>(r, group) : load<1>(r, group);
          }
        });
  }

 private:
  static constexpr int kPairs = kVDim / 64, kStrip = strip_pairs(kNarrow, kVDim) * 32;
  static constexpr int kRowsAtOnce = kRows > 1 && kPairs <= 2 ? 2 : 1;  // as registers allow
  static constexpr int kBatch = 4;  // members that are taken or skipped together

  FDA_DEVICE bool has(int r) const { return r == 0 || r < rows_; }
  FDA_DEVICE int index_of(int split) const { return first_index_ + Item::narrow_slot(split) * kNarrowRows; }
  FDA_DEVICE float2* stored(int split) const {
    return reinterpret_cast<float2*>(p_.schedule.partials[kNarrow]) + index_of(split) * kStrip;
  }

  FDA_DEVICE void store(int split) const {
    const int lane = lane_id();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!has(r)) break;
      float2* mine = stored(split) + r * kStrip;
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        __stcg(mine + i * 32 + lane, {values_[r][2 * i], values_[r][2 * i + 1]});
      if (lane == 0) __stcg(mine + kPairs * 32, {states_[r].max, states_[r].sum});
    }
  }

  struct Group {
    int first, stride, members;
  };

  // kCount rows from `row` on.
  template <int kCount>
  FDA_DEVICE void load(int row, const Group& group) {
    const float2* own = stored(group.first + min(lane_id(), group.members - 1) * group.stride) + row * kStrip;
    float2 own_states[kCount];
#pragma unroll
    for (int r = 0; r < kCount; ++r) own_states[r] = __ldcg(own + r * kStrip + kPairs * 32);
    add_from<0>(row, group.members, own - stored(0), own_states);
  }

  // Loads a batch on the way down and adds it on the way up. In the last one, the last member stands in for
  // those that do not exist, with no weight. That call also turns each lane's maximum into its weight.
  template <int kFirst, int kCount>
  FDA_DEVICE void add_from(int row, int members, int own_offset, float2 (&own)[kCount]) {
    const int lane = lane_id();
    float2 theirs[kBatch][kCount][kPairs];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const float2* from = stored(0) + lane + __shfl_sync(~0u, own_offset, kFirst + b);
#pragma unroll
      for (int i = 0; i < kCount * kPairs; ++i)
        theirs[b][i / kPairs][i % kPairs] = __ldcg(from + i / kPairs * kStrip + i % kPairs * 32);
    }
    if (constexpr int kNext = kFirst + kBatch; kNext < kMergeFanIn && kNext < members) {
      if constexpr (kNext < kMergeFanIn) add_from<kNext>(row, members, own_offset, own);
    } else {
#pragma unroll
      for (int r = 0; r < kCount; ++r) {
        states_[row + r] = {warp_max(own[r].x), 0};
        own[r].x = lane < members ? carry_factor(own[r].x, states_[row + r].max) : 0;
#pragma unroll
        for (float& value : values_[row + r]) value = 0;
      }
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
#pragma unroll
      for (int r = 0; r < kCount; ++r) {
        const float weight = __shfl_sync(~0u, own[r].x, kFirst + b);
        states_[row + r].sum += __shfl_sync(~0u, own[r].y, kFirst + b) * weight;
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          values_[row + r][2 * i] += theirs[b][r][i].x * weight;
          values_[row + r][2 * i + 1] += theirs[b][r][i].y * weight;
        }
      }
    }
  }

  // In one reduction: with a negative float's other bits flipped, floats are in the order of their bits.
  FDA_DEVICE static float warp_max(float x) {
    const auto flipped = [](int bits) { return bits ^ (bits >> 31 & INT_MAX); };
    return __int_as_float(flipped(__reduce_max_sync(~0u, flipped(__float_as_int(x)))));
  }

  const Params& p_;
  const Item& item_;
  const int first_index_, rows_;
  float (&values_)[kRows][kVDim / 32];
  RowState (&states_)[kRows];
};

}  // namespace fda
