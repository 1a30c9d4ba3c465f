// Schedules MLA attention. A row is token * heads + head, and a worker takes kTileRows of them at a time.
//
//   unit    consecutive rows that see the same list of entries: a sequence's keys, or a token's indices
//   gang    workers that run a unit's row tiles side by side, so that they find each other's keys in L2
//   share   a gang's work. The units' key tiles are laid end to end and cut into one for each gang (stream-K)
//
// Only a share's two ends can fall inside a unit, so each gang has two slots for partial results:
//
//   units    |   A   |          B          |  C  |
//   shares   |  gang 0   | gang 1 |    gang 2    |
//   B's splits       | 0 |   1    |   2    |        0 is in gang 0's second slot, 1 and 2 in first slots
#pragma once

#include <climits>

#include "rules/mla.h"

namespace fda::mla {

constexpr int kTileRows = 64, kTileKeys = 64;
constexpr int kMostWorkers = 320, kLargestGang = 4;
// In the time of a key tile: starting a unit, storing a split, and merging at all.
constexpr int kStartCost = 1, kSplitCost = 2, kMergeCost = 3;
constexpr int kMinSplitTiles = 2;

struct alignas(16) Unit {
  int64_t start;  // the cost of all before it
  int seq, first_row, rows;
  int tiles;  // with indices, an estimate
  int kv_len;
  int shift;  // from a token to its position
};

struct Boundary {
  int unit, tile;
};

struct alignas(16) Share {
  Boundary begin, end;
  int first_row;   // within each unit
  int split_rows;  // its rows in the gang's first slot; the second is kTileRows * gang rows further on
  int gang;        // its size, in workers
};

// A unit that is split between num_splits consecutive gangs, from first_gang on. The diagram has the slots.
struct alignas(16) Merge {
  int first_row, rows, first_gang, num_splits;

  FDA_INLINE int split_row(int split, int gang) const {
    return (2 * (first_gang + split) + (split == 0)) * gang * kTileRows;
  }
};

// A split's row is finished as if it were whole, and kept in fp16 with a scale for each quarter of it.
constexpr int kQuarterColumns = 128, kQuarters = kLatentDim / kQuarterColumns;
struct alignas(8) QuarterNote {
  float lse, scale;  // in base 2
};

struct alignas(16) Totals {
  int gang, merges, most_merged_rows;
  bool has_padding;
};

// The scratch. Its size follows from the shapes alone.
struct Schedule {
  int workers;
  Totals* totals;
  Share* shares;
  Merge* merges;
  Unit* units;
  QuarterNote* split_notes;
  uint16_t* split_values;
  int64_t bytes = 0;

  Schedule(const MlaArgs& args, int most_workers)
      : workers(most(least(most_workers, kMostWorkers), ceil_div(args.shape.q_heads, kTileRows))) {
    const Placer place = {args.scratch, bytes};
    const int split_rows = args.shape.invariant ? 0 : 2 * workers * kTileRows;
    place(totals, 1), place(shares, workers), place(merges, workers), place(units, args.shape.tokens + 1);
    place(split_notes, split_rows * kQuarters), place(split_values, split_rows * kLatentDim);
  }
};

// What one worker does of one unit.
struct Item {
  int seq, first_token, first_row, rows;
  Range entries;  // begins at a multiple of kTileKeys. It may be empty
  int kv_len, shift;
  int split_row;  // -1 unless it is a split

  FDA_INLINE int tiles() const { return most(ceil_div(entries.size(), kTileKeys), 1); }
};

// Moves `unit` past the share's next item, and returns that. It has no rows at the end.
FDA_INLINE Item next_item(const MlaArgs& args, const Schedule& schedule, const Share& share, int& unit) {
  while (unit < share.end.unit + (share.end.tile > 0)) {
    const Unit u = schedule.units[unit];
    const int begin = unit == share.begin.unit ? share.begin.tile : 0;
    const bool ends_early = unit++ == share.end.unit;
    const int first_row = u.first_row + share.first_row, rows = least(u.rows - share.first_row, kTileRows);
    if (rows <= 0) continue;
    int end = args.indices ? args.indices.count : (first_row + rows - 1) / args.shape.q_heads + u.shift + 1;
    if (ends_early) end = least(end, share.end.tile * kTileKeys);
    const int split_row = begin > 0    ? share.split_rows
                          : ends_early ? share.split_rows + share.gang * kTileRows
                                       : -1;
    return {u.seq,
            first_row / args.shape.q_heads,
            first_row,
            rows,
            {begin * kTileKeys, end},
            u.kv_len,
            u.shift,
            split_row};
  }
  return {};
}

// Runs as a Team of rules/team.h.
template <class Team>
class Scheduler {
 public:
  // kWhole splits no unit, kEqual makes the shares equal, and kApart gives no gang two units.
  enum Policy { kWhole, kEqual, kApart, kPolicies };
  struct Memory {
    Boundary boundaries[kPolicies][kMostWorkers + 1];
    int longest[kPolicies], most_merged_rows;
  };

