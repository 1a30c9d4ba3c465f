// Turns a step's checked sequences into the shares of schedule.h.
#pragma once

#include "cuda/mla/sharing.h"

namespace fda::mla {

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

  // `workspace` is for a SharingMemory.
  FDA_INLINE Scheduler(Team& team, Memory& memory, void* workspace, const MlaArgs& args,
                       const Schedule& schedule)
      : team_(team),
        memory_(memory),
        shared_(workspace, args.shape.num_seqs, false),
        args_(args),
        schedule_(schedule) {}

  FDA_INLINE void run() {
    cut_into_pieces();
    gang_ = choose_gang(), gangs_ = schedule_.workers / gang_;
    list_units();
    const Boundary* boundaries = choose_boundaries();
    team_.each(schedule_.workers, [&](int worker) {
      const int index = least(worker / gang_, gangs_), first_row = worker % gang_ * kTileRows;
      const Share share = {boundaries[index], boundaries[least(index + 1, gangs_)], first_row,
                           2 * index * gang_ * kTileRows + first_row, gang_};
      int unit = share.begin.unit;
      const Item first = next_item(args_, schedule_, share, unit);
      schedule_.shares[worker] = share, schedule_.starts[worker] = {first, unit};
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

  FDA_INLINE void cut_into_pieces() {
    const int count = args_.shape.num_seqs;
    const Lineage* lineages = plan_lineages(args_.plan, args_.shape);
    pieces_ = count, joins_ = 0;
    const auto follows = [&](int seq) {
      shared_.sequences[seq] = plan_sequences(args_.plan)[seq];
      return lineages[seq].leaders[0].end > 0;
    };
    if (!schedule_.slots || !team_.any(count, follows)) return;
    const SharingCosts costs(args_.shape, schedule_);
    const Mask mask = {true};
    Cascade<Team, SharingCosts> cascade(team_, shared_, costs, args_.shape, mask);
    const auto counts = cascade.cut(lineages);
    pieces_ = counts.pieces, joins_ = counts.joins;
    team_.each(joins_ ? count : 0,
               [&](int seq) { cascade.list_tokens(seq, schedule_.joins, schedule_.gathered); });
  }
  FDA_INLINE Piece piece_of(int seq) const { return joins_ ? shared_.pieces[seq] : Piece::whole(seq); }
  FDA_INLINE int part_row(const Piece& piece, int row) const {
    return piece.first_slot < 0 ? -1
                                : schedule_.first_part_row() + piece.first_slot * args_.shape.q_heads + row;
  }

  // A larger gang reads less from memory, but idles where a sequence's rows do not fill it. It holds at least
  // a token's heads, so that no token starts two units.
  FDA_INLINE int choose_gang() {
    const int heads = args_.shape.q_heads, smallest = ceil_div(heads, kTileRows);
    if (args_.indices) return smallest;
    const auto costs_of = [&](int seq) {
      const Sequence s = (joins_ ? shared_.sequences : plan_sequences(args_.plan))[seq];
      GangCosts costs;
      for (int i = 0; i < kLargestGang; ++i) {
        const int height = (i + 1) * kTileRows, tokens = least(ceil_div(height, heads), s.q_len);
        const int tiles = kAdjusts ? count_tiles({s.kv_len - tokens, s.kv_len})
                                   : (s.kv_len - piece_of(seq).keys.begin) / kTileKeys;
        costs.of[i] = ceil_div(s.q_len * heads, height) * float(tiles + kStartCost);
      }
      return costs;
    };
    const GangCosts costs = team_.scan(pieces_, costs_of, [](int, GangCosts, GangCosts) {});
    int best = smallest;
    float least_time = INFINITY;
    for (int gang = 1; gang <= kLargestGang; ++gang) {
      if (gang < smallest || gang > schedule_.workers) continue;
      const float time = costs.of[gang - 1] / (schedule_.workers / gang) * (1 + 0.5f / (gang * gang));
      if (time < least_time) best = gang, least_time = time;
    }
    return best;
  }

  // Of a unit whose tokens are at these positions.
  FDA_INLINE int count_tiles(Range positions) const {
    const int keys = kAdjusts ? args_.entries_of(positions.end) : positions.end;
    const int later = ceil_div(args_.indices ? least(keys, args_.indices.count) : keys, kTileKeys);
    if (!kAdjusts) return later;
    return own_tiles_of(args_, positions).size() / kTileKeys +
           (args_.indices || args_.has_entries() ? later : 0);
  }

  // The unit that starts within a token's rows. It has no rows if none does.
  FDA_INLINE Unit unit_of(int token) const {
    const int seq = plan_slots(args_.plan, args_.shape)[token].seq, heads = args_.shape.q_heads;
    if (seq < 0) return {};
    const Sequence s = plan_sequences(args_.plan)[seq];
    const int height = args_.indices ? heads : gang_ * kTileRows, own_row = (token - s.q_start) * heads;
    const int row = ceil_div(own_row, height) * height, rows = least(height, s.q_len * heads - row);
    if (row >= own_row + heads) return {};
    const int tiles = count_tiles(positions_of(args_, row, rows, s.first_position()));
    const Piece piece = piece_of(seq);
    const int first_tile = piece.keys.begin / kTileKeys;
    return {0,
            seq,
            s.q_start * heads + row,
            rows,
            tiles - first_tile,
            s.kv_len,
            s.first_position() - s.q_start,
            first_tile,
            part_row(piece, row)};
  }

  // Adds the prefixes' units, and notes the unit of each slot.
  FDA_INLINE void list_prefix_units() {
    const int heads = args_.shape.q_heads, first = args_.shape.num_seqs;
    const int height = schedule_.pass_rows < kTileRows ? most(schedule_.pass_rows, heads) : gang_ * kTileRows;
    const auto extent_of = [&](int i) {
      const int units = ceil_div(shared_.sequences[first + i].q_len * heads, height);
      return Extent{int64_t(kStartCost + shared_.pieces[first + i].keys.size() / kTileKeys) * units, units};
    };
    const Extent added = team_.scan(pieces_ - first, extent_of, [&](int i, Extent before, Extent own) {
      const Piece piece = shared_.pieces[first + i];
      const int rows = shared_.sequences[first + i].q_len * heads, tiles = piece.keys.size() / kTileKeys;
      before = total_ + before;
      for (int unit = 0, row = 0; unit < own.units; ++unit, row += height) {
        schedule_.units[before.units + unit] = {before.cost + int64_t(kStartCost + tiles) * unit,
                                                piece.seq,
                                                (args_.shape.tokens + piece.first_slot) * heads + row,
                                                least(height, rows - row),
                                                tiles,
                                                piece.keys.end,
                                                piece.keys.end,
                                                piece.keys.begin / kTileKeys,
                                                part_row(piece, row)};
      }
    });
    total_ = total_ + added;
    team_.each(total_.units, [&](int i) {
      const Unit unit = schedule_.units[i];
      const int row = unit.part_row - schedule_.first_part_row();
      for (int slot = ceil_div(row, heads); row >= 0 && slot * heads < row + unit.rows; ++slot)
        schedule_.slot_units[slot] = i;
    });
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
    if (joins_) list_prefix_units();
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
      const int tiles = units[unit].tiles, gangs = first_gang(unit + 1) - first_gang(unit);
      const int num_splits =
          tiles <= least(gangs, kMostSingleTiles) ? tiles : least(gangs, ceil_div(tiles, kMinSplitTiles));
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
    const auto merges_of = [&](int gang) {
      if (boundaries[gang + 1].tile == 0 || goes_on(gang)) return 0;
      int num_splits = 2;
      while (goes_on(gang + num_splits - 1)) ++num_splits;
      Unit& unit = schedule_.units[boundaries[gang + 1].unit];
      unit.first_gang = gang, unit.num_splits = num_splits;
      return int(!joins_ || unit.part_row < 0);  // a join takes the splits of a part
    };
    const int merges = team_.scan(gangs_, merges_of, [&](int gang, int before, int own) {
      if (!own) return;
      const Unit& unit = schedule_.units[boundaries[gang + 1].unit];
      schedule_.merges[before] = {unit.first_row, unit.rows, gang, unit.num_splits};
      team_.raise(memory_.most_merged_rows, unit.rows);
    });
    team_.each(1, [&](int) {
      *schedule_.totals = {gang_, merges, memory_.most_merged_rows, joins_,
                           total_.rows < args_.shape.tokens * args_.shape.q_heads};
    });
  }

  Team& team_;
  Memory& memory_;
  const SharingMemory shared_;
  const MlaArgs& args_;
  const Schedule& schedule_;
  int pieces_, joins_, gang_, gangs_;
  Extent total_;
};

}  // namespace fda::mla
