// The scheduler's decisions: how many workers start on each queue, and how each queue's units are split.
// They change only a step's time and the order of its sums. The constants were chosen on an H100 SXM.
#pragma once

#include "cuda/attention/units.h"
#include "rules/softmax.h"

namespace fda {

// One kind's work, in tiles, the overhead of each item included.
struct Load {
  int units;
  float tiles;
};

constexpr float kNarrowMergeNs = 2000;  // one level of merging: a store, an atomic and a load, all through L2
// Overheads, in the time of a key tile.
constexpr float kWideItemTiles = 1.2f;   // starting and ending an item
constexpr float kWideSplitTiles = 3;     // the same for a split, which drains the pipeline
constexpr float kWideMergeTiles = 0.5f;  // merging one split
constexpr float kMostUnsplitTiles = 5;   // splitting so few saves less than those add
constexpr float kMinShareTiles = 8;      // on average, in a mixed step
// A mixed step's wide units are split until they end within this fraction of its least time, if that helps.
constexpr float kWideFinishFraction = 0.6f;

// They are not split if none is longer than this fraction of the step, since narrow work fills the gaps.
constexpr float kShortWideFraction = 0.25f;
// Nor are contiguous keys, which are planned for each call, in so many waves of units with so few tiles.
constexpr int kManyWaves = 8, kFewTiles = 16;
// Beside wide work the clock drops and L2 is busier, so saturating memory takes this many times the workers.
constexpr float kBesideWide = 1.3f;
// In invariant mode, narrow units longer than this fraction of a step are split into their segments.
constexpr float kLongNarrowFraction = 0.1f;

// Of a mixed step's least time, for its narrow units to stay whole: the longest, and one of the last.
constexpr float kLongestWholeFraction = 0.7f, kLastWholeFraction = 0.08f;
constexpr int kMostSortedUnits = 0xffff;  // as LengthClasses can count

// Workers that it takes to saturate memory, with a margin.
FDA_INLINE float saturating_workers(const Tiling& t) {
  return 1.1f * fast_divide(t.narrow_tile_ns, t.memory_tile_ns);
}

FDA_INLINE float narrow_ns(const Tiling& t, float tiles, int workers) {
  return tiles * most(fast_divide(t.narrow_tile_ns, workers), t.memory_tile_ns);
}

// The least time for a step whose two kinds of work overlap perfectly.
FDA_INLINE float step_ns(const Tiling& t, Load wide, Load narrow) {
  return most(fast_divide(wide.tiles * t.wide_tile_ns + narrow.tiles * t.narrow_tile_ns, t.workers),
              narrow.tiles * t.memory_tile_ns);
}

// Workers that start on the wide queue, which should end first: its items are coarser than narrow shares.
FDA_INLINE int wide_workers(const Tiling& t, Load wide, Load narrow) {
  if (wide.units == 0 || narrow.units == 0) return wide.units ? t.workers : 0;
  const float in_time = fast_divide(wide.tiles * t.wide_tile_ns, 0.95f * step_ns(t, wide, narrow));
  const float spare = t.workers - kBesideWide * saturating_workers(t);
  return most(1, least(t.workers, int(ceilf(most(in_time, spare)))));
}

// The narrow units are laid end to end and cut into shares, or with a count of 0 each is a ticket of its own.
struct Shares {
  int count;
  bool tapered;  // shares shrink towards the end, so that workers who join late still finish together
};

// For a step with narrow work alone. Memory saturates before every worker is busy, so there is room to prefer
// counts that cut units of like length at their ends or evenly, and that merge in one level or not at all.
FDA_INLINE Shares share_alone(const Tiling& t, Load load, int longest_tiles) {
  const int units = load.units, workers = t.workers;
  const float soon_enough_ns = narrow_ns(t, load.tiles, workers) + kNarrowMergeNs;
  if (units <= workers && longest_tiles * t.narrow_tile_ns <= soon_enough_ns) return {};
  const int even = units < workers ? workers / units * units : ceil_div(units, ceil_div(units, workers));
  const int shares = even >= least(2 * saturating_workers(t), 0.95f * workers) ? even : workers;
  const int one_level = least(units, workers) * kMergeFanIn;
  return {one_level < shares && narrow_ns(t, load.tiles, one_level) <= soon_enough_ns ? one_level : shares};
}

// Units that stay whole, longest first, need no merge and read a page's heads together. That gains 1 to 4%,
// unless the longest ends late at an even share of the memory's rate, or the last ones leave it idle.
FDA_INLINE Shares share_beside_wide(const Tiling& t, Load load, int longest_tiles, float step_ns) {
  const float mean = fast_divide(load.tiles, load.units), last = fast_divide(mean * mean, longest_tiles + 1);
  const float even_tile_ns = most(t.narrow_tile_ns, t.memory_tile_ns * t.workers);
  if (load.units >= t.workers && load.units <= kMostSortedUnits &&
      longest_tiles * even_tile_ns <= kLongestWholeFraction * step_ns &&
      last * t.narrow_tile_ns <= kLastWholeFraction * step_ns)
    return {};
  return {int(least(float(Schedule::max_shares(t)), most(load.tiles / kMinShareTiles, 2.f * t.workers))),
          true};
}

// Counts of narrow sequences in classes of length, from the longest down, in steps of half an octave.
struct LengthClasses {
  static constexpr int kCount = 8;
  uint64_t longer, shorter;  // 16 bits for each

