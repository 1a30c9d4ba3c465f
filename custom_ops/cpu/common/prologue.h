// RoPE and the RMS norm, on a row of float32.
#pragma once

#include <cmath>

#include "cpu/common/elements.h"
#include "rules/mla.h"
#include "rules/rope.h"

namespace fda::cpu {

// A token's rotation, spread over the channels once for all of its heads. Only M-RoPE reads `token`.
class Rotation {
 public:
  Rotation(const Prologue& prologue, const TokenSlot& slot, int token = 0) : dim_(prologue.rotary_dim) {
    for (int c = 0; c < dim_; ++c) {
      const RopePair pair = rope_pair(c, dim_, prologue.neox);
      const int64_t entry = rope_entry(
          prologue, slot.seq, rope_position(prologue, token, slot.position, pair.column), pair.column);
      partner_[c] = pair.partner;
      cos_[c] = widen_one(prologue.cos, entry);
      sin_[c] = widen_one(prologue.sin, entry) * pair.sign;
    }
  }

  bool turns() const { return dim_ > 0; }

  void apply(float* x) const {
    float partners[kMaxDim];
    for (int c = 0; c < dim_; ++c) partners[c] = x[partner_[c]];
    for (int c = 0; c < dim_; ++c) x[c] = x[c] * cos_[c] + partners[c] * sin_[c];
  }

 private:
  int dim_, partner_[kMaxDim];
  float cos_[kMaxDim], sin_[kMaxDim];
};

// `x` is padded with zeros to whole vectors.
inline void normalize(float* x, int dim, const Norm& norm) {
  float weights[kMlaDim];
  widen_row(norm.weight, 0, dim, weights);
  Vec squares = {};
  for (int c = 0; c < dim; c += kLanes) squares = mul_add(load(x + c), load(x + c), squares);
  const float factor = 1.f / std::sqrt(sum_of_lanes(squares) / dim + norm.eps);
  for (int c = 0; c < dim; ++c) x[c] = x[c] * factor * weights[c];
}

}  // namespace fda::cpu
