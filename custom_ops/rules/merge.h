// Merges attention's results over disjoint sets of keys, each weighted by its sum of exponentials.
#pragma once

#include <cmath>

#include "rules/abi.h"

namespace fda {

constexpr int kMaxMergedParts = 8;

struct MergedPart {
  Rows out;
  Dtype dtype;
  const float* lse;  // [tokens, heads]
  int64_t lse_token_stride, lse_head_stride;

  FDA_INLINE float lse_at(int token, int head) const {
    return lse[token * lse_token_stride + head * lse_head_stride];
  }
};

struct MergeArgs {
  Launch launch;
  int tokens, heads, dim, count;
  MergedPart parts[kMaxMergedParts];
  Floats out;  // dense [tokens, heads, dim]
  float* lse;  // dense [tokens, heads]
};

using MergeFunction = const char*(const MergeArgs* args);  // fda_merge

// Calls add(part, weight) for each part in which the row saw a key: the others' outputs may hold anything.
// Returns the row's log-sum-exp.
template <class Add>
FDA_INLINE float merge_row(const MergeArgs& args, int token, int head, Add add) {
  float max = -INFINITY, sum = 0;
  for (int i = 0; i < args.count; ++i) max = fmaxf(max, args.parts[i].lse_at(token, head));
  for (int i = 0; i < args.count; ++i) {
    const float lse = args.parts[i].lse_at(token, head);
    if (lse != -INFINITY) sum += expf(lse - max);
  }
  for (int i = 0; i < args.count; ++i) {
    const float lse = args.parts[i].lse_at(token, head);
    if (lse != -INFINITY) add(args.parts[i], expf(lse - max) / sum);
  }
  return max + logf(sum);
}

}  // namespace fda
