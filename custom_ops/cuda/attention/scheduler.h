// Turns a step's checked sequences into the queues of schedule.h.
//
// Several teams (rules/team.h) may run it side by side. Besides each() and scan(), a team has:
//   publishes(kind)   whether it is one of those that write that kind's queue
//   publish(n, f)     f(i) for every i, spread over those teams; nothing reads what it writes
#pragma once

#include "cuda/attention/balance.h"

namespace fda {

constexpr int kMaxSplitUnits = 447;      // wide units that may be split
constexpr int kSectionBytes = 16 << 20;  // an H100 keeps what all SMs read in both halves of its 50 MB

// A boundary between two shares, packed so that it orders as a number: a narrow unit, and a tile within it.
using PackedBoundary = int64_t;
FDA_INLINE PackedBoundary boundary_at(int unit, int tile) { return int64_t(unit) << 32 | tile; }
FDA_INLINE int boundary_unit(PackedBoundary boundary) { return int(boundary >> 32); }
FDA_INLINE int boundary_tile(PackedBoundary boundary) { return int(boundary); }

struct SchedulerMemory {
  UnitPrefix
      prefixes[kMaxSplitUnits + 2];  // of 0, 1, 2 ... wide units; the last one adds the queue's last unit
  PackedBoundary wanted[kMaxShares];
  PackedBoundary boundaries[kMaxShares + 1];  // where each share starts, and where the last one ends
};

// What is to be scheduled: a step's sequences, or the pieces that rules/cascade.h has cut them into.
struct Work {
  const Sequence* sequences;
  int count;
  const Piece* pieces = nullptr;
  int joins = 0;
  int prefix_items = 0;  // that should all start at once
};

template <class Team>
class Scheduler {
 public:
  FDA_INLINE Scheduler(Team& team, SchedulerMemory& memory, ListEntry* lists, const Work& work,
                       const Shape& shape, const Mask& mask, const BlockPattern& blocks, const Tiling& tiling,
                       const Schedule& schedule, bool has_head_windows)
      : team_(team),
        memory_(memory),
        lists_(lists),
        work_(work),
        shape_(shape),
        tiling_(tiling),
        schedule_(schedule),
        units_{work.sequences,
               work.pieces,
               lists,
               mask,
               blocks,
               shape.kv_heads,
               shape.group_size(),
               tiling.workers,
               tiling.tile_rows,
               tiling.tile_keys == 128 ? 7 : 6,
               kSectionBytes / (tiling.tile_keys * (shape.qk_dim + shape.v_dim) * 2),
               shape.invariant ? kSegmentKeys : tiling.tile_keys,
               shape.invariant,
               has_head_windows} {}

  FDA_INLINE void run() {
    const Totals totals = list_sequences();
    const int heads = units_.kv_heads;
    wide_ = {totals.row_tiles * heads, totals.wide_tiles * heads};
    narrow_ = {totals.narrow_seqs * heads, float(totals.narrow_cost) / kTileCost};
    on_wide_ = most(wide_workers(tiling_, wide_, narrow_), least(work_.prefix_items, tiling_.workers));
    const float least_ns = step_ns(tiling_, wide_, narrow_);
    if (team_.publishes(kNarrow)) schedule_narrow(totals.narrow_cost, totals.longest_narrow, least_ns);
    if (team_.publishes(kWide)) schedule_wide(totals.longest_wide, least_ns);
  }

