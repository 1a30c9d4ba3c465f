// What a tile takes on each kernel, and so whether a shared prefix is worth reading once.
//
// The unit is a sixteenth of Decode's time for one key and four rows. The figures are for keys that are in a
// core's own cache, where sharing gains least: from further away they cost each reader more.
#pragma once

#include "cpu/attention/decode.h"
#include "cpu/attention/prefill.h"
#include "cpu/common/pieces.h"
#ifdef __AMX_BF16__
#include "cpu/attention/amx/kernels.h"
#endif

namespace fda::cpu {

inline int decode_cost(int rows) { return 2 + 4 * ceil_div(rows, 4) + 3 * rows; }
inline int prefill_cost(int rows) { return 22 + align_up(rows, kLanes) * 11 / 4; }

// A prefix's tile takes the faster kernel.
inline bool prefix_decodes(int rows) {
  return rows <= kMaxDecodeRows && decode_cost(rows) <= prefill_cost(rows);
}

// The Costs of rules/cascade.h, for one KV head.
class Costs : public CommonCosts {
 public:
  Costs(const AttendArgs& args, int tile_rows)
      : CommonCosts(args.shape, args.shape.group_size()), args_(args), height_(tile_rows) {
    const Shape& shape = args.shape;
    const float planning =
        1024.f / (shape.kv_heads * (shape.qk_dim + shape.v_dim));  // of a part, on one thread
    part_cost = 1.5f * shape.group_size() + planning, prefix_cost = 8, step_cost = 40 * planning;
  }

  int cost(int tokens) const {
    const int rows = tokens * args_.shape.group_size(), rest = rows % height_;
    return rows / height_ * tile_cost(height_) + (rest ? tile_cost(rest) : 0);
  }

 private:
  int tile_cost(int rows) const {
#ifdef __AMX_BF16__
    if (amx::serves(args_)) return rows <= amx::Decode::kMaxRows ? 12 + rows / 2 : 20 + rows;
#endif
    return prefix_decodes(rows) ? decode_cost(rows) : prefill_cost(rows);
  }

  const AttendArgs& args_;
  const int height_;
};

}  // namespace fda::cpu
