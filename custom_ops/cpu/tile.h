// What both attention kernels work on. A sequence's rows for one KV head are numbered
// token * group_size + head_in_group, and a tile is a run of them.
#pragma once

#include <algorithm>

#include "cpu/elements.h"
#include "rules/plan.h"
#include "rules/softmax.h"

namespace fda::cpu {

inline Range intersect(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }

// The first block of `keys`. Blocks end at multiples of kBlock, so they straddle as few pages as they can.
template <int kBlock>
Range first_block(Range keys) {
  return {keys.begin, std::min(keys.end, (keys.begin / kBlock + 1) * kBlock)};
}

// Its methods count rows from the tile's first.
struct Tile {
  const AttendArgs* args;
  Sequence sequence;
  int seq, kv_head, first_row, rows;

  int token(int row) const { return sequence.q_start + (first_row + row) / args->shape.group_size(); }
  int head(int row) const {
    return kv_head * args->shape.group_size() + (first_row + row) % args->shape.group_size();
  }
  int position(int row) const { return sequence.first_position() + token(row) - sequence.q_start; }

  Range keys_of_row(int row) const { return visible_keys(args->mask, position(row), sequence.kv_len); }
  Range keys_of_any_row(Range of) const {
    return keys_of_any(args->mask, sequence, token(of.begin) - sequence.q_start,
                       token(of.end - 1) - sequence.q_start);
  }
  Range keys_of_all_rows(Range of) const {
    return keys_of_all(args->mask, seq, sequence, token(of.begin) - sequence.q_start,
                       token(of.end - 1) - sequence.q_start);
  }

  // The row's query, scaled so that its products with keys are exponents of 2. Padded as by widen_row().
  template <class T>
  void load_query(int row, float* to) const {
    const int dim = args->shape.qk_dim;
    const float factor = args->scale * kLog2E;
    widen_row(args->q.at<T>(token(row), head(row)), dim, to);
    for (int c = 0; c < dim; c += kLanes) store(to + c, load(to + c) * factor);
  }

  // A key's row in a cache. The kernels reach the table and the pages through this alone.
  template <class T>
  const T* locate(const Pages& cache, int key) const {
    const Shape& shape = args->shape;
    return cache.at<T>(args->table.row(seq)[key >> shape.page_size_log2], kv_head,
                       key & (shape.page_size() - 1));
  }
};

// The mask: in each lane, the score if begin <= key < end. A selection, so a hidden NaN leaves no trace.
FDA_HOT Vec mask_scores(Vec scores, Ints key, Ints begin, Ints end) {
  return Bits(key - begin) < Bits(end - begin) ? scores : splat(-INFINITY);
}

}  // namespace fda::cpu
