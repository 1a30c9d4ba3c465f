// What happens to a score between the product of a query with a key and the softmax. Both kernels call this,
// one with keys in the lanes and one with rows, and get the same bits.
#pragma once

#include "cpu/common/simd.h"
#include "rules/format.h"
#include "rules/softmax.h"

namespace fda::cpu {

// A row's own terms, as exponents of 2.
template <class Float, class Int>
struct RowTerms {
  Float bias;   // what the zero points of K add to each of its products
  Float slope;  // of ALiBi
  Int position;
};

// soft_capped() of rules/softmax.h, in each lane.
FDA_HOT Vec soft_capped(Vec z, float cap, float inverse_cap) {
  const Vec x = z * inverse_cap, square = x * x;
  const Vec near = z * mul_add(square, mul_add(square, splat(2.f / 15), splat(-1.f / 3)), splat(1));
  const Vec decay = exp2(in_register(magnitudes(x) * (-2 * kLog2E)));
  const Vec far = cap * ((1 - decay) / (1 + decay));
  return square < 1.f / 64 ? near : z < 0 ? -far : far;
}

class Scoring {
 public:
  Scoring() = default;
  explicit Scoring(const AttendArgs& args)
      : cap_(args.soft_cap * kLog2E),
        inverse_cap_(cap_ ? 1 / cap_ : 0),
        sloped_(args.slopes.data),
        adjusts_(cap_ || sloped_ || by_token(args.shape.format) || args.shape.format == Format::kInt4) {}

  // False if a product is a score already.
  bool adjusts() const { return adjusts_; }

  FDA_HOT Vec adjust(Vec product, const RowTerms<Vec, Ints>& row, Ints key, Vec key_scale) const {
    Vec z = mul_add(product, key_scale, row.bias);
    if (cap_) z = soft_capped(z, cap_, inverse_cap_);
    return sloped_ ? mul_add(row.slope, __builtin_convertvector(key - row.position, Vec), z) : z;
  }

 private:
  float cap_, inverse_cap_;
  bool sloped_, adjusts_;
};

// The masks are selections, so a hidden NaN leaves no trace. This keeps a score if begin <= key < end,
FDA_HOT Vec mask_scores(Vec scores, Ints key, Ints begin, Ints end) {
  return Bits(key - begin) < Bits(end - begin) ? scores : splat(-INFINITY);
}

// and this if `bit` is set in `seen`.
FDA_HOT Vec mask_scores(Vec scores, Bits seen, Bits bit) {
  return (seen & bit) != 0 ? scores : splat(-INFINITY);
}

}  // namespace fda::cpu
