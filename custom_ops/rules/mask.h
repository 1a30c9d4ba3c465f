// Which keys a query row sees.
#pragma once

#include "rules/abi.h"

namespace fda {

template <class T>
FDA_INLINE T least(T a, T b) {
  return b < a ? b : a;
}
template <class T>
FDA_INLINE T most(T a, T b) {
  return a < b ? b : a;
}

// A sequence of a step, once the plan has checked it. One that is refused has no tokens.
struct alignas(16) Sequence {
  int q_start, q_len, kv_len;
  int first_key_row;  // in contiguous K and V

  FDA_INLINE int first_position() const { return kv_len - q_len; }
};

// The whole rule of a plain mask. Neither end decreases with the row's position.
FDA_INLINE Range visible_keys(const Mask& mask, int position, int kv_len) {
  const int end = mask.causal ? position + 1 : kv_len;
  return {mask.window > 0 && end > mask.window ? end - mask.window : 0, end};
}

FDA_INLINE bool has_tree(const Mask& mask, int seq) { return mask.tree && mask.prompt[seq] <= 0; }

// How far a tree's node stands before its index: a node's position is the root's plus its depth.
FDA_INLINE int tree_lag(const Mask& mask, int seq, int node) {
  const bool* hidden = mask.tree + (int64_t(seq) * mask.tree_size + node) * mask.tree_size;
  int lag = 0;
  for (int earlier = 1; earlier < node; ++earlier) lag += hidden[earlier];
  return lag;
}

// Covers the keys that any of a sequence's new tokens from `first` to `last` sees, and is never empty.
FDA_INLINE Range keys_of_any(const Mask& mask, const Sequence& s, int first, int last) {
  if (mask.reach) {
    const int begin = least(mask.reach[s.q_start + first].any.begin, s.kv_len - 1);
    return {begin, most(mask.reach[s.q_start + last].any.end, begin + 1)};
  }
  return {visible_keys(mask, s.first_position() + first, s.kv_len).begin,
          visible_keys(mask, s.first_position() + last, s.kv_len).end};
}

// Keys that each of those tokens sees, and that need no test. Its end may lie before its begin.
FDA_INLINE Range keys_of_all(const Mask& mask, int seq, const Sequence& s, int first, int last) {
  const Range keys =
      mask.reach ? Range{mask.reach[s.q_start + last].all.begin, mask.reach[s.q_start + first].all.end}
                 : Range{visible_keys(mask, s.first_position() + last, s.kv_len).begin,
                         visible_keys(mask, s.first_position() + first, s.kv_len).end};
  return {keys.begin, has_tree(mask, seq) ? least(keys.end, s.first_position() + 1) : keys.end};
}

// The two runs of rows that FlashMask's bounds hide a key from.
struct HiddenRows {
  Range a, b;
};
FDA_INLINE HiddenRows hidden_rows(const Mask& mask, int key) {
  const int* bounds = mask.key_bounds + int64_t(key) * mask.key_bound_count;
  if (mask.key_bound_count == 2) return {{bounds[0], INT32_MAX}, {0, bounds[1]}};
  return {{bounds[0], bounds[1]}, {bounds[2], bounds[3]}};
}

// The whole rule of any mask, for a sequence's new token `token`: it sees the `keys` that hides() leaves.
class RowMask {
 public:
  Range keys;  // within the sequence; may be empty

  FDA_INLINE RowMask(const Mask& mask, int seq, const Sequence& s, int token)
      : mask_(mask), row_(s.q_start + token), first_new_(s.first_position()) {
    if (has_tree(mask, seq)) tree_row_ = mask.tree + (int64_t(seq) * mask.tree_size + token) * mask.tree_size;
    if (tree_row_ && mask.window) nodes_ = mask.reach + s.q_start;
    if (mask.offsets || mask.sink_keys || nodes_) {
      const int start = mask.offsets ? most(mask.offsets[2 * row_], 0) : 0;
      const int end = mask.offsets ? most(mask.offsets[2 * row_ + 1], 0) : first_new_ + token + 1;
      const int window_start =
          mask.window ? most(start, end - (nodes_ ? nodes_[token].lag : 0) - mask.window) : start;
      keys = {least(mask.sink_keys ? start : window_start, s.kv_len), least(end, s.kv_len)};
      if (mask.sink_keys)
        gap_ = {keys.begin + least(mask.sink_keys, s.kv_len - keys.begin), window_start};
      else if (nodes_ && window_start > start)
        gap_ = {start, window_start};
    } else {
      keys = visible_keys(mask, first_new_ + token, s.kv_len);
    }
  }

  // The keys that the offsets and the window leave in one run.
  FDA_INLINE Range after_gap() const { return {most(keys.begin, gap_.end), keys.end}; }

  // False if hides() is false for every key below `end`.
  FDA_INLINE bool may_hide_below(int end) const {
    return mask_.key_bounds || gap_.size() > 0 || (tree_row_ && end > first_new_ + 1);
  }

  // For one of `keys`. A tree never hides its root.
  FDA_INLINE bool hides(int key) const {
    if (mask_.key_bounds) {
      const HiddenRows hidden = hidden_rows(mask_, key);
      return hidden.a.contains(row_) || hidden.b.contains(row_);
    }
    if (!tree_row_ || key <= first_new_) return gap_.contains(key);
    return tree_row_[key - first_new_] || gap_.contains(key - (nodes_ ? nodes_[key - first_new_].lag : 0));
  }

  FDA_INLINE bool sees(int key) const { return keys.contains(key) && !hides(key); }

 private:
  const Mask& mask_;
  const int row_, first_new_;
  Range gap_ = {};  // the positions between the sink keys, if any, and the window
  const bool* tree_row_ = nullptr;
  const Reach* nodes_ = nullptr;  // of a tree under a window
};

}  // namespace fda
