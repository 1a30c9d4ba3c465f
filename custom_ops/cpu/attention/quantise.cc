// Turns attention's output into int8 or fp8.
#include "cpu/common/elements.h"
#include "cpu/common/threads.h"
#include "rules/format.h"
#include "rules/plan.h"

namespace fda::cpu {
namespace {

void quantise_token(const QuantiseArgs args, int token) {  // a copy, which the bytes stored cannot alias
  const int dim = args.shape.v_dim, width = args.shape.q_heads * dim;
  const int64_t start = int64_t(token) * width;
  if (plan_slots(args.plan, args.shape)[token].seq < 0) {
    std::fill_n(args.to + start, width, 0);
    return;
  }
  float x[kMaxDim], shift[kMaxDim], smooth[kMaxDim];
  std::fill_n(shift, dim, 0.f);
  std::fill_n(smooth, dim, 1.f);
  for (int first = 0; first < width; first += dim) {
    widen_row({const_cast<void*>(args.from), args.shape.dtype}, start + first, dim, x);
    if (args.shift.data) widen_row(args.shift, first, dim, shift);
    if (args.smooth.data) widen_row(args.smooth, first, dim, smooth);
    for (int c = 0; c < dim; ++c)
      args.to[start + first + c] = quantise_output(args, x[c], shift[c], smooth[c]);
  }
}

}  // namespace

FDA_EXPORT const char* fda_quantise(const QuantiseArgs* args) {
  const Shape& shape = args->shape;
  run_tokens(shape.tokens, shape.q_heads * shape.v_dim, args->launch.threads,
             [&](int token) { quantise_token(*args, token); });
  return nullptr;
}

}  // namespace fda::cpu
