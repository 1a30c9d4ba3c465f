// Turns a step's checked sequences into the queues of schedule.h.
//
// It is written for a Team, so that the same code runs as a CTA and, in tests, as a loop on the CPU:
//   each(n, f)              f(i) for every i below n, then a barrier
//   scan(n, value, store)   store(i, sum of the values before i, value(i)), then a barrier; returns the sum
//   publish(n, f)           f(i) for every i, spread over all teams; nothing reads what it writes
// Every member of a team computes the same scalars between these steps.
#pragma once

#include "cuda/balance.h"

namespace fda {

constexpr int kMaxPooled = 1023, kKnownUnits = 2048;

// A place in a queue, ordered as a number: the unit, and the tile within it.
using Cut = int64_t;
FDA_INLINE Cut cut_at(int unit, int tile) { return int64_t(unit) << 32 | tile; }
FDA_INLINE int cut_unit(Cut cut) { return int(cut >> 32); }
FDA_INLINE int cut_tile(Cut cut) { return int(cut); }

struct SchedulerMemory {
  int unit_tiles[kKnownUnits];         // of the first wide units
  int64_t pool_start[kMaxPooled + 1];  // their running cost
  Cut wanted[kMaxShares];
  Cut cuts[2][kMaxShares + 1];  // where each share starts, and where the last one ends
};

template <class Team>
class Scheduler {
 public:
  FDA_INLINE Scheduler(Team& team, SchedulerMemory& memory, ListEntry* lists, const Sequence* sequences,
                       const Shape& shape, Mask mask, const Tiling& tiling)
      : team_(team), memory_(memory), lists_(lists), t(tiling), num_seqs_(shape.num_seqs) {
    int keys_log2 = 0;
    while (1 << keys_log2 < tiling.tile_keys) ++keys_log2;
    const int section_bytes = int(TUNE(8, 16)) << 20;  // an H100 keeps shared lines in both halves of its 50 MB
    units_ = {sequences, lists, mask, shape.kv_heads, shape.group_size(), tiling.workers, tiling.tile_rows,
              keys_log2, section_bytes / (tiling.tile_keys * (shape.qk_dim + shape.v_dim) * 2)};
  }

  FDA_INLINE void run(const Schedule& schedule) {
    const Totals totals = list_sequences();
    const int heads = units_.kv_heads, workers = t.workers;
    const Load wide = {sort_wide_sequences(), totals.wide_tiles * heads};
    const Load narrow = {totals.narrow_seqs * heads, float(totals.narrow_cost) * heads / kTileCost};
    const int on_wide = wide_workers(t, wide, narrow);

    Cutting wide_cutting = {}, narrow_cutting = {};
    if (wide.units) {
      const float time_to_spare = narrow.units ? TUNE(9, 0.97f) * step_ns(t, wide, narrow) : 0;
      wide_cutting = choose_pool(wide, on_wide, time_to_spare / t.wide_tile_ns);
      wide_cutting.shares = cut(kWide, wide_cutting, memory_.pool_start[wide_cutting.pooled]);
    }
    if (narrow.units) {
      narrow_cutting = wide.units ? cut_narrow_beside_wide(t, narrow)
                                  : cut_narrow_alone(t, narrow, totals.longest_narrow);
      narrow_cutting.shares = cut(kNarrow, narrow_cutting, totals.narrow_cost * heads);
    }

    const int wide_tickets = wide_cutting.shares + wide.units - wide_cutting.pooled;
    const int narrow_tickets = narrow_cutting.shares + narrow.units - narrow_cutting.pooled;
    const int starters = wide.units && narrow.units ? 0 : least(workers, wide_tickets + narrow_tickets);
    const int on_narrow = workers - least(on_wide, wide_tickets);
    publish(schedule, kNarrow, narrow.units, narrow_cutting, on_narrow, narrow.units ? starters : 0, workers);
    publish(schedule, kWide, wide.units, wide_cutting, workers - on_narrow, wide.units ? starters : 0,
            workers + narrow_cutting.shares + narrow.units);
    team_.publish(workers, [&](int worker) {
      const int ticket = ceil_div(worker * starters, workers);
      if (ticket == starters || worker_of(ticket, starters) != worker) schedule.items[worker] = {};
    });
  }

