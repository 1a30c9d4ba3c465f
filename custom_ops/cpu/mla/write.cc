// Stores a step's tokens in the latent and index caches, and copies latents back out to contiguous rows.
#include "cpu/common/prologue.h"
#include "cpu/common/threads.h"
#include "cpu/mla/rows.h"

namespace fda::cpu {
namespace {

void write_latent(const MlaArgs& args, int token, const TokenSlot& slot) {
  float x[kMlaDim];
  load_row(args, args.latent, token, 0, kLatentDim, x);
  load_row(args, args.k_rope, token, 0, kRopeDim, x + kLatentDim);
  Prologue interleaved = args.prologue;
  interleaved.neox = false;
  if (interleaved.k_norm.weight.data) normalize(x, kLatentDim, interleaved.k_norm);
  Rotation(interleaved, slot).apply(x + kLatentDim);
  LatentCodec(args).write(x, args.latent_cache.at(slot.page, slot.offset));
}

void write_index_key(const MlaArgs& args, int token, const TokenSlot& slot) {
  float x[kIndexDim], bias[kIndexDim];
  load_row(args, args.index_k, token, 0, kIndexDim, x);
  if (args.index_norm.weight.data) {
    Vec sums = {};
    for (int c = 0; c < kIndexDim; c += kLanes) sums += load(x + c);
    const float mean = sum_of_lanes(sums) / kIndexDim;
    for (float& value : x) value -= mean;
    normalize(x, kIndexDim, args.index_norm);
    widen_row(args.index_bias, 0, kIndexDim, bias);
    for (int c = 0; c < kIndexDim; ++c) x[c] += bias[c];
  }
  Rotation(args.prologue, slot).apply(x);
  const float scale = index_scale(largest_magnitude(x, kIndexDim));
  *args.index_cache.scale(slot.page, slot.offset) = scale;
  encode(x, kIndexDim, scale, args.index_cache.codes(slot.page, slot.offset));
}

}  // namespace

FDA_EXPORT const char* fda_mla_write(const MlaArgs* args) {
  run_tokens(args->shape.tokens, 4 * kMlaDim, args->launch.threads, [&](int token) {
    const TokenSlot slot = plan_slots(args->plan, args->shape)[token];
    if (slot.page < 0) return;
    write_latent(*args, token, slot);
    if (args->index_k.data) write_index_key(*args, token, slot);
  });
  return nullptr;
}

FDA_EXPORT const char* fda_mla_gather(const MlaArgs* args) {
  const LatentCodec codec(*args);
  for (int seq = 0; seq < args->shape.num_seqs; ++seq) {
    const Sequence sequence = plan_sequences(args->plan)[seq];
    run_tokens(sequence.kv_len, kMlaDim, args->launch.threads, [&](int key) {
      float x[kMlaDim];
      codec.read(latent_of(*args, seq, key), x);
      store_row(*args, x, kMlaDim, sequence.first_key_row + key, 0);
    });
  }
  return nullptr;
}

}  // namespace fda::cpu
