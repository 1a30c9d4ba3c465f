// Quantises attention's output. A CTA takes one token, and a thread 8 channels at a time.
#include "cuda/common/codes.cuh"
#include "cuda/common/launch.cuh"
#include "rules/plan.h"

namespace fda {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) quantise_kernel(const __grid_constant__ QuantiseArgs args) {
  wait_for_earlier();
  allow_later();
  const int width = args.shape.q_heads * args.shape.v_dim;
  const int64_t start = int64_t(blockIdx.x) * width;
  const bool live = plan_slots(args.plan, args.shape)[blockIdx.x].seq >= 0;
  for (int first = threadIdx.x * 8; first < width; first += kThreads * 8) {
    const uint4 chunk = *reinterpret_cast<const uint4*>(static_cast<const T*>(args.from) + start + first);
    const uint32_t pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    uint64_t codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = unpack<T>(pairs[i / 2]);
      const uint64_t code =
          quantise_output(args, i % 2 ? pair.y : pair.x, load_float<T>(args.shift, first + i, 0),
                          load_float<T>(args.smooth, first + i, 1));
      codes |= code << 8 * i;
    }
    *reinterpret_cast<uint64_t*>(args.to + start + first) = live ? codes : 0;
  }
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_quantise(const QuantiseArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    launch("quantising the output",
           args->shape.dtype == Dtype::kFloat16 ? quantise_kernel<__half> : quantise_kernel<__nv_bfloat16>,
           args->shape.tokens, kThreads, 0, args->launch.stream, *args);
  });
}