 private:
  FDA_INLINE void schedule_narrow(int64_t cost, int longest_tiles, float least_ns) {
    int tickets;  // shares, or tickets in invariant mode; 0 for a ticket to each unit
    if (shape_.invariant) {
      tickets = split_narrow(kLongNarrowFraction * fast_divide(least_ns, tiling_.narrow_tile_ns));
    } else {
      const Shares cut = !narrow_.units || tiling_.whole_units ? Shares{}
                         : wide_.units ? share_beside_wide(tiling_, narrow_, longest_tiles, least_ns)
                                       : share_alone(tiling_, narrow_, longest_tiles);
      tickets = cut_into_shares(cut, narrow_.units, cost);
      const bool lengths_differ = float(longest_tiles) * narrow_.units > 1.25f * narrow_.tiles;
      if (wide_.units && !cut.count && !tiling_.whole_units && lengths_differ)
        sort_narrow_sequences(longest_tiles);
    }
    const Places places = open(kNarrow, tiling_.workers, tickets ? tickets : narrow_.units,
                               tiling_.workers - on_wide_, !wide_.units);
    shape_.invariant ? publish_narrow_segments(places) : publish_narrow(places, narrow_.units, tickets);
  }

  FDA_INLINE void schedule_wide(int longest_tiles, float least_ns) {
    splitting_ = {};
    if (wide_.units && !tiling_.whole_units) {
      sort_wide_sequences();
      const float step_tiles = narrow_.units ? fast_divide(least_ns, tiling_.wide_tile_ns) : 0;
      const bool is_fine_grained =
          shape_.contiguous() && wide_.units >= kManyWaves * tiling_.workers && longest_tiles <= kFewTiles;
      if (longest_tiles > most(kShortWideFraction * step_tiles, +kMostUnsplitTiles) && !is_fine_grained)
        splitting_ = choose_splitting(kWideFinishFraction * step_tiles);
    }
    const int split_tickets = splitting_.num_splits * (shape_.invariant ? 1 : splitting_.units);
    const int region = tiling_.workers + Schedule::max_extra_tickets(shape_, tiling_) + narrow_.units;
    publish_wide(
        open(kWide, region, wide_.units - splitting_.units + split_tickets, on_wide_, !narrow_.units),
        split_tickets);
  }

  struct Totals {
    int64_t narrow_cost;  // of all KV heads; row_tiles and wide_tiles are of one
    int narrow_seqs, longest_narrow, wide_seqs, row_tiles, longest_wide;
    float wide_tiles;

    FDA_INLINE Totals operator+(const Totals& b) const {
      return {
          narrow_cost + b.narrow_cost, narrow_seqs + b.narrow_seqs, most(longest_narrow, b.longest_narrow),
          wide_seqs + b.wide_seqs,     row_tiles + b.row_tiles,     most(longest_wide, b.longest_wide),
          wide_tiles + b.wide_tiles};
    }
  };

  FDA_INLINE Totals list_sequences() {
    const auto measure = [&](int seq) -> Totals {
      const Sequence s = seq < work_.count ? units_.sequences[seq] : Sequence{};
      const int last = s.q_len - 1;
      if (s.q_len == 0) return {};
      if (s.q_len * units_.group_size <= tiling_.narrow_rows) {
        const int tiles = units_.tiles_seen(seq, 0, last);
        if (!units_.differ_by_head(kNarrow)) return {cost_of(tiles) * units_.kv_heads, 1, tiles};
        int64_t cost = 0;
        for (int head = 0; head < units_.kv_heads; ++head) cost += units_.narrow_cost(seq, head);
        return {cost, 1, tiles};
      }
      const int longest = units_.tiles_seen(seq, last, last);
      const float mean_tiles = 0.5f * (units_.tiles_seen(seq, 0, 0) + longest);
      const bool is_prefix = units_.is_prefix(seq);  // and so is split already
      const int units = units_.row_tiles(s) * (is_prefix ? work_.pieces[seq].splits : 1);
      return {0, 0, 0, 1, units, is_prefix ? 0 : longest, units * (mean_tiles + kWideItemTiles)};
    };
    const Totals totals =
        team_.scan(work_.count + 1, measure, [&](int seq, const Totals& before, const Totals& own) {
          if (own.narrow_seqs || seq == work_.count) {
            lists_[before.narrow_seqs].narrow_seq = seq;
            lists_[before.narrow_seqs].narrow_ticket = before.narrow_seqs;
            lists_[before.narrow_seqs].narrow_start = before.narrow_cost;
          } else if (own.wide_seqs) {
            ListEntry& entry = lists_[before.wide_seqs];
            entry.wide_seq = entry.sorted_seq = seq, entry.first_unit = before.row_tiles * units_.kv_heads;
            entry.wide_length = units_.is_prefix(seq) ? units_.tiles_seen(seq, 0, 0) : own.longest_wide;
            entry.wide_units = own.row_tiles * units_.kv_heads;
          }
        });
    units_.narrow_seqs = totals.narrow_seqs;
    units_.wide_seqs = totals.wide_seqs;
    return totals;
  }

