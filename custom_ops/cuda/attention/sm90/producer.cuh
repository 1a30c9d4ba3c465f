// The producer warpgroup. Its four warps each have one job: draw items, load K, load V, load Q.
#pragma once

#include "cuda/attention/sm90/shared.cuh"

namespace fda {

// A ticket is drawn this many tiles before the loads of the last one end: early enough to hide three
// dependent misses, and late enough that the worker who draws it is the next to be free.
constexpr int kDrawAheadTiles = 2;
constexpr int kItemWords = sizeof(Item) / sizeof(int);

// The page of the box that starts at `key`. Boxes with no live key get -1, which TMA answers with zeros.
// To TMA, contiguous keys are all in page 0.
FDA_DEVICE int page_of_box(const Params& p, int seq, Range keys, Run run, int listing, int key) {
  const bool live = key < keys.end && key + (1 << box_keys_log2(p)) > keys.begin && !is_empty_run(keys);
  if constexpr (kListed) {
    const Unpacked box = live ? unpack_key<kTileKeys>(p, listing, key) : Unpacked{};
    return box.is_listed ? p.table.row(seq)[p.shape.entry_of(box.key)] : -1;
  }
  return !live                  ? -1
         : p.shape.contiguous() ? 0
                                : p.table.row(seq)[p.shape.entry_of(sequence_key(p.blocks, run, key))];
}

FDA_DEVICE TileLoop loop_of(const Params& p, const Item& item, int warpgroup) {
  if (runs_narrow(item) || item.rows <= 64 * warpgroup) return {};
  if constexpr (kListed) {  // every tile is masked
    const auto [begin, end] = item.keys;
    return {begin & -kTileKeys,
            end,
            end,
            0,
            item.unmasked,
            {begin, align_up_to_box(p, end) > end ? end : INT_MAX}};
  }
  const int last_tile = (item.keys.end - 1) & -kTileKeys;
  const int end = kMasksAny && p.mask.reach ? item.keys.end : plain_keys_of(p, item, 64 * warpgroup + 63).end;
  const bool ends_short = kShortKeys < kTileKeys && end <= last_tile + kShortKeys;
  const int kv_len = kSparse ? plan_sequences(p.plan)[item.seq].kv_len : item.kv_len;
  const bool loads_past_end = !run_of(item).vertical() && align_up_to_box(p, item.keys.end) > kv_len;
  const bool starts_with_box = kSparse && align_up_to_box(p, item.keys.begin) == item.keys.begin;
  return {item.keys.begin & -kTileKeys,
          item.keys.end,
          ends_short ? last_tile : item.keys.end,
          min(last_tile, item.unmasked.end & -kTileKeys),
          item.unmasked,
          {starts_with_box ? 0 : item.keys.begin, loads_past_end ? kv_len : INT_MAX}};
}

FDA_DEVICE void draw_items(const Params& p, Shared& shared) {
  const int lane = lane_id();
  if (!p.plan_settled) wait_for_earlier();
  Cursor<kItemStages> at;
  const auto item_word = [&](int index) {
    if (kListed && lane == offsetof(Item, first_key_row) / sizeof(int)) return index;  // its listing()
    return index >= 0 ? reinterpret_cast<const int*>(p.schedule.items + index)[min(lane, kItemWords - 1)] : 0;
  };
  int word = item_word(blockIdx.x);  // `rows` is an item's first word
  if (lane == 0) shared.tickets = Tickets(p), shared.joins = p.schedule.ending->joins;
  const auto draw = [&] { return item_word(uniform(lane == 0 ? shared.tickets.draw(p) : 0)); };
  if (uniform(word) == 0) {
    wait_for_earlier();
    word = draw();
  }
  int segment = 0;  // where the item in `word` goes on: the first key of its next segment or run
  for (uint32_t draws = 0;;) {
    shared.item_ring.wait_empty(at);
    Item& item = shared.items[at.stage];
    if (lane < kItemWords) reinterpret_cast<int*>(&item)[lane] = word;
    __syncwarp();
    if (kInvariant && segment && lane == 0) item.keep_segment(segment, item.next);
    if (kInvariant) __syncwarp();
    if constexpr (kSparse) {
      const bool takes = lane == 0 && item.rows && !is_refused(p, item);
      segment = uniform(takes ? keep_run<kTileKeys>(p, item, max(segment, item.keys.begin)) : 0);
      __syncwarp();
    }
    if constexpr (kListed) {
      const bool takes = lane == 0 && item.rows && !is_refused(p, item);
      segment = uniform(takes ? item.keys.end : 0);
      if (takes) item.keys = packed_keys(p, item);
      __syncwarp();
    }
    // The shuffle hides `lane` from ptxas, which would keep its multiples in registers that are short.
    const int own = kSparse || kListed || kQuantised || kTall ? __shfl_sync(~0u, lane, lane) : lane;
    const int key = (item.keys.begin & -kTileKeys) + (own << box_keys_log2(p));
    const int page = (kSparse || kListed) && is_refused(p, item)
                         ? -1
                         : page_of_box(p, item.seq, item.keys, run_of(item), item.listing(), key);
    if (uniform(is_refused(p, item))) {
      wait_for_earlier();
      word = kInvariant || item.next < 0 ? draw() : item_word(item.next);
      __syncwarp();
      continue;
    }
    if (lane < kWarpgroups) shared.loops[at.stage][lane] = loop_of(p, item, own);
    shared.first_pages[at.stage][lane] = page;
    shared.item_ring.full[at.stage].warp_arrive();
    if (item.rows == 0) return;
    if (continues(item)) {
      at.advance();
      continue;
    }
    // The K loader asks for a ticket only after it has waited for the earlier kernel.
    if (item.next < 0) shared.ticket_wanted.wait(draws++ % 2);
    segment = item.next < 0 ? 0 : !kSparse && !kListed ? item.keys.end : kInvariant ? segment : 0;
    word = item.next < 0 ? draw() : kInvariant ? word : item_word(item.next);
    at.advance();
  }
}

// One box's scales of K and V, with kByToken. A dead box takes any page's.
FDA_DEVICE int scale_bytes(const Pages& cache) { return cache.scales.read.dtype == Dtype::kFloat32 ? 4 : 2; }
FDA_DEVICE void load_scales(const Pages& cache, Box box, int row, int keys, float* to, Barrier& landed) {
  const int64_t index = scale_index(kFormat, cache.scales, max(box.page, 0), box.head, box.offset, 0);
  const int bytes = scale_bytes(cache);
  load_bytes(shared_address(to) + row * bytes,
             static_cast<const char*>(cache.scales.read.data) + index * bytes, keys * bytes, landed);
}

// The tiles of a worker's first item that it brings into L2 while the earlier kernel ends: 3% on
// decode_1x32k.
template <bool kIsK>
FDA_DEVICE int count_prefetched(const Params& p, const Shared& shared, const Item& item) {
  if (!p.plan_settled || shared.tickets.drawn()) return 0;  // that has ended
  // More would hold up the first loads, or those of a write.
  return kIsK && !kQuantised && item.reads_once && !p.follows_write ? 2 : 1;
}

// Fills `to` with tiles, or with codes. A lane holds the page of one of the next 32 boxes.
template <bool kIsK, class To>
FDA_DEVICE void load_tiles(const Params& p, const TensorMaps& maps, Shared& shared, To to) {
  constexpr int kDim = kIsK ? kQkDim : kVDim, kBoxColumns = kQuantised ? kDim : 64,
                kBoxRowBytes = kBoxColumns * kCacheBits / 8;
  constexpr bool kLoadsScales = kIsK && kByToken;
  const int box_log2 = box_keys_log2(p), box_keys = 1 << box_log2, lane_key = lane_id() << box_log2;
  const int channels = !kHasTails ? kDim : kIsK ? p.shape.qk_dim : p.shape.v_dim;
  const int bytes = kLoadKeys * (channels * kCacheBits / 8 +
                                 (kLoadsScales ? scale_bytes(p.key_cache) + scale_bytes(p.value_cache) : 0));
  Cursor<kItemStages> item_at;
  typename To::At at;
  for (const CUtensorMap& map : maps.of) prefetch_map(map);
  for (bool first = true;; first = false) {
    shared.item_ring.wait_full(item_at);
    const Item& item = shared.items[item_at.stage];
    if (item.rows == 0) return;
    const int head = uniform(item.kv_head), last_key = uniform(item.keys.end) - 1,
              end = (last_key | (kTileKeys - 1)) + 1;
    const bool narrow = uniform(item.kind) == kNarrow, once = uniform(item.reads_once);
    const uint64_t policy = l2_policy(once);
    int key = uniform(item.keys.begin) & -kTileKeys;
    // The first tiles are asked for one by one: in a burst from every SM, the first would land with the last.
    const int paced_end = first && !once ? key + To::kCount * kLoadKeys : 0;
    int page = shared.first_pages[item_at.stage][lane_id()];
    const int draw_key =
        kIsK && item.next < 0 && !continues(item) ? max(key, end - (kDrawAheadTiles + 1) * kTileKeys) : -1;
    const int last_start = kMovesLastBox && !kInvariant && narrow ? last_key + 1 - box_keys : INT_MAX;
    const int first_row = !kQuantised && p.shape.contiguous() ? uniform(item.first_key_row) : 0;
    const Run run = run_of(item);
    const auto offset_of = [&](int box_key) {
      return p.shape.offset_of(sequence_key(p.blocks, run, box_key));
    };

    if (first) {
      // The earlier kernel may still be writing these pages, but L2 stays coherent with it.
      if (!kListed && lane_key < count_prefetched<kIsK>(p, shared, item) * kTileKeys && page >= 0) {
        for (int column = 0; column < kDim; column += kBoxColumns)
          prefetch_box(maps.at(column), {column, first_row + offset_of(key + lane_key), head, page}, policy);
      }
      wait_for_earlier();
    }
    int offset = offset_of(key);  // of the next box, unless a pattern skips keys
    while (key < end) {
      const int batch_end = min(end, key + 32 * box_keys);
      const int next_page =
          page_of_box(p, item.seq, item.keys, run, item.listing(), key + lane_key + 32 * box_keys);
#pragma unroll 1
      for (int lane = 0; key < batch_end; key += kLoadKeys, at.advance()) {
        if constexpr (kListed) offset = p.shape.offset_of(unpack_key<kTileKeys>(p, item.listing(), key).key);
        if (key == draw_key) shared.ticket_wanted.warp_arrive();
        if (key < paced_end && at.stage > 0) to.ring.full[at.stage - 1].wait(0);
        to.ring.wait_empty(at);
        Barrier& landed = to.ring.full[at.stage];
        landed.warp_expect(bytes);
        int box_page = __shfl_sync(~0u, page, lane);
#pragma unroll 1
        for (int row = 0; row < kLoadKeys; row += box_keys) {
          const Box box = {
              0, first_row + (kSparse ? offset_of(key + row) : offset) - max(0, key + row - last_start), head,
              box_page};
          if ((offset += box_keys) == p.shape.page_size()) offset = 0;
          box_page = __shfl_sync(~0u, page, ++lane);
          if (elect_one()) {
#pragma unroll
            for (int column = 0; column < kDim; column += kBoxColumns) {
              load_box(to.address(at) + column * 2 * kTileKeys + row * kBoxRowBytes, maps.at(column),
                       {column, box.offset, head, box.page}, landed, policy);
            }
            if constexpr (kLoadsScales) {
              RawScales& raw = shared.codes().raw_scales[at.stage];
              load_scales(p.key_cache, box, row, box_keys, raw.k, landed);
              load_scales(p.value_cache, box, row, box_keys, raw.v, landed);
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
  const auto await_earlier = [] { wait_for_earlier(), allow_later(); };
  bool first = true;
  for (Cursor<1> at;; at.advance(), first = false) {
    shared.item_ring.wait_full(item_at);
    const Item& item = shared.items[item_at.stage];
    if (item.rows == 0) break;
    // The ranges of its tokens, 4 to a sector, for the masked tiles.
    if (kMasksAny && p.mask.ranges && 4 * lane_id() * p.group_size < item.rows && item.gathered < 0)
      prefetch_l1(p.mask.ranges + 2 * (item.first_token + 4 * lane_id()));
    const int rows = runs_narrow(item) ? (item.rows + 7) & -8 : (item.rows + 63) & -64;
    // The first item waits as late as it can, and a prefix's rows are gathered. Their own copy of the loop
    // keeps both out of the usual one, which a short item waits for.
    if (first || (kShares && item.gathered >= 0)) {
      if (kShares && item.gathered >= 0 && lane_id() <= kTileRows / 32)
        prefetch_l1(p.schedule.gathered + item.gathered + 32 * lane_id());
      shared.q_ring.wait_empty(at);
      const QueryCopy<kTileRows> copy(p, item);
      if (first) copy.prepare(), await_earlier();
      copy.start(shared_address(shared.q), {0, rows});
    } else {
      shared.q_ring.wait_empty(at);
      QueryCopy<kTileRows, false>(p, item).start(shared_address(shared.q), {0, rows});
    }
    commit_copies();
    if (!kSparse) shared.item_ring.release(item_at);
    wait_for_copies<0>();
    fence_async();
    shared.q_ring.full[0].warp_arrive();
    while (shared.next_run(item_at)) continue;
    if (kSparse) shared.item_ring.release(item_at);
  }
  await_earlier();
  clear_dead_rows(p);
  check_scales(p);
}

}  // namespace fda
