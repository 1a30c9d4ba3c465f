// Finds the rows that need rules/recompute.h. A CTA takes one token, and a warp some of its heads.
#include "rules/recompute.h"

#include "cuda/codes.cuh"
#include "cuda/launch.cuh"

namespace fda {
namespace {

constexpr int kWarps = 8, kHeadsInFlight = 4;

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

// One more in an exponent of all ones carries into the sign.
template <class T>
FDA_DEVICE bool is_finite(uint4 chunk) {
  constexpr uint32_t kExponents = kIsHalf<T> ? 0x7c007c00 : 0x7f807f80, kOnes = 0x80008000 - kExponents;
  const auto carries = [](uint32_t pair) { return (pair & kExponents) + kOnes; };
  return !((carries(chunk.x) | carries(chunk.y) | carries(chunk.z) | carries(chunk.w)) & 0x80008000);
}

template <class T>
__global__ void __launch_bounds__(kWarps * 32) recompute_kernel(const __grid_constant__ AttendArgs args) {
  wait_for_earlier();
  allow_later();
  const WarpLanes<T> lanes;
  const int token = blockIdx.x, heads = args.shape.q_heads;
  const int seq = plan_slots(args.plan, args.shape)[token].seq;
  for (int first = threadIdx.x / 32 * kHeadsInFlight; first < heads; first += kWarps * kHeadsInFlight) {
    uint4 chunks[kHeadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      if (first + i < heads && lanes.index() * 8 < args.shape.v_dim)
        chunks[i] = reinterpret_cast<const uint4*>(args.out.at<T>(token, first + i))[lanes.index()];
    }
    if (seq < 0) return;
    unsigned wrong = is_misplaced(args, seq, token) ? ~0u : 0;
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) wrong |= lanes.any(!is_finite<T>(chunks[i])) << i;
#pragma unroll 1
    for (int i = 0; wrong && i < min(kHeadsInFlight, heads - first); ++i)
      if (wrong >> i & 1) recompute_row(args, seq, token, first + i, lanes);
  }
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_recompute(const AttendArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const Shape& shape = args->shape;
    launch("checking the output",
           shape.dtype == Dtype::kFloat16 ? recompute_kernel<__half> : recompute_kernel<__nv_bfloat16>,
           shape.tokens, 32 * std::min(kWarps, ceil_div(shape.q_heads, kHeadsInFlight)), 0,
           args->launch.stream, *args);
  });
}
