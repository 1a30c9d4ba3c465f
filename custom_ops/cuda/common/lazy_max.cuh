// A running maximum that seldom moves, for weights that are rounded to T.
#pragma once

#include "cuda/common/ptx.cuh"
#include "rules/softmax.h"

namespace fda {

// A row's `max` is set kHeadroom below its largest exponent, which keeps small fp16 weights from underflow.
// It stays until an exponent exceeds it by kMaxLag,
// so after the first tiles the output is almost never rescaled.
template <class T>
constexpr float kHeadroom = kIsHalf<T> ? 6 : 0;
template <class T>
constexpr float kMaxLag = kHeadroom<T> + 8;

// The largest of the four lanes that hold a row of an accumulator.
FDA_DEVICE float over_columns(float own) {
  own = fmaxf(own, __shfl_xor_sync(~0u, own, 1));
  return fmaxf(own, __shfl_xor_sync(~0u, own, 2));
}

// Returns the factor for the row's output so far.
template <class T>
FDA_DEVICE float follow_peak(RowState& row, float peak, float lag = kMaxLag<T>) {
  const float max = peak > row.max + lag ? peak - kHeadroom<T> : row.max;
  const float carry = carry_factor(row.max, max);
  row = {max, __fmul_rn(row.sum, carry)};
  return carry;
}

}  // namespace fda
