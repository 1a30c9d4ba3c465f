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

// The first key that a row's chunk and window leave it, sink keys aside. `position` is at least 0.
FDA_INLINE int first_key_of(const Mask& mask, int position) {
  return most(mask.chunk.round_down(position), mask.window > 0 ? position + 1 - mask.window : 0);
}

// The whole rule of a plain mask: a causal one with any window and chunk, or none.
// Neither end decreases with the row's position.
FDA_INLINE Range visible_keys(const Mask& mask, int position, int kv_len) {
  return {first_key_of(mask, position), mask.causal ? position + 1 : kv_len};
}

FDA_INLINE bool has_tree(const Mask& mask, int seq, int64_t q_len) {
  return mask.tree && (mask.prompt ? mask.prompt[seq] <= 0 : q_len <= mask.tree_size);
}
FDA_INLINE const bool* tree_row(const Mask& mask, int seq, int node) {
  return mask.tree + (int64_t(seq) * mask.tree_size + node) * mask.tree_size;
}
FDA_INLINE bool tree_hides(const Mask& mask, const bool* row, int node) {
  return mask.prompt ? node > 0 && row[node] : !row[node];
}

// How far a tree's node stands before its index: a node's position is the root's plus its depth.
FDA_INLINE int tree_lag(const Mask& mask, int seq, int node) {
  const bool* row = tree_row(mask, seq, node);
  int lag = 0;
  for (int earlier = 0; earlier < node; ++earlier) lag += tree_hides(mask, row, earlier);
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
  if (!has_tree(mask, seq, s.q_len)) return keys;
  return {keys.begin, least(keys.end, s.first_position() + (mask.prompt != nullptr))};
}

// With a window for each head, the two functions above go by the widest. The next two narrow their results to
// those of one KV head's group.
FDA_INLINE GroupWindows group_windows(const Mask& mask, int kv_head) {
  return reinterpret_cast<const GroupWindows*>(mask.head_windows + mask.q_heads)[kv_head];
}
FDA_INLINE Range keys_of_any_in_group(const Mask& mask, int seq, const Sequence& s, int first, int last,
                                      int kv_head) {
  const Range keys = keys_of_any(mask, s, first, last);
  if (!mask.head_windows || mask.may_see_any_key()) return keys;
  const int window = group_windows(mask, kv_head).widest;
  const bool tree = has_tree(mask, seq, s.q_len);
  const int begin =
      least(most(keys.begin, s.first_position() + (tree ? 0 : first) + 1 - window), keys.end - 1);
  return {begin, mask.causal || tree ? keys.end
                                     : most(least(keys.end, s.first_position() + last + window), begin + 1)};
}
FDA_INLINE Range keys_of_all_in_group(const Mask& mask, int seq, const Sequence& s, int first, int last,
                                      int kv_head) {
  const Range keys = keys_of_all(mask, seq, s, first, last);
  const int window = mask.head_windows ? group_windows(mask, kv_head).narrowest : kNoWindow;
  if (window == kNoWindow) return keys;
  if (mask.follows_ranges) return {};
  return {most(keys.begin, s.first_position() + last + 1 - window),
          mask.causal ? keys.end : least(keys.end, s.first_position() + first + window)};
}

// The two ranges of rows that FlashMask's bounds hide a key from.
struct HiddenRows {
  Range a, b;
};
FDA_INLINE HiddenRows hidden_rows(const Mask& mask, int key) {
  const int* bounds = mask.key_bounds + int64_t(key) * mask.key_bound_count;
  if (mask.key_bound_count == 2) return {{bounds[0], INT32_MAX}, {0, bounds[1]}};
  return {{bounds[0], bounds[1]}, {bounds[2], bounds[3]}};
}

// The whole rule of any mask, for a sequence's new token `token`: it sees the `keys` that hides() leaves.
// Ranges and the causal rule go by a key's index, and windows and chunks by its position.
class RowMask {
 public:
  Range keys;  // within the sequence; may be empty

