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
//
// With shared prefixes (rules/cascade.h) each piece has units of its own. A part is kept as a split is, and a
// prefix's rows are those of tokens past the step's last: one for each of its slots.
//
// With kAdjusts a unit's entries come from two sources. First are the sequence's own keys, from its window's
// start, and then from a tile's edge on the *later* ones: compressed entries, or whatever the indices name.
#pragma once

#include <climits>

#include "rules/cascade.h"
#include "rules/mla.h"

namespace fda::mla {

constexpr bool kAdjusts = FDA_ADJUSTS;  // LatentVariant in fd_attention/operators/mla/kernels.py
constexpr int kTileRows = 64, kTileKeys = 64;
constexpr int kMostWorkers = 320, kLargestGang = 4;
// In the time of a key tile: starting a unit, storing a split, and merging at all.
constexpr int kStartCost = 3, kSplitCost = 2, kMergeCost = 3;
constexpr int kMinSplitTiles = 2;
constexpr int kMostSingleTiles = 16;  // a unit of up to so many may give each tile a gang of its own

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
};

struct alignas(16) Unit {
  int64_t start;  // the cost of all before it
  int seq, first_row, rows;
  int tiles;  // with indices, an estimate
  int kv_len;
  int shift;  // from a token to its position
  int first_tile;
  int part_row;                // where it keeps its rows if it is not split, or -1 if they are results
  int first_gang, num_splits;  // as in Merge, or 0 if it is whole
};

// What one worker does of one unit. Hopper's shared memory has no byte left for a larger one.
struct Item {
  uint16_t seq;
  uint8_t rows, tokens;  // the latter, like the last two fields, only with kAdjusts
  int first_token, first_row;
  Range entries;  // begins at a multiple of kTileKeys. It may be empty
  int kv_len;     // with kAdjusts, of the later source
  int shift;
  int split_row;               // -1 unless it is a split or a part
  int first_key, later_begin;  // the own key of entry 0, and the first later entry

  FDA_INLINE int first_position() const { return first_token + shift; }
  // The keys of a source that it may read.
  FDA_INLINE Range keys(const MlaArgs& args, bool later) const {
    return {later && args.has_entries() ? 0 : args.first_key(first_position()),
            later ? kv_len : first_position() + tokens};
  }
  FDA_INLINE int tiles() const { return most(ceil_div(entries.size(), kTileKeys), 1); }
};

// A worker's first item, and the unit after it. No CTA can start beside the kernel before it, so each load
// that comes before its first keys shows in the time of a short step.
struct alignas(16) Start {
  Item item;
  int next_unit;
};

// A split's row is finished as if it were whole, and kept in fp16 with a scale for each quarter of it.
constexpr int kQuarters = 4;
struct alignas(8) QuarterNote {
  float lse, scale;  // in base 2
};

struct alignas(16) Totals {
  int gang, merges, most_merged_rows, joins;
  bool has_padding;
};

struct SharingMemory : CascadeMemory {
  int64_t bytes = 0;

  FDA_INLINE SharingMemory(void* base, int num_seqs, bool may_begin_late) {
    const Placer place = {base, bytes};
    place_with(place, num_seqs, may_begin_late), place(groups, 2 * num_seqs);
  }
};

// The scratch. Its size follows from the shapes alone.
struct Schedule {
  int workers;
  int pass_rows;  // that the kernel computes in one pass over the keys
  int slots;      // for parts, whose rows follow the splits'
  Totals* totals;
  Share* shares;
  Start* starts;
  Merge* merges;
  Unit* units;
  QuarterNote* split_notes;
  uint16_t* split_values;
  Join* joins;
  int* gathered;    // [slot]
  int* slot_units;  // [slot]: the unit of its first row
  char* workspace;  // a SharingMemory, where shared memory is too small
  int64_t bytes = 0;

  Schedule(const MlaArgs& args, int most_workers, int pass_rows)
      : workers(most(least(most_workers, kMostWorkers), ceil_div(args.shape.q_heads, kTileRows))),
        pass_rows(pass_rows),
        slots(count_slots(args, pass_rows)) {
    const Shape& shape = args.shape;
    const Placer place = {args.scratch, bytes};
    const int split_rows = shape.invariant ? 0 : first_part_row() + slots * shape.q_heads;
    place(totals, 1), place(shares, workers), place(starts, workers), place(merges, workers);
    place(units, shape.tokens + slots + 1);
    place(split_notes, split_rows * kQuarters), place(split_values, split_rows * shape.v_dim);
    place(joins, slots / 2), place(gathered, slots), place(slot_units, slots);
    place(workspace, slots ? SharingMemory(nullptr, shape.num_seqs, false).bytes : 0);
  }

