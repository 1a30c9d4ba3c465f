// Prefill with both products in e4m3, for sm_90a: one persistent CTA on each SM, beside the quantised kernel,
// which takes the step's other sequences, zeroes dead rows and checks the scales.
// Items:  wide ones, from the plan's second queues (cuda/attention/widening.h). Pages are read in place.
// Roles:  warpgroup 0 draws items and loads K and V, and 1 transposes V (producer.cuh); 2 and 3 quantise
//         their 64 rows of Q and attend (consumer.cuh).
// Budget: at head size 128, Q 16 + K 4 x 16 + V 4 x 17 + staging 16 KB; S 128, then P 32 + P V 68, + O 64
//         registers. At 256, Q 32 + K 2 x 32 + V 3 x 33 + 16 KB; S 64, then P 16 + P V 68, + O 128.
// Sync:   each ring in shared.cuh has a `full` barrier from its writers and an `empty` one from its readers.
//         v_landed goes from TMA to the transposers, who fill v_ring, and ticket_wanted from the K
//         loader to the warp that draws.
#include "cuda/attention/sm90/fp8/consumer.cuh"
#include "cuda/attention/sm90/fp8/producer.cuh"
#include "cuda/common/tensor_map.cuh"

namespace fda::fp8 {
namespace {

__global__ void __launch_bounds__(kThreads, 1)
    attend_kernel(const __grid_constant__ Params p, const __grid_constant__ CUtensorMap key_map,
                  const __grid_constant__ CUtensorMap value_map) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.item_ring.init(kConsumerWarps + 2 + kTransposerWarps);
    shared.k_ring.init(kConsumerWarps);
    shared.v_ring.init(kConsumerWarps, kTransposerWarps);
    for (Barrier& landed : shared.v_landed) landed.init(1);
    shared.ticket_wanted.init(1);
    fence_async();
    prefetch_map(key_map), prefetch_map(value_map);
  }
  __syncthreads();
  wait_for_earlier();
  allow_later();
  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp == 0)
      draw_items(p, shared);
    else if (warp == 1)
      load_tiles<true>(p, key_map, shared);
    else if (warp == 2)
      load_tiles<false>(p, value_map, shared);
  } else if (warp < 4 + kTransposerWarps) {
    shrink_registers<kProducerRegisters>();
    transpose_values(shared, warp - 4);
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer(p, shared, warp - 4 - kTransposerWarps).run();
  }
}

// One map over a whole pool, as (pair of channels, offset in page, head, page).
CUtensorMap map_pages(const Params& p, const Pages& pages, int dim) {
  using Size = cuuint64_t;
  const Shape& shape = p.shape;
  return tensor_map(pages.data, true,
                    {Size(dim / 2), Size(shape.page_size()), Size(shape.kv_heads), Size(shape.num_pages)},
                    {Size(pages.token_stride), Size(pages.head_stride), Size(pages.page_stride)},
                    {64, 1u << box_keys_log2(p), 1, 1});
}

Tiling tiling_for(const Launch& launch) {
  constexpr SmRates kH100 = {4000, 20};
  Tiling tiling = make_tiling(launch, kTileRows, kTileKeys, kH100, [] {
    allow_shared_bytes(attend_kernel, sizeof(Shared));
    return 1;
  });
  tiling.narrow_rows = 0;  // see multiplies_codes()
  return tiling;
}

}  // namespace

FDA_EXPORT const char* fda_tiling(const PlanArgs* args, Tiling* tiling) {
  return guarded([&] { *tiling = tiling_for(args->launch); });
}

FDA_EXPORT const char* fda_attend(const AttendArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const Tiling tiling = tiling_for(args->launch);
    const Params p(*args, tiling);
    launch("attending in fp8", attend_kernel, tiling.workers, kThreads, sizeof(Shared), p.launch.stream, p,
           map_pages(p, p.key_cache, p.shape.qk_dim), map_pages(p, p.value_cache, p.shape.v_dim));
  });
}

}  // namespace fda::fp8
