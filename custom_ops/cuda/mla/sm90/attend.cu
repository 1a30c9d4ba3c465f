// MLA attention for sm_90a, dense or over indices: one persistent CTA on each SM, with 64 rows at a time.
// Roles:  warpgroup 0 scores and weighs (scorer.cuh). 1 and 2 each sum half of the values (summer.cuh), and
//         between their products they load and widen (loader.cuh): no registers are left for a fourth.
// Budget: Q takes 128 of the scorer's registers, and the output 128 of each summer's.
//         That leaves shared memory to three tiles of 72 KB, and its bandwidth to reading them.
// Sync:   a stage goes from the summers to the scorer by `loaded`, and back by `weighed`.
#include "cuda/common/tensor_map.cuh"
#include "cuda/mla/entry.cuh"
#include "cuda/mla/narrow.cuh"
#include "cuda/mla/sm90/scorer.cuh"
#include "cuda/mla/sm90/summer.cuh"

namespace fda::mla {

constexpr int kThreads = 384;
constexpr int kScorerRegisters = 184, kSummerRegisters = 160;  // for a thread

__global__ void __launch_bounds__(kThreads, 1)
    wide_attend_kernel(const __grid_constant__ Params p, const __grid_constant__ CUtensorMap map) {
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < kStages) {
    Note& note = shared.notes[threadIdx.x];
    note.landed.init(kGroups), note.loaded.init(kLoaderArrivals), note.weighed.init(kRoleWarps);
    fence_async();
    if (!kQuantised) prefetch_map(map);
  }
  __syncthreads();
  if (warp < kRoleWarps) {
    grow_registers<kScorerRegisters>();
    Scorer(p, shared, warp).run();
  } else {
    shrink_registers<kSummerRegisters>();
    Summer(p, map, shared, warp - kRoleWarps).run();
  }
}

// As (column, offset in page, block, page), so that one box is a group.
CUtensorMap map_cache(const Params& p) {
  if (kQuantised) return {};
  const LatentPages& cache = p.latent_cache;
  const cuuint64_t page_bytes = p.shape.num_pages > 1 ? cache.page_bytes : cache.token_bytes;
  return tensor_map(cache.data, true,
                    {64, cuuint64_t(p.shape.page_size()), kRopeBlock + 1, cuuint64_t(p.shape.num_pages)},
                    {cuuint64_t(cache.token_bytes), 128, page_bytes}, {64, kGroupRows, kRopeBlock + 1, 1});
}

// The narrow kernel serves a quantised cache whose units are unlikely to have more than its 16 rows.
// In invariant mode the choice may not depend on the batch.
bool is_narrow(const MlaArgs& args) {
  const Shape& shape = args.shape;
  if (!kQuantised || args.indices) return kQuantised && shape.q_heads <= kWarpRows;
  return !shape.invariant && shape.tokens * shape.q_heads <= kWarpRows * shape.num_seqs;
}

int workers_per_sm(const MlaArgs& args) { return is_narrow(args) ? narrow::workers_per_sm(args.launch) : 1; }
int pass_rows(const MlaArgs& args) { return is_narrow(args) ? kWarpRows : kTileRows; }

void launch_attention(const Params& p) {
  if (is_narrow(p)) return narrow::launch_attention(p);
  static_assert(sizeof(Shared) <= kSm90SharedBytes);
  allow_shared_bytes(wide_attend_kernel, sizeof(Shared));
  launch("attending", wide_attend_kernel, p.schedule.workers, kThreads, sizeof(Shared), p.launch.stream, p,
         map_cache(p));
}

}  // namespace fda::mla
