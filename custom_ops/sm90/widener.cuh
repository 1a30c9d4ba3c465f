// With a quantised cache a fourth warpgroup widens the codes that TMA brings, two warps for K and two for V.
// They fill the same rings as TMA does for a plain cache, so the consumers' loops are the same.
#pragma once

#include "sm90/shared.cuh"

namespace fda {

// The K warps also pass on both tokens' scales, which are needed before V is.
FDA_DEVICE void pass_scales(const Params& p, const RawScales& raw, Range keys, int key, int row,
                            TokenScales<kTileKeys>& to) {
  if (row >= kLoadKeys) return;
  const auto read = [&](const Pages& cache, const float* from) {
    return load_float<Element>({const_cast<float*>(from), cache.scales.read.dtype}, row);
  };
  to.k[key % unsigned(kTileKeys) + row] = read(p.key_cache, raw.k);
  to.v[key % unsigned(kTileKeys) + row] = keys.contains(key + row) ? read(p.value_cache, raw.v) : 0;
}

template <bool kIsK, class Tiles, class Raw>
FDA_DEVICE void widen_tiles(const Params& p, Shared& shared, Tiles tiles, Raw codes, int warp) {
  constexpr int kDim = kIsK ? kQkDim : kVDim, kRowBytes = kDim * kCacheBits / 8;
  // A lane keeps one chunk of channels. A *pass* is the rows that a warp widens with one store.
  constexpr int kRowLanes = kDim == 192 ? 32 : kDim / 8, kPassRows = 32 / kRowLanes,
                kWarpKeys = kLoadKeys / kWidenerWarps;
  constexpr int kPassesInFlight = 2, kRoundRows = kPassesInFlight * kPassRows;
  Cursor<kItemStages> item_at;
  typename Tiles::At at;
  typename Raw::At codes_at;
  wait_for_earlier();
  for (;; shared.item_ring.release(item_at)) {
    shared.item_ring.wait_full(item_at);
    const Item& item = shared.items[item_at.stage];
    if (uniform(item.rows) == 0) return;
    const int chunk = min(lane_id() % kRowLanes, kDim / 8 - 1),
              row = warp * kWarpKeys + lane_id() / kRowLanes;
    const ChunkWidener<kIsK> widener(p, item.kv_head, chunk * 8);
    const uint32_t from_lane = row * kRowBytes + chunk * kCacheBits,
                   to_lane = tile_offset<kTileKeys>(row, chunk);
    const int end = uniform(item.keys.end + kTileKeys - 1) & -kTileKeys;
#pragma unroll 1
    for (int key = uniform(item.keys.begin) & -kTileKeys; key < end; key += kLoadKeys) {
      const bool starts_tile = key % unsigned(kTileKeys) == 0;
      if (starts_tile) tiles.ring.wait_empty(at);
      codes.ring.wait_full(codes_at);
      uint32_t from = codes.address(codes_at) + from_lane;
      uint32_t to = tiles.address(at) + (starts_tile ? 0 : kLoadKeys * 128) + to_lane;
      Codes loaded[kPassesInFlight];
#pragma unroll
      for (int i = 0; i < kPassesInFlight; ++i) loaded[i] = widener.load(from + i * kPassRows * kRowBytes);
#pragma unroll 1  // or ptxas loads so far ahead that it spills
      for (int left = kWarpKeys; left > 0; left -= kRoundRows) {
        from += kRoundRows * kRowBytes;  // the last round's loads are not used
#pragma unroll
        for (int i = 0; i < kPassesInFlight; ++i) {
          const uint4 widened = widener.widen(loaded[i]);
          loaded[i] = widener.load(from + i * kPassRows * kRowBytes);
          store_shared((to ^ (i * kPassRows % 8 * 16)) + i * kPassRows * 128, widened);
        }
        to = (to ^ (kRoundRows % 8 * 16)) + kRoundRows * 128;
      }
      if constexpr (kIsK && kByToken)
        pass_scales(p, shared.codes().raw_scales[codes_at.stage], item.keys, key, warp * 32 + lane_id(),
                    shared.scales_at(at));
      codes.ring.release(codes_at);
      if (starts_tile) continue;
      fence_async();
      tiles.ring.full[at.stage].warp_arrive();
      at.advance();
    }
  }
}

}  // namespace fda
