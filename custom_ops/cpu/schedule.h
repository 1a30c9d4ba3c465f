// Cuts a step into tasks. The cuts follow from the step's shapes and lengths and never from the number of
// threads, so that number cannot change a bit of the result. In invariant mode no cut can.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/decode.h"
#include "cpu/prefill.h"
#ifdef __AMX_BF16__
#include "cpu/amx/kernels.h"
#endif

namespace fda::cpu {

// A tile and a share of its keys. The tasks of a tile with several splits each leave a partial result.
struct Task {
  Tile tile;
  Range keys;
  int split, splits;
  int merge;          // numbers the tiles that are split
  int first_partial;  // counts rows; this task's own start at first_partial + split * tile.rows

  bool decodes() const { return tile.sequence.q_len * tile.heads <= kMaxDecodeRows; }
  // In products of a row and a key. Fetching a key costs about as much as four of them.
  double cost() const { return double(tile.rows + 4) * tile.count_seen(keys); }
};

struct Schedule {
  std::vector<Task> tasks;  // costliest first
  int merges = 0, partial_rows = 0;
  int folded_rows = 0;  // of the tallest task that has several segments
  double cost = 0;
};

constexpr int kEnoughTasks = 256;  // to keep a large host's threads level
constexpr int kMinSplitKeys = 512,
              kMinSplitKeysPerRow = 16;  // keep partial results small beside the keys read

// In invariant mode a row's result is a left fold of states, each begun afresh at a multiple of this many
// keys. A task folds all of a tile's segments as it goes, or else has just one.
constexpr int kSegmentKeys = 1024;
constexpr int kMaxSegmentRowsPerSplit = 512;  // bounds their partial results, at kEnoughTasks times this

inline int count_segments(Range keys) {
  return (keys.end - 1) / kSegmentKeys - keys.begin / kSegmentKeys + 1;
}

// `share` is the tile's part of the step's cost.
inline int count_splits(const Task& task, double share) {
  const int wanted = share * kEnoughTasks, rows = task.tile.rows;
  if (!task.tile.args->shape.invariant)
    return std::min(wanted,
                    task.tile.count_seen(task.keys) / std::max(kMinSplitKeys, kMinSplitKeysPerRow * rows));
  const int segments = count_segments(task.keys);
  return wanted > 1 && segments * rows <= wanted * kMaxSegmentRowsPerSplit ? segments : 1;
}

// Tall tiles widen K and V less often; a small step takes shorter ones to have some for every thread.
inline int tile_rows(const AttendArgs& args) {
  const int rows = args.shape.tokens * args.shape.q_heads / (kEnoughTasks / 4);
#ifdef __AMX_BF16__
  // Its products take less time, so preparing K and V counts for more.
  if (amx::serves(args))
    return std::clamp<int>(align_up(2 * rows, amx::Prefill::kPanelRows), 128, amx::Prefill::kMaxRows);
#endif
  return std::clamp<int>(align_up(rows, kPanelRows), 48, kMaxPrefillRows);
}

inline Schedule make_schedule(const AttendArgs& args) {
  const Shape& shape = args.shape;
  const int height = tile_rows(args), heads = packed_heads(args.blocks, shape.group_size());
  Schedule schedule;
  std::vector<Task> whole;
  for (int seq = 0; seq < shape.num_seqs; ++seq) {
    const Sequence sequence = plan_sequences(args.plan)[seq];
    const int rows = sequence.q_len * heads;
    for (int head = 0; head < shape.q_heads; head += heads) {
      for (int row = 0; row < rows; row += height) {
        const Tile tile = {&args, sequence, seq, head / shape.group_size(),
                           head,  heads,    row, std::min(height, rows - row)};
        whole.push_back({tile, tile.keys_of_any_row({0, tile.rows}), 0, 1, 0, 0});
        schedule.cost += whole.back().cost();
      }
    }
  }

  schedule.tasks.reserve(whole.size());
  for (const Task& task : whole) {
    const int64_t keys = task.keys.size();
    const int splits = count_splits(task, task.cost() / schedule.cost);
    if (splits <= 1) {
      schedule.tasks.push_back(task);
      if (shape.invariant && count_segments(task.keys) > 1)
        schedule.folded_rows = std::max(schedule.folded_rows, task.tile.rows);
      continue;
    }
    // Inner cuts fall between the kernels' blocks.
    const auto cut = [&](int i) {
      return shape.invariant ? (task.keys.begin / kSegmentKeys + i) * kSegmentKeys
                             : int(task.keys.begin + keys * i / splits) / 64 * 64;
    };
    for (int i = 0; i < splits; ++i) {
      const Range share = {i == 0 ? task.keys.begin : cut(i), i == splits - 1 ? task.keys.end : cut(i + 1)};
      schedule.tasks.push_back({task.tile, share, i, splits, schedule.merges, schedule.partial_rows});
    }
    schedule.merges += 1;
    schedule.partial_rows += splits * task.tile.rows;
  }
  std::stable_sort(schedule.tasks.begin(), schedule.tasks.end(),
                   [](const Task& a, const Task& b) { return a.cost() > b.cost(); });
  return schedule;
}

}  // namespace fda::cpu