 private:
  // Spreads the first tickets, since neighbouring CTAs share a GPC and six GPCs are needed to saturate memory.
  FDA_INLINE int worker_of(int ticket, int starters) const { return ticket * t.workers / starters; }

  struct Totals {
    int64_t narrow_cost;  // of one head, as is wide_tiles
    int narrow_seqs, longest_narrow, wide_seqs;
    float wide_tiles;

    FDA_INLINE Totals operator+(const Totals& b) const {
      return {narrow_cost + b.narrow_cost, narrow_seqs + b.narrow_seqs, most(longest_narrow, b.longest_narrow),
              wide_seqs + b.wide_seqs, wide_tiles + b.wide_tiles};
    }
  };

  FDA_INLINE Totals list_sequences() {
    const auto measure = [&](int seq) -> Totals {
      if (seq == num_seqs_ || units_.sequences[seq].q_len == 0) return {};
      const Sequence s = units_.sequences[seq];
      const int last = s.q_len - 1;
      if (s.q_len * units_.group_size <= t.narrow_rows) {
        const int tiles = units_.tiles_seen(s, 0, last);
        return {cost_of(tiles), 1, tiles};
      }
      const float mean_cost = (cost_of(units_.tiles_seen(s, 0, 0)) + cost_of(units_.tiles_seen(s, last, last))) / 2;
      return {0, 0, 0, 1, units_.row_tiles(s) * mean_cost / kTileCost};
    };
    const Totals totals = team_.scan(num_seqs_ + 1, measure, [&](int seq, const Totals& before, const Totals& own) {
      if (own.narrow_seqs || seq == num_seqs_) {
        lists_[before.narrow_seqs].narrow_seq = seq;
        lists_[before.narrow_seqs].narrow_start = before.narrow_cost;
      } else if (own.wide_seqs) {
        const Sequence s = units_.sequences[seq];
        lists_[before.wide_seqs].wide_seq = seq;
        lists_[before.wide_seqs].wide_length = units_.tiles_seen(s, s.q_len - 1, s.q_len - 1);
      }
    });
    units_.narrow_seqs = totals.narrow_seqs;
    units_.wide_seqs = totals.wide_seqs;
    return totals;
  }

  // Returns the number of wide units.
  FDA_INLINE int sort_wide_sequences() {
    const int count = units_.wide_seqs;
    if (count == 0) return 0;
    team_.each(count, [&](int i) {
      const int length = lists_[i].wide_length;
      int rank = 0;
      for (int j = 0; j < count; ++j) rank += lists_[j].wide_length + (j < i) > length;
      lists_[rank].sorted_seq = lists_[i].wide_seq;
    });
    return team_.scan(
        count, [&](int i) { return units_.row_tiles(units_.sequences[lists_[i].sorted_seq]) * units_.kv_heads; },
        [&](int i, int before, int) { lists_[i].first_unit = before; });
  }

  struct Choice {
    float speed;  // 1 / time, so that the zero value loses to any
    int pooled;

    FDA_INLINE Choice operator+(const Choice& b) const { return b.speed > speed ? b : *this; }
  };

  // Tries every number of pooled wide units. Finishing sooner than `soon_enough` tiles gains nothing.
  FDA_INLINE Cutting choose_pool(Load load, int workers, float soon_enough) {
    const int known = least(load.units, kKnownUnits), candidates = least(load.units, kMaxPooled) + 1;
    team_.each(known, [&](int unit) { memory_.unit_tiles[unit] = units_.tiles_of(units_.wide(unit).keys).size(); });
    team_.scan(
        candidates, [&](int unit) { return unit < known ? cost_of(memory_.unit_tiles[unit]) : 0; },
        [&](int unit, int64_t before, int64_t) { memory_.pool_start[unit] = before; });
    const auto pool_tiles = [&](int pooled) { return float(memory_.pool_start[pooled]) / kTileCost; };
    const auto rate = [&](int pooled) -> Choice {
      const float finish = wide_finish(t, load, workers, pooled, pool_tiles(pooled), memory_.unit_tiles, known);
      return {1 / most(finish, soon_enough), pooled};
    };
    const int pooled = team_.scan(candidates, rate, [](int, Choice, Choice) {}).pooled;
    return {pooled, pooled ? wide_shares(pooled, pool_tiles(pooled), workers) : 0, false};
  }

