// Prefetches for the decode kernel, in its order: a block's keys, its values, the next block's keys. Each
// step of its work asks for an equal share, so that memory is never idle and no burst stalls the arithmetic.
#pragma once

#include "cpu/amx/pack.h"

namespace fda::cpu::amx {

// The decode kernel's block is kGroups groups of kTileRows keys. A group lies within one page.
constexpr int kGroups = 4, kDecodeBlock = kGroups * kTileRows;

struct Group {
  const BFloat16* rows;
  int64_t stride;  // in bytes

  static Group at(const Tile& tile, const Pages& cache, int first_key) {
    return {tile.locate<BFloat16>(cache, first_key), cache.token_stride * int(sizeof(BFloat16))};
  }
};

class Lookahead {
 public:
  // `keys` begin with a whole group.
  void start(const Tile& tile, Range keys, int steps_per_block) {
    tile_ = &tile;
    unfetched_ = keys;
    steps_per_block_ = steps_per_block;
    slice_ = credit_ = 0;
    for (int i = 0; i < kLead; ++i) fetch();
  }

  FDA_HOT void step() {
    for (credit_ += kSlices; credit_ >= steps_per_block_; credit_ -= steps_per_block_) fetch();
  }

 private:
  // A slice is one row of K or of V from each group, which makes four streams for the hardware to follow.
  static constexpr int kSlices = 2 * kTileRows;  // in a block
  static constexpr int kLead = 20;               // in slices; 16 to 32 do equally well on Emerald Rapids

  FDA_HOT void fetch() {
    if (slice_ % kTileRows == 0) aim();
    const int row = slice_++ % kTileRows, dim = dim_;
    const char* rows[kGroups];
    FDA_UNROLL for (int g = 0; g < kGroups; ++g) {
      rows[g] = reinterpret_cast<const char*>(groups_[g].rows) + row * groups_[g].stride;
    }
    for (int c = 0; c < dim; c += kSpan) {
      FDA_UNROLL for (const char* from : rows) prefetch_to_l2(from + c * sizeof(BFloat16));
    }
  }

  void aim() {
    const AttendArgs& args = *tile_->args;
    const bool values = slice_ == kTileRows;
    dim_ = unfetched_.size() <= 0 ? 0 : values ? args.shape.v_dim : args.shape.qk_dim;
    for (int g = 0; g < kGroups; ++g) {
      const int first = unfetched_.begin + g * kTileRows;
      groups_[g] = first < unfetched_.end
                       ? Group::at(*tile_, values ? args.value_cache : args.key_cache, first)
                       : Group{kZeroRow, 0};
    }
    if (values) {
      unfetched_.begin += kDecodeBlock;
    } else {
      slice_ = 0;
    }
  }

  const Tile* tile_;
  Range unfetched_;
  Group groups_[kGroups];
  unsigned slice_;
  int dim_, credit_, steps_per_block_;
};

}  // namespace fda::cpu::amx