  // Where a queue's tickets go: the first `starters` to the workers' own places, the others from `region` on.
  struct Places {
    int region, tickets, starters, workers;

    // Starters are spread out, since neighbouring CTAs share a GPC and it takes six GPCs to saturate memory.
    FDA_INLINE int of(int ticket) const {
      return ticket < starters ? ticket * workers / starters : region + ticket;
    }
  };

  // Publishes a queue, which is the step's only one if `alone`. With joins every ticket must be drawn.
  FDA_INLINE Places open(Kind kind, int region, int tickets, int workers, bool alone) {
    const Places places = {
        region, tickets, alone && !work_.joins && !tiling_.whole_units ? least(tiling_.workers, tickets) : 0,
        tiling_.workers};
    const bool owns_first_items = kind == kWide ? tickets > 0 : alone;
    team_.publish(tiling_.workers, [&](int worker) {
      if (worker == 0)
        schedule_.queues[kind] = {region + places.starters, tickets - places.starters, workers, 0};
      if (worker == 0 && kind == kWide) *schedule_.ending = {work_.joins};
      const int ticket = ceil_div(worker * places.starters, tiling_.workers);
      if (owns_first_items && (ticket == places.starters || places.of(ticket) != worker))
        schedule_.items[worker] = {};
    });
    return places;
  }

  FDA_INLINE void sort_wide_sequences() {
    team_.each(units_.wide_seqs, [&](int i) {
      const int length = lists_[i].wide_length;
      int rank = 0, units_before = 0;
      for (int j = 0; j < units_.wide_seqs; ++j) {
        if (lists_[j].wide_length + (j < i) > length) ++rank, units_before += lists_[j].wide_units;
      }
      lists_[rank].sorted_seq = lists_[i].wide_seq;
      lists_[rank].first_unit = units_before;
    });
  }

  // Roughly, which takes one scan.
  FDA_INLINE void sort_narrow_sequences(int longest_tiles) {
    const auto classify = [&](int i) {
      const int cost = int(lists_[i + 1].narrow_start - lists_[i].narrow_start);
      lists_[i].narrow_slot = LengthClasses::class_of(cost, float(cost_of(longest_tiles)) * units_.kv_heads);
      return LengthClasses::one_of(lists_[i].narrow_slot);
    };
    const auto rank = [&](int i, LengthClasses before, LengthClasses) {
      lists_[i].narrow_slot += LengthClasses::kCount * before.count(lists_[i].narrow_slot);
    };
    const LengthClasses all = team_.scan(units_.narrow_seqs, classify, rank);
    team_.each(units_.narrow_seqs, [&](int i) {
      const unsigned own = lists_[i].narrow_slot;
      lists_[all.count_before(own % LengthClasses::kCount) + own / LengthClasses::kCount].narrow_ticket = i;
    });
  }