  // The tile boundary nearest to a cost along the queue, or the end of a unit if one is within `snap` tiles.
  FDA_INLINE Cut cut_near(Kind kind, int pooled, int64_t cost, int snap) const {
    int unit;
    int64_t unit_cost;
    if (kind == kWide) {
      unit = last_where(pooled, [&](int i) { return memory_.pool_start[i] <= cost; });
      unit_cost = cost_of(memory_.unit_tiles[unit]);
      cost -= memory_.pool_start[unit];
    } else {
      const int heads = units_.kv_heads;
      const int i = last_where(units_.narrow_seqs, [&](int j) { return lists_[j].narrow_start * heads <= cost; });
      unit_cost = lists_[i + 1].narrow_start - lists_[i].narrow_start;
      cost -= lists_[i].narrow_start * heads;
      const int head = int(cost / unit_cost);
      unit = i * heads + head;
      cost -= head * unit_cost;
    }
    const int tiles = int(unit_cost / kTileCost), tile = int((cost + (kTileCost - kItemCost / 2) / 2) / kTileCost);
    if (least(tile, tiles - tile) > snap) return cut_at(unit, tile);
    return cut_at(unit + (2 * tile >= tiles), 0);
  }

  // Fills memory_.cuts[kind], and returns the number of shares that are not empty.
  FDA_INLINE int cut(Kind kind, Cutting cutting, int64_t total_cost) {
    if (cutting.pooled == 0) return 0;
    const int shares = cutting.shares;
    const int snap = least(2, int(float(total_cost) / shares / kTileCost / TUNE(10, 10)));
    const Cut end = cut_at(cutting.pooled, 0);
    team_.each(shares, [&](int share) {
      const double left = double(shares - share) / shares;
      const int64_t cost = int64_t(total_cost * (1 - (cutting.tapered ? left * left : left)) + 0.5);
      memory_.wanted[share] = cost < total_cost ? cut_near(kind, cutting.pooled, cost, snap) : end;
    });
    const auto wanted = [&](int share) { return share < shares ? memory_.wanted[share] : end; };
    return team_.scan(
               shares + 1, [&](int share) { return int(share == 0 || wanted(share) != wanted(share - 1)); },
               [&](int share, int before, int is_new) {
                 if (is_new) memory_.cuts[kind][before] = wanted(share);
               }) -
           1;
  }

  // Writes a queue: its tickets from items[region] on, but for the `starters` that workers begin with, and after
  // them the items that continue a share, one place for each pooled unit.
  FDA_INLINE void publish(const Schedule& schedule, Kind kind, int units, Cutting cutting, int workers, int starters, int region) {
    const int shares = cutting.shares, tickets = shares + units - cutting.pooled;
    const Cut* cuts = memory_.cuts[kind];
    team_.publish(1, [&](int) { schedule.queues[kind] = {region + starters, tickets - starters, workers, 0}; });
    team_.publish(shares + units, [&](int i) {
      const int unit = i < shares ? cut_unit(cuts[i]) : i < tickets ? i - shares + cutting.pooled : i - tickets;
      Item item = units_.at(kind, unit);
      if (unit < cutting.pooled) {
        const Cut start = cut_at(unit, 0), end = cut_at(unit + 1, 0);
        item.first_share = last_where(shares, [&](int s) { return cuts[s] <= start; });
        item.pieces = last_where(shares, [&](int s) { return cuts[s] < end; }) + 1 - item.first_share;
        item.piece = i < shares ? i - item.first_share : 0;
        const Cut from = most(start, cuts[item.first_share + item.piece]), to = cuts[item.first_share + item.piece + 1];
        const int first_tile = units_.tiles_of(item.keys).begin;
        item.keys.begin = most(item.keys.begin, (first_tile + cut_tile(from)) << units_.tile_keys_log2);
        if (to < end) item.keys.end = (first_tile + cut_tile(to)) << units_.tile_keys_log2;
        if (to > end) item.next = region + tickets + unit + 1;
      }
      schedule.items[i < starters ? worker_of(i, starters) : region + i] = item;
    });
  }

  Team& team_;
  SchedulerMemory& memory_;
  ListEntry* lists_;
  const Tiling t;
  const int num_seqs_;
  Units units_;
};

}  // namespace fda
