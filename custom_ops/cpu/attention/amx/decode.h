// Attention on AMX for a tile of up to 16 rows, where reading the cache is the cost. Tile registers are
// loaded straight from the pages, a group of 16 keys by 32 channels at a time.
//
// Scores: K is the left-hand side, so they come out with lanes over rows, and are transposed.
// Values: a right-hand side pairs two depths in a lane, where V pairs two channels. So a row of weights
//         becomes two, (w, 0) and (0, w), which sum the even channels and the odd ones.
#pragma once

#include "cpu/attention/amx/lookahead.h"
#include "cpu/attention/amx/softmax.h"

namespace fda::cpu::amx {

// Calls f(i) for i from 0 to 3, as constants that can name registers.
template <class F>
FDA_HOT void each_of_four(F f) {
  f(std::integral_constant<int, 0>{}), f(std::integral_constant<int, 1>{});
  f(std::integral_constant<int, 2>{}), f(std::integral_constant<int, 3>{});
}

class Decode {
 public:
  static constexpr int kMaxRows = kTileRows;

  explicit Decode(const Tile& tile)
      : tile_(tile), qk_dim_(tile.args->shape.qk_dim), v_dim_(tile.args->shape.v_dim) {}

  // Attends to `keys`, then calls emit(row, state, weighted sum of V) for each row.
  template <class Emit>
  void run(Range keys, Emit emit) {
    start(keys);
    attend();
    const Ints zip = (kLaneIds >> 1) + (kLaneIds & 1) * kLanes;
    for (int row = 0; row < tile_.rows; ++row) {
      float out[kMaxDim];
      for (int c = 0; c < v_dim_; c += kSpan) {
        const Vec even = load(out_[2 * row] + c / 2), odd = load(out_[2 * row + 1] + c / 2);
        float* to = out + span_start(c, v_dim_);
        store(to, __builtin_shuffle(even, odd, zip));
        store(to + kLanes, __builtin_shuffle(even, odd, zip + 8));
      }
      emit(row, softmax_[row].state(), out);
    }
  }

 private:
  static constexpr int kBandRows = kTileRows / 2;  // whose weights fill a register

  // Where the span of channel `c` is read from. The last one overlaps the one before, to end with the row.
  static int span_start(int c, int dim) { return std::max(std::min(c, dim - kSpan), 0); }

  void start(Range keys) {
    keys_ = keys;
    origin_ = keys.begin / kTileRows * kTileRows;
    bands_ = ceil_div(tile_.rows, kBandRows);
    const int products = kGroups * (ceil_div(qk_dim_, kSpan) + bands_ * ceil_div(v_dim_, kSpan));
    ahead_.start(tile_, {origin_, keys.end}, products + kGroups + tile_.rows);

    const BFloat16* queries[kTileRows];
    for (int row = 0; row < kTileRows; ++row)
      queries[row] = row < tile_.rows ? query_of(tile_, row) : kZeroRow;
    for (int c = 0; c < qk_dim_; c += kSpan) {
      const int from = span_start(c, qk_dim_);
      pack_columns(queries, from, qk_dim_, queries_[c / kSpan]);
      std::fill_n(queries_[c / kSpan], (c - from) / 2, Bits{});  // so that the overlap counts once
    }
    for (int row = 0; row < tile_.rows; ++row) softmax_[row].start(tile_, row, keys);
    for (int row = 0; row < bands_ * kTileRows; ++row)
      std::fill_n(out_[row], align_up(v_dim_, kSpan) / 2, 0.f);
    for (auto& group : weights_) std::fill(group + 2 * tile_.rows, group + bands_ * kTileRows, Bits{});
  }

  void attend() {
    const TileShapes shapes(kTileRows);
    for (int first = origin_; first < keys_.end; first += kDecodeBlock) {
      Group groups[kGroups];
      locate(tile_.args->key_cache, qk_dim_, first, groups);
      score(groups);
      weigh(first);
      locate(tile_.args->value_cache, v_dim_, first, groups);
      for (int band = 0; band < bands_; ++band) add_values(groups, band);
    }
  }

