// Turns a step's checked sequences into the queues of schedule.h.
//
// It is written for a Team, so that the same code runs as a CTA and, in tests, as a loop on the CPU:
//   each(n, f)              f(i) for every i below n, then a barrier
//   scan(n, value, store)   store(i, sum of the values before i, value(i)), then a barrier; returns the sum
//   publishes(kind)         whether this team is one of those that write that kind's queue
//   publish(n, f)           f(i) for every i, spread over those teams; nothing reads what it writes
// Every member of a team computes the same scalars between these steps.
#pragma once

#include "cuda/balance.h"

namespace fda {

constexpr int kMaxFront = 511;  // wide units that may be split

// A place in the narrow queue, ordered as a number: the unit, and the tile within it.
using Cut = int64_t;
FDA_INLINE Cut cut_at(int unit, int tile) { return int64_t(unit) << 32 | tile; }
FDA_INLINE int cut_unit(Cut cut) { return int(cut >> 32); }
FDA_INLINE int cut_tile(Cut cut) { return int(cut); }

struct SchedulerMemory {
  Front fronts[kMaxFront + 2];  // of 0, 1, 2 ... wide units; the last one adds the queue's last unit
  Cut wanted[kMaxShares];
  Cut cuts[kMaxShares + 1];  // where each share starts, and where the last one ends
};

template <class Team>
class Scheduler {
 public:
  FDA_INLINE Scheduler(Team& team, SchedulerMemory& memory, ListEntry* lists, const Sequence* sequences,
                       const Shape& shape, Mask mask, const Tiling& tiling, const Schedule& schedule)
      : team_(team),
        memory_(memory),
        lists_(lists),
        tiling_(tiling),
        schedule_(schedule),
        num_seqs_(shape.num_seqs) {
    const int keys_log2 = tiling.tile_keys == 128 ? 7 : 6;
    constexpr int kSectionBytes = 16 << 20;  // an H100 keeps shared lines in both halves of its 50 MB
    units_ = {sequences,
              lists,
              mask,
              shape.kv_heads,
              shape.group_size(),
              tiling.workers,
              tiling.tile_rows,
              keys_log2,
              (kSectionBytes >> keys_log2) / ((shape.qk_dim + shape.v_dim) * 2)};
  }

  FDA_INLINE void run() {
    const Totals totals = list_sequences();
    const int heads = units_.kv_heads;
    const Load wide = {totals.row_tiles * heads, totals.wide_tiles * heads};
    const Load narrow = {totals.narrow_seqs * heads, float(totals.narrow_cost) * heads / kTileCost};
    const int on_wide = wide_workers(tiling_, wide, narrow);
    if (team_.publishes(kNarrow)) {
      const Sharing sharing = !narrow.units ? Sharing{}
                              : wide.units  ? share_beside_wide(tiling_, narrow)
                                            : share_alone(tiling_, narrow, totals.longest_narrow);
      const int shares = cut(sharing, narrow.units, totals.narrow_cost * heads);
      publish_narrow(open(kNarrow, tiling_.workers, shares ? shares : narrow.units, tiling_.workers - on_wide,
                          !wide.units),
                     narrow.units, shares);
    }
    if (team_.publishes(kWide)) {
      Splitting splitting = {0, 1};
      if (wide.units) {
        sort_wide_sequences();
        const float soon_enough =
            narrow.units
                ? kWideFinishShare * fast_divide(step_ns(tiling_, wide, narrow), tiling_.wide_tile_ns)
                : 0;
        splitting = choose_splitting(wide, on_wide, soon_enough);
      }
      const int tickets = wide.units + splitting.units * (splitting.pieces - 1);
      publish_wide(open(kWide, tiling_.workers + Schedule::max_shares(tiling_) + narrow.units, tickets,
                        on_wide, !narrow.units),
                   splitting);
    }
  }

