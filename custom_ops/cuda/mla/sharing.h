// What sharing a prefix costs MLA's GPU kernels: the Costs of rules/cascade.h. A worker takes about as long
// for a key tile whether memory or the tensor cores bound it, so the gain is that of fuller row tiles.
#pragma once

#include "cuda/mla/schedule.h"

namespace fda::mla {

class SharingCosts {
 public:
  static constexpr int kTile = 100;  // the cost of a key tile

  FDA_INLINE SharingCosts(const Shape& shape, const Schedule& schedule)
      : max_tokens(shape.sharing == Sharing::kAlways ? kTileRows : (schedule.pass_rows - 1) / shape.q_heads),
        slots(schedule.slots),
        part_cost(kTile * (0.5f + kSplitCost * float(shape.q_heads) / kTileRows)),
        shape_(shape),
        schedule_(schedule) {}

  FDA_INLINE int cost(int tokens) const {
    return ceil_div(tokens * shape_.q_heads, schedule_.pass_rows) * (kPrefixAlign / kTileKeys * kTile);
  }
  FDA_INLINE float reread_cost(float) const { return 0; }
  FDA_INLINE int row_tiles(int) const { return 0; }  // shares split a prefix like any unit
  FDA_INLINE int decide(const Tally& tally) const {
    return shape_.sharing == Sharing::kAlways ||
           tally.saved > kMergeCost * kTile * schedule_.workers + 0.03f * tally.cost;
  }

  int max_tokens, slots;
  float part_cost, prefix_cost = kTile * (kStartCost + kSplitCost);

 private:
  const Shape& shape_;
  const Schedule& schedule_;
};

}  // namespace fda::mla
