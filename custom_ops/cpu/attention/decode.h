// Attention for a tile of few rows, where reading the cache is the cost.
// Lanes run over channels. Keys and values are widened in registers, once for a band of up to four rows, and
// each product prefetches what the next one reads.
#pragma once

#include "cpu/attention/tile.h"
#include "cpu/common/prefetch.h"

namespace fda::cpu {

constexpr int kMaxDecodeRows = 2 * kLanes;

template <class T>
class Decode {
 public:
  explicit Decode(const Tile& tile)
      : tile_(tile),
        qk_dim_(tile.args->shape.qk_dim),
        v_dim_(tile.args->shape.v_dim),
        scoring_(*tile.args),
        plain_mask_(!tile.needs_bits()),
        invariant_(tile.args->shape.invariant) {
    for (int row = 0; row < tile_.rows; ++row) {
      const auto [bias, slope, position] = tile_.load_query(row, rows_[row].query);
      rows_[row].terms = {splat(bias), splat(slope), Ints{} + position};
      rows_[row].visible = tile_.keys_of_row(row);
    }
    std::fill_n(key_scales_, kBlock, 1.f);
    std::fill_n(value_scales_, kBlock, 1.f);
  }

  // Attends to `keys` afresh, then calls emit(row, state, weighted sum of widened V) for each row.
  template <class Emit>
  void run(Range keys, Emit emit) {
    const Pages &key_cache = tile_.args->key_cache, &value_cache = tile_.args->value_cache;
    const Range first = tile_.first_seen_block<kBlock>(keys);
    if (first.size() > 0)
      prefetch_rows(key_cache, tile_.locate<T>(key_cache, first.begin), first.size(), qk_dim_);
    for (int row = 0; row < tile_.rows; ++row) {
      std::fill_n(rows_[row].out, align_up(v_dim_, kLanes), 0.f);
      rows_[row].max = splat(-INFINITY);
      rows_[row].sums = Vec{};
    }
    for (Range block = first, next; block.size() > 0; block = next) {
      next = tile_.first_seen_block<kBlock>({block.end, keys.end});
      if (!plain_mask_ && !tile_.seen_bits({0, tile_.rows}, block, seen_)) continue;
      if (has_token_scales()) {
        tile_.load_token_scales(key_cache, block, key_scales_);
        tile_.load_token_scales(value_cache, block, value_scales_);
        if (next.size() > 0) tile_.prefetch_token_scales(next.begin);
      }
      keys_ = tile_.locate<T>(key_cache, block.begin);
      values_ = tile_.locate<T>(value_cache, block.begin);
      const T* next_keys = next.size() > 0 ? tile_.locate<T>(key_cache, next.begin) : keys_;
      values_ahead_ = prefetcher(value_cache, values_, block.size(), v_dim_, qk_dim_);
      keys_ahead_ = prefetcher(key_cache, next_keys, next.size(), qk_dim_, v_dim_);
      for (int row = 0; row < tile_.rows; row += kBand) step<kBand>(rows_ + row, tile_.rows - row, block);
    }
    for (int row = 0; row < tile_.rows; ++row) {
      emit(row, RowState{rows_[row].max[0], sum_of_lanes(rows_[row].sums)}, rows_[row].out);
    }
  }

 private:
  // A block lies within one page. On Zen 3, 16 keys also beat 32 and 64 when they come from memory.
  static constexpr int kBlock = 16, kBand = 4;
  static_assert(kBlock == kInvariantStep);

  struct Row {
    float query[kMaxDim], out[kMaxDim];
    float weights[kBlock];
    Vec max, carry;  // the same in every lane
    Vec sums;        // the lanes add up to the row's sum
    RowTerms<Vec, Ints> terms;
    Range visible;  // under a plain mask
  };

  // Keys, or vectors of V, taken at once: eight accumulators or more keep two FMA units busy.
  static constexpr int breadth(int rows) {
    return rows == 1 ? 8 : rows * kSpan<T> >= 4 && rows > 2 && kLanes < 16 ? 2 : 4;
  }

  bool has_token_scales() const { return std::is_same_v<T, Fp8> && by_token(tile_.args->shape.format); }

