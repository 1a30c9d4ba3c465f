// Copies sequences out of the cache into contiguous rows. A thread takes 8 channels of one head of one key.
#include "cuda/attention/dequantise.cuh"
#include "cuda/common/launch.cuh"
#include "rules/plan.h"

namespace fda {
namespace {

constexpr int kThreads = 256, kMostCtas = 4096;

template <class T>
FDA_DEVICE uint4 read_chunk(Format format, const Pages& cache, int page, int head, int offset, int channel) {
  if (format == Format::kPlain)
    return *reinterpret_cast<const uint4*>(cache.at<T>(page, head, offset) + channel);
  const Dequantiser<T> dequantiser(format, cache, head, channel);
  return dequantiser.values(dequantiser.load(page, offset));
}

// blockIdx.y is the sequence. K and V have one head size here.
template <class T>
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ GatherArgs args) {
  wait_for_earlier();
  allow_later();
  const Shape& shape = args.shape;
  const Sequence s = plan_sequences(args.plan)[blockIdx.y];
  const int chunks = shape.qk_dim / 8;
  for (int key = blockIdx.x; key < s.kv_len; key += gridDim.x) {
    const int page = args.table.row(blockIdx.y)[shape.entry_of(key)], token = key - s.first_position();
    for (int i = threadIdx.x; i < shape.kv_heads * chunks; i += blockDim.x) {
      const int head = i / chunks, channel = i % chunks * 8;
      const auto copy = [&](const Pages& cache, const Rows& new_rows, const Rows& to) {
        *reinterpret_cast<uint4*>(to.at<T>(s.first_key_row + key, head) + channel) =
            token >= 0 ? *reinterpret_cast<const uint4*>(new_rows.at<T>(s.q_start + token, head) + channel)
                       : read_chunk<T>(shape.format, cache, page, head, shape.offset_of(key), channel);
      };
      copy(args.key_cache, args.new_k, args.k);
      copy(args.value_cache, args.new_v, args.v);
    }
  }
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_gather(const GatherArgs* args) {
  return guarded([&] {
    const Shape& shape = args->shape;
    if (shape.num_seqs == 0 || args->key_rows == 0) return;
    DeviceGuard guard(args->launch.device);
    // One sequence may hold nearly all the keys, so each gets many CTAs.
    const dim3 grid(least(args->key_rows, most(512, kMostCtas / shape.num_seqs)), shape.num_seqs);
    const int threads = least<int>(kThreads, align_up(shape.kv_heads * shape.qk_dim / 8, 32));
    launch("gathering the cache",
           shape.dtype == Dtype::kFloat16 ? gather_kernel<__half> : gather_kernel<__nv_bfloat16>, grid,
           threads, 0, args->launch.stream, *args);
  });
}
