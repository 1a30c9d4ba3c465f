// Attention for heads of up to 512: the loop that both families run, for narrow and wide items alike.
//
// 16 rows of 512 channels would fill a warp's registers. So two warps score the same rows, and each sums half
// of V. Q takes 64 KB, and K and V tiles stream past it in *parts* of some of their channels.
//
// A family's Engine loads the parts and multiplies them. It has kPartChannels, first_row(), half(), and
//   start(item)                   begins the item's loads, and waits for its Q, whose copies have begun
//   score(scores)                 for the next tile
//   accumulate(weights, out)      for the same tile
#pragma once

#include "cuda/attention/large/rows.cuh"

namespace fda::large {

struct Work {
  Item item;
  Tickets tickets;

  // Takes the item at `index`, or else the next ticket's. One thread calls it.
  FDA_DEVICE void take(const Params& p, int index) {
    do {
      if (index < 0) index = tickets.draw(p);
      item = index < 0 ? Item{} : p.schedule.items[index];
      index = item.next;
    } while (is_refused(p, item));
  }
};

template <class Engine>
FDA_DEVICE void run_item(const Params& p, const Item& item, uint32_t q_tile, Engine& engine) {
  constexpr int kCopiedRows = kTileRows / kWarps;
  QueryCopy<kTileRows, false>(p, item).start(q_tile,
                                             {warp_id() * kCopiedRows, (warp_id() + 1) * kCopiedRows});
  commit_copies();
  engine.start(item);
  WarpRows w = {engine.first_row(), engine.half()};
  const ScoreFactors factors = ScoreFactors{}.or_plain(p);
  const Range keys = uniform(item.keys), unmasked = uniform(item.unmasked);
#pragma unroll 1
  for (int key = keys.begin & -kTileKeys; key < keys.end; key += kTileKeys) {
    float scores[kTileKeys / 2];
    engine.score(scores);
    adjust_scores(p, item, factors, TokenScales<kTileKeys>{}, w.first_row, key, scores);
    mask_scores(p, item, unmasked, w.first_row, key, scores);
    if (w.softmax.follow(scores, factors)) {
#pragma unroll
      for (int i = 0; i < kVDim / 4; ++i) w.out[i] *= w.softmax.carry[i / 2 % 2];
    }
    w.softmax.template weigh<0, kTileKeys / 2>(scores, factors, nullptr);
    uint32_t weights[kTileKeys / 4];
    pack_weights(scores, weights);
    engine.accumulate(weights, w.out);
  }
  finish_item<Engine::kPartChannels>(p, item, w);
}

template <class Engine>
FDA_DEVICE void run_worker(const Params& p, Work& work, uint32_t q_tile, Engine& engine) {
  wait_for_earlier();
  allow_later();
  if (threadIdx.x == 0) {
    work.tickets = Tickets(p);
    work.take(p, p.schedule.items[blockIdx.x].rows ? int(blockIdx.x) : -1);
  }
  clear_dead_tokens(p);
  __syncthreads();
  while (uniform(work.item.rows)) {
    run_item(p, work.item, q_tile, engine);
    __syncthreads();
    if (threadIdx.x == 0) work.take(p, work.item.next);
    __syncthreads();
  }
}

// One CTA on each SM.
template <class Kernel>
Tiling tiling_of(Kernel kernel, size_t shared_bytes, const Launch& launch, SmRates rates) {
  Tiling tiling = make_tiling(launch, kTileRows, kTileKeys, rates, [&] {
    allow_shared_bytes(kernel, shared_bytes);
    return 1;
  });
  tiling.narrow_rows = kNarrowItemRows;
  return tiling;
}

// The file that includes this defines them.
static Tiling tiling_for(const Launch& launch);
static void launch_attention(const Params& params, const Tiling& tiling);

FDA_EXPORT const char* fda_tiling(const PlanArgs* args, Tiling* tiling) {
  return guarded([&] { *tiling = tiling_for(args->launch); });
}

FDA_EXPORT const char* fda_attend(const AttendArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const Tiling tiling = tiling_for(args->launch);
    launch_attention(Params(*args, tiling), tiling);
  });
}

}  // namespace fda::large
