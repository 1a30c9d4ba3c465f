// How the GPU kernels visit a block-sparse pattern (rules/blocks.h).
//
// A unit's keys fall into *runs*, in each of which a row sees one range, as under a window. The *local* run
// is a stretch of the cache. A *vertical* run is one phase's blocks side by side, numbered as if no others
// existed, and a row sees those of them that lie before its own local blocks. A unit has a vertical run for
// each phase among its heads, so they read the local keys once, or else it is `by_head` and has one.
//
// The scheduler lays the runs end to end, from 0, and splits that *layout* like a dense unit's keys. A
// kernel then takes an item run by run. Where a key lies in its tile depends on its head's phase alone, which
// is what invariant mode needs.
#pragma once

#include "cuda/attention/schedule.h"
#include "rules/blocks.h"

namespace fda {

// Where a key of a run is in its sequence. For one that does not exist, it is any number from 0.
FDA_INLINE int sequence_key(const BlockPattern& pattern, Run run, int key) {
  const unsigned skipped = unsigned(key >> pattern.size_log2) * (pattern.stride - 1) + run.first_block();
  return run.vertical() ? (key + (skipped << pattern.size_log2)) & INT32_MAX : key;
}

// Those of a sequence's `keys` that the pattern leaves a row in this run. The end may lie before the begin.
FDA_INLINE Range keys_in_run(const BlockPattern& pattern, Run run, int position, Range keys) {
  const int local = first_local_key(pattern, position), log2 = pattern.size_log2;
  if (!run.vertical()) return {most(keys.begin, local), keys.end};
  const auto count_below = [&](int key) {
    const int last = pattern.stride - 1, ahead = (key >> log2) + last - run.first_block();
    return (pattern.quotient(ahead) << log2) +
           (pattern.remainder(ahead) == last ? key & ((1 << log2) - 1) : 0);
  };
  return {count_below(keys.begin), count_below(least(keys.end, local))};
}

// The runs of a sequence's new tokens from `first` to `last`, end to end. It is as long for every head.
class RunLayout {
 public:
  // Each run starts on a multiple of `align`: of a tile's keys, or in invariant mode a segment's.
  FDA_INLINE RunLayout(const BlockPattern& pattern, const Mask& mask, const Sequence& s, int first, int last,
                       bool by_head, int align)
      : pattern_(pattern),
        keys_(keys_of_any(mask, s, first, last)),
        first_position_(s.first_position() + first),
        last_position_(s.first_position() + last),
        verticals_(by_head ? 1 : pattern.phases),
        align_(align) {
    const int log2 = pattern.size_log2, end = least(keys_.end, first_local_key(pattern, last_position_));
    const auto period_of = [&](int key) { return pattern.quotient(key >> log2); };
    vertical_origin_ = period_of(keys_.begin) << log2 & -align;
    vertical_span_ =
        keys_.begin < end ? -(vertical_origin_ - ((period_of(end - 1) + 1) << log2) & -align) : 0;
  }

  FDA_INLINE int size() const {
    return verticals_ * vertical_span_ +
           (local_begin() < keys_.end ? keys_.end - (local_begin() & -align_) : 0);
  }

  // Narrows an item to its tiles in the run that holds `from`, and returns where those end in the layout.
  FDA_INLINE int select_run(Item& item, int group_size, int from) const {
    const bool vertical = from < verticals_ * vertical_span_;
    const int index = vertical ? unsigned(from) / unsigned(vertical_span_) : verticals_;
    const int end = vertical ? least(item.keys.end, (index + 1) * vertical_span_) : item.keys.end;
    const int shift = (vertical ? vertical_origin_ : local_begin() & -align_) - index * vertical_span_;
    const bool continues = end < item.keys.end, by_head = item.run.by_head();
    item.keys = {from + shift, end + shift};
    const HeadBlocks head(pattern_, item.kv_head * group_size + (by_head ? item.first_head : index));
    item.run = Run(by_head, continues, vertical, head.first_vertical());
    return end;
  }

  // After select_run(): narrows the item to the keys that its rows see. If there are none, it keeps one tile.
  FDA_INLINE void trim_run(Item& item) const {
    const Run run = item.run;
    const Range any = keys_in_run(pattern_, run, run.vertical() ? last_position_ : first_position_, keys_);
    const Range keys = {most(any.begin, item.keys.begin), least(any.end, item.keys.end)};
    item.keys = keys.size() > 0 ? keys : Range{item.keys.begin + 1, item.keys.begin + 1};
    item.unmasked =
        run.vertical() && verticals_ > 1
            ? Range{}
            : keys_in_run(pattern_, run, run.vertical() ? first_position_ : last_position_, item.unmasked);
  }

 private:
  FDA_INLINE int local_begin() const { return most(keys_.begin, first_local_key(pattern_, first_position_)); }

  const BlockPattern& pattern_;
  const Range keys_;
  const int first_position_, last_position_, verticals_, align_;
  int vertical_origin_, vertical_span_;
};

}  // namespace fda
