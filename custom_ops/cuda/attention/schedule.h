// What a GPU adds to a plan: the scheduler writes it, and the attention kernels read it.
//
//   unit     one KV head of one sequence, and up to tile_rows of its rows. The query heads of a group are
//            packed into rows (PackGQA): row = token * group_size + head_in_group
//   narrow   a sequence of at most narrow_rows rows: bound by memory, and given to the decode loop
//   wide     any other sequence: bound by the tensor cores
//   Item     a work item: a whole unit, or one split of its keys (split-KV)
//   ticket   what a worker draws from its kind's queue: one wide item, or one share
//   share    consecutive narrow key tiles, which may cross units (stream-K), as a chain of items
//
// runs.h says what a block-sparse pattern changes. With shared prefixes, each piece of rules/cascade.h is
// scheduled as a sequence.
//
//   plan = rules/plan.h | Queue[2] | Ending | counters | Item[] | scheduler's workspace | partial results
//          | joins and parts
#pragma once

#include <stdexcept>

#include "rules/cascade.h"
#include "rules/softmax.h"

namespace fda {

enum Kind : int { kWide, kNarrow };

constexpr int kWarpRows = 16;    // rows of a wide item in one warp's accumulators
constexpr int kMergeFanIn = 16;  // splits that one warp merges at a time
constexpr int kMaxShares = 511;  // and the most workers that a kernel may have

// In invariant mode a result is defined as the left fold of its *segments*: the keys between two multiples of
// this, each begun afresh (cuda/attention/fold.cuh). A split is then exactly one segment. Shorter ones would
// give a lone decode more SMs, and cost prefill more folds.
constexpr int kSegmentKeys = 2048;

FDA_INLINE int count_segments(Range keys) {
  return unsigned(keys.end - 1) / kSegmentKeys - unsigned(keys.begin) / kSegmentKeys + 1;
}

// The key tiles, of 2^log2, that cover some keys.
FDA_INLINE Range tiles_of(Range keys, int log2) { return {keys.begin >> log2, ((keys.end - 1) >> log2) + 1}; }

// An attention kernel and its device, as the scheduler sees them.
struct Tiling {
  int workers;  // CTAs, all resident at once
  int narrow_rows;
  int tile_rows, tile_keys;  // multiples of 64: up to 256 rows, and 128 keys
  int v_dim;                 // padded
  float wide_tile_ns;        // one worker's time for a key tile of a wide item
  float narrow_tile_ns;      // the same for a narrow item, while memory is not saturated
  float memory_tile_ns;      // the whole device's time to read one key tile
  bool whole_units;          // for band.cuh: all are about as long, and none is split or drawn
};

FDA_INLINE int row_tiles_of(int rows, int tile_rows) {
  const unsigned slices = (rows + tile_rows - 1) / 64u;
  return tile_rows == 192 ? slices / 3 : slices >> (tile_rows >> 7);
}

inline Tiling tiling_from(TilingFunction* function, const PlanArgs& args) {
  Tiling tiling;
  if (const char* error = function(&args, &tiling)) throw std::runtime_error(error);
  return tiling;
}

// What an item has under a block-sparse pattern. The scheduler sets by_head(), and the kernel the others.
class Run {
 public:
  Run() = default;
  FDA_INLINE explicit Run(bool by_head, bool continues = false, bool vertical = false, int first_block = 0)
      : bits_(by_head + 2 * continues + 4 * vertical + 8 * first_block) {}

  FDA_INLINE bool by_head() const { return bits_ & 1; }    // its rows are tokens of first_head alone
  FDA_INLINE bool continues() const { return bits_ & 2; }  // the next item is a run under the same softmax
  FDA_INLINE bool vertical() const { return bits_ & 4; }
  FDA_INLINE int first_block() const { return bits_ >> 3; }  // of a vertical run

 private:
  int bits_;  // bit-fields would be taken apart byte by byte, in registers that a producer lacks
};

struct alignas(16) Item {
  int rows;  // 0 marks the end of a worker's work
  Kind kind;
  int seq, kv_head;
  int first_token, first_head;  // of row 0: its row of q, and its head within the group
  int first_position;
  union {
    int kv_len;
    Run run;  // a pattern's mask is causal, and needs no length
  };
  Range keys;      // seen by some row, and within this split
  Range unmasked;  // seen by every row: tiles inside it need no mask
  int split, num_splits;
  int first_slot;     // with slot_of(), where the splits keep their partial results
  int next;           // the share's next item, or -1
  int slot;           // for the part of row 0's token, or -1 if the unit gives results
  int gathered;       // a prefix's tokens are Schedule::gathered[] from here on; otherwise -1
  bool reads_once;    // no other unit reads its keys, so memory bounds it
  int first_key_row;  // as in Sequence

