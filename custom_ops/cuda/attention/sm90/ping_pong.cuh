// Wide items on two warpgroups that take turns to issue products, so that one's softmax runs under the
// other's wgmma. Each also scores a tile before it multiplies the last one's weights by V.
#pragma once

#include "cuda/attention/sm90/alibi.cuh"
#include "cuda/attention/sm90/products.cuh"

namespace fda {

// Exponentials that fit the time between the ends of Q K and P V. A cap or a bias takes most of it.
constexpr int kEarlyScores = kOnlyCaps || kOnlyBiases             ? 8
                             : kVComputed * kTileKeys <= 96 * 128 ? 16
                             : kQuantised                         ? 24
                                                                  : 22;
constexpr bool kTriesWeights = kTuned && !kByToken;  // see trying_step()

class PingPong : public Products {
 public:
  using Products::Products;

 protected:
  FDA_DEVICE void take_turn() const { barrier_sync(kPingPongBarriers + warpgroup(), kConsumerThreads); }
  FDA_DEVICE void pass_turn() const { barrier_arrive(kPingPongBarriers + 1 - warpgroup(), kConsumerThreads); }

  // An item's first tile, during this warpgroup's turn. `meanwhile` runs while the tensor cores score it.
  template <class Meanwhile>
  FDA_DEVICE void first_step(const Item& item, TileLoop& loop, WideRegisters& r, Meanwhile meanwhile) {
    float scores[kTileKeys / 2] = {};
    if (!kQInRegisters) take_queries(item, r);
    issue_scores(r, scores);
    pass_turn();
    meanwhile();
    const float2 own = kOnlyBiases ? own_exponents(p_, item, warp_ * kWarpRows) : float2{};
    wgmma_wait<0>();
    const float* v_inverse = take_scores<false>(loop, r, scores);
    r.softmax.start(scores, r.factors.or_plain(p_));
    if (kOnlyBiases) r.softmax.start_from(own);
    r.softmax.weigh<0, kTileKeys / 2>(scores, r.factors.or_plain(p_), v_inverse);
    pack_weights(scores, r.weights);
    pin(r.weights);
    r.accumulate = false;
    if (loop.key - kTileKeys < loop.clean.begin) clean_values(loop);
  }

  // Scores the first kKeys keys of the next tile and weighs them, while the tensor cores multiply the pending
  // weights by V. A kInner tile needs no mask, its K has been waited for, and it waits for the next one's.
  // Such a step has its own ending for maxima that may move, which spares the usual one a jump, and then
  // returns false.
  template <int kKeys, bool kInner = false>
  FDA_DEVICE bool step(TileLoop& loop, WideRegisters& r) {
    float scores[kKeys / 2] = {};
    if (!kInner) shared_.k_ring.wait_full(k_at_);
    take_turn();
    issue_scores(r, scores);
    issue_values<kTileKeys>(r, r.weights);
    pass_turn();
    const auto tile = next_tile(item(), loop);
    wgmma_wait<1>();
    const float* v_inverse = take_scores<kInner>(loop, r, scores, tile);
    const ScoreFactors factors = r.factors.or_plain(p_);
    if constexpr (kInner) {
      if (r.softmax.may_move(scores, factors)) {
        end_step<kInner>(r, scores, v_inverse, r.softmax.follow_exactly(scores, factors));
        return false;
      }
      end_step<kInner>(r, scores, v_inverse, false);
    } else {
      end_step<kInner>(r, scores, v_inverse, r.softmax.follow(scores, factors));
    }
    return true;
  }

  template <bool kInner, int kScores>
  FDA_DEVICE void end_step(WideRegisters& r, float (&scores)[kScores], const float* v_inverse, bool moved) {
    constexpr int kEarly = std::min(kScores, kEarlyScores);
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
    pin_values(r);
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
    issue_values<kTileKeys>(r, r.weights);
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
    pin(r.weights), pin_values(r);
    r.accumulate = true;
  }

  // An inner step under ALiBi.
  FDA_DEVICE void biased_step(TileLoop& loop, WideRegisters& r) {
    constexpr int kScores = kTileKeys / 2;
    float scores[kScores] = {};
    take_turn();
    issue_scores(r, scores);
    const TileBias<kScores> bias(p_, item(), r.factors, warp_ * kWarpRows, loop.key);
    issue_values<kTileKeys>(r, r.weights);
    pass_turn();
    wgmma_wait<1>();
    take_scores<true>(loop, r, scores);
    bool moved = false;
    const bool vanishes = bias.vanishes(scores, r.softmax, moved);
    if (!vanishes) bias.weigh<0, kEarlyScores>(scores, r.softmax.rows);
    pin(scores);
    shared_.k_ring.wait_full(k_at_);
    retire_values<0>(r);
    pin(scores);
    if (vanishes) {  // the key is even. A constant would be hoisted to where P V reads, and serialise wgmma
#pragma unroll
      for (uint32_t& pair : r.weights) asm volatile("and.b32 %0, %1, 1;" : "=r"(pair) : "r"(loop.key));
    } else {
      bias.weigh<kEarlyScores, kScores>(scores, r.softmax.rows);
      pack_weights(scores, r.weights);
    }
    pin(r.weights);
    if (moved) r.softmax.rescale(r.out);
    pin_values(r);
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
        if (!kListed && loop.key < loop.inner_end && loop.key >= loop.unmasked.begin) {
          if (!kTriesWeights) shared_.k_ring.wait_full(k_at_);
#pragma unroll 1
          do {
            if constexpr (kTriesWeights)
              trying_step(loop, r);
            else if constexpr (kOnlyBiases)
              biased_step(loop, r);
            else if (!step<kTileKeys, true>(loop, r))
              break;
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
      const bool drains = uniform(is_partial(item()));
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
    ends_short ? issue_values<kShortKeys>(r, r.weights) : issue_values<kTileKeys>(r, r.weights);
  }
};

}  // namespace fda
