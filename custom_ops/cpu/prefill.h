// Attention for a tile of many rows, where arithmetic is the cost.
// Lanes run over rows: Q and the output are kept transposed, in panels of up to kPanelVecs vectors, and
// elements of K and V are broadcast. So softmax never crosses lanes, and a block of K and V is only widened,
// once for all panels. The products know nothing of dtypes or pages.
#pragma once

#include "cpu/prefetch.h"
#include "cpu/tile.h"

namespace fda::cpu {

// A product's accumulators are kStrip x kPanelVecs registers: 24 of AVX-512's 32, 12 of AVX2's 16, and 8
// where a multiplication needs a register of its own.
constexpr int kStrip = kLanes == 16 ? 8 : 4, kPanelVecs = kLanes == 4 ? 2 : 3;
constexpr int kPanelRows = kPanelVecs * kLanes;
constexpr int kMaxPrefillRows = 192;

// Too large for a stack. It keeps nothing from one run to the next.
class Prefill {
 public:
  // Attends to `keys`, then calls emit(row, state, weighted sum of V) for each row.
  template <class T, class Emit>
  void run(const Tile& tile, Range keys, Emit emit) {
    qk_dim_ = tile.args->shape.qk_dim;
    v_dim_ = tile.args->shape.v_dim;
    const int panels = ceil_div(tile.rows, kPanelRows);
    for (int p = 0; p < panels; ++p) {
      start<T>(panels_[p], tile, {p * kPanelRows, std::min(tile.rows, (p + 1) * kPanelRows)});
    }
    Range block = first_block<kBlock>(keys);
    locate<T>(tile, block);
    while (block.size() > 0) {
      widen_block<T>(block.size());
      const Range next = first_block<kBlock>({block.end, keys.end});
      locate<T>(tile, next);
      for (int p = 0; p < panels; ++p) step<kPanelVecs>(panels_[p], block);
      block = next;
    }
    for (int row = 0; row < tile.rows; ++row) {
      const Panel& panel = panels_[row / kPanelRows];
      const int v = row % kPanelRows / kLanes, lane = row % kLanes;
      float out[kMaxDim];
      for (int c = 0; c < v_dim_; ++c) out[c] = panel.out[c][v][lane];
      emit(row, RowState{panel.max[v][lane], panel.sum[v][lane]}, out);
    }
  }

 private:
  static constexpr int kBlock = 64;
  static constexpr int kPitch = kMaxDim + 16;  // an odd number of cache lines: a column spreads over all sets
  using Column = Vec[kPanelVecs];              // one number for each row of a panel

  struct Panel {
    Column query[kMaxDim], out[kMaxDim];
    Column max, sum;
    Ints begin[kPanelVecs], end[kPanelVecs];  // each row's visible keys
    Range keys_of_any, keys_of_all;
    int vecs;
  };

  // Spare lanes repeat the last row.
  template <class T>
  void start(Panel& panel, const Tile& tile, Range rows) const {
    panel.vecs = ceil_div(rows.size(), kLanes);
    panel.keys_of_any = tile.keys_of_any_row(rows);
    panel.keys_of_all = tile.keys_of_all_rows(rows);
    std::memset(panel.out, 0, v_dim_ * sizeof(Column));
    for (int v = 0; v < panel.vecs; ++v) {
      panel.max[v] = splat(-INFINITY);
      panel.sum[v] = Vec{};
      float queries[kLanes][kMaxDim];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = std::min(rows.begin + v * kLanes + lane, rows.end - 1);
        tile.load_query<T>(row, queries[lane]);
        const Range visible = tile.keys_of_row(row);
        panel.begin[v][lane] = visible.begin;
        panel.end[v][lane] = visible.end;
      }
      for (int c = 0; c < qk_dim_; ++c) {
        FDA_UNROLL for (int lane = 0; lane < kLanes; ++lane) panel.query[c][v][lane] = queries[lane][c];
      }
    }
  }

  template <class T>
  void locate(const Tile& tile, Range block) {
    for (int i = 0; i < block.size(); ++i) {
      key_rows_[i] = tile.locate<T>(tile.args->key_cache, block.begin + i);
      value_rows_[i] = tile.locate<T>(tile.args->value_cache, block.begin + i);
    }
    keys_ahead_ = RowPrefetcher(key_rows_, block.size(), qk_dim_ * sizeof(T));
    values_ahead_ = RowPrefetcher(value_rows_, block.size(), v_dim_ * sizeof(T));
  }

  template <class T>
  void widen_block(int count) {
    const int qk_dim = qk_dim_, v_dim = v_dim_;
    for (int i = 0; i < count; ++i) widen_row(static_cast<const T*>(key_rows_[i]), qk_dim, keys_[i]);
    for (int i = 0; i < count; ++i) widen_row(static_cast<const T*>(value_rows_[i]), v_dim, values_[i]);
    for (int i = count; i % kStrip; ++i) std::fill_n(keys_[i], qk_dim, 0.f);
  }