  // With listed blocks, whose keys are paged, a kernel keeps an item's index in the plan there.
  FDA_INLINE int listing() const { return first_key_row; }
  FDA_INLINE void set_listing(int index) { first_key_row = index; }

  // Invariant mode has no shares, and one worker takes the segments of an unsplit unit in turn. There
  //   split   is 0 in the first segment, and 1 in the others
  //   next    is the end of the unit's keys, or -1 in the last segment
  FDA_INLINE void keep_segment(int begin, int unit_end) {
    split = begin > keys.begin;
    keys = {begin, least(unit_end, (begin & -kSegmentKeys) + kSegmentKeys)};
    next = keys.end < unit_end ? unit_end : -1;
  }

  // Where a split keeps its partial result. Only a share's first and last items can be splits, so each share
  // has two slots: the even one for a later split of a unit, and the odd one for a unit's split 0.
  FDA_INLINE static int narrow_slot(int split) { return 2 * split + (split == 0); }
  FDA_INLINE int slot_of(int split_index) const {
    return first_slot + (kind == kWide ? split_index : narrow_slot(split_index));
  }
};

// In a step of one kind, worker w starts with items[w], which saves it an atomic, and then draws the tickets
// that are left. In a mixed step items[w] is empty, and a worker's SM decides which queue it draws from
// first. Every worker overdraws each queue that has tickets exactly once, so `drawn` wraps to 0 by itself and
// the next layer needs no reset.
struct alignas(16) Queue {
  int first_item, tickets;
  int workers;  // that prefer this queue
  unsigned drawn;
};

// What follows a step's items. The counters are those of cuda/attention/join.cuh, and 0 between launches.
struct alignas(16) Ending {
  int joins;
  unsigned done;  // tickets
  unsigned left;  // workers that have stopped waiting
  int spoilt;     // since the plan, some layer has stored an Inf or NaN: see cuda/attention/recompute.cu
};

// Partial results are kept, counted and merged by *strip*: a warp's rows of a wide item, or one row of a
// narrow one. A strip is stored as [value][lane] float pairs: each lane's accumulators, then its RowStates.
FDA_INLINE constexpr int strip_pairs(Kind kind, int v_dim) {
  return kind == kWide ? v_dim / 4 + 2 : v_dim / 64 + 1;
}

// Sequences in the scheduler's order. A sequence is in one list or in neither.
struct alignas(8) ListEntry {
  int64_t narrow_start;  // cost of the narrow sequences before it
  int narrow_seq;
  // In invariant mode: its first slot (-1 if unsplit) and its first ticket, counted for one KV head.
  // Otherwise, for whole units: its class of length and rank in it, and the entry whose units take this one's
  // place.
  int narrow_slot, narrow_ticket;
  int wide_seq, wide_length, wide_units;  // in the batch's order
  int sorted_seq, first_unit;             // longest first
};

struct Schedule {
  Queue* queues;
  unsigned* counters[2];  // [slot][strip]: splits that have arrived; they wrap to 0 like `drawn`
  Item* items;
  ListEntry* lists;
  float* partials[2];  // [slot][strip]
  float* totals;       // [worker][strip], in invariant mode: the fold of an unsplit unit so far
  Ending* ending;
  Join* joins;
  int* gathered;          // [slot]
  float* part_values;     // [slot][head][channel]
  RowState* part_states;  // [slot][head]
  char* workspace;        // for sharing.h, where shared memory is too small
  int num_counters;
  int64_t plan_bytes;

  // Tiles of 192 rows get the room of those of 128, so that a plan's size does not depend on the choice.
  FDA_INLINE static int sizing_rows(const Tiling& tiling) {
    return tiling.tile_rows == 192 ? 128 : tiling.tile_rows;
  }
  FDA_INLINE static int room_for_splits(const Tiling& tiling) {
    return tiling.whole_units ? 0 : 4 * tiling.workers;
  }
  FDA_INLINE static int max_wide_splits(const Tiling& tiling) {
    return tiling.tile_rows == 192 ? room_for_splits(tiling) * 2 / 3 : room_for_splits(tiling);
  }
  FDA_INLINE static int max_shares(const Tiling& tiling) {
    return tiling.whole_units ? 0 : least(3 * tiling.workers, +kMaxShares);
  }

