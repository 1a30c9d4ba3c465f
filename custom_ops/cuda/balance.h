// The scheduler's decisions: how many workers start on each queue, and how each queue is cut into shares.
// They change only the time that a step takes and the order of its sums. Constants were chosen on an H100 SXM.
#pragma once

#include <cmath>

#include "cuda/units.h"

namespace fda {

// A queue's first `pooled` units are laid end to end and cut into `shares`. The others stay whole.
struct Cutting {
  int pooled, shares;
  bool tapered;  // shares shrink towards the end, so that workers who join late still finish together
};

// One kind's work, in tiles, the overhead of each item included.
struct Load {
  int units;
  float tiles;
};

constexpr float kNarrowMergeNs = 2000;  // one level of merging: a store, an atomic and a load, all through L2
constexpr float kWideSplitTiles = 2.5f, kWideMergeTilesPerPiece = 0.5f;

// Workers that it takes to saturate memory, with a margin.
FDA_INLINE float saturating_workers(const Tiling& t) { return TUNE(0, 1.1f) * t.narrow_tile_ns / t.memory_tile_ns; }

FDA_INLINE float narrow_ns(const Tiling& t, float tiles, int workers) {
  return tiles * most(t.narrow_tile_ns / workers, t.memory_tile_ns);
}

// The least time for a step whose two kinds of work overlap perfectly.
FDA_INLINE float step_ns(const Tiling& t, Load wide, Load narrow) {
  return most((wide.tiles * t.wide_tile_ns + narrow.tiles * t.narrow_tile_ns) / t.workers,
              narrow.tiles * t.memory_tile_ns);
}

// Workers that start on the wide queue. Its items are coarse and the narrow shares fine, so it should end first.
FDA_INLINE int wide_workers(const Tiling& t, Load wide, Load narrow) {
  if (wide.units == 0 || narrow.units == 0) return wide.units ? t.workers : 0;
  if (TUNE(1, 0) > 0) return int(TUNE(1, 0));
  const float in_time = wide.tiles * t.wide_tile_ns / (TUNE(2, 0.95f) * step_ns(t, wide, narrow));
  const float spare = t.workers - saturating_workers(t);
  return most(1, least(t.workers, int(ceilf(most(in_time, spare)))));
}

// For a step with narrow work alone. Memory saturates before every worker is busy, so there is room to prefer
// counts that cut units of like length at their ends or evenly, and that merge in one level or not at all.
FDA_INLINE Cutting cut_narrow_alone(const Tiling& t, Load load, int longest_tiles) {
  const int units = load.units, workers = t.workers;
  const float best_ns = narrow_ns(t, load.tiles, workers);
  if (units <= workers && longest_tiles * t.narrow_tile_ns <= best_ns + TUNE(3, kNarrowMergeNs)) return {0, 0, false};
  if (TUNE(4, 0) > 0) return {units, int(TUNE(4, 0)), TUNE(5, 0) > 0};
  const int even = units < workers ? workers / units * units : ceil_div(units, ceil_div(units, workers));
  int shares = even >= least(2 * saturating_workers(t), 0.95f * workers) ? even : workers;
  const int one_level = least(units, workers) * kMergeFanIn;
  if (one_level < shares && narrow_ns(t, load.tiles, one_level) <= best_ns + kNarrowMergeNs) shares = one_level;
  return {units, shares, false};
}

FDA_INLINE Cutting cut_narrow_beside_wide(const Tiling& t, Load load) {
  const float shares = least(float(Schedule::max_shares(kNarrow, t)), most(load.tiles / TUNE(6, 8), 2.f * t.workers));
  return {load.units, int(shares), true};
}

// More shares shorten a pool but lengthen its merges. A multiple of the units cuts like ones evenly.
FDA_INLINE int wide_shares(int pooled, float pool_tiles, int workers) {
  const int shares = most(1, int(least(float(workers), sqrtf(pool_tiles * pooled / kWideMergeTilesPerPiece))));
  const int even = shares / pooled * pooled;
  return even >= 0.9f * shares ? even : shares;
}

// Estimates, in tiles, when `workers` finish the wide queue if its first `pooled` units are cut into shares.
// Of the first m * workers + 1 whole units some worker takes m + 1, which is what pooling can avoid.
FDA_INLINE float wide_finish(const Tiling& t, Load load, int workers, int pooled, float pool_tiles, const int* unit_tiles, int known) {
  float whole = most(0.f, load.tiles - pool_tiles) / workers;
  for (int m = 0; m < 8 && pooled + m * workers < known; ++m) {
    whole = most(whole, (m + 1) * float(cost_of(unit_tiles[pooled + m * workers])) / kTileCost);
  }
  if (pooled == 0) return whole;
  const int shares = wide_shares(pooled, pool_tiles, workers);
  constexpr float kL2Penalty = 1.05f;  // shares walk the keys out of step with each other
  return whole + kL2Penalty * pool_tiles / shares + TUNE(7, kWideSplitTiles) +
         kWideMergeTilesPerPiece * (shares / float(pooled) + 1);
}

}  // namespace fda