  FDA_INLINE static int class_of(float tiles, float longest_tiles) {
    return least(most(int(2 * fast_log2(fast_divide(longest_tiles, tiles))), 0), kCount - 1);
  }
  FDA_INLINE static LengthClasses one_of(int index) {
    const uint64_t one = uint64_t(1) << index % 4 * 16;
    return {index < 4 ? one : 0, index < 4 ? 0 : one};
  }
  FDA_INLINE LengthClasses operator+(const LengthClasses& b) const {
    return {longer + b.longer, shorter + b.shorter};
  }
  FDA_INLINE int count(int index) const { return (index < 4 ? longer : shorter) >> index % 4 * 16 & 0xffff; }
  FDA_INLINE int count_before(int index) const {
    int sum = 0;
    for (int i = 0; i < kCount - 1; ++i) sum += i < index ? count(i) : 0;
    return sum;
  }
};

// The first `units` of the wide queue each get `num_splits` splits of equal length, and the others stay
// whole. Equal shares would balance better, but the row tiles of a head would then read their keys out of
// step, and each from memory rather than L2.
struct Splitting {
  int units,
      num_splits;  // in invariant mode each is split into its segments, and `num_splits` counts them all
  float speed;     // 1 / the estimated finish, so that the zero value loses to any

  FDA_INLINE Splitting operator+(const Splitting& b) const { return b.speed > speed ? b : *this; }
};

// Totals over a prefix of the wide queue. Lengths are in key tiles.
struct UnitPrefix {
  int units, shortest, longest, segments;
  float tiles;

  FDA_INLINE UnitPrefix operator+(const UnitPrefix& b) const {
    return {units + b.units, !units || (b.units && b.shortest < shortest) ? b.shortest : shortest,
            most(longest, b.longest), segments + b.segments, tiles + b.tiles};
  }
};

// The best num_splits for the units of `prefix`. Finishing in under `soon_enough` tiles gains nothing.
// Among m * workers + 1 whole units some worker takes m + 1: splitting can avoid that last, partial wave.
template <class Shortest>
FDA_INLINE Splitting best_splitting(const Tiling& t, Load load, int workers, UnitPrefix prefix,
                                    float soon_enough, bool invariant, Shortest shortest_up_to) {
  const float per_worker = fast_divide(1, workers);
  const auto waves = [&](int items) { return floorf((items - 0.5f) * per_worker) + 1; };
  float whole = waves(load.units - prefix.units) * (shortest_up_to(load.units - 1) + kWideItemTiles);
  for (int m = 0; m < 4 && prefix.units + m * workers < load.units; ++m) {
    whole = most(whole, (m + 1) * (shortest_up_to(prefix.units + m * workers) + kWideItemTiles));
  }
  if (prefix.units == 0)
    return {0, 0, fast_divide(1, most(most(whole, load.tiles * per_worker), soon_enough))};

  // With `all` splits in all, of which the longest unit has `each`.
  const auto finish_with = [&](int all, float each, float longest, float mean) {
    const float split_finish =
        most(longest + kWideSplitTiles, waves(all) * (mean + kWideSplitTiles)) + kWideMergeTiles * each;
    const float even =
        (load.tiles + all * (kWideSplitTiles + kWideMergeTiles) - prefix.units * kWideItemTiles) * per_worker;
    return most(most(split_finish + whole, even), soon_enough);
  };
  if (invariant) {
    const int segment_tiles = kSegmentKeys / t.tile_keys;
    const float finish =
        finish_with(prefix.segments, fast_divide(prefix.longest, segment_tiles),
                    least(prefix.longest, segment_tiles), fast_divide(prefix.tiles, prefix.segments));
    return {prefix.units, prefix.segments,
            prefix.segments <= Schedule::max_wide_splits(t) ? fast_divide(1, finish) : 0};
  }

  int best_num_splits = 0;
  float best_finish = INFINITY;
  const float mean = fast_divide(prefix.tiles, prefix.units);
  const auto consider = [&](int num_splits) {
    const float per_split = 1.f / num_splits;
    const float finish =
        finish_with(num_splits * prefix.units, num_splits, prefix.longest * per_split, mean * per_split);
    const bool fits =
        num_splits <= prefix.shortest && num_splits * prefix.units <= Schedule::max_wide_splits(t);
    if (fits && finish < best_finish) best_num_splits = num_splits, best_finish = finish;
  };
  // Written out, so that each count's arithmetic is folded and they all run side by side.
  consider(2), consider(3), consider(4), consider(5), consider(6), consider(7), consider(8);
  consider(11), consider(16), consider(22), consider(32);
  return {prefix.units, best_num_splits, best_num_splits ? fast_divide(1, best_finish) : 0};
}

}  // namespace fda