  // Narrow tickets besides one for each unit: shares, or in invariant mode splits.
  FDA_INLINE static int max_extra_tickets(const Shape& shape, const Tiling& tiling) {
    return shape.invariant ? least(32 * tiling.workers, 4096) : max_shares(tiling);
  }

  // Prefixes' units besides those of their first splits.
  FDA_INLINE static int max_prefix_splits(const Tiling& tiling) { return 3 * tiling.workers + 2; }
  // Room for a wave of splits, and for all levels of sequences with up to 4 new tokens each.
  FDA_INLINE static int part_slots(const Shape& shape, const Tiling& tiling) {
    constexpr int kMaxPartRows = 1 << 16;
    if (shape.sharing == Sharing::kNever) return 0;
    const int tokens = least(shape.tokens, 4 * shape.num_seqs);
    return least(tiling.workers * sizing_rows(tiling) / shape.q_heads + (kMaxLevels + 1) * tokens,
                 kMaxPartRows / shape.q_heads);
  }
  static int64_t max_items(const Shape& shape, const BlockPattern& blocks, const Tiling& tiling) {
    // Each KV head of a sequence may end in a unit that is not full.
    // So may each query head, where a pattern gives heads their own units.
    const int64_t full_units = int64_t(shape.tokens) * shape.q_heads / sizing_rows(tiling),
                  seqs = least(shape.num_seqs, shape.tokens);
    const int64_t by_head = blocks.phases > 1 ? least(seqs, full_units / shape.kv_heads) : 0;
    const int slots = part_slots(shape, tiling), part_rows = slots * shape.q_heads;
    // So may a head, and a prefix.
    const int64_t of_pieces = slots ? part_rows / sizing_rows(tiling) +
                                          (seqs + shape.num_seqs) * shape.kv_heads + max_prefix_splits(tiling)
                                    : 0;
    const int64_t units =
        full_units + seqs * shape.kv_heads + by_head * (shape.q_heads - shape.kv_heads) + of_pieces;
    return tiling.workers + room_for_splits(tiling) + max_extra_tickets(shape, tiling) + units;
  }
  static constexpr int kWorkspaceBytes = 384;  // for a sequence

  static Ending* ending_of(const void* plan, const Shape& shape) {
    return reinterpret_cast<Ending*>(uintptr_t(plan) + plan_common_bytes(shape) + 2 * sizeof(Queue));
  }

  Schedule() = default;
  // Sizes depend on capacities alone, so a graph can replay with any lengths.
  Schedule(void* plan, const Shape& shape, const BlockPattern& blocks, const Tiling& tiling) {
    plan_bytes = plan_common_bytes(shape);
    const Placer place = {plan, plan_bytes};
    const int wide_strips = room_for_splits(tiling) * (sizing_rows(tiling) / kWarpRows);
    // In invariant mode a narrow item runs as a wide one, and is one strip of that kind.
    const int narrow_strips =
        max_extra_tickets(shape, tiling) * (shape.invariant ? 1 : 2 * tiling.narrow_rows);
    const auto floats = [&](int64_t strips, Kind kind) {
      return strips * strip_pairs(kind, tiling.v_dim) * 64;
    };
    const int slots = part_slots(shape, tiling), part_rows = slots * shape.q_heads;
    num_counters = wide_strips + narrow_strips;
    place(queues, 3);
    ending = reinterpret_cast<Ending*>(queues + 2);
    place(counters[kWide], num_counters);
    counters[kNarrow] = counters[kWide] + wide_strips;
    place(items, max_items(shape, blocks, tiling));
    place(lists, shape.num_seqs + 1);
    place(partials[kWide], floats(wide_strips, kWide));
    place(partials[kNarrow], floats(narrow_strips, shape.invariant ? kWide : kNarrow));
    place(totals, floats(shape.invariant ? tiling.workers * (tiling.tile_rows / kWarpRows) : 0, kWide));
    place(joins, slots / 2), place(gathered, slots);
    place(part_values, part_rows * tiling.v_dim), place(part_states, part_rows);
    place(workspace, slots ? (shape.num_seqs + 8) * kWorkspaceBytes : 0);
  }
};

}  // namespace fda
