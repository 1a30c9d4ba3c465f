// One row's online softmax, with lanes over keys.
#pragma once

#include "cpu/attention/tile.h"

namespace fda::cpu::amx {

// 2^x within 4e-6, and exactly 1 at 0. As with cpu::exp2(), NaN stays and results under 2^-100 become 0.
FDA_HOT Vec coarse_exp2(Vec x) {
  constexpr float kMinimax[] = {0.05224232f, 0.24128028f, 0.69304484f, 1.f};
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Vec power = splat(0.01342678f);
  FDA_UNROLL for (float coefficient : kMinimax) power = mul_add(power, fraction, splat(coefficient));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100.f), _CMP_NLT_UQ), power, x);
}

class RowSoftmax {
 public:
  void start(const Tile& tile, int row, Range keys) {
    sums_ = Vec{};
    max_ = -INFINITY;
    factor_ = tile.args->scale * kLog2E;
    visible_ = intersect(tile.keys_of_row(row), keys);
  }

  Range visible() const { return visible_; }
  RowState state() const { return {max_ * factor_, sum_of_lanes(sums_)}; }

  // Turns the unscaled scores of the keys from `first_key` on into weights. If the maximum moves, it first
  // calls rescale(carry) for the row's output.
  template <int kVecs, class Rescale>
  FDA_HOT void weigh(Vec (&scores)[kVecs], int first_key, Rescale rescale) {
    const int begin = visible_.begin - first_key, end = visible_.end - first_key;
    if (begin > 0 ||
        end < kVecs * kLanes) {  // a selection: what is hidden or was not computed leaves no trace
      const unsigned count = std::max(end - begin, 0);
      FDA_UNROLL for (int i = 0; i < kVecs; ++i) {
        scores[i] = Bits(kLaneIds + (i * kLanes - begin)) < count ? scores[i] : splat(-INFINITY);
      }
    }
    Vec top = scores[0];
    FDA_UNROLL for (int i = 1; i < kVecs; ++i) top = max(scores[i], top);
    const Vec factor = splat(factor_);
    if (_mm512_cmp_ps_mask((top - max_) * factor, splat(kSlack), _CMP_GT_OQ)) {
      top = max_of_lanes(top);
      if (max_ > -INFINITY) {
        const Vec carry = exp2((max_ - top) * factor);
        rescale(carry);
        sums_ *= carry;
      }
      max_ = top[0];
    }
    const Vec base = splat(exponent_base(max_));
    Vec sums = sums_;
    FDA_UNROLL for (int i = 0; i < kVecs; ++i) sums += scores[i] = coarse_exp2((scores[i] - base) * factor);
    sums_ = sums;
  }

 private:
  // The maximum moves only for a weight that would pass 2^kSlack, so most steps never cross lanes.
  static constexpr float kSlack = 4;

  Vec sums_;   // the lanes add up to the row's sum
  float max_;  // of unscaled scores, so that it weighs exactly 1 however large it is
  float factor_;
  Range visible_;
};

FDA_HOT void scale_row(float* row, int count, Vec factor) {
  for (int c = 0; c < count; c += kLanes) store(row + c, load(row + c) * factor);
}

}  // namespace fda::cpu::amx
