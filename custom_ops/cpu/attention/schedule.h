// Cuts a step into tasks. The cuts follow from the step's shapes, lengths and pages, never from the number of
// threads, so that number cannot change a bit of the result. In invariant mode no cut can.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "cpu/attention/costs.h"

namespace fda::cpu {

// A tile and a split of its keys. The tasks of a tile with several splits each leave a partial result.
struct Task {
  Tile tile;
  Range keys;
  int split, num_splits;
  int merge;          // numbers the tiles that are split
  int first_partial;  // counts rows; this task's own start at first_partial + split * tile.rows

  bool decodes() const {
    return tile.gathered ? prefix_decodes(tile.rows) : tile.sequence.q_len * tile.heads <= kMaxDecodeRows;
  }
  // In products of a row and a key. Fetching a key costs about as much as four of them.
  double cost() const { return double(tile.rows + 4) * tile.count_seen(keys); }
};

constexpr int kEnoughTasks = 256;  // to keep a large host's threads level
// These keep partial results small beside the keys that are read.
constexpr int kMinSplitKeys = 512, kMinSplitKeysPerRow = 16;
// A prefix's tile does the work of many. It is as tall as leaves the prefix kEnoughPrefixTasks of
// kPrefixKeys, and takes shorter splits if one would have over 1 / kMinPrefixTasks of the step's cost.
constexpr int kPrefixKeys = 1024, kEnoughPrefixTasks = 32, kMinPrefixTasks = 16;

// In invariant mode a row's result is a left fold of states, each begun afresh at a multiple of this many
// keys. A task folds all of a tile's segments as it goes, or else has just one.
constexpr int kSegmentKeys = 1024;
constexpr int kMaxSegmentRowsPerSplit = 512;  // bounds their partial results, at kEnoughTasks times this

inline int count_segments(Range keys) {
  return (keys.end - 1) / kSegmentKeys - keys.begin / kSegmentKeys + 1;
}

// `fraction` is the tile's cost over the step's, so all tiles together want kEnoughTasks at most.
inline int count_splits(const Task& task, double fraction) {
  const int wanted = fraction * kEnoughTasks, rows = task.tile.rows;
  const int least_keys = std::max(kMinSplitKeys, kMinSplitKeysPerRow * rows);
  if (task.tile.gathered) {
    const int keys = task.keys.size();
    return std::max(std::min(wanted, keys / std::min(least_keys, kPrefixKeys)),
                    std::min<int>(fraction * kMinPrefixTasks + 0.5, keys / kPrefixAlign));
  }
  if (!task.tile.args->shape.invariant) return std::min(wanted, task.tile.count_seen(task.keys) / least_keys);
  const int segments = count_segments(task.keys);
  return wanted > 1 && segments * rows <= wanted * kMaxSegmentRowsPerSplit ? segments : 1;
}

// The height that the kernels serve nearest to `rows`.
inline int fit_tile_rows(const AttendArgs& args, int rows) {
#ifdef __AMX_BF16__
  // Its products take less time, so preparing K and V counts for more.
  if (amx::serves(args))
    return std::clamp<int>(align_up(2 * rows, amx::Prefill::kPanelRows), 128, amx::Prefill::kMaxRows);
#endif
  return std::clamp<int>(align_up(rows, kPanelRows), 48, kMaxPrefillRows);
}

// Tall tiles widen K and V less often; a small step takes shorter ones to have some for every thread.
inline int tile_rows(const AttendArgs& args) {
  return fit_tile_rows(args, args.shape.tokens * args.shape.q_heads / (kEnoughTasks / 4));
}

// A step may have millions of tiles, so only the costly ones are listed, to be split and to go first. The
// rest follow in their own order, each made from its number.
class Schedule {
 public:
  // A step with more tiles lists only those that have over 1 / kMaxListedTiles of its cost.
  static constexpr int kMaxListedTiles = 8192;
  static_assert(kMaxListedTiles >= kEnoughTasks, "a tile that may be split must be listed");

  Schedule(const AttendArgs& args, const Pieces& pieces)
      : args_(args),
        pieces_(pieces),
        height_(tile_rows(args)),
        heads_(packed_heads(args.blocks, args.shape.group_size())),
        first_tiles_(pieces.size() + 1) {
    for (int piece = 0; piece < pieces.size(); ++piece) {
      const int rows = pieces.sequence(piece).q_len * heads_;
      first_tiles_[piece + 1] =
          first_tiles_[piece] + args.shape.q_heads / heads_ * ceil_div(rows, height_of(piece));
      most_rows = std::max(most_rows, rows);
    }
    for_each_tile([&](const Task& whole) { cost += whole.cost(); });
    std::vector<Task> costly;
    costly.reserve(std::min(tiles(), kMaxListedTiles));
    size_t count = 0;
    for_each_tile([&](Task whole) {
      if (is_listed(whole)) {
        whole.num_splits = std::max(count_splits(whole, whole.cost() / cost), 1);
        count += whole.num_splits;
        costly.push_back(whole);
      }
      if (args.shape.invariant && whole.num_splits == 1 && count_segments(whole.keys) > 1)
        folded_rows = std::max(folded_rows, whole.tile.rows);
    });
    std::stable_sort(costly.begin(), costly.end(), [](const Task& a, const Task& b) {
      return a.cost() * b.num_splits > b.cost() * a.num_splits;
    });
    listed_.reserve(count);
    for (const Task& whole : costly) list(whole);
  }

