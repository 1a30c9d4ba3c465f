// Attention on AMX for a tile of many rows.
// Block:  kBlock keys, packed once for all the tile's rows. Keys past the task's end are packed as zeros.
// Panel:  up to 32 rows. Lanes run over keys, so Q, the weights and the output need no transposition.
// Stage:  the tile unit adds panel p - 1's values and then scores panel p + 1, in one buffer. In the other,
//         the vector units turn panel p's scores into weights, a row after each step.
#pragma once

#include "cpu/attention/amx/pack.h"
#include "cpu/attention/amx/softmax.h"
#include "cpu/common/prefetch.h"

namespace fda::cpu::amx {

// Too large for a stack. It keeps nothing from one run to the next.
class Prefill {
 public:
  static constexpr int kPanelRows = 2 * kTileRows, kMaxRows = 16 * kPanelRows;

  void start(const Tile& tile) { tile_ = &tile; }

  // Attends to `keys`, then calls emit(row, state, weighted sum of V) for each row.
  template <class Emit>
  void run(Range keys, Emit emit) {
    load_queries(keys);
    attend(keys);
    for (int row = 0; row < rows_; ++row) {
      prefetch_row(tile_->args->out, row + kRowsAhead, v_dim_);
      unpack_channels(out_[row], v_dim_);
      emit(row, softmax_[row].state(), out_[row]);
    }
  }

 private:
  static constexpr int kBlock = 128;    // beats 64 and 256 on Emerald Rapids, at 1 x 2k
  static constexpr int kRowsAhead = 8;  // by which q and out are prefetched
  using Line = float[kBlock + kLanes];  // a row's scores, until its weights replace the first half
  using Operand = Square[2];            // a right-hand side of 32 columns

  FDA_HOT void prefetch_row(const Rows& rows, int row, int dim) const {
    if (row < rows_)
      prefetch(uintptr_t(rows.at<BFloat16>(tile_->token(row), tile_->head(row))), dim * sizeof(BFloat16));
  }

  void load_queries(Range keys) {
    qk_dim_ = tile_->args->shape.qk_dim;
    v_dim_ = tile_->args->shape.v_dim;
    rows_ = tile_->rows;
    panels_ = ceil_div(rows_, kPanelRows);
    height_ = ceil_div(rows_, 2 * panels_);
    rows_per_step_ = ceil_div(kPanelRows * kSpan * kSpan / kBlock, qk_dim_ + v_dim_);
    // Spare rows of the last panel repeat the last query, and their results are never read.
    for (int row = 0; row < panels_ * 2 * height_; ++row) {
      prefetch_row(tile_->args->q, row + kRowsAhead, qk_dim_);
      const BFloat16* query = query_of(*tile_, std::min(row, rows_ - 1));
      for (int c = 0; c < qk_dim_; c += kSpan) queries_[row][c / kSpan] = load_span(query, c, qk_dim_);
      std::fill_n(out_[row], align_up(v_dim_, kSpan), 0.f);
      if (row < rows_) softmax_[row].start(*tile_, row, keys);
    }
  }

  void attend(Range keys) {
    const TileShapes shapes(height_);
    locate(keys);
    for (first_key_ = keys.begin; first_key_ < keys.end; first_key_ += kBlock) {
      pack(std::min(kBlock, keys.end - first_key_));
      locate({first_key_ + kBlock, keys.end});
      for (int panel = -1; panel <= panels_; ++panel) {
        unweighed_ = spans(panel).size() > 0 ? rows_of(panel) : Range{};
        weighing_ = scores_[panel & 1];
        add_values(panel - 1);
        score(panel + 1);
        while (unweighed_.size() > 0) weigh_next();
      }
    }
  }

  // Finds the first block of `keys`.
  void locate(Range keys) {
    for (int i = 0; i < kBlock; ++i) {
      key_rows_[i] =
          i < keys.size() ? tile_->locate<BFloat16>(tile_->args->key_cache, keys.begin + i) : kZeroRow;
      value_rows_[i] =
          i < keys.size() ? tile_->locate<BFloat16>(tile_->args->value_cache, keys.begin + i) : kZeroRow;
    }
    unfetched_ = {0, std::min(kBlock, keys.size())};
  }

  void pack(int count) {
    const int qk_dim = qk_dim_, v_dim = v_dim_;
    for (int span = 0; span * kSpan < count; ++span) {
      for (int half = 0; half < 2; ++half) {
        for (int c = 0; c < qk_dim; c += kSpan)
          pack_columns(key_rows_ + span * kSpan + half * kTileRows, c, qk_dim, keys_[span][c / kSpan][half]);
      }
      for (int pair = 0; pair < kTileRows; ++pair)
        pack_pair(value_rows_ + span * kSpan, pair, v_dim, values_[span]);
    }
  }

  Range rows_of(int panel) const { return {panel * 2 * height_, std::min((panel + 1) * 2 * height_, rows_)}; }

