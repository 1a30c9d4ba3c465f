// The producer warpgroup. Its four warps each have one job: draw items, load K, load V, load Q.
#pragma once

#include "sm90/shared.cuh"

namespace fda {

// A ticket is drawn this many tiles before the loads of the last one end: early enough to hide three
// dependent misses, and late enough that the worker who draws it is the next to be free.
constexpr int kDrawAheadTiles = 3;
constexpr int kPrefetchTiles = 2;  // while the earlier kernel ends; 5% on decode_1x32k

// The page of the box that starts at `key`. Boxes with no live key get -1, which TMA answers with zeros.
FDA_DEVICE int page_of_box(const Params& p, int seq, Range keys, int key) {
  const bool live = key < keys.end && key + (1 << box_keys_log2(p.shape)) > keys.begin;
  return live ? p.table.row(seq)[key >> p.shape.page_size_log2] : -1;
}

FDA_DEVICE Walk walk_of(const Params& p, const Item& item, int warpgroup) {
  if (item.kind != kWide || item.rows <= 64 * warpgroup) return {};
  const int last_tile = (item.keys.end - 1) & -kTileKeys;
  const bool ends_short =
      kShortKeys < kTileKeys && keys_of_row(p, item, 64 * warpgroup + 63).end <= last_tile + kShortKeys;
  const bool loads_past_end = align_up_to_box(p.shape, item.keys.end) > item.kv_len;
  return {item.keys.begin & -kTileKeys,
          item.keys.end,
          ends_short ? last_tile : item.keys.end,
          min(last_tile, item.shared.end & -kTileKeys),
          item.shared,
          {item.keys.begin, loads_past_end ? item.kv_len : INT_MAX}};
}

FDA_DEVICE void draw_items(const Params& p, Shared& shared) {
  const int lane = lane_id();
  if (!p.plan_settled) wait_for_earlier();
  Cursor<kItemStages> at;
  const auto item_word = [&](int index) {
    return index >= 0 ? reinterpret_cast<const int*>(p.schedule.items + index)[lane % 16] : 0;
  };
  int word = item_word(blockIdx.x);  // an item is 16 words, of which `rows` is the first
  Tickets tickets(p);
  const auto draw = [&] { return item_word(uniform(lane == 0 ? tickets.draw(p) : 0)); };
  if (uniform(word) == 0) {
    wait_for_earlier();
    word = draw();
  }
  for (uint32_t draws = 0;; at.advance()) {
    shared.item_ring.wait_empty(at);
    const Item& item = shared.items[at.stage];
    if (lane < 16) reinterpret_cast<int*>(shared.items + at.stage)[lane] = word;
    __syncwarp();
    const int key = tiles_of<kTileKeys>(item.keys).begin * kTileKeys + (lane << box_keys_log2(p.shape));
    const int page = page_of_box(p, item.seq, item.keys, key);
    if (lane < 2) shared.walks[at.stage][lane] = walk_of(p, item, lane);
    shared.first_pages[at.stage][lane] = page;
    shared.item_ring.full[at.stage].warp_arrive();
    if (item.rows == 0) return;
    if (item.next < 0)
      shared.ticket_wanted.wait(draws++ % 2);  // by then the K loader has waited for the earlier kernel
    word = item.next < 0 ? draw() : item_word(item.next);
  }
}

// A lane holds the page of one of the next 32 boxes.
template <bool kIsK, int kStages, int kBytes>
FDA_DEVICE void load_tiles(const Params& p, const CUtensorMap& map, Shared& shared, Ring<kStages>& ring,
                           char (&tiles)[kStages][kBytes]) {
  constexpr int kDim = kBytes / kTileKeys / 2;
  const int box_log2 = box_keys_log2(p.shape), lane_key = lane_id() << box_log2;
  Cursor<kItemStages> item_at;
  Cursor<kStages> at;
  prefetch_map(map);
  for (bool first = true;; first = false) {
    shared.item_ring.wait_full(item_at);
    const Item& item = shared.items[item_at.stage];
    if (item.rows == 0) return;
    const int head = uniform(item.kv_head), end = uniform(item.keys.end);
    const bool narrow = uniform(item.kind) == kNarrow;
    const uint64_t policy = l2_policy(narrow);  // a narrow item's keys are read once
    int key = uniform(tiles_of<kTileKeys>(item.keys).begin * kTileKeys);
    int page = shared.first_pages[item_at.stage][lane_id()];
    const int draw_key =
        kIsK && item.next < 0 ? max(key, (end - 1 - kDrawAheadTiles * kTileKeys) & -kTileKeys) : -1;
    const int box_keys = 1 << box_log2, last_start = narrow ? end - box_keys : INT_MAX;  // see run_narrow()
    const auto offset_of = [&](int box_key) {
      return (box_key & (p.shape.page_size() - 1)) - max(0, box_key - last_start);
    };

    if (first) {
      // The earlier kernel may still be writing these pages, but L2 stays coherent with it.
      if (p.plan_settled && lane_key < kPrefetchTiles * kTileKeys && page >= 0) {
        for (int column = 0; column < kDim; column += 64)
          prefetch_box(map, {column, offset_of(key + lane_key), head, page}, policy);
      }
      wait_for_earlier();
    }
    while (key < end) {
      const int batch_end = min(end, key + 32 * box_keys);
      const int next_page = page_of_box(p, item.seq, item.keys, key + lane_key + 32 * box_keys);
#pragma unroll 1
      for (int lane = 0; key < batch_end; key += kTileKeys, at.advance()) {
        if (key == draw_key) shared.ticket_wanted.warp_arrive();
        ring.wait_empty(at);
        ring.full[at.stage].warp_expect(kBytes);
        int box_page = __shfl_sync(~0u, page, lane);
#pragma unroll 1
        for (int row = 0; row < kTileKeys; row += box_keys) {
          const Box box = {0, offset_of(key + row), head, box_page};
          box_page = __shfl_sync(~0u, page, ++lane);
          if (elect_one()) {
#pragma unroll
            for (int column = 0; column < kDim; column += 64) {
              const uint32_t to = shared_address(tiles[at.stage]) + column * 2 * kTileKeys + row * 128;
              load_box(to, map, {column, box.offset, head, box.page}, ring.full[at.stage], policy);
            }
          }
        }
      }
      page = next_page;
    }
    shared.item_ring.release(item_at);
  }
}

// Q goes by cp.async, which packs any group of heads into rows; a TMA box would have to divide the tile.
FDA_DEVICE void load_queries(const Params& p, Shared& shared) {
  Cursor<kItemStages> item_at;
  wait_for_earlier();
  allow_later();
  for (Cursor<1> at;; at.advance()) {
    shared.item_ring.wait_full(item_at);
    const Item& item = shared.items[item_at.stage];
    if (item.rows == 0) break;
    shared.q_ring.wait_empty(at);
    const int rows = item.kind == kWide ? (item.rows + 63) & -64 : (item.rows + 7) & -8;
    copy_q<kTileRows>(p, item, shared_address(shared.q), {0, rows});
    commit_copies();
    shared.item_ring.release(item_at);
    wait_for_copies<0>();
    fence_async();
    shared.q_ring.full[0].warp_arrive();
  }
  clear_dead_rows(p);
}

}  // namespace fda