  // sums[s] += a[s * kStripStride + i * kDepthStride] * b[i], over i < depth.
  template <int kStripStride, int kDepthStride, int kVecs>
  static FDA_HOT void multiply(const float* a, const Column* b, int depth, Vec (&sums)[kStrip][kVecs]) {
    _Pragma("GCC unroll 4") for (int i = 0; i < depth; ++i) {
      FDA_UNROLL for (int s = 0; s < kStrip; ++s) {
        const Vec factor = splat(a[s * kStripStride + i * kDepthStride]);
        FDA_UNROLL for (int v = 0; v < kVecs; ++v) sums[s][v] = mul_add(factor, b[i][v], sums[s][v]);
      }
    }
  }

  template <int kVecs>
  void step(Panel& panel, Range block) {
    if constexpr (kVecs > 1) {
      if (panel.vecs < kVecs) return step<kVecs - 1>(panel, block);
    }
    const Range keys = intersect(block, panel.keys_of_any);
    if (keys.size() <= 0) return;
    const Range slots = {keys.begin - block.begin, keys.end - block.begin};
    score<kVecs>(panel, slots);
    if (intersect(keys, panel.keys_of_all).size() < keys.size()) {
      for (int i = slots.begin; i < slots.end; ++i) {
        FDA_UNROLL for (int v = 0; v < kVecs; ++v) {
          scores_[i][v] =
              mask_scores(scores_[i][v], Ints{} + (block.begin + i), panel.begin[v], panel.end[v]);
        }
      }
    }
    weigh<kVecs>(panel, slots);
    add_values<kVecs>(panel, slots);
  }

  // The products are not inlined, as they need every register.
  template <int kVecs>
  __attribute__((noinline)) void score(const Panel& panel, Range slots) {
    for (int i = slots.begin / kStrip * kStrip; i < slots.end; i += kStrip) {
      keys_ahead_.advance();
      Vec sums[kStrip][kVecs] = {};
      multiply<kPitch, 1>(&keys_[0][0] + i * kPitch, panel.query, qk_dim_, sums);
      FDA_UNROLL for (int s = 0; s < kStrip; ++s) {
        FDA_UNROLL for (int v = 0; v < kVecs; ++v) scores_[i + s][v] = sums[s][v];
      }
    }
  }

  // One step of the online softmax: turns scores_ into weights, and sets carry_.
  template <int kVecs>
  void weigh(Panel& panel, Range slots) {
    Vec top[kVecs], base[kVecs], sum[kVecs] = {};
    FDA_UNROLL for (int v = 0; v < kVecs; ++v) top[v] = panel.max[v];
    for (int i = slots.begin; i < slots.end; ++i) {
      FDA_UNROLL for (int v = 0; v < kVecs; ++v) top[v] = max(scores_[i][v], top[v]);
    }
    FDA_UNROLL for (int v = 0; v < kVecs; ++v) base[v] = exponent_bases(top[v]);
    for (int i = slots.begin; i < slots.end; ++i) {
      FDA_UNROLL for (int v = 0; v < kVecs; ++v) sum[v] += scores_[i][v] = exp2(scores_[i][v] - base[v]);
    }
    FDA_UNROLL for (int v = 0; v < kVecs; ++v) {
      carry_[v] = exp2(panel.max[v] - base[v]);
      panel.sum[v] = mul_add(panel.sum[v], carry_[v], sum[v]);
      panel.max[v] = top[v];
    }
  }

  template <int kVecs>
  __attribute__((noinline)) void add_values(Panel& panel, Range slots) {
    for (int c = 0; c < v_dim_; c += kStrip) {
      values_ahead_.advance();
      Vec sums[kStrip][kVecs] = {};
      multiply<1, kPitch>(&values_[0][0] + slots.begin * kPitch + c, scores_ + slots.begin, slots.size(),
                          sums);
      FDA_UNROLL for (int s = 0; s < kStrip; ++s) {
        FDA_UNROLL for (int v = 0; v < kVecs; ++v) {
          panel.out[c + s][v] = mul_add(panel.out[c + s][v], carry_[v], sums[s][v]);
        }
      }
    }
  }

  alignas(64) float keys_[kBlock][kPitch], values_[kBlock][kPitch];
  Column scores_[kBlock], carry_;
  Panel panels_[kMaxPrefillRows / kPanelRows];
  const void *key_rows_[kBlock], *value_rows_[kBlock];  // of the block to widen next
  RowPrefetcher keys_ahead_, values_ahead_;
  int qk_dim_, v_dim_;
};

}  // namespace fda::cpu
