// The two consumer warpgroups. They write memory only after loads that waited for the earlier kernel.
#pragma once

#include "cuda/attention/sm90/shared.cuh"

namespace fda {

// Exponentials that fit the time between the ends of Q K and P V. A cap or a bias takes most of it.
constexpr int kEarlyScores = kOnlyCaps || kOnlyBiases             ? 8
                             : kVComputed * kTileKeys <= 96 * 128 ? 16
                             : kQuantised                         ? 24
                                                                  : 22;
constexpr bool kTriesWeights = kTuned && !kByToken;  // see trying_step()

class Consumer {
 public:
  FDA_DEVICE Consumer(const Params& p, Shared& shared, int warp, bool exact_cap)
      : p_(p), shared_(shared), warp_(warp), exact_cap_(exact_cap) {}

  FDA_DEVICE void run() {
    if (warpgroup() == 1) pass_turn();
    for (bool after_narrow = false;;) {
      shared_.item_ring.wait_full(item_at_);
      const int rows = uniform(item().rows);
      if (rows == 0) break;
      const bool wide = kInvariant || !uniform(runs_narrow(item()));
      if (!kTuned && wide && after_narrow) sync_consumers();  // the staging buffers lie over the sums
      after_narrow = !wide;
      if (wide)
        rows > 64 * warpgroup() ? run_wide() : skip_wide();
      else if (kNarrowRows == 8 || rows <= 8)
        run_narrow<1>();
      else
        run_narrow<2>();
    }
    if (kShares && shared_.joins)
      join_parts<kConsumerWarps>(p_, shared_.joins, shared_.tickets.drawn(), thread_id() / 32 - 4,
                                 sync_consumers);
  }

 private:
  struct WideRegisters {
    uint32_t q[kQInRegisters ? kQkComputed / 4 : 1], weights[kTileKeys / 4];
    float out[kVDim / 2];
    bool accumulate;  // false until the item's first P V has replaced `out`
    ScoreFactors factors;
    OnlineSoftmax softmax;
  };

  FDA_DEVICE int warpgroup() const { return warp_ / 4; }
  FDA_DEVICE const Item& item() const { return shared_.items[item_at_.stage]; }
  FDA_DEVICE uint32_t staging() const { return shared_address(shared_.staging[warp_]); }
  FDA_DEVICE static void sync_consumers() { barrier_sync(kConsumersBarrier, kConsumerThreads); }

  // Ping-pong: the warpgroups take turns to issue products, so one's softmax runs under the other's wgmma.
  FDA_DEVICE void take_turn() const { barrier_sync(kPingPongBarriers + warpgroup(), kConsumerThreads); }
  FDA_DEVICE void pass_turn() const { barrier_arrive(kPingPongBarriers + 1 - warpgroup(), kConsumerThreads); }

  template <int kBlocks>
  FDA_DEVICE void run_narrow() {
    // Addresses that derive from warp_ keep their registers through wide items too.
    const int own_warp = kTuned ? uniform(thread_id() / 32) - 4 : warp_;
    NarrowWarp<kBlocks, kTileKeys, kConsumerWarps> warp = {};  // as in run_wide()
    for (bool first = true;; first = false) {
      const Item& it = item();
      const Range keys = uniform(it.keys), tiles = tiles_of(keys, kTileKeysLog2);
      const Range unmasked = uniform(it.unmasked);
      const int early = align_up_to_box(p_, keys.end) - keys.end,
                last_box = kMovesLastBox ? keys.end & -(1 << box_keys_log2(p_)) : INT_MAX;
      warp.start_run(p_, it);
      if (first) {
        shared_.q_ring.wait_full(q_at_);
        warp.template start<kTileRows>(p_, it, shared_address(shared_.q), own_warp);
        shared_.q_ring.release(q_at_);
      }
#pragma unroll 1
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const int slot = tile * kTileKeys + warp.first_key();
        const int first_key = slot < last_box ? slot : slot - early;
        shared_.k_ring.wait_full(k_at_);
        warp.score(shared_address(shared_.k[k_at_.stage]));
        const auto& scales = shared_.scales_at(k_at_);
        shared_.k_ring.release(k_at_);
        warp.weigh(p_, it, unmasked, scales, first_key, slot < last_box ? 0 : last_box);
        shared_.v_ring.wait_full(v_at_);
        warp.accumulate(shared_address(shared_.v[v_at_.stage]), keys, first_key);
        shared_.v_ring.release(v_at_);
      }
      if (shared_.next_run(item_at_)) continue;
      warp.finish(p_, it, own_warp, shared_.sums, sync_consumers);
      shared_.item_ring.release(item_at_);
      if constexpr (kTuned) {  // in place of run()'s after_narrow
        shared_.item_ring.wait_full(item_at_);
        if (uniform(item().kind) == kWide) sync_consumers();
      }
      return;
    }
  }

