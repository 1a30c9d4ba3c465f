// Rotary embedding, a channel at a time: x[c] becomes x[c] * cos[column] + sign * x[partner] * sin[column].
#pragma once

#include "rules/abi.h"

namespace fda {

struct RopePair {
  int partner, column;
  float sign;
};

// For channel < rotary_dim.
FDA_INLINE RopePair rope_pair(int channel, int rotary_dim, bool neox) {
  if (!neox) return {channel ^ 1, channel / 2, channel % 2 ? 1.f : -1.f};
  const int half = rotary_dim / 2;
  return channel < half ? RopePair{channel + half, channel, -1.f}
                        : RopePair{channel - half, channel - half, 1.f};
}

}  // namespace fda