  // The block's spans of kSpan keys that some row of the panel sees. None for a panel that does not exist.
  Range spans(int panel) const {
    if (panel < 0 || panel >= panels_) return {};
    const Range rows = rows_of(panel);
    const int begin = std::max(softmax_[rows.begin].visible().begin - first_key_, 0);
    const int end = std::min(softmax_[rows.end - 1].visible().end - first_key_, kBlock);
    return begin < end ? Range{begin / kSpan, ceil_div(end, kSpan)} : Range{};
  }

  void score(int panel) {
    const Range seen = spans(panel);
    const int height = height_, row = panel * 2 * height;
    for (int span = seen.begin; span < seen.end; ++span) {
      clear_tile<0>(), clear_tile<1>(), clear_tile<2>(), clear_tile<3>();
      for (int i = 0; i * kSpan < qk_dim_; ++i)
        step(&queries_[row][i], &queries_[row + height][i], sizeof queries_[0], keys_[span][i]);
      Line* lines = scores_[panel & 1];
      store_sums(lines[0] + span * kSpan, lines[height] + span * kSpan, sizeof(Line));
    }
  }

  void add_values(int panel) {
    const Range seen = spans(panel);
    if (seen.size() == 0) return;
    const int height = height_, row = panel * 2 * height;
    const Line* lines = scores_[panel & 1];
    for (int c = 0; c < v_dim_; c += kSpan) {
      float *upper = out_[row] + c, *lower = out_[row + height] + c;
      stream_tile<0>(upper, sizeof out_[0]), stream_tile<1>(upper + kLanes, sizeof out_[0]);
      stream_tile<2>(lower, sizeof out_[0]), stream_tile<3>(lower + kLanes, sizeof out_[0]);
      for (int span = seen.begin; span < seen.end; ++span)
        step(lines[0] + span * kLanes, lines[height] + span * kLanes, sizeof(Line), values_[span][c / kSpan]);
      store_sums(upper, lower, sizeof out_[0]);
    }
  }

  // Adds a product to the 2 x 2 sums in registers 0 to 3, and gives the other units their share of work.
  FDA_HOT void step(const void* upper, const void* lower, int64_t stride, const Operand& right) {
    load_tile<4>(upper, stride);
    stream_tile<6>(right[0]);
    multiply_tiles<0, 4, 6>();
    stream_tile<7>(right[1]);
    multiply_tiles<1, 4, 7>();
    load_tile<5>(lower, stride);
    multiply_tiles<2, 5, 6>();
    multiply_tiles<3, 5, 7>();
    if (unfetched_.size() > 0) {
      const int key = unfetched_.begin++;
      for (int c = 0; c < qk_dim_; c += kSpan) prefetch_to_l2(key_rows_[key] + c);
      for (int c = 0; c < v_dim_; c += kSpan) prefetch_to_l2(value_rows_[key] + c);
    }
    for (int i = 0; i < rows_per_step_ && unweighed_.size() > 0; ++i) weigh_next();
  }

  static FDA_HOT void store_sums(float* upper, float* lower, int64_t stride) {
    store_tile<0>(upper, stride), store_tile<1>(upper + kLanes, stride);
    store_tile<2>(lower, stride), store_tile<3>(lower + kLanes, stride);
  }

  __attribute__((noinline)) void weigh_next() {
    constexpr int kVecs = kBlock / kLanes;
    const int row = unweighed_.begin++;
    float* line = *weighing_++;
    Vec scores[kVecs];
    FDA_UNROLL for (int i = 0; i < kVecs; ++i) scores[i] = load(line + i * kLanes);
    softmax_[row].weigh(scores, first_key_,
                        [&](Vec carry) { scale_row(out_[row], align_up(v_dim_, kSpan), carry); });
    FDA_UNROLL for (int i = 0; i < kVecs / 2; ++i) {
      store(line + i * kLanes, Vec(_mm512_cvtne2ps_pbh(scores[2 * i + 1], scores[2 * i])));
    }
  }

  // Rows are an odd number of cache lines long, so a tile's rows spread over all the cache's sets.
  Bits queries_[kMaxRows][kMaxDim / kSpan + 1];
  alignas(64) float out_[kMaxRows][kMaxDim + kLanes];
  alignas(64) Line scores_[2][kPanelRows];
  Operand keys_[kBlock / kSpan][kMaxDim / kSpan], values_[kBlock / kSpan][kMaxDim / kSpan];
  RowSoftmax softmax_[kMaxRows];
  const BFloat16 *key_rows_[kBlock], *value_rows_[kBlock];  // of the block to pack next

  const Tile* tile_;
  Range unfetched_;  // of that block's keys
  Range unweighed_;  // the rows that this stage has yet to weigh
  Line* weighing_;   // the scores of the first of them
  int qk_dim_, v_dim_, rows_, panels_, first_key_, rows_per_step_;
  int height_;  // of a register, which is half a panel
};

}  // namespace fda::cpu::amx
