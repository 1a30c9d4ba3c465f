// Attention for a tile of few rows, where reading the cache is the cost.
// Lanes run over channels. Keys and values are widened in registers, once for a band of up to four rows, and
// each product prefetches what the next one reads.
#pragma once

#include "cpu/tile.h"

namespace fda::cpu {

constexpr int kMaxDecodeRows = 2 * kLanes;

template <class T>
class Decode {
 public:
  explicit Decode(const Tile& tile)
      : tile_(tile), qk_dim_(tile.args->shape.qk_dim), v_dim_(tile.args->shape.v_dim) {}

  // Attends to `keys`, then calls emit(row, state, weighted sum of V) for each row.
  template <class Emit>
  void run(Range keys, Emit emit) {
    for (int row = 0; row < tile_.rows; ++row) {
      tile_.load_query<T>(row, rows_[row].query);
      std::fill_n(rows_[row].out, align_up(v_dim_, kLanes), 0.f);
      rows_[row].max = splat(-INFINITY);
      rows_[row].sums = Vec{};
      rows_[row].visible = tile_.keys_of_row(row);
    }
    Range block = first_block<kBlock>(keys);
    locate(tile_.args->key_cache, block, keys_);
    while (block.size() > 0) {
      const Range next = first_block<kBlock>({block.end, keys.end});
      locate(tile_.args->value_cache, block, values_);
      locate(tile_.args->key_cache, next.size() > 0 ? next : block, next_keys_);
      for (int row = 0; row < tile_.rows; row += kBand) step<kBand>(rows_ + row, tile_.rows - row, block);
      std::copy_n(next_keys_, kBlock, keys_);
      block = next;
    }
    for (int row = 0; row < tile_.rows; ++row) {
      emit(row, RowState{rows_[row].max[0], sum_of_lanes(rows_[row].sums)}, rows_[row].out);
    }
  }

 private:
  static constexpr int kBlock = 32, kBand = 4;
  static constexpr int kPerLine = 64 / sizeof(T);

  struct Row {
    float query[kMaxDim], out[kMaxDim];
    float weights[kBlock];
    Vec max, carry;  // the same in every lane
    Vec sums;        // the lanes add up to the row's sum
    Range visible;
  };

  // Keys, or vectors of V, taken at once: eight accumulators or more keep two FMA units busy.
  static constexpr int breadth(int rows) { return rows == 1 ? 8 : rows == 4 && kLanes < 16 ? 2 : 4; }

  // A short block repeats its last row, so that the loops over keys need no remainder.
  void locate(const Pages& cache, Range block, const T** to) const {
    tile_.locate(cache, block, to);
    std::fill(to + block.size(), to + kBlock, to[block.size() - 1]);
  }

  template <int kRows>
  void step(Row* band, int rows_left, Range block) {
    if constexpr (kRows > 1) {
      if (rows_left < kRows) return step<kRows - 1>(band, rows_left, block);
    }
    const int padded = align_up(block.size(), std::max(kLanes, breadth(1)));
    for (int key = 0; key < padded; key += breadth(kRows)) multiply_keys<kRows>(band, key);
    for (int r = 0; r < kRows; ++r) weigh(band[r], products_[r], block);
    const int done = add_values<kRows, breadth(kRows)>(band, 0, block.size());
    if (kRowsHaveTails && done < v_dim_) add_columns<kRows, 1, true>(band, done, block.size());
  }

  // Fills products_ for breadth(kRows) keys.
  template <int kRows>
  FDA_HOT void multiply_keys(const Row* band, int first_key) {
    constexpr int kKeys = breadth(kRows);
    const T* const* keys = keys_ + first_key;
    for (int c = 0; c < v_dim_; c += kPerLine) {
      FDA_UNROLL for (int k = 0; k < kKeys; ++k) __builtin_prefetch(values_[first_key + k] + c);
    }
    Vec sums[kRows][kKeys] = {};
    const auto add = [&](int c, auto read) __attribute__((always_inline)) {
      FDA_UNROLL for (int k = 0; k < kKeys; ++k) {
        const Vec key = read(keys[k] + c);
        FDA_UNROLL for (int r = 0; r < kRows; ++r) sums[r][k] =
            mul_add(load(band[r].query + c), key, sums[r][k]);
      }
    };
    int c = 0;
    for (; c + kLanes <= qk_dim_; c += kLanes) add(c, [](const T* from) { return widen(from); });
    if (kRowsHaveTails && c < qk_dim_) add(c, [](const T* from) { return widen_tail(from); });
    FDA_UNROLL for (int r = 0; r < kRows; ++r) {
      FDA_UNROLL for (int k = 0; k < kKeys; ++k) products_[r][first_key + k] = sums[r][k];
    }
  }

  // One step of the online softmax: from a row's products to its weights and its carry.
  static void weigh(Row& row, const Vec* products, Range block) {
    const int count = ceil_div(block.size(), kLanes);
    const Ints begin = Ints{} + row.visible.begin;
    const Ints end = Ints{} + std::clamp(block.end, row.visible.begin, row.visible.end);
    Vec scores[kBlock / kLanes], top = row.max;
    for (int i = 0; i < count; ++i) {
      scores[i] =
          mask_scores(sum_of_each(products + i * kLanes), kLaneIds + (block.begin + i * kLanes), begin, end);
      top = max(scores[i], top);
    }
    top = max_of_lanes(top);
    const Vec base = exponent_bases(top);
    Vec sums = {};
    for (int i = 0; i < count; ++i) {
      const Vec weights = exp2(scores[i] - base);
      store(row.weights + i * kLanes, weights);
      sums += weights;
    }
    row.carry = exp2(row.max - base);
    row.sums = mul_add(row.sums, row.carry, sums);
    row.max = top;
  }

  // Covers the whole vectors from channel `c` on, in ever narrower strips. Returns where they end.
  template <int kRows, int kVecs>
  FDA_HOT int add_values(Row* band, int c, int count) {
    for (; c + kVecs * kLanes <= v_dim_; c += kVecs * kLanes)
      add_columns<kRows, kVecs, false>(band, c, count);
    if constexpr (kVecs > 1) return add_values<kRows, kVecs / 2>(band, c, count);
    return c;
  }

  template <int kRows, int kVecs, bool kTail>
  FDA_HOT void add_columns(Row* band, int c, int count) {
    Vec sums[kRows][kVecs] = {};
    const int ahead = std::min(c, qk_dim_ - 1);
    for (int key = 0; key < count; ++key) {
      FDA_UNROLL for (int i = 0; i < kVecs * kLanes; i += kPerLine)
          __builtin_prefetch(next_keys_[key] + ahead + i);
      FDA_UNROLL for (int v = 0; v < kVecs; ++v) {
        const T* from = values_[key] + c + v * kLanes;
        const Vec value = kTail ? widen_tail(from) : widen(from);
        FDA_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] =
            mul_add(splat(band[r].weights[key]), value, sums[r][v]);
      }
    }
    FDA_UNROLL for (int r = 0; r < kRows; ++r) {
      FDA_UNROLL for (int v = 0; v < kVecs; ++v) {
        float* out = band[r].out + c + v * kLanes;
        store(out, mul_add(load(out), band[r].carry, sums[r][v]));
      }
    }
  }

  const Tile& tile_;
  const int qk_dim_, v_dim_;
  const T *keys_[kBlock], *values_[kBlock], *next_keys_[kBlock];
  Vec products_[kBand][kBlock];  // the lanes of each add up to a score
  Row rows_[kMaxDecodeRows];
};

}  // namespace fda::cpu
