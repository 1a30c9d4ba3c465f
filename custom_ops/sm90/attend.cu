// Paged attention for sm_90a: prefill and decode in one persistent launch, one CTA on each SM.
// Items:  from the plan (cuda/schedule.h). Wide ones run on wgmma, 64 rows to a warpgroup; narrow ones on
//         mma.sync, 16 keys to a warp. Both read the same rings, which never drain between items.
// Roles:  warpgroup 0 produces (producer.cuh); 1 and 2 consume (consumer.cuh).
// Budget: at head size 128, Q 32 + K 3 x 32 + V 2 x 32 + sums 34 KB; Q 32 + S 64 + P 32 + O 64 registers.
// Sync:   each ring in shared.cuh has a `full` barrier from its producer warp and an `empty` one from every
//         warp that reads it. ticket_wanted goes from the K loader to the warp that draws.
// Cache rows that no query sees may hold NaN: their scores are replaced and their V rows zeroed.
#include "sm90/consumer.cuh"
#include "sm90/producer.cuh"

namespace fda {
namespace {

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

__global__ void __launch_bounds__(kThreads, 1)
    attend_kernel(const __grid_constant__ Params p, const __grid_constant__ CUtensorMap key_map,
                  const __grid_constant__ CUtensorMap value_map) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.item_ring.init(kConsumerWarps + 3);
    shared.q_ring.init(kConsumerWarps);
    shared.k_ring.init(kConsumerWarps);
    shared.v_ring.init(kConsumerWarps);
    shared.ticket_wanted.init(1);
    fence_async();
  }
  __syncthreads();

  if (warp < 4) {
    shrink_registers<kProducerRegisters>();
    if (warp == 0)
      draw_items(p, shared);
    else if (warp == 1)
      load_tiles<true>(p, key_map, shared, shared.k_ring, shared.k);
    else if (warp == 2)
      load_tiles<false>(p, value_map, shared, shared.v_ring, shared.v);
    else
      load_queries(p, shared);
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer(p, shared, warp - 4).run();
  }
}

// One map over a whole pool, as (channel, offset in page, head, page).
CUtensorMap map_pages(const Pages& pages, const Shape& shape, int dim) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding cuTensorMapEncodeTiled");
    if (!function)
      throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled; it must support CUDA 12");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(dim), cuuint64_t(shape.page_size()), cuuint64_t(shape.kv_heads),
                              cuuint64_t(shape.num_pages)};
  const cuuint64_t strides[] = {pages.token_stride * sizeof(Element), pages.head_stride * sizeof(Element),
                                pages.page_stride * sizeof(Element)};
  const cuuint32_t box[] = {64, 1u << box_keys_log2(shape), 1, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, pages.data, sizes, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("describing the cache to TMA: CUresult " + std::to_string(status));
  return map;
}

Tiling tiling_for(const Launch& launch) {
  constexpr SmRates kH100 = {2700, 45};
  return make_tiling(launch, kTileRows, kTileKeys, kH100, [] {
    allow_shared_bytes(attend_kernel, sizeof(Shared));
    return 1;
  });
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_tiling(const Launch* launch, Tiling* tiling) {
  return guarded([&] { *tiling = tiling_for(*launch); });
}

FDA_EXPORT const char* fda_attend(const AttendArgs* args) {
  return guarded([&] {
    if (args->shape.tokens == 0) return;  // nor has a write run, to settle the plan
    DeviceGuard guard(args->launch.device);
    const Tiling tiling = tiling_for(args->launch);
    const Shape& shape = args->shape;
    launch("attending", attend_kernel, tiling.workers, kThreads, sizeof(Shared), args->launch.stream,
           Params(*args, tiling), map_pages(args->key_cache, shape, shape.qk_dim),
           map_pages(args->value_cache, shape, shape.v_dim));
  });
}
