// Which keys a query row sees. Both ends never decrease with the row's position, so the keys that any row of
// a tile sees run from its first row's begin to its last row's end.
#pragma once

#include "rules/abi.h"

namespace fda {

struct Range {
  int begin, end;

  FDA_INLINE int size() const { return end - begin; }
  FDA_INLINE bool contains(int i) const { return begin <= i && i < end; }
};

FDA_INLINE Range visible_keys(Mask mask, int position, int kv_len) {
  const int end = mask.causal ? position + 1 : kv_len;
  return {mask.window > 0 && end > mask.window ? end - mask.window : 0, end};
}

// The keys that at least one of the rows from position `first` to position `last` sees.
FDA_INLINE Range keys_of_any(Mask mask, int first, int last, int kv_len) {
  return {visible_keys(mask, first, kv_len).begin, visible_keys(mask, last, kv_len).end};
}

// The keys that each of those rows sees; its end may lie before its begin.
FDA_INLINE Range keys_of_all(Mask mask, int first, int last, int kv_len) {
  return {visible_keys(mask, last, kv_len).begin, visible_keys(mask, first, kv_len).end};
}

}  // namespace fda
