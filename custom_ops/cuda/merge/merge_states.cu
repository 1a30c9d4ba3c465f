// merge_states() on a GPU. A thread takes 8 channels of one row.
#include "cuda/common/codes.cuh"
#include "cuda/common/launch.cuh"
#include "rules/merge.h"

namespace fda {
namespace {

constexpr int kThreads = 256;

template <class T>
FDA_DEVICE void add_chunk(const T* from, float weight, float (&sums)[8]) {
  alignas(16) T x[8];
#pragma unroll
  for (int i = 0; i < int(sizeof x / 16); ++i)
    reinterpret_cast<uint4*>(x)[i] = reinterpret_cast<const uint4*>(from)[i];
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, float(x[i]), sums[i]);
}

template <class T>
FDA_DEVICE void store_chunk(const float (&sums)[8], T* to) {
  alignas(16) T x[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = T(sums[i]);
#pragma unroll
  for (int i = 0; i < int(sizeof x / 16); ++i)
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(x)[i];
}

template <class F>
FDA_DEVICE void with_element(Dtype dtype, F f) {
  dtype == Dtype::kFloat32 ? f(float()) : dtype == Dtype::kFloat16 ? f(__half()) : f(__nv_bfloat16());
}

__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ MergeArgs args) {
  wait_for_earlier();
  allow_later();
  const unsigned chunks = args.dim / 8, index = blockIdx.x * kThreads + threadIdx.x, row = index / chunks;
  const int token = row / args.heads, head = row % args.heads, channel = index % chunks * 8;
  if (token >= args.tokens) return;
  float sums[8] = {};
  const float lse = merge_row(args, token, head, [&](const MergedPart& part, float weight) {
    with_element(part.dtype,
                 [&](auto x) { add_chunk(part.out.at<decltype(x)>(token, head) + channel, weight, sums); });
  });
  with_element(args.out.dtype, [&](auto x) {
    store_chunk(sums, static_cast<decltype(x)*>(args.out.data) + int64_t(index) * 8);
  });
  if (channel == 0) args.lse[row] = lse;
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_merge(const MergeArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const int64_t chunks = int64_t(args->tokens) * args->heads * (args->dim / 8);
    launch("merging states", merge_kernel, unsigned((chunks + kThreads - 1) / kThreads), kThreads, 0,
           args->launch.stream, *args);
  });
}
