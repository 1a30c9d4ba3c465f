// merge_states() on the CPU.
#include "cpu/common/elements.h"
#include "cpu/common/threads.h"
#include "rules/merge.h"

namespace fda::cpu {

FDA_EXPORT const char* fda_merge(const MergeArgs* args) {
  const int64_t width = int64_t(args->heads) * args->dim;
  run_tokens(args->tokens, width * args->count, args->launch.threads, [&](int token) {
    for (int head = 0; head < args->heads; ++head) {
      const int64_t row = int64_t(token) * args->heads + head;
      for (int first = 0; first < args->dim; first += kMaxDim) {
        const int dim = std::min(kMaxDim, args->dim - first);
        float sums[kMaxDim] = {}, x[kMaxDim];
        args->lse[row] = merge_row(*args, token, head, [&](const MergedPart& part, float weight) {
          const Rows& rows = part.out;
          widen_row({rows.data, part.dtype}, token * rows.token_stride + head * rows.head_stride + first, dim,
                    x);
          for (int c = 0; c < dim; ++c) sums[c] += weight * x[c];
        });
        with_element(args->out.dtype, [&](auto element) {
          narrow_row(sums, dim, static_cast<decltype(element)*>(args->out.data) + row * args->dim + first);
        });
      }
    }
  });
  return nullptr;
}

}  // namespace fda::cpu
