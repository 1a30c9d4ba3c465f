// Multi-head latent attention and its indexer: the descriptors, the byte layouts and the order of a top-k.
// A token's key is its latent and then its rotary channels.
// Its value is the latent, and all heads share both.
#pragma once

#include <cfloat>
#include <cstring>

#include "rules/format.h"
#include "rules/plan.h"

namespace fda {

constexpr int kLatentDim = 512, kRopeDim = 64, kMlaDim = kLatentDim + kRopeDim;
constexpr int kIndexDim = 128;  // of which the first kRopeDim turn
constexpr int kMaxMlaHeads = 128;

enum class LatentFormat : int {
  kPlain,    // kMlaDim values of the model's dtype
  kFp8,      // kMlaDim codes, e4m3(x / scale)
  kFp8DsMla  // a TiledLatent, as in vLLM and FlashMLA
};

struct TiledLatent {
  static constexpr int kTile = 128;

  uint8_t codes[kLatentDim];  // e4m3(x / its tile's scale)
  float scales[kLatentDim / kTile];
  uint16_t rope[kRopeDim];  // bfloat16, whatever the model's dtype
};
static_assert(sizeof(TiledLatent) == 656);

FDA_INLINE float tile_scale(float largest_magnitude) { return fmaxf(largest_magnitude / kFp8Max, FLT_MIN); }

// Of an index key or query: the next power of two, taken from the bits so that every back end agrees.
FDA_INLINE float index_scale(float largest_magnitude) {
  float scale = fmaxf(largest_magnitude, 1e-4f) / kFp8Max;
  uint32_t bits;
  memcpy(&bits, &scale, sizeof bits);
  bits = (bits + 0x7fffff) & 0x7f800000;
  memcpy(&scale, &bits, sizeof scale);
  return scale;
}

// Larger for a larger score, and among equal ones for the lower position. -0 equals 0.
FDA_INLINE uint64_t rank_of(float score, int position) {
  uint32_t bits;
  score += 0.f;
  memcpy(&bits, &score, sizeof bits);
  return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(position);
}
FDA_INLINE int position_of(uint64_t rank) { return ~uint32_t(rank); }

// [pages, page_size, a token]
struct LatentPages {
  uint8_t* data;
  int64_t page_bytes, token_bytes;
  LatentFormat format;
  Floats scale;  // [1], of kFp8
  float number;  // in place of a missing `scale`

  FDA_INLINE uint8_t* at(int page, int offset) const {
    return data + page * page_bytes + offset * token_bytes;
  }
};

// A page holds its tokens' kIndexDim codes each, and then their scales.
struct IndexPages {
  uint8_t* data;
  int64_t page_bytes;
  int page_size;

  FDA_INLINE uint8_t* codes(int page, int offset) const {
    return data + page * page_bytes + offset * kIndexDim;
  }
  FDA_INLINE float* scale(int page, int offset) const {
    return reinterpret_cast<float*>(codes(page, page_size)) + offset;
  }
};

// [tokens, count], with -1 for none.
struct Indices {
  int* data;
  int64_t stride;
  int count;

  FDA_INLINE explicit operator bool() const { return count; }
  FDA_INLINE int* row(int token) const { return data + token * stride; }
};

// One descriptor serves every entry point, since a step's calls share most of it. What a call lacks is null.
//
//   fda_mla_write      latent, k_rope -> latent_cache, and index_k -> index_cache
//   fda_mla_gather     latent_cache -> out [key rows, 1, kMlaDim], each sequence from its first_key_row on
//   fda_mla_attend     q, latent_cache, indices -> out, lse
//   fda_mla_select     q [tokens, heads, kIndexDim], weights, index_cache -> chosen
//   fda_mla_positions  indices -> chosen, as positions. The indices are rows of the step
//                      for a sequence with a prompt, and otherwise slots
struct MlaArgs {
  Launch launch;
  Shape shape;
  PageTable table;
  const int* prompt;
  const void* plan;
  FaultFlag fault;  // for a bad scale, or a bad entry of `indices`
  LatentPages latent_cache;
  IndexPages index_cache;
  Rows latent, k_rope, index_k, q, out;
  Prologue prologue;  // the table, with the index's pairing, and as k_norm the latent's norm
  Norm index_norm;    // a LayerNorm
  Floats index_bias;
  Floats weights;  // [tokens, heads]
  int64_t weights_stride;
  Indices indices, chosen;
  float scale;
  float* lse;
  void* scratch;  // on a GPU, for attend and select: one for each plan, library and number of indices
  bool prepared;  // an earlier call on this stream has had this scratch, and has waited for the plan
};

using MlaFunction = const char*(const MlaArgs* args);
// fda_mla_scratch_bytes, of a GPU's attend and select libraries.
// It reads shapes, and no memory of the device.
using MlaBytesFunction = const char*(const MlaArgs* args, int64_t* bytes);

// Whether the latent cache's scale is bad, which one `reporter` among the callers makes known.
FDA_INLINE bool refuses_scale(const MlaArgs& args, bool reporter) {
  const bool bad = is_bad_scale(args.latent_cache.scale, 0);
  if (bad && reporter) report(args.fault, Fault::kScale, 0);
  return bad;
}

// Calls f(page, offset) for one of a sequence's keys.
template <class F>
FDA_INLINE auto at_key(const MlaArgs& args, int seq, int key, F f) {
  return f(args.table.row(seq)[args.shape.entry_of(key)], args.shape.offset_of(key));
}

}  // namespace fda
