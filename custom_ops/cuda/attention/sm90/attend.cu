// Paged attention for sm_90a: prefill and decode in one persistent launch, one CTA on each SM.
// Items:  from the plan (cuda/attention/schedule.h). Wide ones run on wgmma, 64 rows to a warpgroup; narrow
//         ones on mma.sync, 16 keys to a warp. Both read the same rings, which never drain between items.
// Roles:  warpgroup 0 produces (producer.cuh), 1 and 2 consume (consumer.cuh), and 3 widens a quantised
//         cache's codes (widener.cuh) or, with small heads, consumes too (tall.cuh).
// Budget: at head size 128, Q 32 + K 3 x 32 + V 2 x 32 + sums 34 KB; Q 32 + S 64 + P 32 + O 64 registers.
// Sync:   each ring in shared.cuh has a `full` barrier from its producer warp and an `empty` one from every
//         warp that reads it. ticket_wanted goes from the K loader to the warp that draws.
// Cache rows that no query sees may hold NaN: their scores are replaced and their V rows zeroed.
#include "cuda/attention/entry.cuh"
#include "cuda/attention/sm90/consumer.cuh"
#include "cuda/attention/sm90/producer.cuh"
#include "cuda/attention/sm90/widener.cuh"
#include "cuda/common/tensor_map.cuh"

namespace fda {
namespace {

// No box reaches K's channels past the head's end, and 0 * NaN is NaN.
FDA_DEVICE void clear_tails(Shared& shared) {
  for (int i = threadIdx.x; i < kKStages * kTileKeys * 8; i += kThreads)
    store_shared(shared_address(shared.k[i / (kTileKeys * 8)]) + (kTileKeys * 8 + i % (kTileKeys * 8)) * 16,
                 {});
  fence_async();
}

// With a cap alone, a call with a log-sum-exp has its own kernel: a branch in cap_scores() would cost 8%.
template <bool kExactCap>
__global__ void __launch_bounds__(kThreads, 1)
    attend_kernel(const __grid_constant__ Params p, const __grid_constant__ TensorMaps key_map,
                  const __grid_constant__ TensorMaps value_map) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  CodeBuffers& codes = shared.codes();
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.item_ring.init(kConsumerWarps + 3 + 2 * kWidenerWarps * kQuantised);
    shared.q_ring.init(kConsumerWarps);
    shared.k_ring.init(kConsumerWarps, kQuantised ? kWidenerWarps : 1);
    shared.v_ring.init(kConsumerWarps, kQuantised ? kWidenerWarps : 1);
    if (kQuantised) codes.k_ring.init(kWidenerWarps), codes.v_ring.init(kWidenerWarps);
    shared.ticket_wanted.init(1);
    fence_async();
  }
  if constexpr (kHasTails) clear_tails(shared);
  __syncthreads();

  const auto k_tiles = buffers(shared.k_ring, shared.k);
  const auto v_tiles = buffers(shared.v_ring, shared.v);
  const auto k_codes = buffers(codes.k_ring, codes.k);
  const auto v_codes = buffers(codes.v_ring, codes.v);
  // ptxas lays these out last to first. The producers then come first, which starts a step 0.2 us sooner.
  if (warp >= 4 && warp < 4 + kConsumerWarps) {
    grow_registers<kConsumerRegisters>();
    Consumer(p, shared, warp - 4, kExactCap).run();
  } else if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp == 0)
      draw_items(p, shared);
    else if (warp == 1)
      kQuantised ? load_tiles<true>(p, key_map, shared, k_codes)
                 : load_tiles<true>(p, key_map, shared, k_tiles);
    else if (warp == 2)
      kQuantised ? load_tiles<false>(p, value_map, shared, v_codes)
                 : load_tiles<false>(p, value_map, shared, v_tiles);
    else
      load_queries(p, shared);
  } else if constexpr (kQuantised) {
    shrink_registers<kWidenerRegisters>();
    const bool is_k = warp % 4 < kWidenerWarps;
    if constexpr (kTuned && !kByToken)  // one copy of the code, which spares the instruction cache
      widen_either(p, shared, is_k, k_tiles, v_tiles, k_codes, v_codes, warp % kWidenerWarps);
    else if (is_k)
      widen_tiles<true>(p, shared, k_tiles, k_codes, warp % kWidenerWarps);
    else
      widen_tiles<false>(p, shared, v_tiles, v_codes, warp % kWidenerWarps);
  }
}

// One map over a whole pool, as (channel, offset in page, head, page). Codes come in whole rows of bytes.
TensorMaps map_pages(const Params& p, const Pages& pages, int dim, int padded_dim) {
  constexpr int kItemBytes = kQuantised ? 1 : 2, kChannelsPerItem = 8 * kItemBytes / kCacheBits;
  const Shape& shape = p.shape;
  const bool paged = !shape.contiguous();
  const cuuint64_t sizes[] = {cuuint64_t(dim / kChannelsPerItem),
                              cuuint64_t(paged ? shape.page_size() : shape.num_pages),
                              cuuint64_t(shape.kv_heads), cuuint64_t(paged ? shape.num_pages : 1)};
  const cuuint64_t strides[] = {cuuint64_t(pages.token_stride * kItemBytes),
                                cuuint64_t(pages.head_stride * kItemBytes),
                                cuuint64_t(pages.page_stride * kItemBytes)};
  const auto with_boxes_of = [&](cuuint32_t items) {
    return tensor_map(pages.data, !kQuantised, sizes, strides, {items, 1u << box_keys_log2(p), 1, 1});
  };
  TensorMaps maps = {with_boxes_of(kQuantised ? padded_dim / kChannelsPerItem : 64)};
  if (kHasTails) maps.of[kHasTails] = with_boxes_of(dim - 64);
  return maps;
}

Tiling tiling_for(const Launch& launch) {
  constexpr SmRates kH100 = {kQuantised ? 2400 : 2700, kInvariant ? 18 : kQuantised ? 16 : 22.5};
  return make_tiling(launch, kTileRows, kTileKeys, kH100, [] {
    allow_shared_bytes(attend_kernel<false>, kSharedBytes);
    if (kOnlyCaps) allow_shared_bytes(attend_kernel<kOnlyCaps>, kSharedBytes);
    return 1;
  });
}

void launch_attention(const Params& p, const Tiling& tiling) {
  launch("attending", p.lse ? attend_kernel<kOnlyCaps> : attend_kernel<false>, tiling.workers, kThreads,
         kSharedBytes, p.launch.stream, p, map_pages(p, p.key_cache, p.shape.qk_dim, kQkDim),
         map_pages(p, p.value_cache, p.shape.v_dim, kVDim));
}

}  // namespace
}  // namespace fda