  FDA_INLINE Scheduler(Team& team, Memory& memory, const MlaArgs& args, const Schedule& schedule)
      : team_(team), memory_(memory), args_(args), schedule_(schedule) {}

  FDA_INLINE void run() {
    gang_ = choose_gang(), gangs_ = schedule_.workers / gang_;
    list_units();
    const Boundary* boundaries = choose_boundaries();
    team_.each(schedule_.workers, [&](int worker) {
      const int index = least(worker / gang_, gangs_), first_row = worker % gang_ * kTileRows;
      schedule_.shares[worker] = {boundaries[index], boundaries[least(index + 1, gangs_)], first_row,
                                  2 * index * gang_ * kTileRows + first_row, gang_};
    });
    list_merges(boundaries);
  }

 private:
  struct Extent {
    int64_t cost;
    int units, rows;

    FDA_INLINE Extent operator+(const Extent& b) const {
      return {cost + b.cost, units + b.units, rows + b.rows};
    }
  };
  struct GangCosts {
    float of[kLargestGang];

    FDA_INLINE GangCosts operator+(GangCosts b) const {
      for (int i = 0; i < kLargestGang; ++i) b.of[i] += of[i];
      return b;
    }
  };

  // A larger gang reads less from memory, but idles where a sequence's rows do not fill it. It holds at least
  // a token's heads, so that no token starts two units.
  FDA_INLINE int choose_gang() {
    const int heads = args_.shape.q_heads, smallest = ceil_div(heads, kTileRows);
    if (args_.indices) return smallest;
    const auto costs_of = [&](int seq) {
      const Sequence s = plan_sequences(args_.plan)[seq];
      GangCosts costs;
      for (int i = 0; i < kLargestGang; ++i)
        costs.of[i] =
            ceil_div(s.q_len * heads, (i + 1) * kTileRows) * float(s.kv_len / kTileKeys + kStartCost);
      return costs;
    };
    const GangCosts costs = team_.scan(args_.shape.num_seqs, costs_of, [](int, GangCosts, GangCosts) {});
    int best = smallest;
    float least_time = INFINITY;
    for (int gang = 1; gang <= kLargestGang; ++gang) {
      if (gang < smallest || gang > schedule_.workers) continue;
      const float time = costs.of[gang - 1] / (schedule_.workers / gang) * (1 + 0.5f / (gang * gang));
      if (time < least_time) best = gang, least_time = time;
    }
    return best;
  }

  // The unit that starts within a token's rows. It has no rows if none does.
  FDA_INLINE Unit unit_of(int token) const {
    const int seq = plan_slots(args_.plan, args_.shape)[token].seq, heads = args_.shape.q_heads;
    if (seq < 0) return {};
    const Sequence s = plan_sequences(args_.plan)[seq];
    const int height = args_.indices ? heads : gang_ * kTileRows, own_row = (token - s.q_start) * heads;
    const int row = ceil_div(own_row, height) * height, rows = least(height, s.q_len * heads - row);
    if (row >= own_row + heads) return {};
    const int keys = s.first_position() + ceil_div(row + rows, heads);
    const int tiles = ceil_div(args_.indices ? least(keys, args_.indices.count) : keys, kTileKeys);
    return {0, seq, s.q_start * heads + row, rows, tiles, s.kv_len, s.first_position() - s.q_start};
  }

  FDA_INLINE void list_units() {
    const auto extent_of = [&](int token) {
      const Unit unit = unit_of(token);
      return unit.rows ? Extent{kStartCost + unit.tiles, 1, unit.rows} : Extent{};
    };
    total_ = team_.scan(args_.shape.tokens, extent_of, [&](int token, Extent before, Extent own) {
      if (!own.units) return;
      Unit unit = unit_of(token);
      unit.start = before.cost;
      schedule_.units[before.units] = unit;
    });
    team_.each(kPolicies, [&](int policy) {
      schedule_.units[total_.units] = {total_.cost};
      memory_.longest[policy] = memory_.most_merged_rows = 0;
    });
  }

