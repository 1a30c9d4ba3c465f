// The rows of MLA's inputs and caches, to float32 and back.
#pragma once

#include <new>

#include "cpu/common/codes.h"
#include "rules/mla.h"

namespace fda::cpu {

inline void load_row(const MlaArgs& args, const Rows& rows, int token, int head, int dim, float* to) {
  widen_row({rows.data, args.shape.dtype}, token * rows.token_stride + head * rows.head_stride, dim, to);
}

inline void store_row(const MlaArgs& args, const float* from, int dim, int token, int head) {
  with_element(args.shape.dtype,
               [&](auto element) { narrow_row(from, dim, args.out.at<decltype(element)>(token, head)); });
}

inline void encode(const float* x, int dim, float scale, uint8_t* to) {
  for (int c = 0; c < dim; ++c) to[c] = encode_e4m3(x[c] / scale);
}

FDA_HOT void decode(const uint8_t* codes, int dim, float scale, float* to) {
  const Vec factor = scale / widened_one(Format::kFp8);
  for (int c = 0; c < dim; c += kSpan<Fp8> * kLanes) {
    Vec span[kSpan<Fp8>];
    widen_span(reinterpret_cast<const Fp8*>(codes + c), span);
    FDA_UNROLL for (int i = 0; i < kSpan<Fp8>; ++i) store(to + c + i * kLanes, span[i] * factor);
  }
}

// A latent cache's tokens as kMlaDim floats.
class LatentCodec {
 public:
  explicit LatentCodec(const MlaArgs& args)
      : format_(args.latent_cache.format),
        dtype_(args.shape.dtype),
        scale_(args.latent_cache.scale.data ? widen_one(args.latent_cache.scale, 0)
                                            : args.latent_cache.number) {}

  int token_bytes() const {
    if (format_ == LatentFormat::kFp8DsMla) return sizeof(TiledLatent);
    return kMlaDim * (format_ == LatentFormat::kFp8 ? 1 : dtype_ == Dtype::kFloat32 ? 4 : 2);
  }

  void read(const void* from, float* to) const {
    if (format_ == LatentFormat::kPlain) return widen_row({const_cast<void*>(from), dtype_}, 0, kMlaDim, to);
    if (format_ == LatentFormat::kFp8) return decode(static_cast<const uint8_t*>(from), kMlaDim, scale_, to);
    const auto& token = *static_cast<const TiledLatent*>(from);
    for (int c = 0; c < kLatentDim; c += kTile)
      decode(token.codes + c, kTile, token.scales[c / kTile], to + c);
    widen_row(reinterpret_cast<const BFloat16*>(token.rope), kRopeDim, to + kLatentDim);
  }

  void write(const float* from, void* to) const {
    if (format_ == LatentFormat::kPlain) {
      return with_element(
          dtype_, [&](auto element) { narrow_row(from, kMlaDim, static_cast<decltype(element)*>(to)); });
    }
    if (format_ == LatentFormat::kFp8) return encode(from, kMlaDim, scale_, static_cast<uint8_t*>(to));
    auto& token = *static_cast<TiledLatent*>(to);
    for (int c = 0; c < kLatentDim; c += kTile) {
      token.scales[c / kTile] = tile_scale(largest_magnitude(from + c, kTile));
      encode(from + c, kTile, token.scales[c / kTile], token.codes + c);
    }
    narrow_row(from + kLatentDim, kRopeDim, reinterpret_cast<BFloat16*>(token.rope));
  }

 private:
  static constexpr int kTile = TiledLatent::kTile;

  const LatentFormat format_;
  const Dtype dtype_;
  const float scale_;
};

inline const void* latent_of(const MlaArgs& args, int seq, int key) {
  return at_key(args, seq, key, [&](int page, int offset) { return args.latent_cache.at(page, offset); });
}

// Runs an entry point's body, which takes all its memory before it starts any thread.
template <class Body>
const char* with_scratch(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "MLA on the CPU ran out of memory for its scratch space";
  }
}

}  // namespace fda::cpu