  // For a block's rows of `dim` channels, during a product that reads rows of `dim_read`. Rows with gaps
  // between them are no stream, and are asked for at once.
  StreamPrefetcher<T> prefetcher(const Pages& cache, const T* rows, int count, int dim, int dim_read) const {
    const auto first = reinterpret_cast<uintptr_t>(rows);
    if (cache.token_stride == elements<T>(dim))
      return {first, int(elements<T>(kLanes) * sizeof(T)) * dim / dim_read};
    prefetch_rows(cache, rows, count, dim);
    return {first, 0};
  }
  static FDA_HOT void prefetch_rows(const Pages& cache, const T* rows, int count, int dim) {
    for (int i = 0; i < count; ++i)
      prefetch(reinterpret_cast<uintptr_t>(rows + i * cache.token_stride), elements<T>(dim) * sizeof(T));
  }

  template <int kRows>
  void step(Row* band, int rows_left, Range block) {
    if constexpr (kRows > 1) {
      if (rows_left < kRows) return step<kRows - 1>(band, rows_left, block);
    }
    multiply_keys<kRows>(band, block.size());
    for (int r = 0; r < kRows; ++r) weigh(band[r], products_[r], block);
    const int done = add_values<kRows, breadth(kRows)>(band, 0, block.size());
    if constexpr (kHasTails<T>) {
      if (done < v_dim_) add_columns<kRows, 1, true>(band, done, block.size());
    }
  }

  template <bool kTail>
  static FDA_HOT void read(const T* from, Vec (&span)[kSpan<T>]) {
    if constexpr (kTail) {
      span[0] = widen_tail(from);
    } else {
      widen_span(from, span);
    }
  }

  // Fills products_. A short block repeats its last key.
  template <int kRows>
  FDA_HOT void multiply_keys(const Row* band, int count) {
    constexpr int kKeys = breadth(kRows);
    const int64_t stride = tile_.args->key_cache.token_stride;
    StreamPrefetcher<T> ahead = values_ahead_;
    for (int first = 0; first < kBlock; first += kKeys) {
      const T* keys[kKeys];
      FDA_UNROLL for (int k = 0; k < kKeys; ++k) keys[k] = keys_ + std::min(first + k, count - 1) * stride;
      Vec sums[kRows][kKeys] = {};
      int c = 0;
      _Pragma("GCC unroll 2") for (; c + kLanes <= qk_dim_; c += kSpan<T> * kLanes) {
        ahead.template advance<kKeys * kSpan<T>>();
        multiply_channels<false>(band, keys, c, sums);
      }
      if (kHasTails<T> && c < qk_dim_) multiply_channels<kHasTails<T>>(band, keys, c, sums);
      FDA_UNROLL for (int r = 0; r < kRows; ++r) {
        FDA_UNROLL for (int k = 0; k < kKeys; ++k) products_[r][first + k] = sums[r][k];
      }
    }
  }

  template <bool kTail, int kRows, int kKeys>
  static FDA_HOT void multiply_channels(const Row* band, const T* const* keys, int c,
                                        Vec (&sums)[kRows][kKeys]) {
    // Whichever are fewer stay in registers: the band's queries, or the keys.
    if constexpr (kSpan<T> * kRows <= kBand) {
      Vec queries[kRows][kSpan<T>];
      FDA_UNROLL for (int r = 0; r < kRows; ++r) {
        FDA_UNROLL for (int i = 0; i < kSpan<T>; ++i) queries[r][i] =
            in_register(load(band[r].query + c + i * kLanes));
      }
      FDA_UNROLL for (int k = 0; k < kKeys; ++k) {
        Vec key[kSpan<T>];
        read<kTail>(keys[k] + elements<T>(c), key);
        FDA_UNROLL for (int i = 0; i < kSpan<T>; ++i) {
          FDA_UNROLL for (int r = 0; r < kRows; ++r) sums[r][k] = mul_add(queries[r][i], key[i], sums[r][k]);
        }
      }
    } else {
      Vec spans[kKeys][kSpan<T>];
      FDA_UNROLL for (int k = 0; k < kKeys; ++k) read<kTail>(keys[k] + elements<T>(c), spans[k]);
      FDA_UNROLL for (int i = 0; i < kSpan<T>; ++i) {
        FDA_UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec query = in_register(load(band[r].query + c + i * kLanes));
          FDA_UNROLL for (int k = 0; k < kKeys; ++k) sums[r][k] = mul_add(query, spans[k][i], sums[r][k]);
        }
      }
    }
  }

