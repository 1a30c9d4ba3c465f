// The two consumer warpgroups. They write memory only after loads that waited for the earlier kernel.
#pragma once

#include "sm90/shared.cuh"

namespace fda {

#ifndef FDA_SPLIT
#define FDA_SPLIT 1
#endif
#ifndef FDA_HALF
#define FDA_HALF 1
#endif
constexpr int kShortKeys = FDA_HALF ? 64 : kTileKeys;  // a last tile with no more keys than this is computed at this width
#ifndef FDA_TURNS
#define FDA_TURNS 1
#endif

class Consumer {
 public:
  FDA_DEVICE Consumer(const Params& p, Shared& shared, int warp) : p_(p), shared_(shared), warp_(warp) {}

  FDA_DEVICE void run() {
    if (warpgroup() == 1) pass_turn();
    while (true) {
      shared_.item_ring.wait_full(item_at_);
      const int rows = uniform(item().rows);
      if (rows == 0) return;
      if (uniform(item().kind) == kWide) run_wide();
      else if (kNarrowRows == 8 || rows <= 8) run_narrow<1>();
      else run_narrow<2>();
    }
  }

 private:
  struct WideRegisters {
    uint32_t q[kQInRegisters ? kQkDim / 4 : 1], weights[kTileKeys / 4];
    float out[kVDim / 2];
    bool accumulate;  // false until the item's first P V has replaced `out`
    WideSoftmax softmax;
  };

  // What the loop over an item's tiles needs of it.
  struct Walk {
    int key, end;  // the tile whose scores come next
    int full_end;  // of the tiles that this warpgroup computes at full width
    Range shared;
    Range clean;  // V rows outside it may hold NaN
  };

  FDA_DEVICE int warpgroup() const { return warp_ / 4; }
  FDA_DEVICE const Item& item() const { return shared_.items[item_at_.stage]; }
  FDA_DEVICE uint32_t staging() const { return shared_address(shared_.staging[warp_]); }
  FDA_DEVICE static void sync_consumers() { barrier_sync(kConsumersBarrier, kConsumerThreads); }

  // The warpgroups take turns to issue their products, so that one's softmax runs under the other's wgmma.
  FDA_DEVICE void take_turn() const {
    if (FDA_TURNS) barrier_sync(kTurnBarriers + warpgroup(), kConsumerThreads);
  }
  FDA_DEVICE void pass_turn() const {
    if (FDA_TURNS) barrier_arrive(kTurnBarriers + 1 - warpgroup(), kConsumerThreads);
  }

  template <int kBlocks>
  FDA_DEVICE void run_narrow() {
    const Item& it = item();
    const Range keys = {uniform(it.keys.begin), uniform(it.keys.end)}, tiles = tiles_of<kTileKeys>(keys);
    const Range seen_by_all = {uniform(it.shared.begin), uniform(it.shared.end)};
    NarrowWarp<kBlocks, kTileKeys, kConsumerWarps> warp;
    shared_.q_ring.wait_full(q_at_);
    warp.template start<kTileRows>(shared_address(shared_.q), warp_);
    shared_.q_ring.release(q_at_);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      shared_.k_ring.wait_full(k_at_);
      warp.score(shared_address(shared_.k[k_at_.stage]));
      shared_.k_ring.release(k_at_);
      warp.weigh(p_, it, seen_by_all, tile);
      shared_.v_ring.wait_full(v_at_);
      warp.accumulate(shared_address(shared_.v[v_at_.stage]), keys, tile);
      shared_.v_ring.release(v_at_);
    }
    warp.finish(p_, it, warp_, shared_.sums, sync_consumers);
    shared_.item_ring.release(item_at_);
  }

  FDA_DEVICE Walk start_wide(const Item& it, WideRegisters& r) {
    shared_.q_ring.wait_full(q_at_);
    if constexpr (kQInRegisters) {
      const uint32_t offset = tile_offset<kTileRows>(warp_ * kWarpRows + lane_id() % 16, lane_id() / 16);
#pragma unroll
      for (int i = 0; i < kQkDim / 16; ++i) {
        load_matrices(r.q + 4 * i, shared_address(shared_.q) + tile_advance<kTileRows>(offset, 2 * i));
      }
      shared_.q_ring.release(q_at_);
    }
    const int box_mask = (1 << box_keys_log2(p_.shape)) - 1;
    const bool past_end = ((it.keys.end + box_mask) & ~box_mask) > it.kv_len;
    const int last_tile = (it.keys.end - 1) & -kTileKeys, own_end = keys_of_row(p_, it, 64 * warpgroup() + 63).end;
    const int full_end = kShortKeys < kTileKeys && own_end <= last_tile + kShortKeys ? last_tile : it.keys.end;
    return {uniform(it.keys.begin & -kTileKeys), uniform(it.keys.end), uniform(full_end), {uniform(it.shared.begin), uniform(it.shared.end)},
            {uniform(it.keys.begin), uniform(past_end ? it.kv_len : INT_MAX)}};
  }

