// A row's result over some of its keys, and how those are put together.
#pragma once

#include <algorithm>

#include "rules/softmax.h"

namespace fda::cpu {

template <int kDim>
struct PartialRow {
  RowState state;
  float out[kDim];
};

// Adds a later range of keys to a row's total. An empty state on either side leaves the other as it is, but
// for the sign of zeros. Never inlined, so that it rounds alike wherever it is called.
template <int kDim>
__attribute__((noinline)) void fold(PartialRow<kDim>& total, RowState state, const float* out, int dim) {
  const float max = std::max(total.state.max, state.max);
  const float old_carry = carry_factor(total.state.max, max), carry = carry_factor(state.max, max);
  total.state = {max, total.state.sum * old_carry + state.sum * carry};
  for (int c = 0; c < dim; ++c) total.out[c] = total.out[c] * old_carry + out[c] * carry;
}

}  // namespace fda::cpu