  // One step of the online softmax: from a row's products to its weights and its carry.
  // As a call, it made a decode from memory up to 15% slower on Zen 3.
  FDA_HOT void weigh(Row& row, const Vec* products, Range block) const {
    constexpr int kVecs = kBlock / kLanes;
    const Ints begin = Ints{} + row.visible.begin;
    const Ints end = Ints{} + std::clamp(block.end, row.visible.begin, row.visible.end);
    Vec scores[kVecs], top = row.max;
    FDA_UNROLL for (int i = 0; i < kVecs; ++i) {
      const Ints key = kLaneIds + (block.begin + i * kLanes);
      Vec score = sum_of_each(products + i * kLanes);
      if (scoring_.adjusts()) score = scoring_.adjust(score, row.terms, key, load(key_scales_ + i * kLanes));
      scores[i] = plain_mask_ ? mask_scores(score, key, begin, end)
                              : mask_scores(score, Bits{} + uint32_t(seen_[&row - rows_]),
                                            (Bits{} + 1) << Bits(kLaneIds + i * kLanes));
      top = max(scores[i], top);
    }
    top = max_of_lanes(top);
    const Vec base = exponent_bases(top);
    Vec sums = {};
    FDA_UNROLL for (int i = 0; i < kVecs; ++i) {
      const Vec weights = exp2(scores[i] - base);
      store(row.weights + i * kLanes, weights);
      sums += weights;
    }
    if (invariant_) {  // in the order of the keys, as Prefill adds them
      float sum = 0;
      FDA_UNROLL for (float weight : row.weights) sum += weight;
      sums = Vec{sum};
    }
    if (has_token_scales()) {
      FDA_UNROLL for (int i = 0; i < kBlock; i += kLanes)
          store(row.weights + i, load(row.weights + i) * load(value_scales_ + i));
    }
    row.carry = top[0] == row.max[0] ? splat(1) : exp2(row.max - base);
    row.sums = mul_add(row.sums, row.carry, sums);
    row.max = top;
  }

  // Covers the whole vectors from channel `c` on, in ever narrower strips. Returns where they end.
  template <int kRows, int kVecs>
  FDA_HOT int add_values(Row* band, int c, int count) {
    for (; c + kVecs * kLanes <= v_dim_; c += kVecs * kLanes)
      add_columns<kRows, kVecs, false>(band, c, count);
    if constexpr (kVecs > kSpan<T>) return add_values<kRows, kVecs / 2>(band, c, count);
    return c;
  }

  template <int kRows, int kVecs, bool kTail>
  FDA_HOT void add_columns(Row* band, int c, int count) {
    Vec sums[kRows][kVecs] = {};
    const int64_t stride = tile_.args->value_cache.token_stride;
    StreamPrefetcher<T> ahead = keys_ahead_;
    _Pragma("GCC unroll 2") for (int key = 0; key < count; ++key) {
      ahead.template advance<kVecs>();
      FDA_UNROLL for (int v = 0; v < kVecs; v += kSpan<T>) {
        Vec value[kSpan<T>];
        read<kTail>(values_ + key * stride + elements<T>(c) + v * elements<T>(kLanes), value);
        FDA_UNROLL for (int i = 0; i < kSpan<T>; ++i) {
          FDA_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v + i] =
              mul_add(splat(band[r].weights[key]), value[i], sums[r][v + i]);
        }
      }
    }
    keys_ahead_ = ahead;
    FDA_UNROLL for (int r = 0; r < kRows; ++r) {
      FDA_UNROLL for (int v = 0; v < kVecs; ++v) {
        float* out = band[r].out + c + v * kLanes;
        store(out, mul_add(load(out), band[r].carry, sums[r][v]));
      }
    }
  }

  const Tile& tile_;
  const int qk_dim_, v_dim_;
  const Scoring scoring_;
  const bool plain_mask_, invariant_;
  float key_scales_[kBlock], value_scales_[kBlock];
  const T *keys_, *values_;  // the block's first rows
  StreamPrefetcher<T> keys_ahead_, values_ahead_;
  Vec products_[kBand][kBlock];    // the lanes of each add up to a score
  uint64_t seen_[kMaxDecodeRows];  // of this block, under a mask that is not plain
  Row rows_[kMaxDecodeRows];
};

}  // namespace fda::cpu