  template <int kScores>
  FDA_DEVICE void issue_scores(const WideRegisters& r, float (&scores)[kScores]) const {
    const Operand<kTileKeys> k(shared_address(shared_.k[k_at_.stage]));
    const Operand<kTileRows> q(shared_address(shared_.q) + warpgroup() * 64 * 128);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kQkDim / 16; ++i) {
      if constexpr (kQInRegisters) wgmma<Element, 2 * kScores, false>(scores, r.q + 4 * i, k.at(0, 16 * i), i > 0);
      else wgmma<Element, 2 * kScores>(scores, q.at(0, 16 * i), k.at(0, 16 * i), i > 0);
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
      for (int column = 0; column + 128 <= kVDim; column += 128) {
        wgmma<Element, 128, true>(r.out + column / 2, r.weights + 4 * i, v.at(16 * i, column), accumulate);
      }
      if constexpr (kVDim % 128) {
        wgmma<Element, 64, true>(r.out + kVDim / 2 - 32, r.weights + 4 * i, v.at(16 * i, kVDim - 64), accumulate);
      }
    }
    wgmma_commit();
  }

  FDA_DEVICE void retire_values(WideRegisters& r) {
    // This wait passes at once. It ends the basic block, or ptxas would wait for P V before the exponentials.
    if (FDA_SPLIT) shared_.v_ring.wait_full(v_at_);
    wgmma_wait<0>();
    pin(r.out);
    shared_.v_ring.release(v_at_);
  }

  // A box brings whatever its page holds before a window and past the sequence's end, and 0 * NaN is NaN.
  // So each warpgroup zeroes those rows of the pending V tile; the two write the same zeros.
  FDA_DEVICE void clean_values(const Walk& walk) {
    const int key = walk.key - kTileKeys;
    if (key >= walk.clean.begin && walk.key <= walk.clean.end) return;
    shared_.v_ring.wait_full(v_at_);
    const int lane = lane_id();
#pragma unroll 1
    for (int row = warp_ % 4 * 4 + lane / 8; row < kTileKeys; row += 16) {
      if (walk.clean.contains(key + row)) continue;
#pragma unroll
      for (int chunk = 0; chunk < kVDim / 8; chunk += 8) {
        store_shared(shared_address(shared_.v[v_at_.stage]) + tile_offset<kTileKeys>(row, chunk + lane % 8), {});
      }
    }
    fence_async();
    barrier_sync(kWarpgroupBarriers + warpgroup(), 128);
  }

  // Scores the first kKeys keys of the next tile and weighs them, while the tensor cores multiply the pending
  // tile's kPendingKeys weights by V. Returns true if the output must be rescaled for the new weights.
  template <int kKeys, int kPendingKeys>
  FDA_DEVICE bool step(const Item& it, Walk& walk, WideRegisters& r) {
    float scores[kKeys / 2] = {};
    shared_.k_ring.wait_full(k_at_);
    take_turn();
    issue_scores(r, scores);
    if constexpr (kPendingKeys > 0) issue_values<kPendingKeys>(r);
    pass_turn();
    wgmma_wait<(kPendingKeys > 0)>();
    pin(scores);
    shared_.k_ring.release(k_at_);
    if (!kQInRegisters && walk.key + kTileKeys >= walk.end) shared_.q_ring.release(q_at_);
    mask_scores(p_, it, walk.shared, warp_ * kWarpRows, walk.key, scores);
    walk.key += kTileKeys;
    const bool moved = r.softmax.weigh(scores, p_.scale_log2);
    pin(scores);
    if constexpr (kPendingKeys > 0) retire_values(r);
    pack_weights(scores, r.weights);
    pin(r.weights);
    return moved;
  }

  template <int kKeys>
  FDA_DEVICE void continue_item(Walk& walk, WideRegisters& r) {
    clean_values(walk);
    if (step<kKeys, kTileKeys>(item(), walk, r)) r.softmax.rescale(r.out);
    pin(r.out);
    r.accumulate = true;
  }

  template <int kKeys>
  FDA_DEVICE void drain(WideRegisters& r) {
    issue_values<kKeys>(r);
    retire_values(r);
  }

  // Runs wide items back to back. P V always trails Q K by a tile, also from one item into the next, so the
  // tensor cores stay busy while an item's output is stored.
  FDA_DEVICE void run_wide() {
    WideRegisters r = {};  // left undefined, the accumulators would stay allocated during narrow items too
    sync_consumers();      // the staging buffers lie over the sums of an earlier narrow item
    Walk walk = start_wide(item(), r);
    step<kTileKeys, 0>(item(), walk, r);
    while (true) {
      r.accumulate = false;
#pragma unroll 1
      while (walk.key < walk.full_end) continue_item<kTileKeys>(walk, r);
      if (kShortKeys < kTileKeys && walk.key < walk.end) continue_item<kShortKeys>(walk, r);
      clean_values(walk);
      const bool ends_short = kShortKeys < kTileKeys && walk.full_end < walk.end;

      Cursor<kItemStages> next_at = item_at_;
      next_at.advance();
      shared_.item_ring.wait_full(next_at);
      const Item& next = shared_.items[next_at.stage];
      if (uniform(item().pieces > 1 || next.rows == 0 || next.kind != kWide)) {
        ends_short ? drain<kShortKeys>(r) : drain<kTileKeys>(r);
        break;
      }
      RowState rows[2] = {r.softmax.rows[0], r.softmax.rows[1]};
      r.softmax = {};
      walk = start_wide(next, r);
      ends_short ? step<kTileKeys, kShortKeys>(next, walk, r) : step<kTileKeys, kTileKeys>(next, walk, r);
      sum_over_columns(rows);
      store_rows(p_, item(), warp_ * kWarpRows, r.out, rows, staging());
      shared_.item_ring.release(item_at_);
    }
    finish_wide<kTileRows>(p_, item(), warp_ * kWarpRows, r.out, r.softmax.rows, staging());
    shared_.item_ring.release(item_at_);
  }

  const Params& p_;
  Shared& shared_;
  const int warp_;
  Cursor<kItemStages> item_at_;
  Cursor<1> q_at_;
  Cursor<kKStages> k_at_;
  Cursor<kVStages> v_at_;
};

}  // namespace fda
