// With a quantised cache a fourth warpgroup widens the codes that TMA brings, two warps for K and two for V.
// They fill the same rings as TMA does for a plain cache, so the consumers' loops are the same.
#pragma once

#include "cuda/attention/sm90/shared.cuh"

namespace fda {

// The K warps also pass on the scales by token of both K and V, which are needed before V is.
FDA_DEVICE void pass_scales(const Params& p, RawScales& raw, int first_key, TokenScales<kTileKeys>& to) {
  const int row = thread_id() % (32 * kWidenerWarps);
  if (row >= kLoadKeys) return;
  to.k[to.place(first_key + row)] = load_float<Element>({raw.k, p.key_cache.scales.read.dtype}, row);
  to.set_v(first_key + row, load_float<Element>({raw.v, p.value_cache.scales.read.dtype}, row));
}

// A warp widens its keys of a load. A lane keeps one chunk of channels; a *pass* is the rows of one store.
template <bool kIsK>
class LoadWidener {
  static constexpr int kDim = kIsK ? kQkDim : kVDim, kRowBytes = kDim * kCacheBits / 8;
  static constexpr int kRowLanes = kDim == 192 ? 32 : kDim / 8, kPassRows = 32 / kRowLanes;
  static constexpr int kWarpKeys = kLoadKeys / kWidenerWarps, kPasses = kWarpKeys / kPassRows,
                       kInFlight = kDim > 128 || (kByToken && kTuned) ? 2
                                   : kByToken                         ? 3
                                                                      : 4;

 public:
  FDA_DEVICE LoadWidener(const Params& p, int kv_head) : chunk_(p, kv_head, own_chunk() * 8) {}

  // Unrolled whole, since a loop's own instructions would hold this lone warp up by a third.
  FDA_DEVICE void run(uint32_t codes, uint32_t tile_rows, int warp) const {
    const int row = warp * kWarpKeys + lane_id() / kRowLanes;
    const uint32_t from = codes + row * kRowBytes + own_chunk() * kCacheBits,
                   to = tile_rows + tile_offset<kTileKeys>(row, own_chunk());
    Codes loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = chunk_.load(from + i * kPassRows * kRowBytes);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint4 widened = chunk_.widen(loaded[i % kInFlight]);
      if (i + kInFlight < kPasses)
        loaded[i % kInFlight] = chunk_.load(from + (i + kInFlight) * kPassRows * kRowBytes);
      store_shared((to ^ (i * kPassRows % 8 * 16)) + i * kPassRows * 128, widened);
    }
  }

 private:
  FDA_DEVICE static int own_chunk() { return min(lane_id() % kRowLanes, kDim / 8 - 1); }

  const ChunkWidener<kIsK> chunk_;
};

// There are no registers for cursors, so the rings' places are worked out from counts, one in shared memory.
template <bool kIsK, class Tiles, class Raw>
FDA_DEVICE void widen_tiles(const Params& p, Shared& shared, Tiles tiles, Raw codes, int warp) {
  constexpr uint32_t kLoads = kTileKeys / kLoadKeys;  // in a tile
  wait_for_earlier();
  const auto items = [&]()->volatile uint32_t& { return shared.codes().items_widened[thread_id() / 32 % 4]; };
  items() = 0;
  for (uint32_t loads = 0;;) {
    auto item_at = Cursor<kItemStages>::after(uniform(items()));
    shared.item_ring.wait_full(item_at);
    const Item& item = shared.items[item_at.stage];
    if (uniform(item.rows) == 0) return;
    const LoadWidener<kIsK> widener(p, item.kv_head);
    const uint32_t end = loads + kLoads * uniform(tiles_of(item.keys, kTileKeysLog2).size());
#pragma unroll 1
    for (; loads != end; ++loads) {
      const auto at = Tiles::At::after(loads / kLoads);
      auto codes_at = Raw::At::after(loads);
      if (loads % kLoads == 0) tiles.ring.wait_empty(at);
      codes.ring.wait_full(codes_at);
      if constexpr (kIsK && kByToken)
        pass_scales(p, shared.codes().raw_scales[codes_at.stage], loads % kLoads * kLoadKeys,
                    shared.scales_at(at));
      widener.run(codes.address(codes_at), tiles.address(at) + loads % kLoads * kLoadKeys * 128, warp);
      codes.ring.release(codes_at);
      if ((loads + 1) % kLoads) continue;
      fence_async();
      tiles.ring.full[at.stage].warp_arrive();
    }
    item_at = Cursor<kItemStages>::after(uniform(items()));
    shared.item_ring.release(item_at);
    if (lane_id() == 0) items() = items() + 1;
    __syncwarp();
  }
}

// For a format whose K and V differ only in their rings.
template <class KTiles, class VTiles, class KRaw, class VRaw>
FDA_DEVICE void widen_either(const Params& p, Shared& shared, bool is_k, KTiles k, VTiles v, KRaw k_codes,
                             VRaw v_codes, int warp) {
  widen_tiles<false>(p, shared, is_k ? k : v, is_k ? k_codes : v_codes, warp);
}

}  // namespace fda
