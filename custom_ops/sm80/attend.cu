// Paged attention for sm_80 and later, on mma.sync and cp.async. A CTA of four warps takes item after item.
// Wide:   each warp owns 32 rows, or 16 with heads above 128, and reads Q from shared memory.
// Narrow: each warp owns 16 keys of a tile (cuda/narrow.cuh), and the ring grows over Q's buffer.
// Budget: at head size 128, Q 32 + ring 3 x 16 KB, so two CTAs share an A100's SM.
// Sync:   K and V tiles alternate in one ring. One barrier a tile publishes it and frees the one before.
// Cache rows that no query sees are never read: the copies write zeros in their place.
#include "cuda/narrow.cuh"

namespace fda {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kTileKeys = 16 * kWarps;
constexpr int kRowBlocks = kVDim <= 128 && kQkDim <= 128 ? 2 : 1, kTileRows = kWarps * kRowBlocks * kWarpRows;
constexpr int kQBytes = kTileRows * kQkDim * 2, kSlotBytes = kTileKeys * std::max(kQkDim, kVDim) * 2;
constexpr int kWideSlots = std::clamp((80 * 1024 - kQBytes) / kSlotBytes, 2, 6);
constexpr int kTileBytes = kQBytes + kWideSlots * kSlotBytes, kNarrowSlots = kTileBytes / kSlotBytes;
using Sums = NarrowSums<kWarps, 8>;

struct Shared {
  union {
    char tiles[kTileBytes];
    Sums sums;
  };
  Item item;
  Tickets tickets;
};
static_assert(sizeof(Shared) <= 99 * 1024);

FDA_DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

// Streams an item's K and V tiles, alternately, through kSlots slots.
template <int kSlots>
class TileStream {
 public:
  FDA_DEVICE TileStream(const Params& p, const Item& item, uint32_t ring)
      : p_(p),
        keys_(uniform(item.keys)),
        item_(item),
        ring_(ring),
        key_((keys_.begin & -kTileKeys) + 16 * warp_id()) {
    read_page();
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; ++slot) slot % 2 ? copy<false>(slot) : copy<true>(slot);
  }

  // Waits for the next tile, which is K and V in turn, and returns its address.
  template <bool kIsK>
  FDA_DEVICE uint32_t next() {
    wait_for_copies<kSlots - 2>();
    __syncthreads();
    copy<kIsK == (kSlots % 2 == 1)>(slot_);
    slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
    return ring_ + slot_ * kSlotBytes;
  }

 private:
  // A warp copies 16 keys of each tile, which lie in one page.
  FDA_DEVICE void read_page() {
    page_ = key_ < keys_.end && key_ + 16 > keys_.begin
                ? p_.table.row(item_.seq)[key_ >> p_.shape.page_size_log2]
                : 0;
  }

  template <bool kIsK>
  FDA_DEVICE void copy(int slot) {
    const Pages& cache = kIsK ? p_.key_cache : p_.value_cache;
    if ((key_ & -kTileKeys) < keys_.end) {
      const int lane = lane_id(), key = key_ + lane / 8,
                columns_left = (kIsK ? p_.shape.qk_dim : p_.shape.v_dim) - lane % 8 * 8;
      const uint32_t offset = tile_offset<kTileKeys>(key % unsigned(kTileKeys), lane % 8);
      const Element* from =
          cache.at<Element>(page_, item_.kv_head, key & (p_.shape.page_size() - 1)) + lane % 8 * 8;
#pragma unroll
      for (int row = 0; row < 16; row += 4, from += 4 * cache.token_stride) {
        const uint32_t to = ring_ + slot * kSlotBytes + (offset ^ (row % 8 * 16)) + row * 128;
#pragma unroll
        for (int column = 0; column < (kIsK ? kQkDim : kVDim); column += 64) {
          copy_async(to + column * 2 * kTileKeys, from + column,
                     keys_.contains(key + row) && column < columns_left);
        }
      }
    }
    commit_copies();
    if (!kIsK) {
      key_ += kTileKeys;
      read_page();
    }
  }

  const Params& p_;
  const Range keys_;
  const Item& item_;  // in shared memory, which spares two addresses their registers
  const uint32_t ring_;
  int key_, page_, slot_ = kSlots - 1;
};

template <int kBlocks>
FDA_DEVICE void run_narrow(const Params& p, Shared& shared) {
  const Item& item = shared.item;
  const uint32_t ring = shared_address(shared.tiles), q_tile = ring + (kNarrowSlots - 1) * kSlotBytes;
  if (warp_id() == 0) copy_q<kNarrowRows>(p, item, q_tile, {0, kNarrowRows});
  commit_copies();
  TileStream<kNarrowSlots> stream(p, item, ring);
  wait_for_copies<kNarrowSlots - 1>();
  __syncthreads();
  NarrowWarp<kBlocks, kTileKeys, kWarps> warp;
  warp.template start<kNarrowRows>(q_tile, warp_id());
  const Range tiles = tiles_of<kTileKeys>(uniform(item.keys)), seen_by_all = uniform(item.shared);
#pragma unroll 1
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    warp.score(stream.template next<true>());
    warp.weigh(p, item, seen_by_all, tile * kTileKeys + warp.first_key());
    warp.accumulate(stream.template next<false>(), {0, INT_MAX}, 0);
  }
  warp.finish(p, item, warp_id(), shared.sums, [] { __syncthreads(); });
}