 private:
  struct Totals {
    int64_t narrow_cost;  // of one head, as are row_tiles and wide_tiles
    int narrow_seqs, longest_narrow, wide_seqs, row_tiles;
    float wide_tiles;

    FDA_INLINE Totals operator+(const Totals& b) const {
      return {
          narrow_cost + b.narrow_cost, narrow_seqs + b.narrow_seqs, most(longest_narrow, b.longest_narrow),
          wide_seqs + b.wide_seqs,     row_tiles + b.row_tiles,     wide_tiles + b.wide_tiles};
    }
  };

  FDA_INLINE Totals list_sequences() {
    const auto measure = [&](int seq) -> Totals {
      const Sequence s = seq < num_seqs_ ? units_.sequences[seq] : Sequence{};
      const int last = s.q_len - 1;
      if (s.q_len == 0) return {};
      if (s.q_len * units_.group_size <= tiling_.narrow_rows) {
        const int tiles = units_.tiles_seen(s, 0, last);
        return {cost_of(tiles), 1, tiles};
      }
      const float mean_tiles = 0.5f * (units_.tiles_seen(s, 0, 0) + units_.tiles_seen(s, last, last));
      return {0, 0, 0, 1, units_.row_tiles(s), units_.row_tiles(s) * (mean_tiles + kWideItemTiles)};
    };
    const Totals totals =
        team_.scan(num_seqs_ + 1, measure, [&](int seq, const Totals& before, const Totals& own) {
          if (own.narrow_seqs || seq == num_seqs_) {
            lists_[before.narrow_seqs].narrow_seq = seq;
            lists_[before.narrow_seqs].narrow_start = before.narrow_cost;
          } else if (own.wide_seqs) {
            const Sequence s = units_.sequences[seq];
            ListEntry& entry = lists_[before.wide_seqs];
            entry.wide_seq = seq;
            entry.wide_length = units_.tiles_seen(s, s.q_len - 1, s.q_len - 1);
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

  // Publishes a queue, which is the step's only one if `alone`.
  FDA_INLINE Places open(Kind kind, int region, int tickets, int workers, bool alone) {
    const Places places = {region, tickets, alone ? least(tiling_.workers, tickets) : 0, tiling_.workers};
    const bool owns_first_items = kind == kWide ? tickets > 0 : alone;
    team_.publish(tiling_.workers, [&](int worker) {
      if (worker == 0)
        schedule_.queues[kind] = {region + places.starters, tickets - places.starters, workers, 0};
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

  // Tries every number of split units.
  FDA_INLINE Splitting choose_splitting(Load load, int workers, float soon_enough) {
    const int known = least(load.units, kMaxFront);
    const auto measure = [&](int i) -> Front {
      const int tiles = units_.tiles_of(units_.wide(i < known ? i : load.units - 1).keys).size();
      return {1, tiles, tiles, float(tiles)};
    };
    team_.scan(known + 1, measure, [&](int i, Front before, Front own) {
      memory_.fronts[i] = before;
      if (i == known) memory_.fronts[i + 1] = before + own;
    });
    const auto shortest_up_to = [&](int unit) { return memory_.fronts[least(unit, known) + 1].shortest; };
    return team_.scan(
        known + 1,
        [&](int units) {
          return best_splitting(tiling_, load, workers, memory_.fronts[units], soon_enough, shortest_up_to);
        },
        [](int, Splitting, Splitting) {});
  }

  // The split units' first pieces come first, so that those who read the same keys run together.
  FDA_INLINE void publish_wide(Places places, Splitting splitting) {
    const int split_tickets = splitting.units * splitting.pieces;
    team_.publish(places.tickets, [&](int ticket) {
      const bool is_piece = ticket < split_tickets;
      const int piece = is_piece ? ticket / splitting.units : splitting.pieces - 1,
                unit = ticket - piece * splitting.units;
      Item item = units_.wide(unit);
      if (is_piece) {
        const int tiles = units_.tiles_of(item.keys).size();
        item.piece = piece, item.pieces = splitting.pieces, item.first_slot = unit * splitting.pieces;
        units_.keep_tiles(item, tiles * piece / item.pieces, tiles * (piece + 1) / item.pieces);
      }
      schedule_.items[places.of(ticket)] = item;
    });
  }

  // The tile boundary nearest to a cost along the queue, or the end of a unit if one is within `snap` tiles.
  FDA_INLINE Cut cut_near(int64_t cost, int snap) const {
    const int heads = units_.kv_heads;
    const int i =
        last_where(units_.narrow_seqs, [&](int j) { return lists_[j].narrow_start * heads <= cost; });
    const int unit_cost = int(lists_[i + 1].narrow_start - lists_[i].narrow_start);
    cost -= lists_[i].narrow_start * heads;
    const int head = int(cost / unit_cost), unit = i * heads + head;
    const int tiles = unit_cost / kTileCost, tile = (int(cost - int64_t(head) * unit_cost) + 1) / kTileCost;
    if (least(tile, tiles - tile) > snap) return cut_at(unit, tile);
    return cut_at(unit + (2 * tile >= tiles), 0);
  }

  // Fills memory_.cuts, and returns the number of shares that are not empty.
  FDA_INLINE int cut(Sharing sharing, int units, int64_t total_cost) {
    const int shares = sharing.shares;
    if (shares == 0) return 0;
    const float cost_per_step = fast_divide(float(total_cost), sharing.tapered ? shares * shares : shares);
    const int snap =
        least(2, int(fast_divide(float(total_cost), 10 * kTileCost * shares)));  // a tenth of a share
    const Cut end = cut_at(units, 0);
    team_.each(shares, [&](int share) {
      const int64_t cost =
          int64_t(cost_per_step * (sharing.tapered ? share * (2 * shares - share) : share) + 0.5f);
      memory_.wanted[share] = cost < total_cost ? cut_near(cost, snap) : end;
    });
    const auto wanted = [&](int share) { return share < shares ? memory_.wanted[share] : end; };
    const auto is_new = [&](int share) { return int(share == 0 || wanted(share) != wanted(share - 1)); };
    const auto keep = [&](int share, int before, int kept) {
      if (kept) memory_.cuts[before] = wanted(share);
    };
    return team_.scan(shares + 1, is_new, keep) - 1;
  }

  // After the shares' first items come those that continue a share, one place for each unit.
  FDA_INLINE void publish_narrow(Places places, int units, int shares) {
    const Cut* cuts = memory_.cuts;
    team_.publish(shares + units, [&](int i) {
      const int unit = i < shares ? cut_unit(cuts[i]) : i - shares;
      Item item = units_.narrow(unit);
      if (shares) {
        const Cut start = cut_at(unit, 0), end = cut_at(unit + 1, 0);
        int first_share = 0, last_share = 0;  // last_where() twice, side by side
        for (int left = shares; left > 1; left -= left / 2) {
          first_share += cuts[first_share + left / 2] <= start ? left / 2 : 0;
          last_share += cuts[last_share + left / 2] < end ? left / 2 : 0;
        }
        item.first_slot = 2 * first_share;
        item.pieces = last_share + 1 - first_share;
        item.piece = i < shares ? i - first_share : 0;
        const Cut from = most(start, cuts[first_share + item.piece]), to = cuts[first_share + item.piece + 1];
        units_.keep_tiles(item, cut_tile(from), to < end ? cut_tile(to) : units_.tiles_of(item.keys).size());
        if (to > end) item.next = places.of(shares + unit + 1);
      }
      schedule_.items[places.of(i)] = item;
    });
  }

  Team& team_;
  SchedulerMemory& memory_;
  ListEntry* lists_;
  const Tiling& tiling_;
  const Schedule& schedule_;
  const int num_seqs_;
  Units units_;
};

}  // namespace fda