  int size() const { return listed_.size() + (lists_all() ? 0 : tiles()); }

  // Past the list each tile has an index, which is empty if the tile is listed.
  std::optional<Task> task(int index) const {
    if (index < int(listed_.size())) return listed_[index];
    const int number = index - listed_.size();
    const int piece =
        std::upper_bound(first_tiles_.begin(), first_tiles_.end(), number) - first_tiles_.begin() - 1;
    const int own = number - first_tiles_[piece];
    const int height = height_of(piece), per_head = ceil_div(pieces_.sequence(piece).q_len * heads_, height);
    const Task whole = whole_tile(piece, own / per_head * heads_, own % per_head * height);
    return is_listed(whole) ? std::nullopt : std::optional(whole);
  }

  // What no lengths, mask or pattern can take a step of this shape beyond.
  struct Bounds {
    int64_t own_bytes, partial_rows, folded_rows;
  };
  static Bounds bounds(const AttendArgs& args) {
    const Shape& shape = args.shape;
    const bool may_share = !shape.invariant && shape.num_seqs > 1;
    const int64_t rows = std::min(may_share ? fit_tile_rows(args, kTallest) : tile_rows(args),
                                  shape.tokens * shape.group_size());
    const int64_t tiles = std::min(shape.tokens * shape.q_heads * (kMaxLevels + 2), kMaxListedTiles);
    const int64_t pieces = CascadeMemory::max_pieces(shape.num_seqs, true);
    const int64_t most_splits = kEnoughTasks * (shape.invariant ? kMaxSegmentRowsPerSplit : 1);
    const int64_t tasks = 2 * tiles + (tiles + most_splits);  // the sort takes a buffer
    return {int64_t(tasks * sizeof(Task) + (pieces + 1) * sizeof(int)),
            shape.invariant ? most_splits : most_splits * rows, shape.invariant ? rows : 0};
  }

  int merges = 0, partial_rows = 0;
  int folded_rows = 0;  // of the tallest task that has several segments
  int most_rows = 0;    // that a piece has for the heads that are packed together
  double cost = 0;

 private:
  static constexpr int kTallest = 1024;  // no less than any kernel serves

  int tiles() const { return first_tiles_.back(); }
  bool lists_all() const { return tiles() <= kMaxListedTiles; }
  bool is_listed(const Task& whole) const { return lists_all() || whole.cost() * kMaxListedTiles > cost; }

  FDA_HOT int height_of(int index) const {
    const Piece* piece = pieces_.piece(index);
    if (!piece || !piece->is_prefix()) return height_;
    const int64_t products =
        int64_t(pieces_.sequence(index).q_len) * args_.shape.q_heads * piece->keys.size();
    const int rows = std::min<int64_t>(products / (kEnoughPrefixTasks * kPrefixKeys), kTallest);
    return std::max(height_, fit_tile_rows(args_, rows));
  }

  FDA_HOT Task whole_tile(int index, int head, int row) const {
    const Sequence sequence = pieces_.sequence(index);
    const Piece* piece = pieces_.piece(index);
    const int seq = piece ? piece->seq : index, kv_head = head / args_.shape.group_size();
    const int rows = std::min(height_of(index), sequence.q_len * heads_ - row);
    const Tile tile = {&args_, piece,  sequence, seq,  kv_head,
                       head,   heads_, row,      rows, pieces_.gathered(piece)};
    Range keys = tile.keys_of_any_row({0, rows});
    if (piece) {  // a head's later tokens may see none of it
      keys = intersect(keys, piece->keys);
      keys.end = std::max(keys.begin, keys.end);
    }
    return {tile, keys, 0, 1, 0, 0};
  }

  template <class F>
  void for_each_tile(F f) const {
    for (int piece = 0; piece < pieces_.size(); ++piece) {
      const int rows = pieces_.sequence(piece).q_len * heads_, height = height_of(piece);
      for (int head = 0; rows > 0 && head < args_.shape.q_heads; head += heads_) {
        for (int row = 0; row < rows; row += height) f(whole_tile(piece, head, row));
      }
    }
  }

  void list(const Task& whole) {
    const int num_splits = whole.num_splits;
    if (num_splits == 1) return listed_.push_back(whole);
    const Range keys = whole.keys;
    // Inner boundaries fall between the kernels' blocks.
    const auto boundary = [&](int i) {
      return args_.shape.invariant ? (keys.begin / kSegmentKeys + i) * kSegmentKeys
                                   : int(keys.begin + int64_t(keys.size()) * i / num_splits) / 64 * 64;
    };
    for (int i = 0; i < num_splits; ++i) {
      const Range own = {i == 0 ? keys.begin : boundary(i), i == num_splits - 1 ? keys.end : boundary(i + 1)};
      listed_.push_back({whole.tile, own, i, num_splits, merges, partial_rows});
    }
    merges += 1;
    partial_rows += num_splits * whole.tile.rows;
  }

  const AttendArgs& args_;
  const Pieces& pieces_;
  const int height_, heads_;
  std::vector<int> first_tiles_;  // each piece's, and then the number of tiles
  std::vector<Task> listed_;      // the tiles with the costliest splits first
};

}  // namespace fda::cpu
