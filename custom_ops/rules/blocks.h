// The block-sparse rule, which hides keys on top of a causal mask. A row sees the `local` blocks that end
// with its own, and before them every `stride`-th block, in a phase that depends on its head.
#pragma once

#include "rules/mask.h"

namespace fda {

// A row sees every key from here on. It never decreases with the position.
FDA_INLINE int first_local_key(const BlockPattern& pattern, int position) {
  return most((position >> pattern.size_log2) - pattern.local + 1, 0) << pattern.size_log2;
}

// The pattern of one query head.
class HeadBlocks {
 public:
  FDA_INLINE HeadBlocks(const BlockPattern& pattern, int head)
      : pattern_(pattern),
        phase_((pattern.first_head + head) / pattern.heads_alike * pattern.step + pattern.phase) {}

  FDA_INLINE int first_local_key(int position) const { return fda::first_local_key(pattern_, position); }

  // The first block from this one on that the stride reaches.
  FDA_INLINE int first_vertical(int block = 0) const {
    return block + pattern_.stride - 1 - pattern_.remainder(block + phase_ - 1);
  }

  // The first unbroken run of `keys` that a row sees, or an empty one at their end.
  // It covers what later rows see of them too.
  FDA_INLINE Range first_run(int position, Range keys) const {
    const int log2 = pattern_.size_log2, local = first_local_key(position);
    const int vertical = first_vertical(keys.begin >> log2);
    const Range run =
        vertical < local >> log2 ? Range{vertical << log2, (vertical + 1) << log2} : Range{local, keys.end};
    return {least(most(keys.begin, run.begin), keys.end), least(keys.end, run.end)};
  }

  // About how many of `keys` that row sees.
  FDA_INLINE int count_seen(int position, Range keys) const {
    const int strided = most(least(first_local_key(position), keys.end) - keys.begin, 0);
    return keys.size() - strided + strided / pattern_.stride;
  }

 private:
  const BlockPattern& pattern_;
  const int phase_;
};

// The query heads that may share a tile: a whole group if they see the same blocks, or else one, so that no
// row pays for its neighbours' blocks.
FDA_INLINE int packed_heads(const BlockPattern& pattern, int group_size) {
  return pattern.phases > 1 ? 1 : group_size;
}

}  // namespace fda