FDA_DEVICE void run_wide(const Params& p, Shared& shared) {
  const Item& item = shared.item;
  const int first_row = warp_id() * kRowBlocks * kWarpRows;
  const uint32_t q_tile = shared_address(shared.tiles);
  copy_q<kTileRows>(p, item, q_tile, {first_row, first_row + kRowBlocks * kWarpRows});
  TileStream<kWideSlots> stream(p, item, q_tile + kQBytes);
  float out[kRowBlocks][kVDim / 2] = {};
  WideSoftmax softmax[kRowBlocks];

  const Range keys = uniform(item.keys), seen_by_all = uniform(item.shared);
#pragma unroll 1
  for (int key = keys.begin & -kTileKeys; key < keys.end; key += kTileKeys) {
    // The lanes' addresses are worked out for each tile: there are no registers to keep them in.
    int lane = lane_id();
    const uint32_t k_at =
        stream.next<true>() + tile_offset<kTileKeys>(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    const uint32_t q_at = q_tile + tile_offset<kTileRows>(first_row + lane % 16, lane / 16);
    float scores[kRowBlocks][kTileKeys / 2] = {};
#pragma unroll 4  // any further, and ptxas loads so far ahead that it spills
    for (int i = 0; i < kQkDim / 16; ++i) {
      uint32_t q[kRowBlocks][4], k[4];
#pragma unroll
      for (int b = 0; b < kRowBlocks; ++b)
        load_matrices(q[b], tile_advance<kTileRows>(q_at, 2 * i) + b * 16 * 128);
#pragma unroll
      for (int n = 0; n < kTileKeys / 16; ++n) {
        load_matrices(k, tile_advance<kTileKeys>(k_at, 2 * i) + n * 16 * 128);
#pragma unroll
        for (int j = 0; j < 2 * kRowBlocks; ++j)
          mma<Element>(scores[j / 2] + 8 * n + j % 2 * 4, q[j / 2], k + j % 2 * 2);
      }
    }
    uint32_t weights[kRowBlocks][kTileKeys / 4];
#pragma unroll
    for (int b = 0; b < kRowBlocks; ++b) {
      mask_scores(p, item, seen_by_all, first_row + b * kWarpRows, key, scores[b]);
      if (softmax[b].follow(scores[b], p.scale_log2)) softmax[b].rescale(out[b]);
    }
#pragma unroll
    for (int b = 0; b < kRowBlocks; ++b) {
      softmax[b].weigh<0, kTileKeys / 2>(scores[b], p.scale_log2);
      pack_weights(scores[b], weights[b]);
    }
    lane = lane_id();
    const uint32_t v_at = stream.next<false>() + tile_offset<kTileKeys>(lane % 16, lane / 16);
#pragma unroll
    for (int i = 0; i < kTileKeys / 16; ++i) {
#pragma unroll
      for (int n = 0; n < kVDim / 16; ++n) {
        uint32_t v[4];
        load_matrices_transposed(v, tile_advance<kTileKeys>(v_at, 2 * n) + i * 16 * 128);
#pragma unroll
        for (int j = 0; j < 2 * kRowBlocks; ++j)
          mma<Element>(out[j / 2] + 8 * n + j % 2 * 4, weights[j / 2] + 4 * i, v + j % 2 * 2);
      }
    }
  }
#pragma unroll
  for (int b = 0; b < kRowBlocks; ++b) {  // staged over the warp's own rows of Q
    finish_wide<kTileRows, 64, 1>(p, item, first_row + b * kWarpRows, out[b], softmax[b].rows,
                                  q_tile + first_row * 128);
  }
}

__global__ void __launch_bounds__(kThreads) attend_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  wait_for_earlier();
  allow_later();
  const auto take = [&](int index) {
    if (index < 0) index = shared.tickets.draw(p);
    shared.item = index < 0 ? Item{} : p.schedule.items[index];
  };
  if (threadIdx.x == 0) {
    shared.item = p.schedule.items[blockIdx.x];
    shared.tickets = Tickets(p);
    if (shared.item.rows == 0) take(-1);
  }
  if (warp_id() == 1) clear_dead_rows(p);
  __syncthreads();
  while (uniform(shared.item.rows)) {
    if (uniform(shared.item.kind) == kWide)
      run_wide(p, shared);
    else if (kNarrowRows == 8 || uniform(shared.item.rows) <= 8)
      run_narrow<1>(p, shared);
    else
      run_narrow<2>(p, shared);
    __syncthreads();
    if (threadIdx.x == 0) take(shared.item.next);
    __syncthreads();
  }
}

Tiling tiling_for(const Launch& launch) {
  constexpr SmRates kRates = {1600, 24};
  return make_tiling(launch, kTileRows, kTileKeys, kRates, [] {
    allow_shared_bytes(attend_kernel, sizeof(Shared));
    int ctas;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&ctas, attend_kernel, kThreads, sizeof(Shared)),
          "reading occupancy");
    return ctas;
  });
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_tiling(const Launch* launch, Tiling* tiling) {
  return guarded([&] { *tiling = tiling_for(*launch); });
}

FDA_EXPORT const char* fda_attend(const AttendArgs* args) {
  return guarded([&] {
    if (args->shape.tokens == 0) return;  // nor has a write run, to settle the plan
    DeviceGuard guard(args->launch.device);
    const Tiling tiling = tiling_for(args->launch);
    launch("attending", attend_kernel, tiling.workers, kThreads, sizeof(Shared), args->launch.stream,
           Params(*args, tiling));
  });
}
