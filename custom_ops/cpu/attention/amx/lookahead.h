// Prefetches for the decode kernel, in its order: a block's keys, its values, the next block's keys. Each
// step of its work asks for an equal share, so that memory is never idle and no burst stalls the arithmetic.
#pragma once

#include "cpu/attention/amx/pack.h"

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

// A core reads memory quickest from many places at once, and each new place starts slowly. So kStreams groups
// are on their way at any time, and they start one after the other.
class Lookahead {
 public:
  // `keys` begin with a whole group.
  void start(const Tile& tile, Range keys, int steps_per_block) {
    tile_ = &tile;
    keys_ = keys;
    steps_per_block_ = steps_per_block;
    slice_ = credit_ = 0;
    std::fill_n(streams_, kStreams, Stream{});
    for (int i = 0; i < kLead; ++i) fetch();
  }

  FDA_HOT void step() {
    for (credit_ += kSlices; credit_ >= steps_per_block_; credit_ -= steps_per_block_) fetch();
  }

 private:
  struct Stream {
    const char* row;
    int64_t stride;
    int bytes;  // of a row; 0 past the last key
  };

  static constexpr int kStreams = 16;   // 12 to 24 do about equally well on Sapphire Rapids
  static constexpr int kSliceRows = 4;  // each from another stream
  static constexpr int kGroupSlices = kTileRows / kSliceRows;
  static constexpr int kSlices = 2 * kGroups * kGroupSlices;         // in a block
  static constexpr int kLead = (kStreams + kGroups) * kGroupSlices;  // so that a product finds all its groups
  static constexpr int kTouchLead = 4;                               // in groups

  void fetch() {
    if (slice_ % kGroupSlices == 0) {
      const unsigned index = slice_ / kGroupSlices;
      streams_[index % kStreams] = stream_of(index);
      const Stream later = stream_of(index + kTouchLead);
      if (later.bytes) prefetch_to_l2(later.row);  // to have it in the TLB
    }
    Stream* streams = streams_ + slice_++ * kSliceRows % kStreams;
    FDA_UNROLL for (int i = 0; i < kSliceRows; ++i) {
      Stream& stream = streams[i];
      for (int at = 0; at < stream.bytes; at += sizeof(Vec)) prefetch_to_l2(stream.row + at);
      stream.row += stream.stride;
    }
  }

  // Groups are numbered in the order of their use.
  Stream stream_of(unsigned index) const {
    const AttendArgs& args = *tile_->args;
    const bool values = index / kGroups % 2;
    const int first = keys_.begin + index / (2 * kGroups) * kDecodeBlock + index % kGroups * kTileRows;
    if (first >= keys_.end) return {};
    const Group group = Group::at(*tile_, values ? args.value_cache : args.key_cache, first);
    const int dim = values ? args.shape.v_dim : args.shape.qk_dim;
    return {reinterpret_cast<const char*>(group.rows), group.stride, dim * int(sizeof(BFloat16))};
  }

  const Tile* tile_;
  Range keys_;
  Stream streams_[kStreams];
  unsigned slice_;
  int credit_, steps_per_block_;
};

}  // namespace fda::cpu::amx
