// The Hopper kernel's tile sizes and its shared memory.
#pragma once

#include "cuda/narrow.cuh"
#include "sm90/hopper.cuh"

namespace fda {

constexpr int kConsumerWarps = 8, kConsumerThreads = 32 * kConsumerWarps, kThreads = kConsumerThreads + 128;
constexpr int kTileRows = kConsumerWarps * kWarpRows;
constexpr int kTileKeys = kVDim <= 128 && kQkDim <= 192 ? 128 : 64;  // S, P and O must fit the registers
// Q in registers saves a fifth of the operand reads, and frees its buffer for the next item at once.
constexpr bool kQInRegisters = kQkDim / 4 + kTileKeys * 3 / 4 + kVDim / 2 <= 192;

constexpr int kQBytes = kTileRows * kQkDim * 2, kKBytes = kTileKeys * kQkDim * 2,
              kVBytes = kTileKeys * kVDim * 2;
constexpr int kNarrowWarps = kTileKeys / 16;
constexpr int kSharedLimit = 227 * 1024 - 1280;  // less the barriers and items
constexpr int kSumRows =
    kQBytes + 2 * (kKBytes + kVBytes) + sizeof(NarrowSums<kNarrowWarps, 8>) <= kSharedLimit ? 8 : 4;
constexpr int kStagedColumns = kSumRows == 8 && kVDim % 128 == 0 ? 128 : 64,
              kStagingBytes = kWarpRows * kStagedColumns * 2;
using Sums = NarrowSums<kNarrowWarps, kSumRows>;
constexpr int kRingBytes =
    kSharedLimit - kQBytes - std::max(int(sizeof(Sums)), kConsumerWarps* kStagingBytes);
constexpr int kVStages = kRingBytes >= 4 * (kKBytes + kVBytes) ? 4 : 2;
// An odd buffer goes to K. Given to V, it costs 9% on prefill_prefix_hit with pages of 16.
constexpr int kKStages = std::min(4, (kRingBytes - kVStages * kVBytes) / kKBytes);
constexpr int kShortKeys = 64;  // a last tile with no more keys than this is computed at this width
constexpr int kItemStages = 4;  // a consumer holds two items while it passes from one to the next

enum NamedBarrier : int { kConsumersBarrier = 1, kTurnBarriers, kWarpgroupBarriers = kTurnBarriers + 2 };

// A position in a ring of kStages buffers.
template <int kStages>
struct Cursor {
  uint32_t stage = 0, lap = 0;

  FDA_DEVICE void advance() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }
};

template <int kStages>
struct Ring {
  Barrier full[kStages], empty[kStages];

  FDA_DEVICE void init(int reading_warps) {
    for (int s = 0; s < kStages; ++s) full[s].init(1), empty[s].init(reading_warps);
  }
  FDA_DEVICE void wait_empty(Cursor<kStages> at) { empty[at.stage].wait(at.lap ^ 1); }
  FDA_DEVICE void wait_full(Cursor<kStages> at) { full[at.stage].wait(at.lap); }
  FDA_DEVICE void release(Cursor<kStages>& at) {
    empty[at.stage].warp_arrive();
    at.advance();
  }
};

// What a warpgroup's loop over a wide item needs, worked out by the warp that draws the item.
struct alignas(16) Walk {
  int key;        // the tile whose scores come next
  int end;        // of the keys; 0 if the warpgroup has no wide rows
  int full_end;   // of the tiles that this warpgroup computes at full width
  int inner_end;  // of the tiles that need no mask at their right and have another after them
  Range shared;   // as in Item
  Range clean;    // V rows outside it may hold NaN
};

struct Shared {
  char q[kQBytes], k[kKStages][kKBytes], v[kVStages][kVBytes];  // each on a 1,024-byte boundary
  union {
    char staging[kConsumerWarps][kStagingBytes];
    Sums sums;
  };
  Item items[kItemStages];
  Walk walks[kItemStages][2];
  int first_pages[kItemStages]
                 [32];  // of the item's first boxes, so that its loads start with no further miss
  Ring<kItemStages> item_ring;
  Ring<1> q_ring;
  Ring<kKStages> k_ring;
  Ring<kVStages> v_ring;
  Barrier ticket_wanted;
};
static_assert(sizeof(Shared) <= 227 * 1024);

// TMA copies a *box* of keys at a time: a page, or a tile's worth of a larger one.
FDA_INLINE int box_keys_log2(const Shape& shape) {
  constexpr int kTileLog2 = kTileKeys == 128 ? 7 : 6;
  return shape.page_size_log2 < kTileLog2 ? shape.page_size_log2 : kTileLog2;
}
FDA_DEVICE int align_up_to_box(const Shape& shape, int key) { return -(-key & -(1 << box_keys_log2(shape))); }

}  // namespace fda
