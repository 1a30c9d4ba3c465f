// Rotary embedding, a channel at a time: x[c] becomes x[c] * cos[column] + sign * x[partner] * sin[column].
#pragma once

#include "rules/abi.h"

namespace fda {

struct RopePair {
  int partner, column;
  float sign;
};

// Where a token's cosine and sine for a column are in their tables.
FDA_INLINE int64_t rope_entry(const Prologue& p, int seq, int position, int column) {
  return seq * p.rope_seq_stride + position * p.rope_stride + column;
}
FDA_INLINE int rope_position(const Prologue& p, int token, int own_position, int column) {
  return p.positions.data ? int(p.positions.at(p.axes[column], token)) : own_position;
}

// For channel < rotary_dim.
FDA_INLINE RopePair rope_pair(int channel, int rotary_dim, bool neox) {
  if (!neox) return {channel ^ 1, channel / 2, channel % 2 ? 1.f : -1.f};
  const int half = rotary_dim / 2;
  return channel < half ? RopePair{channel + half, channel, -1.f}
                        : RopePair{channel - half, channel - half, 1.f};
}

}  // namespace fda
