// The consumer warpgroups. They write memory only after loads that waited for the earlier kernel.
#pragma once

#include "cuda/attention/sm90/ping_pong.cuh"
#include "cuda/attention/sm90/tall.cuh"

namespace fda {

using WideLoop = std::conditional_t<kTall, Tall, PingPong>;

class Consumer : public WideLoop {
 public:
  using WideLoop::WideLoop;

  FDA_DEVICE void run() {
    if (warpgroup() == 1) pass_turn();
    if constexpr (kQuantised && !kInvariant) {  // any later, it would hold up the wideners
      if (!p_.follows_write) prefetch_params();
    } else if constexpr (!kInvariant) {
      shared_.item_ring.wait_full(item_at_);
      if (uniform(runs_narrow(item()))) prefetch_params();
    }
    for (bool after_narrow = false;;) {
      shared_.item_ring.wait_full(item_at_);
      const int rows = uniform(item().rows);
      if (kShares) exit_if_zero(rows | shared_.joins);
      if (rows == 0) break;
      const bool wide = kInvariant || !uniform(runs_narrow(item()));
      if (!kTuned && wide && after_narrow) sync_consumers();  // the staging buffers lie over the sums
      after_narrow = !wide;
      if (wide) rows > 64 * warpgroup() ? run_wide() : skip_wide();
      // After an `else` the narrow code would come first, which costs a short prompt up to 10%.
      if (uniform(wide)) continue;
      if (kTall && warp_ >= kDecodingWarps)
        skip_narrow();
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
  FDA_DEVICE static void sync_consumers() { barrier_sync(kConsumersBarrier, kConsumerThreads); }

  // In place: a jump to the kernel's end would miss the instruction cache.
  FDA_DEVICE static void exit_if_zero(int value) {
    asm volatile("{.reg .pred p; setp.eq.b32 p, %0, 0; @p exit;}" ::"r"(value) : "memory");
  }

  // Into the constant cache, while the first keys are on their way: up to 2% of a short decode.
  FDA_DEVICE void prefetch_params() const {
    constexpr int kLineWords = 16;
    unsigned sum = 0;
#pragma unroll
    for (int i = 0; i < sizeof(Params) / sizeof(int); i += kLineWords)
      sum += reinterpret_cast<const unsigned*>(&p_)[i];
    if (sum == 1) __nanosleep(0);  // or ptxas would drop the loads
  }

  template <int kBlocks>
  FDA_DEVICE void run_narrow() {
    // Addresses that derive from warp_ keep their registers through wide items too.
    const int own_warp = kTuned ? uniform(thread_id() / 32) - 4 : warp_;
    NarrowWarp<kBlocks, kTileKeys, kDecodingWarps> warp = {};  // as in run_wide()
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
      if (kTall) sync_consumers();  // with skip_narrow()
      warp.finish(p_, it, own_warp, shared_.sums,
                  [] { barrier_sync(kDecodersBarrier, 32 * kDecodingWarps); });
      shared_.item_ring.release(item_at_);
      if constexpr (kTuned) {  // in place of run()'s after_narrow
        shared_.item_ring.wait_full(item_at_);
        if (uniform(item().kind) == kWide) sync_consumers();
      }
      return;
    }
  }

  // Keeps in step with the other warpgroups through a wide item that has no rows for this one.
  FDA_DEVICE void skip_wide() {
    shared_.q_ring.wait_full(q_at_);
    shared_.q_ring.release(q_at_);
    do {
#pragma unroll 1
      for (int tiles = uniform(tiles_of(item().keys, kTileKeysLog2).size()); tiles > 0; --tiles) {
        take_turn();
        pass_turn();
        skip_tile();
      }
    } while (shared_.next_run(item_at_));
    shared_.item_ring.release(item_at_);
  }

  // The same for the third warpgroup and a narrow item, whose sums lie over this one's staging buffers.
  FDA_DEVICE void skip_narrow() {
    shared_.q_ring.wait_full(q_at_);
    shared_.q_ring.release(q_at_);
#pragma unroll 1
    for (int tiles = uniform(tiles_of(item().keys, kTileKeysLog2).size()); tiles > 0; --tiles) skip_tile();
    sync_consumers();
    shared_.item_ring.release(item_at_);
  }

  FDA_DEVICE void skip_tile() {
    shared_.k_ring.wait_full(k_at_);
    shared_.k_ring.release(k_at_);
    shared_.v_ring.wait_full(v_at_);
    shared_.v_ring.release(v_at_);
  }
};

}  // namespace fda