  // Tries splitting each prefix of the wide queue, and returns the choice that would finish first.
  FDA_INLINE Splitting choose_splitting(float soon_enough) {
    const int known = least(wide_.units, kMaxSplitUnits);
    const auto measure = [&](int i) -> UnitPrefix {
      const Range keys = units_.wide(i < known ? i : wide_.units - 1).keys;
      const int tiles = units_.count_tiles(keys);
      return {1, tiles, tiles, count_segments(keys), float(tiles)};
    };
    team_.scan(known + 1, measure, [&](int i, UnitPrefix before, UnitPrefix own) {
      memory_.prefixes[i] = before;
      if (i == known) memory_.prefixes[i + 1] = before + own;
    });
    const auto shortest_up_to = [&](int unit) { return memory_.prefixes[least(unit, known) + 1].shortest; };
    return team_.scan(
        known + 1,
        [&](int units) {
          return best_splitting(tiling_, wide_, on_wide_, memory_.prefixes[units], soon_enough,
                                shape_.invariant, shortest_up_to);
        },
        [](int, Splitting, Splitting) {});
  }

  // The first `split_tickets` tickets are splits. Every unit's split 0 comes first, then every split 1 and so
  // on, so that items that read the same keys run together.
  FDA_INLINE void publish_wide(Places places, int split_tickets) {
    const UnitPrefix* prefixes = memory_.prefixes;
    team_.publish(places.tickets, [&](int ticket) {
      int unit = ticket - split_tickets + splitting_.units, split = 0;
      if (ticket < split_tickets && shape_.invariant) {
        unit = last_where(splitting_.units, [&](int i) { return prefixes[i].segments <= ticket; });
        split = ticket - prefixes[unit].segments;
      } else if (ticket < split_tickets) {
        split = ticket / splitting_.units, unit = ticket - split * splitting_.units;
      }
      Item item = units_.wide(unit);
      if (shape_.invariant) {
        Units::keep_split(item, split, ticket < split_tickets ? ticket - split : -1);
      } else if (ticket < split_tickets) {
        const int tiles = units_.count_tiles(item.keys);
        item.split = split, item.num_splits = splitting_.num_splits,
        item.first_slot = unit * splitting_.num_splits;
        units_.keep_tiles(item, tiles * split / item.num_splits, tiles * (split + 1) / item.num_splits);
      }
      schedule_.items[places.of(ticket)] = item;
    });
  }

  // Invariant mode: splits the narrow sequences of over `tiles`, while slots last. Returns the tickets.
  FDA_INLINE int split_narrow(float tiles) {
    const auto num_splits_of = [&](int i) -> int64_t {
      const int seq = lists_[i].narrow_seq;
      const Range keys = units_.keys_seen(seq, 0, units_.sequences[seq].q_len - 1);
      const bool is_long = units_.count_tiles(keys) > tiles && keys.size() > kSegmentKeys;
      return is_long ? count_segments(keys) : 0;
    };
    const int slots = Schedule::max_extra_tickets(shape_, tiling_) / units_.kv_heads;
    team_.scan(units_.narrow_seqs, num_splits_of, [&](int i, int64_t before, int64_t own) {
      lists_[i].narrow_slot = own && before + own <= slots ? int(before) : -1;
    });
    const auto tickets_of = [&](int i) { return lists_[i].narrow_slot < 0 ? 1 : int(num_splits_of(i)); };
    const auto keep = [&](int i, int before, int) { lists_[i].narrow_ticket = before; };
    return team_.scan(units_.narrow_seqs, tickets_of, keep) * units_.kv_heads;
  }

  FDA_INLINE void publish_narrow_segments(Places places) {
    const int heads = units_.kv_heads;
    team_.publish(places.tickets, [&](int ticket) {
      const int i =
          last_where(units_.narrow_seqs, [&](int j) { return lists_[j].narrow_ticket * heads <= ticket; });
      const int within = ticket - lists_[i].narrow_ticket * heads, head = within % heads,
                slot = lists_[i].narrow_slot;
      Item item = units_.narrow(i * heads + head);
      Units::keep_split(item, within / heads,
                        slot < 0 ? -1 : slot * heads + head * count_segments(item.keys));
      schedule_.items[places.of(ticket)] = item;
    });
  }

