// Finds the rows that need rules/recompute.h. A warp takes some heads of a token. The output is read only
// if a row may be misplaced, or attention has seen an Inf or NaN in it.
#include "rules/recompute.h"

#include "cuda/attention/schedule.h"
#include "cuda/attention/spoilt.cuh"
#include "cuda/common/codes.cuh"
#include "cuda/common/launch.cuh"

namespace fda {
namespace {

constexpr int kWarps = 4, kCtasPerSm = 4;
constexpr int kLoads = 8;  // of each lane

template <class T>
struct WarpLanes {
  static constexpr int kCount = 32;

  FDA_DEVICE int index() const { return threadIdx.x % 32; }
  FDA_DEVICE bool any(bool holds) const { return __any_sync(~0u, holds); }
  FDA_DEVICE float sum(float x) const {
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
  }
  FDA_DEVICE float load(const Floats& from, int64_t i) const { return load_float<T>(from, i); }
  FDA_DEVICE void store(const Floats& to, int64_t i, float x) const { static_cast<T*>(to.data)[i] = T(x); }
};

// Takes the heads from `first` on, with 2^lanes_log2 lanes to each.
template <class T, class Args>
FDA_DEVICE void check_heads(const Args& args, int token, int first, int lanes_log2) {
  const WarpLanes<T> lanes;
  const int side_by_side = 32 >> lanes_log2, end = min(first + kLoads * side_by_side, args.shape.q_heads);
  const auto load = [&](int head, int chunk) {
    return head < end && chunk * 8 < args.shape.v_dim
               ? reinterpret_cast<const uint4*>(args.out.template at<T>(token, head))[chunk]
               : uint4{};
  };
  const int seq = plan_slots(args.plan, args.shape)[token].seq;
  uint4 chunks[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i)
    chunks[i] = load(first + i * side_by_side + (lanes.index() >> lanes_log2),
                     lanes.index() & ((1 << lanes_log2) - 1));
  if (seq < 0) return;
  const bool misplaced = is_misplaced(args, seq, token);
  bool finite = true;
#pragma unroll
  for (const uint4& chunk : chunks) finite &= is_finite<T>(chunk);
  if (!lanes.any(misplaced || !finite)) return;
#pragma unroll 1
  for (int head = first; head < end; ++head)
    if (lanes.any(misplaced || !is_finite<T>(load(head, lanes.index()))))
      recompute_row<std::is_same_v<Args, ListedArgs>, 256>(args, seq, token, head, lanes);
}

template <class T, class Args>
__global__ void __launch_bounds__(kWarps * 32, kCtasPerSm)
    recompute_kernel(const __grid_constant__ Args args, const Ending* ending, int lanes_log2) {
  allow_later();
  wait_for_earlier();
  if (!may_misplace(args) && !ending->spoilt) return;
#pragma unroll 1
  for (int token = blockIdx.x * kWarps + threadIdx.x / 32; token < args.shape.tokens;
       token += gridDim.x * kWarps)
    check_heads<T>(args, token, blockIdx.y * kLoads * (32 >> lanes_log2), lanes_log2);
}

// For heads of over 256, which have no lists. A warp takes a row.
template <class T>
__global__ void __launch_bounds__(kWarps * 32)
    recompute_large_kernel(const __grid_constant__ AttendArgs args, const Ending* ending) {
  allow_later();
  wait_for_earlier();
  if (!may_misplace(args) && !ending->spoilt) return;
  const Shape& shape = args.shape;
  const WarpLanes<T> lanes;
#pragma unroll 1
  for (int row = blockIdx.x * kWarps + threadIdx.x / 32; row < shape.tokens * shape.q_heads;
       row += gridDim.x * kWarps) {
    const int token = row / shape.q_heads, head = row % shape.q_heads;
    const int seq = plan_slots(args.plan, shape)[token].seq;
    if (seq < 0) continue;
    bool is_wrong = is_misplaced(args, seq, token);
    for (int chunk = lanes.index(); chunk * 8 < shape.v_dim; chunk += 32)
      is_wrong |= !is_finite<T>(reinterpret_cast<const uint4*>(args.out.at<T>(token, head))[chunk]);
    if (lanes.any(is_wrong)) recompute_row<false, 512>(args, seq, token, head, lanes);
  }
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_recompute(const AttendArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const Shape& shape = args->shape;
    if (most(shape.qk_dim, shape.v_dim) > 256) {
      return launch("checking the output",
                    shape.dtype == Dtype::kFloat16 ? recompute_large_kernel<__half>
                                                   : recompute_large_kernel<__nv_bfloat16>,
                    kCtasPerSm * sms_for(args->launch), kWarps * 32, 0, args->launch.stream, *args,
                    Schedule::ending_of(args->plan, shape));
    }
    int lanes_log2 = 0;
    while (8 << lanes_log2 < shape.v_dim) ++lanes_log2;
    const int columns = ceil_div(shape.q_heads, kLoads * (32 >> lanes_log2));
    const int resident = ceil_div(kCtasPerSm * sms_for(args->launch), columns);
    const dim3 grid(least<int>(ceil_div(shape.tokens, kWarps), resident), columns);
    const auto run = [&](auto own) {
      using Args = decltype(own);
      launch("checking the output",
             shape.dtype == Dtype::kFloat16 ? recompute_kernel<__half, Args>
                                            : recompute_kernel<__nv_bfloat16, Args>,
             grid, kWarps * 32, 0, args->launch.stream, own, Schedule::ending_of(args->plan, shape),
             lanes_log2);
    };
    args->is_listed() ? run(listed(*args)) : run(*args);
  });
}
