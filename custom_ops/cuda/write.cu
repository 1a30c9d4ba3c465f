// The fused write: bias, RoPE and norm in float32, then K and V into their pages and Q into its buffer.
// A CTA takes one token. A thread keeps one 16-byte chunk of channels, and so its cosines, across the heads.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"
#include "rules/plan.h"
#include "rules/rope.h"

namespace fda {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadsInFlight = 3;  // loads that a thread issues before it uses the first

template <class T>
FDA_DEVICE void add_chunk(float (&x)[8], uint4 chunk) {
  const uint32_t pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(pairs[i]);
    x[2 * i] += pair.x;
    x[2 * i + 1] += pair.y;
  }
}

// One thread's part of one token. blockDim.x lanes, a power of two, share a head.
template <class T>
class ChunkPrologue {
 public:
  FDA_DEVICE ChunkPrologue(const Prologue& prologue, int dim, int position)
      : p_(prologue), dim_(dim), channel_(threadIdx.x * 8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!turns(i)) continue;
      const RopePair pair = rope_pair(channel_ + i, p_.rotary_dim, p_.neox);
      cos_[i] = p_.cos[position * p_.rope_stride + pair.column];
      signed_sin_[i] = p_.sin[position * p_.rope_stride + pair.column] * pair.sign;
    }
  }

  // The whole warp calls this together. `row` is null in lanes that have no chunk.
  FDA_DEVICE uint4 apply(uint4 chunk, const T* row, int head, bool rotates, const float* norm_weight) const {
    const T* bias = p_.bias && row ? static_cast<const T*>(p_.bias) + head * dim_ : nullptr;
    float x[8] = {-0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f, -0.f};  // adding to -0 keeps every value's bits
    add_chunk<T>(x, chunk);
    if (bias) add_chunk<T>(x, *reinterpret_cast<const uint4*>(bias + channel_));
    if (p_.rotary_dim) rotate(x, rotates ? row : nullptr, bias);
    if (p_.q_norm || p_.k_norm) normalise(x, row ? norm_weight : nullptr);
    return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
  }

 private:
  FDA_DEVICE bool turns(int i) const { return channel_ + i < p_.rotary_dim; }

  FDA_DEVICE void rotate(float (&x)[8], const T* row, const T* bias) const {
    float partner[8];
    if (!p_.neox) {
#pragma unroll
      for (int i = 0; i < 8; ++i) partner[i] = x[i ^ 1];
    } else if (p_.rotary_dim % 16 == 0) {  // the partners are one other lane's chunk
      const int lane = rope_pair(channel_, p_.rotary_dim, true).partner / 8;
#pragma unroll
      for (int i = 0; i < 8; ++i) partner[i] = __shfl_sync(~0u, x[i], lane, blockDim.x);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int channel = rope_pair(channel_ + i, p_.rotary_dim, true).partner;
        if (row && turns(i)) partner[i] = float(row[channel]) + (bias ? float(bias[channel]) : -0.f);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (row && turns(i)) x[i] = x[i] * cos_[i] + partner[i] * signed_sin_[i];
    }
  }

  FDA_DEVICE void normalise(float (&x)[8], const float* weight) const {
    float squares = 0;
#pragma unroll
    for (float value : x) squares += value * value;
    for (int step = blockDim.x / 2; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
    if (!weight) return;
    const float factor = rsqrtf(__fdividef(squares, dim_) + p_.norm_eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= factor * weight[channel_ + i];
  }

  const Prologue& p_;
  const int dim_, channel_;
  float cos_[8], signed_sin_[8];
};

// Heads are numbered as in a fused row: Q, then K, then V. Without kFused there is no Q and no prologue.
template <class T, bool kFused>
__global__ void __launch_bounds__(kThreads, 3) write_kernel(const __grid_constant__ WriteArgs args) {
  const Shape& shape = args.shape;
  const int token = blockIdx.x, channel = threadIdx.x * 8;
  const int first_k = kFused ? shape.q_heads : 0, first_v = first_k + shape.kv_heads,
            heads = first_v + shape.kv_heads;
  wait_for_earlier();
  allow_later();
  const TokenSlot slot = plan_slots(args.plan, shape)[token];
  const auto source = [&](int head) -> const T* {
    if (head >= heads || channel >= (head < first_v ? shape.qk_dim : shape.v_dim)) return nullptr;
    if (kFused) return args.q.at<T>(token, head);
    return head < first_v ? args.k.at<T>(token, head) : args.v.at<T>(token, head - first_v);
  };
  uint4 chunks[kHeadsInFlight];
  const auto load = [&](int first_head) {
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      const T* row = source(first_head + i * blockDim.y + threadIdx.y);
      chunks[i] = row ? *reinterpret_cast<const uint4*>(row + channel) : uint4{};
    }
  };
  load(0);  // before the slot has arrived
  if (slot.page < 0) return;
  const int offset = slot.position & (shape.page_size() - 1);
  const ChunkPrologue<T> prologue(args.prologue, shape.qk_dim, slot.position);

  for (int first_head = 0; first_head < heads; first_head += kHeadsInFlight * blockDim.y) {
    if (first_head) load(first_head);
#pragma unroll
    for (int i = 0; i < kHeadsInFlight; ++i) {
      const int head = first_head + i * blockDim.y + threadIdx.y;
      const T* row = source(head);
      if (kFused) {
        const float* norm = head < first_k   ? args.prologue.q_norm
                            : head < first_v ? args.prologue.k_norm
                                             : nullptr;
        chunks[i] = prologue.apply(chunks[i], row, head, head < first_v, norm);
      }
      T* target = head < first_k   ? args.q_out.at<T>(token, head)
                  : head < first_v ? args.key_cache.at<T>(slot.page, head - first_k, offset)
                                   : args.value_cache.at<T>(slot.page, head - first_v, offset);
      if (row) *reinterpret_cast<uint4*>(target + channel) = chunks[i];
    }
  }
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_write(const WriteArgs* args) {
  return guarded([&] {
    const Shape& shape = args->shape;
    if (shape.tokens == 0) return;
    DeviceGuard guard(args->launch.device);
    const bool fused = args->q.data;
    int lanes = 1;
    while (lanes * 8 < std::max(shape.qk_dim, shape.v_dim)) lanes *= 2;
    const int heads = fused * shape.q_heads + 2 * shape.kv_heads;
    const int threads = std::min<int>(kThreads, align_up(ceil_div(heads, kHeadsInFlight) * lanes, 32));
    const auto kernel = !fused                           ? write_kernel<__half, false>
                        : shape.dtype == Dtype::kFloat16 ? write_kernel<__half, true>
                                                         : write_kernel<__nv_bfloat16, true>;
    launch("writing the cache", kernel, shape.tokens, dim3(lanes, threads / lanes), 0, args->launch.stream,
           *args);
  });
}
