// Attention for a tile of many rows, where arithmetic is the cost.
// Rows go in the panels of panel.h, so a block of K and V is only widened, once for all of them.
#pragma once

#include "cpu/attention/tile.h"
#include "cpu/common/panel.h"

namespace fda::cpu {

constexpr int kMaxPrefillRows = 192;

// Too large for a stack. It keeps nothing from one start() to the next.
class Prefill {
 public:
  void start(const Tile& tile) {
    tile_ = &tile;
    qk_dim_ = tile.args->shape.qk_dim;
    v_dim_ = tile.args->shape.v_dim;
    scoring_ = Scoring(*tile.args);
    std::fill_n(key_scales_, kBlock, 1.f);
    for (int row = 0; row < tile.rows; row += kPanelRows)
      start(panels_[row / kPanelRows], {row, std::min(tile.rows, row + kPanelRows)});
  }

  // Attends to `keys` afresh, then calls emit(row, state, weighted sum of widened V) for each row.
  template <class Emit>
  void run(Range keys, Emit emit) {
    const Tile& tile = *tile_;
    const int panels = ceil_div(tile.rows, kPanelRows);
    for (int p = 0; p < panels; ++p) {
      std::memset(panels_[p].out, 0, v_dim_ * sizeof(Column));
      std::fill_n(panels_[p].max, kPanelVecs, splat(-INFINITY));
      std::fill_n(panels_[p].sum, kPanelVecs, Vec{});
    }
    Range block = tile.first_seen_block<kBlock>(keys);
    with_cache_element(tile.args->shape, [&](auto element) { locate<decltype(element)>(block); });
    while (block.size() > 0) {
      const Range next = tile.first_seen_block<kBlock>({block.end, keys.end});
      with_cache_element(tile.args->shape, [&](auto element) {
        widen_block<decltype(element)>(block);
        locate<decltype(element)>(next);
      });
      for (int p = 0; p < panels; ++p)
        with_vecs(panels_[p].vecs, [&](auto vecs) { step<vecs>(panels_[p], block); });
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
  static constexpr int kBlock = 64, kMaxSteps = kBlock / kInvariantStep;
  static constexpr int kPitch = kMaxDim + 16;  // an odd number of cache lines: a column spreads over all sets

  struct Panel {
    Column query[kMaxDim], out[kMaxDim];
    Column max, sum;
    RowTerms<Vec, Ints> terms[kPanelVecs];
    Ints begin[kPanelVecs], end[kPanelVecs];  // each row's keys under a plain mask
    Range rows, keys_of_any, keys_of_all;
    int vecs;
  };

  // Spare lanes repeat the last row.
  void start(Panel& panel, Range rows) const {
    const Tile& tile = *tile_;
    panel.rows = rows;
    panel.vecs = ceil_div(rows.size(), kLanes);
    panel.keys_of_any = tile.keys_of_any_row(rows);
    panel.keys_of_all = tile.keys_of_all_rows(rows);
    for (int v = 0; v < panel.vecs; ++v) {
      float queries[kLanes][kMaxDim];
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = std::min(rows.begin + v * kLanes + lane, rows.end - 1);
        const auto [bias, slope, position] = tile.load_query(row, queries[lane]);
        panel.terms[v].bias[lane] = bias;
        panel.terms[v].slope[lane] = slope;
        panel.terms[v].position[lane] = position;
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
  void locate(Range block) {
    const Tile& tile = *tile_;
    for (int i = 0; i < block.size(); ++i) {
      key_rows_[i] = tile.locate<T>(tile.args->key_cache, block.begin + i);
      value_rows_[i] = tile.locate<T>(tile.args->value_cache, block.begin + i);
    }
    // They advance with each panel's strips of keys and of channels, and must cover the block in those.
    const int panels = ceil_div(tile.rows, kPanelRows);
    keys_ahead_ =
        RowPrefetcher(key_rows_, block.size(), elements<T>(qk_dim_) * sizeof(T), ceil_div(kStrip, panels));
    values_ahead_ = RowPrefetcher(value_rows_, block.size(), elements<T>(v_dim_) * sizeof(T),
                                  ceil_div(kBlock * kStrip, panels * v_dim_));
  }

  template <class T>
  void widen_block(Range block) {
    const int qk_dim = qk_dim_, v_dim = v_dim_, count = block.size();
    for (int i = 0; i < count; ++i) widen_cache_row(static_cast<const T*>(key_rows_[i]), qk_dim, keys_[i]);
    for (int i = 0; i < count; ++i) widen_cache_row(static_cast<const T*>(value_rows_[i]), v_dim, values_[i]);
    for (int i = count; i % kStrip; ++i) std::fill_n(keys_[i], qk_dim, 0.f);
    if (!std::is_same_v<T, Fp8> || !by_token(tile_->args->shape.format)) return;
    tile_->load_token_scales(tile_->args->key_cache, block, key_scales_);
    tile_->load_token_scales(tile_->args->value_cache, block, value_scales_);
  }

  template <int kVecs>
  void step(Panel& panel, Range block) {
    const Range keys = intersect(block, panel.keys_of_any);
    if (keys.size() <= 0) return;
    const Range slots = {keys.begin - block.begin, keys.end - block.begin};
    const Shape& shape = tile_->args->shape;
    const bool edge = intersect(keys, panel.keys_of_all).size() < keys.size();
    const bool by_bits = edge && tile_->needs_bits();
    if (by_bits && !find_seen(panel, block)) return;

    shape.invariant ? score_as_decode<kVecs>(panel, slots) : score<kVecs>(panel, slots);
    const auto change_scores = [&](Range of, auto change) {
      for (int i = of.begin; i < of.end; ++i) {
        FDA_UNROLL for (int v = 0; v < kVecs; ++v) scores_[i][v] = change(scores_[i][v], i, v);
      }
    };
    if (scoring_.adjusts()) {
      change_scores(slots, [&, scoring = scoring_](Vec score, int i, int v) {
        return scoring.adjust(score, panel.terms[v], Ints{} + (block.begin + i), splat(key_scales_[i]));
      });
    }
    if (by_bits) {
      change_scores(slots, [&](Vec score, int i, int v) {
        return mask_scores(score, seen_[i / 32][v], Bits{} + (1u << i % 32));
      });
    } else if (edge) {
      change_scores(slots, [&](Vec score, int i, int v) {
        return mask_scores(score, Ints{} + (block.begin + i), panel.begin[v], panel.end[v]);
      });
    }
    Range steps[kMaxSteps];
    int count = 0;
    for (Range run = keys; run.size() > 0; run = {run.end, keys.end}, ++count) {
      if (shape.invariant) run = first_block<kInvariantStep>(run);
      steps[count] = {run.begin - block.begin, run.end - block.begin};
      weigh<kVecs>(scores_, steps[count], panel.max, panel.sum, carries_[count]);
    }
    if (by_token(shape.format))
      change_scores(slots, [&](Vec weight, int i, int) { return weight * value_scales_[i]; });
    for (int i = 0; i < count; ++i)
      add_values<kVecs, kPitch>(&values_[0][0], scores_, steps[i], carries_[i], v_dim_, panel.out,
                                values_ahead_);
  }

  // Fills seen_. False if the panel sees nothing of the block.
  bool find_seen(const Panel& panel, Range block) {
    uint64_t bits[kPanelRows] = {};
    if (!tile_->seen_bits(panel.rows, block, bits)) return false;
    for (int row = 0; row < kPanelRows; ++row) {
      seen_[0][row / kLanes][row % kLanes] = uint32_t(bits[row]);
      seen_[1][row / kLanes][row % kLanes] = uint32_t(bits[row] >> 32);
    }
    return true;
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

  // The same with Decode's roundings: a sum for each of its lanes, which takes every kLanes-th channel, and
  // then those in pairs, as sum_of_each() adds them.
  template <int kVecs>
  __attribute__((noinline)) void score_as_decode(const Panel& panel, Range slots) {
    for (int i = slots.begin / kStrip * kStrip; i < slots.end; i += kStrip) {
      keys_ahead_.advance();
      for (int lane = 0; lane < kLanes; ++lane) {
        Vec sums[kStrip][kVecs] = {};
        multiply<kPitch, 1, kLanes>(&keys_[0][0] + i * kPitch + lane, panel.query + lane, qk_dim_ - lane,
                                    sums);
        int level = 0;
        for (; lane >> level & 1; ++level) {
          FDA_UNROLL for (int s = 0; s < kStrip; ++s) {
            FDA_UNROLL for (int v = 0; v < kVecs; ++v) sums[s][v] += unpaired_[level][s][v];
          }
        }
        Column* to = lane == kLanes - 1 ? scores_ + i : unpaired_[level];
        FDA_UNROLL for (int s = 0; s < kStrip; ++s) {
          FDA_UNROLL for (int v = 0; v < kVecs; ++v) to[s][v] = sums[s][v];
        }
      }
    }
  }

  alignas(64) float keys_[kBlock][kPitch], values_[kBlock][kPitch];
  Column scores_[kBlock], carries_[kMaxSteps];
  Column unpaired_[__builtin_ctz(kLanes)][kStrip];  // at each level, a sum of 2^level lanes
  Bits seen_[kBlock / 32][kPanelVecs];              // a bit for each key of the block
  float key_scales_[kBlock], value_scales_[kBlock];
  Panel panels_[kMaxPrefillRows / kPanelRows];
  const void *key_rows_[kBlock], *value_rows_[kBlock];  // of the block to widen next
  RowPrefetcher keys_ahead_, values_ahead_;
  const Tile* tile_;
  Scoring scoring_;
  int qk_dim_, v_dim_;
};

}  // namespace fda::cpu
