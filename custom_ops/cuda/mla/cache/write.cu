// MLA's fused write. A warp takes one token: each lane has two chunks of its latent, and then the first half
// warp has the index key and the next 8 lanes have the rotary channels.
#include "cuda/common/launch.cuh"
#include "cuda/mla/chunk.cuh"

namespace fda {
namespace {

constexpr int kWarps = 4;

// RoPE at one position, for chunk lane % 16 of a row whose first kRopeDim channels turn.
class ChunkRotation {
 public:
  template <class T>
  FDA_DEVICE static ChunkRotation at(const Prologue& p, int position, bool neox) {
    const int chunk = threadIdx.x % 16;
    ChunkRotation r;
    r.turns_ = chunk * 8 < p.rotary_dim, r.neox_ = neox;
    if (!r.turns_) return r;
    const int64_t first = position * p.rope_stride + (neox ? chunk % 4 : chunk / 2) * 8;
    const Chunk cos = Chunk::load<T>(p.cos, first), sin = Chunk::load<T>(p.sin, first);
    const auto column = [&](const Chunk& c, int i) {
      return neox ? c[i] : chunk % 2 ? c[4 + i / 2] : c[i / 2];
    };
    r.cos_ = Chunk::of([&](int i) { return column(cos, i); });
    r.signed_sin_ =
        Chunk::of([&](int i) { return (neox ? chunk / 4 : i % 2) ? column(sin, i) : -column(sin, i); });
    return r;
  }

  // The whole warp calls this together.
  FDA_DEVICE Chunk apply(const Chunk& c) const {
    return Chunk::of([&](int i) {
      const float across = __shfl_xor_sync(~0u, c[i], 4), partner = neox_ ? across : c[i ^ 1];
      return turns_ ? turned(c[i], partner, cos_[i], signed_sin_[i]) : c[i];
    });
  }

 private:
  Chunk cos_, signed_sin_;
  bool turns_, neox_;
};

template <int kLanes, class F>
FDA_DEVICE float sum_over(F channel) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum += channel(i);
#pragma unroll
  for (int step = kLanes / 2; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  return sum;
}

template <class T>
FDA_DEVICE Chunk normalised(const Chunk& c, const Norm& norm, int chunk, float mean_square) {
  const float factor = 1 / sqrtf(mean_square + norm.eps);
  const Chunk weight = Chunk::load<T>(norm.weight, chunk * 8);
  return Chunk::of([&](int i) { return c[i] * factor * weight[i]; });
}

template <class T>
FDA_DEVICE Chunk layer_normalised(const MlaArgs& args, const Chunk& key, int chunk) {
  const float mean = sum_over<16>([&](int i) { return key[i]; }) / kIndexDim;
  const Chunk centred = Chunk::of([&](int i) { return key[i] - mean; });
  const float squares = sum_over<16>([&](int i) { return centred[i] * centred[i]; });
  const Chunk scaled = normalised<T>(centred, args.index_norm, chunk, squares / kIndexDim);
  const Chunk bias = Chunk::load<T>(args.index_bias, chunk * 8);
  return Chunk::of([&](int i) { return scaled[i] + bias[i]; });
}

// Stores one of a token's kMlaDim / 8 chunks. Whole warps call this together for those of the latent.
template <class T, bool kRotary>
FDA_DEVICE void store_chunk(const LatentPages& cache, uint8_t* token, int chunk, const Chunk& c) {
  const auto store_codes = [&](float scale) {
    reinterpret_cast<Codes*>(token)[chunk] = Chunk::of([&](int i) { return c[i] / scale; }).encode();
  };
  auto& tiled = *reinterpret_cast<TiledLatent*>(token);
  if (cache.format == LatentFormat::kPlain) {
    reinterpret_cast<uint4*>(token)[chunk] = c.narrow<T>();
  } else if (cache.format == LatentFormat::kFp8) {
    store_codes(load_float<T>(cache.scale, 0, cache.number));
  } else if (kRotary) {
    reinterpret_cast<uint4*>(tiled.rope)[chunk - kLatentDim / 8] = c.narrow<__nv_bfloat16>();
  } else {
    const float scale = tile_scale(c.largest_magnitude<16>());
    if (chunk % 16 == 0) tiled.scales[chunk / 16] = scale;
    store_codes(scale);
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps * 32) write_kernel(const __grid_constant__ MlaArgs args) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  wait_for_earlier();
  allow_later();
  if (token >= args.shape.tokens || refuses_scale(args, token + lane == 0)) return;
  const TokenSlot slot = plan_slots(args.plan, args.shape)[token];
  const auto load = [&](const Rows& rows, int chunk) {
    return reinterpret_cast<const uint4*>(rows.at<T>(token, 0))[chunk];
  };
  const bool has_key = lane < 16 && args.index_k.data, has_rope = lane / 8 == 2;
  const uint4 bits[3] = {
      load(args.latent, lane), load(args.latent, lane + 32),
      has_key || has_rope ? load(has_key ? args.index_k : args.k_rope, lane % 16) : uint4{}};
  if (slot.page < 0) return;
  const auto rotation = ChunkRotation::at<T>(args.prologue, slot.position, lane < 16 && args.prologue.neox);

  Chunk low = Chunk::widen<T>(bits[0]), high = Chunk::widen<T>(bits[1]), last = Chunk::widen<T>(bits[2]);
  if (const Norm& norm = args.prologue.k_norm; norm.weight.data) {
    const float squares = sum_over<32>([&](int i) { return low[i] * low[i] + high[i] * high[i]; });
    low = normalised<T>(low, norm, lane, squares / kLatentDim);
    high = normalised<T>(high, norm, lane + 32, squares / kLatentDim);
  }
  if (args.index_norm.weight.data) {
    const Chunk key = layer_normalised<T>(args, last, lane % 16);
    if (has_key) last = key;
  }
  last = rotation.apply(last);

  uint8_t* to = args.latent_cache.at(slot.page, slot.offset);
  store_chunk<T, false>(args.latent_cache, to, lane, low);
  store_chunk<T, false>(args.latent_cache, to, lane + 32, high);
  const float scale = index_scale(last.largest_magnitude<16>());
  if (has_rope) store_chunk<T, true>(args.latent_cache, to, kLatentDim / 8 + lane % 8, last);
  if (!has_key) return;
  reinterpret_cast<Codes*>(args.index_cache.codes(slot.page, slot.offset))[lane] = last.index_codes(scale);
  if (lane == 0) *args.index_cache.scale(slot.page, slot.offset) = scale;
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_mla_write(const MlaArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    launch("writing the latent cache",
           args->shape.dtype == Dtype::kFloat16 ? write_kernel<__half> : write_kernel<__nv_bfloat16>,
           ceil_div(args->shape.tokens, kWarps), kWarps * 32, 0, args->launch.stream, *args);
  });
}