  // Keeps in step with the other warpgroup through a wide item that has no rows for this one.
  FDA_DEVICE void skip_wide() {
    shared_.q_ring.wait_full(q_at_);
    shared_.q_ring.release(q_at_);
    do {
#pragma unroll 1
      for (int tiles = uniform(tiles_of(item().keys, kTileKeysLog2).size()); tiles > 0; --tiles) {
        take_turn();
        pass_turn();
        shared_.k_ring.wait_full(k_at_);
        shared_.k_ring.release(k_at_);
        shared_.v_ring.wait_full(v_at_);
        shared_.v_ring.release(v_at_);
      }
    } while (shared_.next_run(item_at_));
    shared_.item_ring.release(item_at_);
  }

  FDA_DEVICE TileLoop loop_at(Cursor<kItemStages> at) const {
    const TileLoop w = shared_.loops[at.stage][warpgroup()];
    return {uniform(w.key),       uniform(w.end),      uniform(w.full_end),
            uniform(w.inner_end), uniform(w.unmasked), uniform(w.clean)};
  }

  // Fetches an item's Q and waits for its first K.
  FDA_DEVICE void take_queries(const Item& item, WideRegisters& r) {
    constexpr bool kConvertsInRegisters = kQuantised && kQInRegisters;
    shared_.q_ring.wait_full(q_at_);
    if constexpr (kQuantised && !kConvertsInRegisters) {
      r.factors = convert_queries<kTileRows>(p_, item, shared_.q, warp_ * kWarpRows);
      fence_async();
      barrier_sync(kWarpgroupBarriers + warpgroup(), 128);
    }
    if constexpr (kQInRegisters) {
      const uint32_t offset = tile_offset<kTileRows>(warp_ * kWarpRows + lane_id() % 16, lane_id() / 16);
#pragma unroll
      for (int i = 0; i < kQkComputed / 16; ++i) {
        load_matrices(r.q + 4 * i, shared_address(shared_.q) + tile_advance<kTileRows>(offset, 2 * i));
      }
      shared_.q_ring.release(q_at_);
    }
#pragma unroll
    for (int row = 0; row < 2 * kConvertsInRegisters; ++row) {
      const float2 both = convert_query(p_, item, [&](int i) -> uint32_t& { return r.q[2 * i + row]; });
      r.factors.of[row] = both.x, r.factors.offsets[row] = both.y;
    }
#pragma unroll
    for (int row = 0; row < 2 * kOnlyBiases; ++row)
      r.factors.slopes[row] = slope_of(p_, item, warp_ * kWarpRows + lane_id() / 4 + 8 * row);
    shared_.k_ring.wait_full(k_at_);
  }

