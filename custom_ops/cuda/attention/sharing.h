// What sharing a prefix costs a GPU's attention kernel: the Costs of rules/cascade.h, in one worker's
// nanoseconds for one KV head. The constants were chosen on an H100 SXM and an H200.
#pragma once

#include "cuda/attention/balance.h"

namespace fda {

constexpr float kMissFraction = 0.6f, kHittingMembers = 24;
constexpr float kPartNs = 80;  // reading one more part of a row there
// A prefix's splits should end within this fraction of the step, since its members' own keys fill the gaps.
constexpr float kPrefixFinishFraction = 0.85f;
// A step that shares takes over 20 us however little it reads, and the model overrates a short one's time.
constexpr float kLeastStepNs = 28000;

// What a step must save to pay for its join and for running as a mixed one. The model overrates the savings
// of a short step, whose workers are not all busy and whose keys stay in L2.
FDA_INLINE float worthwhile_ns(float step_ns) { return most(10000 - 0.03f * step_ns, 0.02f * step_ns); }

template <class Team>
class SharingCosts {
 public:
  FDA_INLINE SharingCosts(Team& team, const Shape& shape, const Tiling& tiling)
      : max_tokens(tiling.tile_rows / 2 / shape.group_size()),
        slots(Schedule::part_slots(shape, tiling)),
        team_(team),
        shape_(shape),
        t_(tiling),
        group_size_(shape.group_size()),
        tiles_(tiling.tile_keys == kPrefixAlign ? 1 : 2) {
    // A part is written and read, in twice the bytes of a key's V.
    part_cost = t_.narrow_tile_ns * fast_divide(3.f * group_size_, t_.tile_keys) + kWideItemTiles * 100;
    prefix_cost = kWideSplitTiles * t_.wide_tile_ns;
  }

  FDA_INLINE int row_tiles(int tokens) const {
    const int rows = tokens * group_size_;
    return rows <= t_.narrow_rows ? 0 : row_tiles_of(rows, t_.tile_rows);
  }
  FDA_INLINE int cost(int tokens) const {
    const float unfilled = 2 * tokens * group_size_ <= t_.tile_rows ? 0.2f : 0;
    const int tall = row_tiles(tokens);
    return int(least(tiles_ * (tall ? (tall - unfilled) * t_.wide_tile_ns : t_.narrow_tile_ns), 1e9f));
  }

  // L2 keeps a tile for a few microseconds. The fewer its readers, the likelier each is to find it gone.
  FDA_INLINE float reread_cost(float members) const {
    const float miss_ns = tiles_ * most(t_.memory_tile_ns * t_.workers - t_.narrow_tile_ns, 0.f);
    return fast_divide((members - 1) * kMissFraction * miss_ns, 1 + members * (1 / kHittingMembers));
  }

  // Whether any lengths and pages that these shapes allow could be worth sharing.
  FDA_INLINE bool could_pay(const PageTable& table) const {
    const float keys = float(table.width) * shape_.page_size() / kPrefixAlign;
    const int tokens = least(ceil_div(shape_.tokens, shape_.num_seqs), max_tokens);
    const float reads = (least(shape_.num_seqs, shape_.tokens) - 1) * keys * shape_.kv_heads;
    const float saved_ns = reads * (cost(tokens) + reread_cost(2)) / t_.workers;
    const float step_ns = least(shape_.num_seqs, shape_.tokens) * keys * unshared_ns(tokens);
    return max_tokens > 0 &&
           (shape_.sharing == Sharing::kAlways ||
            (step_ns > kLeastStepNs && saved_ns > worthwhile_ns(reads * tiles_ * t_.memory_tile_ns)));
  }

  // Whether a step of these lengths could. Looking for its prefixes would cost a shorter one over 3%.
  FDA_INLINE bool could_pay(const Sequence* sequences) const {
    const auto ns_of = [&](int seq) {
      const Sequence s = sequences[seq];
      return s.kv_len * (1.f / kPrefixAlign) * unshared_ns(s.q_len);
    };
    return shape_.sharing == Sharing::kAlways ||
           team_.scan(shape_.num_seqs, ns_of, [](int, float, float) {}) > kLeastStepNs;
  }

  FDA_INLINE int decide(const Tally& tally) const {
    const float per_worker = fast_divide(shape_.kv_heads, t_.workers), tile_ns = tiles_ * t_.wide_tile_ns;
    const float step_ns =
        most(tally.cost * per_worker, tally.keys * shape_.kv_heads * tiles_ * t_.memory_tile_ns);
    if (shape_.sharing == Sharing::kAuto && tally.saved * per_worker < worthwhile_ns(step_ns)) return 0;
    if (tally.longest == 0) return 1;
    // As if all were as long as the longest: the shorter ones fill the gaps.
    const float units = fast_divide(tally.split_keys * shape_.kv_heads, tally.longest);
    const float waves_each = fast_divide(units, t_.workers), overhead = kWideSplitTiles * t_.wide_tile_ns;
    const float per_wave = fast_divide(1.001f, waves_each);
    const auto ranked = [&](int i) {  // parts of one wave, and then whole waves
      const float splits = least(most(floorf(per_wave * (i < 24 ? (i + 1) * (1.f / 24) : i - 22)), 1.f),
                                 float(kMaxPrefixSplits));
      const float wave_ns = ceilf(fast_divide(tally.longest - 0.5f, splits)) * tile_ns + overhead / 2;
      const float ns = most(ceilf(waves_each * splits - 1e-3f) * wave_ns * (1 / kPrefixFinishFraction),
                            step_ns + waves_each * splits * overhead / 2) +
                       splits * kPartNs;
      return int(least(ns * (1.f / 16), 8e6f)) << 8 | int(splits);
    };
    const int best = team_.least_of_32(ranked) & 255;
    prefix_items = int(units * best + 0.5f);
    const float fewest = fast_divide(tally.split_keys * shape_.kv_heads, Schedule::max_prefix_splits(t_) - 1);
    return most(ceil_div(tally.longest, best), int(least(fewest, 1e8f)) + 1);
  }

  int max_tokens, slots;
  float part_cost, prefix_cost;
  mutable int prefix_items = 0;  // about how many decide() has made of the longest prefixes

 private:
  // The whole device's time for kPrefixAlign keys of a sequence.
  FDA_INLINE float unshared_ns(int tokens) const {
    return shape_.kv_heads * most(fast_divide(cost(tokens), t_.workers), tiles_ * t_.memory_tile_ns);
  }

  Team& team_;
  const Shape& shape_;
  const Tiling& t_;
  const int group_size_, tiles_;
};

// The memory of one team that schedules a step with shared prefixes.
struct SharingMemory : CascadeMemory {
  ListEntry* lists;  // over the groups
  int64_t bytes = 0;

  FDA_INLINE SharingMemory(void* base, int num_seqs, bool may_begin_late) {
    const Placer place = {base, bytes};
    static_assert(sizeof(Group) <= sizeof(ListEntry));
    place_with(place, num_seqs, may_begin_late);
    place(lists, max_pieces(num_seqs, may_begin_late) + 1);
    groups = reinterpret_cast<Group*>(lists);
  }
};

}  // namespace fda
