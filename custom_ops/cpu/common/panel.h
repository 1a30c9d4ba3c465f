// The arithmetic of a panel: up to kPanelVecs vectors of query rows. Lanes run over rows, so Q and the output
// are kept transposed, elements of K and V are broadcast, and softmax never crosses lanes. It knows nothing
// of dtypes or pages: keys and values are float32 rows, kPitch apart.
#pragma once

#include "cpu/common/prefetch.h"

namespace fda::cpu {

// A product's accumulators are kStrip x kPanelVecs registers: 24 of AVX-512's 32, 12 of AVX2's 16, and 8
// where a multiplication needs a register of its own.
constexpr int kStrip = kLanes == 16 ? 8 : 4, kPanelVecs = kLanes == 4 ? 2 : 3;
constexpr int kPanelRows = kPanelVecs * kLanes;

using Column = Vec[kPanelVecs];  // one number for each row of a panel

// Calls f(std::integral_constant<int, vecs>{}).
template <int kVecs = kPanelVecs, class F>
FDA_HOT void with_vecs(int vecs, F f) {
  if constexpr (kVecs > 1) {
    if (vecs < kVecs) return with_vecs<kVecs - 1>(vecs, f);
  }
  f(std::integral_constant<int, kVecs>{});
}

// sums[s] += a[s * kStripStride + i * kDepthStride] * b[i], for every kStep-th i below depth.
template <int kStripStride, int kDepthStride, int kStep = 1, int kVecs>
FDA_HOT void multiply(const float* a, const Column* b, int depth, Vec (&sums)[kStrip][kVecs]) {
  _Pragma("GCC unroll 4") for (int i = 0; i < depth; i += kStep) {
    FDA_UNROLL for (int s = 0; s < kStrip; ++s) {
      const Vec factor = splat(a[s * kStripStride + i * kDepthStride]);
      FDA_UNROLL for (int v = 0; v < kVecs; ++v) sums[s][v] = mul_add(factor, b[i][v], sums[s][v]);
    }
  }
}

// One step of the online softmax: turns scores into weights, and sets `carry`.
template <int kVecs>
void weigh(Column* scores, Range slots, Column& maxima, Column& sums, Column& carry) {
  Vec top[kVecs], base[kVecs], sum[kVecs] = {};
  FDA_UNROLL for (int v = 0; v < kVecs; ++v) top[v] = maxima[v];
  for (int i = slots.begin; i < slots.end; ++i) {
    FDA_UNROLL for (int v = 0; v < kVecs; ++v) top[v] = max(scores[i][v], top[v]);
  }
  FDA_UNROLL for (int v = 0; v < kVecs; ++v) base[v] = exponent_bases(top[v]);
  for (int i = slots.begin; i < slots.end; ++i) {
    FDA_UNROLL for (int v = 0; v < kVecs; ++v) sum[v] += scores[i][v] = exp2(scores[i][v] - base[v]);
  }
  FDA_UNROLL for (int v = 0; v < kVecs; ++v) {
    carry[v] = exp2(maxima[v] - base[v]);
    sums[v] = mul_add(sums[v], carry[v], sum[v]);
    maxima[v] = top[v];
  }
}

// Not inlined, as a product needs every register.
template <int kVecs, int kPitch>
__attribute__((noinline)) void add_values(const float* values, const Column* weights, Range slots,
                                          const Column& carry, int dim, Column* out, RowPrefetcher& ahead) {
  for (int c = 0; c < dim; c += kStrip) {
    ahead.advance();
    Vec sums[kStrip][kVecs] = {};
    multiply<1, kPitch>(values + slots.begin * kPitch + c, weights + slots.begin, slots.size(), sums);
    FDA_UNROLL for (int s = 0; s < kStrip; ++s) {
      FDA_UNROLL for (int v = 0; v < kVecs; ++v) out[c + s][v] = mul_add(out[c + s][v], carry[v], sums[s][v]);
    }
  }
}

}  // namespace fda::cpu
