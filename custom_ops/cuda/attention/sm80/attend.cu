// Paged attention for sm_80 and later, on mma.sync and cp.async. A CTA of four warps takes item after item.
// Wide:   each warp owns 32 rows, or 16 where registers are short, and reads Q from shared memory.
// Narrow: each warp owns 16 keys of a tile (cuda/attention/narrow.cuh), and the ring grows over Q's buffer.
// Budget: at head size 128, Q 32 + ring 3 x 16 KB, so two CTAs share an A100's SM.
// Sync:   K and V tiles alternate in one ring. One barrier a tile publishes it and frees the one before.
#define FDA_AS_SM80  // so that later GPUs run the conversion that has been tested
#include "cuda/attention/entry.cuh"
#include "cuda/attention/sm80/stream.cuh"

namespace fda {
namespace {

template <int kBlocks>
FDA_DEVICE void run_narrow(const Params& p, Shared& shared) {
  const Item& item = shared.item;
  const uint32_t ring = shared_address(shared.tiles), q_tile = ring + (kNarrowStages - 1) * kStageBytes;
  if (warp_id() == 0) QueryCopy<kNarrowRows>(p, item).start(q_tile, {0, kNarrowRows});
  commit_copies();
  TileStream<kNarrowStages> stream(p, shared, ring);
  wait_for_copies<kNarrowStages - 1>();
  __syncthreads();
  NarrowWarp<kBlocks, kTileKeys, kWarps> warp;
  warp.template start<kNarrowRows>(p, item, q_tile, warp_id());
  do {
    warp.start_run(p, item);
    const Range tiles = tiles_of(uniform(item.keys), kTileKeysLog2), unmasked = uniform(item.unmasked);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      warp.score(stream.template next<true>());
      warp.weigh(p, item, unmasked, stream.scales(), tile * kTileKeys + warp.first_key());
      warp.accumulate(stream.template next<false>(), {0, INT_MAX}, 0);
    }
  } while (stream.next_run());
  warp.finish(p, item, warp_id(), shared.sums, [] { __syncthreads(); });
}

FDA_DEVICE void run_wide(const Params& p, Shared& shared) {
  const Item& item = shared.item;
  const int first_row = warp_id() * kRowBlocks * kWarpRows;
  const uint32_t q_tile = shared_address(shared.tiles);
  QueryCopy<kTileRows>(p, item).start(q_tile, {first_row, first_row + kRowBlocks * kWarpRows});
  TileStream<kWideStages> stream(p, shared, q_tile + kQBytes);
  float out[kRowBlocks][kVDim / 2] = {};
  OnlineSoftmax softmax[kRowBlocks];
  ScoreFactors factors[kRowBlocks];
  if constexpr (kQuantised) {
    wait_for_copies<kWideStages - 2>();  // Q came with the first tile
    __syncwarp();
#pragma unroll
    for (int b = 0; b < kRowBlocks; ++b)
      factors[b] = convert_queries<kTileRows>(p, item, shared.tiles, first_row + b * kWarpRows);
  }

  do {
    const Range keys = uniform(item.keys), unmasked = uniform(item.unmasked);
#pragma unroll 1
    for (int key = keys.begin & -kTileKeys; key < keys.end; key += kTileKeys) {
      // The lanes' addresses are worked out for each tile: there are no registers to keep them in.
      int lane = lane_id();
      const uint32_t k_at =
          stream.next<true>() + tile_offset<kTileKeys>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
      const uint32_t q_at = q_tile + tile_offset<kTileRows>(first_row + lane % 16, lane / 16);
      float scores[kRowBlocks][kTileKeys / 2] = {};
#pragma unroll 4  // any further, and ptxas loads so far ahead that it spills
      for (int i = 0; i < kQkDim / 16; ++i) {
        uint32_t q[kRowBlocks][4], k[4];
#pragma unroll
        for (int b = 0; b < kRowBlocks; ++b)
          load_matrices(q[b], tile_advance<kTileRows>(q_at, 2 * i) + b * 16 * 128);
#pragma unroll
        for (int n = 0; n < kTileKeys / 16; ++n) {
          load_matrices(k, tile_advance<kTileKeys>(k_at, 2 * i) + n * 16 * 128);
#pragma unroll
          for (int j = 0; j < 2 * kRowBlocks; ++j)
            mma<Half>(scores[j / 2] + 8 * n + j % 2 * 4, q[j / 2], k + j % 2 * 2);
        }
      }
      uint32_t weights[kRowBlocks][kTileKeys / 4];
#pragma unroll
      for (int b = 0; b < kRowBlocks; ++b) {
        const ListedTile<kTileKeys> tile(p, item, first_row + b * kWarpRows, key);
        adjust_scores(p, item, factors[b].or_plain(p), stream.scales(), first_row + b * kWarpRows,
                      tile.first_key, scores[b]);
        mask_scores(p, item, unmasked, first_row + b * kWarpRows, tile.first_key, scores[b]);
        tile.mask(p, scores[b]);
        if (softmax[b].follow(scores[b], factors[b].or_plain(p))) softmax[b].rescale(out[b]);
      }
#pragma unroll
      for (int b = 0; b < kRowBlocks; ++b) {
        softmax[b].weigh<0, kTileKeys / 2>(scores[b], factors[b].or_plain(p), stream.scales().v_inverse);
        pack_weights(scores[b], weights[b]);
      }
      lane = lane_id();
      const uint32_t v_at = stream.next<false>() + tile_offset<kTileKeys>(lane % 16, lane / 16);
#pragma unroll
      for (int i = 0; i < kTileKeys / 16; ++i) {
#pragma unroll
        for (int n = 0; n < kVDim / 16; ++n) {
          uint32_t v[4];
          load_matrices_transposed(v, tile_advance<kTileKeys>(v_at, 2 * n) + i * 16 * 128);
#pragma unroll
          for (int j = 0; j < 2 * kRowBlocks; ++j)
            mma<Half>(out[j / 2] + 8 * n + j % 2 * 4, weights[j / 2] + 4 * i, v + j % 2 * 2);
        }
      }
    }
  } while (stream.next_run());
#pragma unroll
  for (int b = 0; b < kRowBlocks; ++b) {  // staged over the warp's own rows of Q
    finish_wide<kTileRows, 64, 1>(p, item, first_row + b * kWarpRows, out[b], softmax[b].rows,
                                  q_tile + first_row * 128);
  }
}

__global__ void __launch_bounds__(kThreads, 2) attend_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  wait_for_earlier();
  allow_later();
  // Takes the item at `index`, or else the next ticket's.
  const auto take = [&](int index) {
    do {
      if (index < 0) index = shared.tickets.draw(p);
      shared.scheduled() = index < 0 ? Item{} : p.schedule.items[index];
      if (kListed) shared.whole.set_listing(index);
      index = kInvariant ? -1 : shared.scheduled().next;
    } while (is_refused(p, shared.scheduled()));
  };
  if (threadIdx.x == 0) {
    shared.tickets = Tickets(p), shared.joins = p.schedule.ending->joins;
    take(p.schedule.items[blockIdx.x].rows ? int(blockIdx.x) : -1);
    if (kSparse || kListed) shared.take_run(p, shared.whole.keys.begin);
  }
  if (warp_id() == 1) clear_dead_rows(p), check_scales(p);
  __syncthreads();
  while (uniform(shared.item.rows)) {
    const bool wide = kInvariant || uniform(shared.item.kind) == kWide;
    if (wide) run_wide(p, shared);
    if (uniform(!wide))  // after an `else` this code would come first, which costs a mixed step up to 3%
      kNarrowRows == 8 || uniform(shared.item.rows) <= 8 ? run_narrow<1>(p, shared)
                                                         : run_narrow<2>(p, shared);
    __syncthreads();
    Item& item = shared.scheduled();
    if (threadIdx.x == 0 && kInvariant && item.next >= 0)
      item.keep_segment(item.keys.end, item.next);
    else if (threadIdx.x == 0)
      take(item.next);
    if ((kSparse || kListed) && threadIdx.x == 0) shared.take_run(p, item.keys.begin);
    __syncthreads();
  }
  if (kShares && shared.joins)
    join_parts<kWarps>(p, shared.joins, shared.tickets.drawn(), warp_id(), [] { __syncthreads(); });
}

Tiling tiling_for(const Launch& launch) {
  constexpr SmRates kRates = {1600, kInvariant ? 6 : 12};
  return make_tiling(launch, kTileRows, kTileKeys, kRates, [] {
    allow_shared_bytes(attend_kernel, sizeof(Shared));
    return resident_ctas(attend_kernel, kThreads, sizeof(Shared));
  });
}

void launch_attention(const Params& p, const Tiling& tiling) {
  launch("attending", attend_kernel, tiling.workers, kThreads, sizeof(Shared), p.launch.stream, p);
}

}  // namespace
}  // namespace fda