  // A `head` below 0 has the widest window.
  FDA_INLINE RowMask(const Mask& mask, int seq, const Sequence& s, int token, int head)
      : mask_(mask), row_(s.q_start + token), first_new_(s.first_position()) {
    const int index = first_new_ + token;
    if (has_tree(mask, seq, s.q_len)) tree_row_ = tree_row(mask, seq, token);
    if (!mask.reach) {
      keys = visible_keys(mask, index, s.kv_len);
      return;
    }
    const int lag = tree_row_ ? mask.reach[row_].lag : 0, position = index - lag;
    const int start = mask.ranges ? most(mask.ranges[2 * row_], 0) : 0;
    const int end = mask.ranges ? most(mask.ranges[2 * row_ + 1], 0) : mask.causal ? index + 1 : s.kv_len;
    keys = {least(start, s.kv_len), least(end, s.kv_len)};
    if (tree_row_) nodes_ = mask.reach + s.q_start;

    if (mask.chunk) {
      const int size = mask.chunk.value;  // a row's position is below 0 if there are fewer keys than rows
      positions_.begin =
          position < 0 ? -mask.chunk.round_down(size - 1 - position) : mask.chunk.round_down(position);
      positions_.end = positions_.begin + size;
      keys.begin = most(keys.begin, least(positions_.begin, s.kv_len));
    }
    const int window = mask.head_windows && head >= 0 ? mask.head_windows[head] : mask.window;
    if (window && window < kNoWindow) {
      const int first_sink = mask.follows_ranges ? least(start, s.kv_len) : 0;
      gap_ = {mask.sink_keys || mask.follows_ranges
                  ? first_sink + least(mask.sink_keys, s.kv_len - first_sink)
                  : INT32_MIN,
              (mask.follows_ranges ? end - lag : position + 1) - window};
      if (!mask.causal) positions_.end = least(positions_.end, most(position + window, gap_.begin));
      const int least_position = tree_row_ ? least(keys.begin, first_new_) : keys.begin;
      if (!mask.sink_keys || least_position >= gap_.begin) {  // it sees no sink key
        keys.begin = most(keys.begin, least(gap_.end, s.kv_len));
        if (!tree_row_) gap_ = {};
      }
    }
    if (!tree_row_ || positions_.end <= first_new_) keys.end = least(keys.end, most(positions_.end, 0));
  }

  // The keys that it sees with no gap among them, unless a tree hides some.
  FDA_INLINE Range after_gap() const { return {most(keys.begin, gap_.end), keys.end}; }

  // False if hides() is false for every key below `end`.
  FDA_INLINE bool may_hide_below(int end) const {
    return mask_.key_bounds || gap_.end > most(gap_.begin, keys.begin) || (tree_row_ && end > first_new_);
  }

  // For one of `keys`.
  FDA_INLINE bool hides(int key) const {
    if (mask_.key_bounds) {
      const HiddenRows hidden = hidden_rows(mask_, key);
      return hidden.a.contains(row_) || hidden.b.contains(row_);
    }
    const int node = key - first_new_;
    if (!tree_row_ || node < 0) return gap_.contains(key);
    const int position = key - (nodes_ ? nodes_[node].lag : 0);
    return tree_hides(mask_, tree_row_, node) || gap_.contains(position) ||
           (nodes_ && !positions_.contains(position));
  }

  FDA_INLINE bool sees(int key) const { return keys.contains(key) && !hides(key); }

 private:
  const Mask& mask_;
  const int row_, first_new_;
  Range positions_ = {INT32_MIN, INT32_MAX};  // that the chunk and a window's far side leave
  Range gap_ = {};                            // the positions between the sink keys, if any, and the window
  const bool* tree_row_ = nullptr;
  const Reach* nodes_ = nullptr;  // of a tree whose nodes' positions may matter
};

}  // namespace fda