  // The tile boundary nearest to a cost along the queue, or the end of a unit if one is within `snap` tiles.
  FDA_INLINE PackedBoundary boundary_near(int64_t cost, int snap) const {
    const int heads = units_.kv_heads;
    const int i = last_where(units_.narrow_seqs, [&](int j) { return lists_[j].narrow_start <= cost; });
    cost -= lists_[i].narrow_start;
    int head = 0, unit_cost;
    if (units_.differ_by_head(kNarrow)) {
      for (; cost >= (unit_cost = units_.narrow_cost(lists_[i].narrow_seq, head)); ++head) cost -= unit_cost;
    } else {
      unit_cost = int((lists_[i + 1].narrow_start - lists_[i].narrow_start) / heads);
      head = int(cost / unit_cost), cost -= int64_t(head) * unit_cost;
    }
    const int unit = i * heads + head, tiles = unit_cost / kTileCost, tile = (int(cost) + 1) / kTileCost;
    if (least(tile, tiles - tile) > snap) return boundary_at(unit, tile);
    return boundary_at(unit + (2 * tile >= tiles), 0);
  }

  // Fills memory_.boundaries, and returns the number of shares that are not empty.
  FDA_INLINE int cut_into_shares(Shares cut, int units, int64_t total_cost) {
    const int shares = cut.count;
    if (shares == 0) return 0;
    const float cost_per_step = fast_divide(float(total_cost), cut.tapered ? shares * shares : shares);
    // A tenth of a share. Tapered ones need not be exact, and a split costs more than a short unit's tiles.
    const int snap = cut.tapered ? 3 : least(2, int(fast_divide(float(total_cost), 10 * kTileCost * shares)));
    const PackedBoundary end = boundary_at(units, 0);
    team_.each(shares, [&](int share) {
      const int64_t cost =
          int64_t(cost_per_step * (cut.tapered ? share * (2 * shares - share) : share) + 0.5f);
      memory_.wanted[share] = cost < total_cost ? boundary_near(cost, snap) : end;
    });
    const auto wanted = [&](int share) { return share < shares ? memory_.wanted[share] : end; };
    const auto is_new = [&](int share) { return int(share == 0 || wanted(share) != wanted(share - 1)); };
    const auto keep = [&](int share, int before, int kept) {
      if (kept) memory_.boundaries[before] = wanted(share);
    };
    return team_.scan(shares + 1, is_new, keep) - 1;
  }

  // After the shares' first items come those that continue a share, with one place for each unit.
  FDA_INLINE void publish_narrow(Places places, int units, int shares) {
    const PackedBoundary* boundaries = memory_.boundaries;
    team_.publish(shares + units, [&](int i) {
      int unit = i < shares ? boundary_unit(boundaries[i]) : i - shares;
      if (const int place = unit / units_.kv_heads; !shares)
        unit += (lists_[place].narrow_ticket - place) * units_.kv_heads;
      Item item = units_.narrow(unit);
      if (shares) {
        const PackedBoundary start = boundary_at(unit, 0), end = boundary_at(unit + 1, 0);
        const int first_share = last_where(shares, [&](int share) { return boundaries[share] <= start; });
        const int last_share = last_where(shares, [&](int share) { return boundaries[share] < end; });
        item.first_slot = 2 * first_share;
        item.num_splits = last_share + 1 - first_share;
        item.split = i < shares ? i - first_share : 0;
        const PackedBoundary from = most(start, boundaries[first_share + item.split]),
                             to = boundaries[first_share + item.split + 1];
        units_.keep_tiles(item, boundary_tile(from),
                          to < end ? boundary_tile(to) : units_.count_tiles(item.keys));
        if (to > end) item.next = places.of(shares + unit + 1);
      }
      schedule_.items[places.of(i)] = item;
    });
  }

  Team& team_;
  SchedulerMemory& memory_;
  ListEntry* lists_;
  const Work work_;
  const Shape& shape_;
  const Tiling& tiling_;
  const Schedule& schedule_;
  Units units_;
  Load wide_, narrow_;
  int on_wide_;
  Splitting splitting_;
};

}  // namespace fda