  FDA_INLINE int first_part_row() const { return 2 * workers * kTileRows; }

 private:
  // A token that fills a pass by itself gains nothing.
  static int count_slots(const MlaArgs& args, int pass_rows) {
    constexpr int kMaxPartRows = 1 << 15;
    const Shape& shape = args.shape;
    const bool pays =
        shape.sharing == Sharing::kAlways || (shape.sharing == Sharing::kAuto && shape.q_heads < pass_rows);
    if (args.indices || !pays) return 0;
    return least((kMaxLevels + 1) * least(shape.tokens, 4 * shape.num_seqs), kMaxPartRows / shape.q_heads);
  }
};

// The splits of one row: those of a Merge, or with a `first_gang` below 0 a part that is whole.
struct RowSplits {
  int row, first_gang, count;

  FDA_INLINE int row_of(int split, int gang) const {
    return row + (first_gang < 0 ? 0 : (2 * (first_gang + split) + (split == 0)) * gang * kTileRows);
  }
};

FDA_INLINE RowSplits splits_of_part(const Schedule& schedule, int slot, int head, int heads) {
  const int row = schedule.first_part_row() + slot * heads + head;
  const Unit* unit = schedule.units + schedule.slot_units[slot];
  unit += row >= unit->part_row + unit->rows;
  if (unit->num_splits == 0) return {row, -1, 1};
  return {row - unit->part_row, unit->first_gang, unit->num_splits};
}

// The own keys of the tokens at these positions, in whole tiles. In invariant mode those have fixed places.
FDA_INLINE Range own_tiles_of(const MlaArgs& args, Range positions) {
  if (args.indices && !args.has_entries()) return {};
  const int first = args.first_key(positions.begin) & (args.shape.invariant ? -kTileKeys : -1);
  return {first, first + ceil_div(positions.end - first, kTileKeys) * kTileKeys};
}

FDA_INLINE Range positions_of(const MlaArgs& args, int first_row, int rows, int shift) {
  const unsigned heads = args.shape.q_heads;
  return {int(first_row / heads) + shift, int((first_row + rows - 1) / heads) + shift + 1};
}

// Fills the item's fields for kAdjusts, and returns the end of its entries.
FDA_INLINE int find_sources(const MlaArgs& args, const Unit& unit, Item& item) {
  const Range own = own_tiles_of(args, positions_of(args, unit.first_row, unit.rows, unit.shift));
  const Range positions = positions_of(args, item.first_row, item.rows, unit.shift);
  item.first_key = own.begin, item.later_begin = own.size();
  item.tokens = positions.size();
  if (args.has_entries()) item.kv_len = args.compressed.addressed(args.entries_of(unit.kv_len));
  const int later = args.indices         ? args.indices.count
                    : args.has_entries() ? args.entries_of(positions.end)
                                         : 0;
  return later ? own.size() + later : positions.end - own.begin;
}

// Moves `unit` past the share's next item, and returns that. It has no rows at the end.
FDA_INLINE Item next_item(const MlaArgs& args, const Schedule& schedule, const Share& share, int& unit) {
  while (unit < share.end.unit + (share.end.tile > 0)) {
    const Unit u = schedule.units[unit];
    const int begin = unit == share.begin.unit ? share.begin.tile : 0;
    const bool ends_early = unit++ == share.end.unit;
    const int first_row = u.first_row + share.first_row, rows = least(u.rows - share.first_row, kTileRows);
    if (rows <= 0) continue;
    const int split_row = begin > 0         ? share.split_rows
                          : ends_early      ? share.split_rows + share.gang * kTileRows
                          : u.part_row >= 0 ? u.part_row + share.first_row
                                            : -1;
    Item item = {uint16_t(u.seq), uint8_t(rows), 0,        first_row / args.shape.q_heads, first_row, {},
                 u.kv_len,        u.shift,       split_row};
    int end = kAdjusts       ? find_sources(args, u, item)
              : args.indices ? args.indices.count
                             : least((first_row + rows - 1) / args.shape.q_heads + u.shift + 1, u.kv_len);
    if (ends_early) end = least(end, (u.first_tile + share.end.tile) * kTileKeys);
    item.entries = {(u.first_tile + begin) * kTileKeys, end};
    return item;
  }
  return {};
}

}  // namespace fda::mla