  template <int kScores>
  FDA_DEVICE void issue_scores(const WideRegisters& r, float (&scores)[kScores]) const {
    const Operand<kTileKeys> k(shared_address(shared_.k[k_at_.stage]));
    const Operand<kTileRows> q(shared_address(shared_.q) + warpgroup() * 64 * 128);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kQkComputed / 16; ++i) {
      if constexpr (kQInRegisters)
        wgmma<Half, 2 * kScores, false>(scores, r.q + 4 * i, k.at(0, 16 * i), i > 0);
      else
        wgmma<Half, 2 * kScores>(scores, q.at(0, 16 * i), k.at(0, 16 * i), i > 0);
    }
    wgmma_commit();
  }

  template <int kKeys>
  FDA_DEVICE void issue_values(WideRegisters& r) {
    const Operand<kTileKeys> v(shared_address(shared_.v[v_at_.stage]));
    shared_.v_ring.wait_full(v_at_);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      const bool accumulate = r.accumulate || i > 0;
#pragma unroll
      for (int column = 0; column + 128 <= kVComputed; column += 128) {
        wgmma<Half, 128, true>(r.out + column / 2, r.weights + 4 * i, v.at(16 * i, column), accumulate);
      }
      if constexpr (constexpr int kRest = kVComputed % 128, kFirst = kVComputed - kRest; kRest > 0)
        wgmma<Half, kRest, true>(r.out + kFirst / 2, r.weights + 4 * i, v.at(16 * i, kFirst), accumulate);
    }
    wgmma_commit();
  }

  template <int kPending>
  FDA_DEVICE void retire_values(WideRegisters& r) {
    wgmma_wait<kPending>();
    pin(r.out);
    shared_.v_ring.release(v_at_);
  }

  // A box brings whatever its page holds before a window and past the sequence's end, and 0 * NaN is NaN.
  // So each warpgroup zeroes those rows of the pending V tile; the two write the same zeros.
  FDA_DEVICE void clean_values(const TileLoop& loop) {
    const int key = loop.key - kTileKeys, lane = lane_id();
    shared_.v_ring.wait_full(v_at_);
#pragma unroll 1
    for (int row = warp_ % 4 * 4 + lane / 8; row < kTileKeys; row += 16) {
      if (loop.clean.contains(key + row)) continue;
#pragma unroll
      for (int chunk = 0; chunk < kVDim / 8; chunk += 8) {
        store_shared(shared_address(shared_.v[v_at_.stage]) + tile_offset<kTileKeys>(row, chunk + lane % 8),
                     {});
      }
    }
    fence_async();
    barrier_sync(kWarpgroupBarriers + warpgroup(), 128);
  }

  // Lets go of what a retired Q K has read, adjusts and masks its scores and moves on a tile.
  // Returns what weigh() needs of the tile's scales.
  template <bool kInner, int kScores>
  FDA_DEVICE const float* take_scores(TileLoop& loop, WideRegisters& r, float (&scores)[kScores]) {
    const auto& scales = shared_.scales_at(k_at_);
    pin(scores);
    shared_.k_ring.release(k_at_);
    adjust_scores(p_, item(), r.factors.or_plain(p_), scales, warp_ * kWarpRows, loop.key, scores);
    if constexpr (kOnlyCaps) cap_scores(p_, exact_cap_, scores);
    if constexpr (kOnlyBiases)
      bias_scores<kInner>(p_, item(), r.factors, warp_ * kWarpRows, loop.key, scores);
    if constexpr (!kInner) {
      if (!kQInRegisters && loop.key + kTileKeys >= loop.end && !continues(item()))
        shared_.q_ring.release(q_at_);
      mask_scores(p_, item(), loop.unmasked, warp_ * kWarpRows, loop.key, scores);
    }
    loop.key += kTileKeys;
    return scales.v_inverse;
  }

  // An item's first tile, during this warpgroup's turn. `meanwhile` runs while the tensor cores score it.
  template <class Meanwhile>
  FDA_DEVICE void first_step(const Item& item, TileLoop& loop, WideRegisters& r, Meanwhile meanwhile) {
    float scores[kTileKeys / 2] = {};
    if (!kQInRegisters) take_queries(item, r);
    issue_scores(r, scores);
    pass_turn();
    meanwhile();
    wgmma_wait<0>();
    const float* v_inverse = take_scores<false>(loop, r, scores);
    r.softmax.start(scores, r.factors.or_plain(p_));
    r.softmax.weigh<0, kTileKeys / 2>(scores, r.factors.or_plain(p_), v_inverse);
    pack_weights(scores, r.weights);
    pin(r.weights);
    r.accumulate = false;
    if (loop.key - kTileKeys < loop.clean.begin) clean_values(loop);
  }

  // Scores the first kKeys keys of the next tile and weighs them, while the tensor cores multiply the pending
  // weights by V. A kInner tile needs no mask, its K has been waited for, and it waits for the next one's.
  template <int kKeys, bool kInner = false>
  FDA_DEVICE void step(TileLoop& loop, WideRegisters& r) {
    constexpr int kScores = kKeys / 2, kEarly = std::min(kScores, kEarlyScores);
    float scores[kScores] = {};
    if (!kInner) shared_.k_ring.wait_full(k_at_);
    take_turn();
    issue_scores(r, scores);
    issue_values<kTileKeys>(r);
    pass_turn();
    wgmma_wait<1>();
    const float* v_inverse = take_scores<kInner>(loop, r, scores);
    const bool moved = r.softmax.follow(scores, r.factors.or_plain(p_));
    // P V still reads the registers that the weights go to. These exponentials fill the time until it
    // retires, and the others hide the packing. The wait on a barrier ends the basic block, without which
    // ptxas would hoist the wait for wgmma above the exponentials.
    r.softmax.weigh<0, kEarly>(scores, r.factors.or_plain(p_), v_inverse);
    pin(scores);
    kInner ? shared_.k_ring.wait_full(k_at_) : shared_.v_ring.wait_full(v_at_);
    retire_values<0>(r);
    pin(scores);
    r.softmax.weigh<kEarly, kScores>(scores, r.factors.or_plain(p_), v_inverse);
    pack_weights(scores, r.weights);
    pin(r.weights);
    if (moved) r.softmax.rescale(r.out);
    pin(r.out);
    r.accumulate = true;
  }

  // An inner step that speculates on the old maxima, and so leaves issue slots to the wideners. It waits for
  // K as late as it can, since they can start on a tile only two tiles ahead.
  FDA_DEVICE void trying_step(TileLoop& loop, WideRegisters& r) {
    constexpr int kScores = kTileKeys / 2;
    float scores[kScores] = {}, sums[2];
    uint32_t early[kEarlyScores / 2];
    shared_.k_ring.wait_full(k_at_);
    take_turn();
    issue_scores(r, scores);
    issue_values<kTileKeys>(r);
    pass_turn();
    wgmma_wait<1>();
    take_scores<true>(loop, r, scores);
    r.softmax.try_weights<0, kEarlyScores>(scores, r.factors, sums, early);
    pin(early), pin(sums);
    shared_.v_ring.wait_full(v_at_);
    retire_values<0>(r);
    pin(scores), pin(early);
    // This adds 0. A plain copy would be merged into registers that P V was reading, and serialise wgmma.
#pragma unroll
    for (int i = 0; i < kEarlyScores / 2; ++i) r.weights[i] = early[i] + (loop.key & 1);
    r.softmax.try_weights<kEarlyScores, kScores>(scores, r.factors, sums, r.weights + kEarlyScores / 2);
    pin(r.weights);
    r.softmax.accept(scores, r.factors, sums, r.weights, r.out);
    pin(r.weights), pin(r.out);
    r.accumulate = true;
  }

  // Runs wide items back to back. An item's last P V hides the fetching of the next one's Q, and that one's
  // first Q K hides some of the output's stores.
  FDA_DEVICE void run_wide() {
    WideRegisters r = {};  // left undefined, the accumulators would stay allocated during narrow items too
    TileLoop loop = loop_at(item_at_);
    if (kQInRegisters) take_queries(item(), r);
    take_turn();
    first_step(item(), loop, r, [] {});
    while (true) {
#pragma unroll 1
      while (loop.key < loop.full_end) {
        if (loop.key < loop.inner_end && loop.key >= loop.unmasked.begin) {
          if (!kTriesWeights) shared_.k_ring.wait_full(k_at_);
#pragma unroll 1
          do {
            if constexpr (kTriesWeights)
              trying_step(loop, r);
            else
              step<kTileKeys, true>(loop, r);
          } while (loop.key < loop.inner_end);
        } else {
          step<kTileKeys>(loop, r);
          if (kSparse && loop.key - kTileKeys < loop.clean.begin) clean_values(loop);
        }
      }
      if (shared_.next_run(item_at_)) {
        loop = loop_at(item_at_);
        continue;
      }
      if (kShortKeys < kTileKeys && loop.key < loop.end) step<kShortKeys>(loop, r);
      if (loop.key > loop.clean.end) clean_values(loop);
      const bool ends_short = kShortKeys < kTileKeys && loop.full_end < loop.end;

      Cursor<kItemStages> next_at = item_at_;
      next_at.advance();
      shared_.item_ring.wait_full(next_at);
      const bool drains = uniform(item().num_splits > 1 || gives_parts(item()));
      loop = loop_at(next_at);
      if (drains || loop.end == 0) {
        issue_last_values(r, ends_short);
        retire_values<0>(r);
        break;
      }
      if (kQInRegisters) take_queries(shared_.items[next_at.stage], r);
      take_turn();
      issue_last_values(r, ends_short);
      first_step(shared_.items[next_at.stage], loop, r, [&] {
        sum_over_columns(r.softmax.rows);
        retire_values<1>(r);
        finish_unsplit<kTileRows, kStagedColumns>(p_, item(), warp_ * kWarpRows, r.out, r.softmax.rows,
                                                  staging());
        shared_.item_ring.release(item_at_);
      });
    }
    finish_wide<kTileRows, kStagedColumns, kVDim <= 128 ? 2 : 1>(p_, item(), warp_ * kWarpRows, r.out,
                                                                 r.softmax.rows, staging());
    shared_.item_ring.release(item_at_);
  }

  FDA_DEVICE void issue_last_values(WideRegisters& r, bool ends_short) {
    ends_short ? issue_values<kShortKeys>(r) : issue_values<kTileKeys>(r);
  }

  const Params& p_;
  Shared& shared_;
  const int warp_;
  const bool exact_cap_;
  Cursor<kItemStages> item_at_;
  Cursor<1> q_at_;
  Cursor<kKStages> k_at_;
  Cursor<kVStages> v_at_;
};

}  // namespace fda