  // A group that lacks some keys, or whose rows are shorter than a span, is copied and filled up with zeros.
  void locate(const Pages& cache, int dim, int first, Group* groups) {
    for (int g = 0; g < kGroups; ++g, first += kTileRows) {
      if (first >= keys_.end) {
        groups[g] = {kZeroRow, 0};
      } else if (first >= keys_.begin && first + kTileRows <= keys_.end && dim >= kSpan) {
        groups[g] = Group::at(tile_, cache, first);
      } else {
        for (int i = 0; i < kTileRows; ++i) {
          const BFloat16* row =
              keys_.contains(first + i) ? tile_.locate<BFloat16>(cache, first + i) : kZeroRow;
          for (int c = 0; c < dim; c += kSpan) copies_[g][i][c / kSpan] = load_span(row, c, dim);
        }
        groups[g] = {reinterpret_cast<const BFloat16*>(copies_[g]), sizeof copies_[g][0]};
      }
    }
  }

  void score(const Group* groups) {
    each_of_four([](auto g) { clear_tile<g>(); });
    for (int c = 0; c < qk_dim_; c += kSpan) {
      load_tile<7>(queries_[c / kSpan]);
      each_of_four([&](auto g) {
        ahead_.step();
        stream_tile<4 + g % 3>(groups[g].rows + span_start(c, qk_dim_), groups[g].stride);
        multiply_tiles<g, 4 + g % 3, 7>();
      });
    }
    each_of_four([&](auto g) { store_tile<g>(scores_[g]); });
  }

  void weigh(int first) {
    for (Square& square : scores_) {
      ahead_.step();
      transpose([&](int key) { return square[key]; }, square);
    }
    for (int row = 0; row < tile_.rows; ++row) {
      ahead_.step();
      Vec scores[kGroups];
      FDA_UNROLL for (int g = 0; g < kGroups; ++g) scores[g] = Vec(scores_[g][row]);
      softmax_[row].weigh(scores, first, [&](Vec carry) {
        for (int parity = 0; parity < 2; ++parity) scale_row(out_[2 * row + parity], v_dim_ / 2, carry);
      });
      FDA_UNROLL for (int g = 0; g < kGroups; ++g) {
        const Bits rounded = (Bits(scores[g]) + 0x8000) >> 16;
        weights_[g][2 * row] = rounded;
        weights_[g][2 * row + 1] = rounded << 16;
      }
    }
  }

  void add_values(const Group* groups, int band) {
    constexpr int kStride = sizeof out_[0];
    for (int c = 0; c < v_dim_; c += 4 * kSpan) {
      const auto each_span = [&](auto f) {
        each_of_four([&](auto i) {
          if (c + i * kSpan < v_dim_) f(i, c + i * kSpan);
        });
      };
      float* out = out_[band * kTileRows];
      each_span([&](auto i, int channel) { load_tile<i>(out + channel / 2, kStride); });
      for (int g = 0; g < kGroups; ++g) {
        load_tile<4>(weights_[g] + band * kTileRows);
        each_span([&](auto i, int channel) {
          ahead_.step();
          stream_tile<5 + i % 3>(groups[g].rows + span_start(channel, v_dim_), groups[g].stride);
          multiply_tiles<i, 4, 5 + i % 3>();
        });
      }
      each_span([&](auto i, int channel) { store_tile<i>(out + channel / 2, kStride); });
    }
  }

  const Tile& tile_;
  const int qk_dim_, v_dim_;
  Range keys_;
  int origin_;  // the first key of the first group
  int bands_;
  Lookahead ahead_;

  Square queries_[kMaxDim / kSpan], scores_[kGroups];
  Bits weights_[kGroups][2 * kMaxRows];
  alignas(64) float out_[2 * kMaxRows][kMaxDim / 2 + kLanes];
  RowSoftmax softmax_[kMaxRows];
  Bits copies_[kGroups][kTileRows][kMaxDim / kSpan];
};

}  // namespace fda::cpu::amx