  // The last unit, the end included, that `holds` is true of. It is true of the first.
  template <class F>
  FDA_INLINE int last_unit(F holds) const {
    int low = 0, high = total_.units;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      holds(middle) ? low = middle : high = middle - 1;
    }
    return low;
  }

  // Where a gang's share begins.
  FDA_INLINE Boundary boundary_of(int policy, int gang) const {
    const Unit* units = schedule_.units;
    if (gang == gangs_ || total_.units == 0) return {total_.units, 0};
    if (policy == kApart && total_.units <= gangs_) {
      const auto first_gang = [&](int unit) {
        return unit + int((gangs_ - total_.units) * units[unit].start / total_.cost);
      };
      const int unit = last_unit([&](int u) { return first_gang(u) <= gang; }),
                split = gang - first_gang(unit);
      const int tiles = units[unit].tiles;
      const int num_splits = least(first_gang(unit + 1) - first_gang(unit), ceil_div(tiles, kMinSplitTiles));
      return split < num_splits ? Boundary{unit, int(int64_t(tiles) * split / num_splits)}
                                : Boundary{unit + 1, 0};
    }
    const int64_t share = most<int64_t>((total_.cost + gangs_ - 1) / gangs_, kMinSplitTiles);
    const int64_t at = least(gang * share, total_.cost);
    const int unit = last_unit([&](int u) { return units[u].start <= at; }),
              into = int(at - units[unit].start);
    if (policy == kWhole) return {unit + (into > 0), 0};
    const int tile = into - kStartCost;
    return tile < kMinSplitTiles                       ? Boundary{unit, 0}
           : units[unit].tiles - tile < kMinSplitTiles ? Boundary{unit + 1, 0}
                                                       : Boundary{unit, tile};
  }

  FDA_INLINE int cost_between(Boundary a, Boundary b) const {
    const auto cost_before = [&](Boundary boundary) {
      return schedule_.units[boundary.unit].start + boundary.tile;
    };
    const int num_splits = a.unit == b.unit ? b.tile > 0 : (a.tile > 0) + (b.tile > 0);
    const int64_t cost =
        cost_before(b) - cost_before(a) + (b.tile > 0) * kStartCost + num_splits * kSplitCost;
    return int(least<int64_t>(cost + (num_splits > 0) * kMergeCost, INT_MAX));
  }

  FDA_INLINE const Boundary* choose_boundaries() {
    const int policies = args_.shape.invariant ? 1 : kPolicies;
    team_.each(policies * (gangs_ + 1), [&](int i) {
      memory_.boundaries[i % policies][i / policies] = boundary_of(i % policies, i / policies);
    });
    team_.each(policies * gangs_, [&](int i) {
      const Boundary* boundary = memory_.boundaries[i % policies] + i / policies;
      team_.raise(memory_.longest[i % policies], cost_between(boundary[0], boundary[1]));
    });
    int best = kWhole;
    for (int policy = 1; policy < policies; ++policy)
      if (memory_.longest[policy] < memory_.longest[best]) best = policy;
    return memory_.boundaries[best];
  }

  FDA_INLINE void list_merges(const Boundary* boundaries) {
    const auto goes_on = [&](int gang) {
      return boundaries[gang].tile > 0 && boundaries[gang].unit == boundaries[gang + 1].unit;
    };
    const auto has_first_split = [&](int gang) {
      return int(boundaries[gang + 1].tile > 0 && !goes_on(gang));
    };
    const int merges = team_.scan(gangs_, has_first_split, [&](int gang, int before, int own) {
      if (!own) return;
      int num_splits = 2;
      while (goes_on(gang + num_splits - 1)) ++num_splits;
      const Unit& unit = schedule_.units[boundaries[gang + 1].unit];
      schedule_.merges[before] = {unit.first_row, unit.rows, gang, num_splits};
      team_.raise(memory_.most_merged_rows, unit.rows);
    });
    team_.each(1, [&](int) {
      *schedule_.totals = {gang_, merges, memory_.most_merged_rows,
                           total_.rows < args_.shape.tokens * args_.shape.q_heads};
    });
  }

  Team& team_;
  Memory& memory_;
  const MlaArgs& args_;
  const Schedule& schedule_;
  int gang_, gangs_;
  Extent total_;
};

}  // namespace fda::mla
