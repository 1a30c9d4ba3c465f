// What the attention kernels of all architectures share: their parameters, their rows, and drawing work.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/attention/runs.h"
#include "cuda/attention/spoilt.cuh"
#include "cuda/attention/variant.cuh"
#include "cuda/common/launch.cuh"
#include "rules/lists.h"
#include "rules/softmax.h"

namespace fda {

// The strides of q or out, as 32-bit counts of 16-byte chunks: Python limits their extent.
struct ChunkStrides {
  uint32_t token, head;

  explicit ChunkStrides(const Rows& rows) : token(rows.token_stride >> 3), head(rows.head_stride >> 3) {}
};

using CallArgs = std::conditional_t<kListed, ListedArgs, AttendArgs>;

struct Params : CallArgs {
  Schedule schedule;
  float scale_log2;
  int group_size;
  uint32_t group_reciprocal;  // 2^31 / group_size, rounded up
  ChunkStrides q_strides{q}, out_strides{out};
  float cap_log2 = soft_cap * kLog2E, scale_over_cap = soft_cap ? scale / soft_cap : 0;
  float scale_reciprocal = 1 / scale_log2;
  bool has_only_ranges =
      mask.ranges && !mask.window && !mask.head_windows && !mask.chunk && !mask.tree && !mask.key_bounds;

  Params(const CallArgs& args, const Tiling& tiling)
      : CallArgs(args),
        schedule(args.schedule ? *static_cast<const Schedule*>(args.schedule)
                               : Schedule(args.plan, args.shape, args.blocks, tiling)),
        scale_log2(args.scale * kLog2E),
        group_size(args.shape.group_size()),
        group_reciprocal(((1u << 31) + group_size - 1) / group_size) {}
};

// What one SM of an architecture sustains, for the scheduler's estimates.
struct SmRates {
  float flop_per_clock, narrow_values_per_clock;
};

// `prepare` readies the kernel on the current device and returns how many CTAs of it fit an SM.
template <class Prepare>
Tiling make_tiling(const Launch& launch, int tile_rows, int tile_keys, SmRates rates, Prepare prepare,
                   bool whole_units = false) {
  struct Device {
    int ctas_per_sm;
    float clocks_per_ns, bytes_per_ns;
  };
  static std::mutex mutex;
  static std::map<int, Device> devices;  // reading the clocks takes milliseconds
  const std::lock_guard lock(mutex);
  if (!devices.count(launch.device)) {
    DeviceGuard guard(launch.device);
    const auto read = [&](cudaDeviceAttr attribute) { return device_attribute(attribute, launch.device); };
    constexpr float kAchievable = 0.93f;  // of the memory's nominal rate
    // These calls can fail, as when memory is full, and must then leave no entry.
    const Device found = {
        prepare(), read(cudaDevAttrClockRate) * 1e-6f,
        kAchievable * read(cudaDevAttrMemoryClockRate) * 2e-6f * read(cudaDevAttrGlobalMemoryBusWidth) / 8};
    devices.emplace(launch.device, found);
  }
  const Device& device = devices[launch.device];
  const float tile_values = tile_keys * (kQkDim + kVDim);
  const float clocks_per_ns = device.clocks_per_ns / device.ctas_per_sm;
  return {std::min(sms_for(launch) * device.ctas_per_sm, whole_units ? INT_MAX : kMaxShares),
          kNarrowRows,
          tile_rows,
          tile_keys,
          kVDim,
          2 * tile_values * tile_rows / rates.flop_per_clock / clocks_per_ns,
          tile_values / rates.narrow_values_per_clock / clocks_per_ns,
          tile_values * kCacheBits / 8 / device.bytes_per_ns,
          whole_units};
}

FDA_DEVICE Range uniform(Range range) { return {uniform(range.begin), uniform(range.end)}; }

// Where a row of an item is in q and out.
struct Row {
  int token, head;
};
FDA_DEVICE Run run_of(const Item& item) { return kSparse ? item.run : Run{}; }
FDA_DEVICE int tokens_before(const Params& p, int first_head, int row, bool by_head) {
  return by_head ? row : __umulhi(2 * (first_head + row), p.group_reciprocal);
}
FDA_DEVICE Row row_of(const Params& p, const Item& item, int row) {
  if (run_of(item).by_head()) return {item.first_token + row, item.kv_head * p.group_size + item.first_head};
  const int tokens = tokens_before(p, item.first_head, row, false);
  return {item.first_token + tokens, (item.kv_head - tokens) * p.group_size + item.first_head + row};
}
FDA_DEVICE bool gives_parts(const Item& item) { return kShares && item.slot >= 0; }
FDA_DEVICE bool is_partial(const Item& item) { return item.num_splits > 1 || gives_parts(item); }

// Where the rows of an item are in q or out, in chunks.
class RowChunks {
 public:
  FDA_DEVICE RowChunks(const Params& p, const Item& item, const ChunkStrides& strides)
      : p_(p),
        by_head_(run_of(item).by_head()),
        first_head_(item.first_head),
        head_step_(strides.head),
        token_step_(strides.token - (by_head_ ? 1 : p.group_size) * head_step_),
        first_(item.first_token * strides.token + (item.kv_head * p.group_size + first_head_) * head_step_) {}

  FDA_DEVICE uint32_t of(int row) const {
    return first_ + row * head_step_ + tokens_before(p_, first_head_, row, by_head_) * token_step_;
  }

  // The same for the q of an item that may be a prefix's.
  FDA_DEVICE uint32_t of_query(const Item& item, int row) const {
    if (!kShares || item.gathered < 0 || row >= item.rows) return of(row);
    const int before = tokens_before(p_, first_head_, row, false);
    const int token = p_.schedule.gathered[item.gathered + before];
    return of(row) + (token - item.first_token - before) * p_.q_strides.token;
  }

 private:
  const Params& p_;
  const bool by_head_;
  const int first_head_;
  const uint32_t head_step_, token_step_, first_;
};

// Rows past the item's end see what its last row sees.
FDA_DEVICE int position_of(const Params& p, const Item& item, int row) {
  return item.first_position +
         tokens_before(p, item.first_head, min(row, item.rows - 1), run_of(item).by_head());
}
FDA_DEVICE Range plain_keys_of(const Params& p, const Item& item, int row) {
  return visible_keys(p.mask, position_of(p, item, row), kSparse ? 0 : item.kv_len);
}
FDA_DEVICE RowMask mask_of(const Params& p, const Item& item, int row) {
  const Sequence s = plan_sequences(p.plan)[item.seq];
  return {p.mask, item.seq, s, position_of(p, item, row) - s.first_position(),
          p.mask.head_windows ? row_of(p, item, min(row, item.rows - 1)).head : -1};
}

// Under a pattern, an item's keys are those of a run (cuda/attention/runs.h).
// Without one these change nothing.
FDA_DEVICE bool is_empty_run(Range keys) { return kSparse && keys.size() == 0; }
FDA_DEVICE bool continues(const Item& item) { return !kInvariant && run_of(item).continues(); }
FDA_DEVICE int sequence_key(const Params& p, const Item& item, int key) {
  return sequence_key(p.blocks, run_of(item), key);
}
FDA_DEVICE Range keys_in_run(const Params& p, const Item& item, int row, Range keys) {
  if (!kSparse) return keys;
  if (item.run.vertical() && p.blocks.phases > 1 && p.blocks.heads_alike == 1 &&
      HeadBlocks(p.blocks, row_of(p, item, row).head).first_vertical() != item.run.first_block())
    return {};
  return keys_in_run(p.blocks, item.run, position_of(p, item, row), keys);
}
// Turns an item from the plan into its run that starts at `from`, and returns where that ends.
template <int kTileKeys>
FDA_DEVICE int keep_run(const Params& p, Item& item, int from) {
  const auto layout = [&] {
    const Sequence s = plan_sequences(p.plan)[item.seq];
    return RunLayout(p.blocks, p.mask, s, item.first_position - s.first_position(),
                     position_of(p, item, item.rows) - s.first_position(), item.run.by_head(),
                     kInvariant ? kSegmentKeys : kTileKeys);
  };
  const int end = layout().select_run(item, p.group_size, from);
  asm volatile("" ::: "memory");  // a producer has too few registers to keep the layout
  layout().trim_run(item);
  return end;
}

// ALiBi, for a row's exponents.
FDA_DEVICE float slope_of(const Params& p, const Item& item, int row) {
  return kLog2E * load_float<Element>(p.slopes, row_of(p, item, min(row, item.rows - 1)).head);
}
class RowBias {
 public:
  // The row's keys are counted from `first_key`.
  FDA_DEVICE RowBias(const Params& p, const Item& item, int row, int first_key)
      : slope_(slope_of(p, item, row)), distance_(first_key - position_of(p, item, row)) {}

  FDA_DEVICE float add_to(float exponent, int key) const { return fmaf(slope_, distance_ + key, exponent); }

 private:
  const float slope_, distance_;
};

// Returns the factor that turns a row's accumulators into its output; a `leader` also stores its log-sum-exp.
FDA_DEVICE float finish_row(const Params& p, Row row, RowState state, bool leader) {
  const float sink = load_float<Element>(p.sinks, row.head, -INFINITY);
  if (p.lse && leader) p.lse[row.token * p.shape.q_heads + row.head] = finish(state, sink).lse;
  return finish_factor(state, sink);
}

// For results that a hidden key's Inf or NaN may have reached.
FDA_DEVICE void note_if_spoilt(const Params& p, uint4 results, bool is_stored = true) {
  if (kMasksAny && is_stored && !is_finite<Element>(results)) p.schedule.ending->spoilt = 1;
}

// A warp's copy of an item's Q into a tile.
template <int kTileRows, bool kMayGather = kShares>
class QueryCopy {
 public:
  FDA_DEVICE QueryCopy(const Params& p, const Item& item)
      : item_(item),
        lane_(lane_id()),
        columns_left_(p.shape.qk_dim - lane_ % 8 * 8),
        chunks_(p, item, p.q_strides),
        base_(static_cast<const uint4*>(p.q.data) + lane_ % 8) {}

  // Works out the addresses here, ahead of a wait.
  FDA_DEVICE void prepare() const { asm volatile("" ::"r"(chunks_.of(0)), "l"(base_), "r"(columns_left_)); }

  // `rows` are a multiple of 8. Those past the item's end get zeros.
  FDA_DEVICE void start(uint32_t tile, Range rows) const {
#pragma unroll 1
    for (int first = rows.begin; first < rows.end; first += 32) {
      const uint32_t own_chunk =
                         kMayGather ? chunks_.of_query(item_, first + lane_) : chunks_.of(first + lane_),
                     offset = tile_offset<kTileRows>(first + lane_ / 8, lane_ % 8);
      const int rows_left = item_.rows - first - lane_ / 8;
      const auto copy_eight = [&](int eight, bool are_live) {
#pragma unroll
        for (int row = 0; row < 8; row += 4) {
          const uint4* from = base_ + __shfl_sync(~0u, own_chunk, eight + row + lane_ / 8);
#pragma unroll
          for (int column = 0; column < kQkDim; column += 64) {
            copy_async(tile + (offset ^ (row * 16)) + (eight + row) * 128 + column * 2 * kTileRows,
                       from + column / 8, (are_live || eight + row < rows_left) && column < columns_left_);
          }
        }
      };
      if (kTileRows >= 32 && uniform(first + 32 <= min(item_.rows, rows.end))) {  // in half the instructions
#pragma unroll
        for (int eight = 0; eight < 32; eight += 8) copy_eight(eight, true);
      } else {
#pragma unroll 1
        for (int eight = 0; eight < min(rows.end - first, 32); eight += 8) copy_eight(eight, false);
      }
    }
  }

 private:
  const Item& item_;
  const int lane_, columns_left_;
  const RowChunks chunks_;
  const uint4* base_;
};

// Zeroes the rows that no item covers: padding, refused sequences and those with no key.
// One warp of each CTA calls it, and takes a stride of the tokens.
FDA_DEVICE void clear_dead_rows(const Params& p) {
  const TokenSlot* slots = plan_slots(p.plan, p.shape);
  const int lane = lane_id();
  for (int first = blockIdx.x; first < p.shape.tokens; first += 32 * gridDim.x) {
    const int mine = first + lane * gridDim.x;
    for (unsigned dead = __ballot_sync(~0u, mine < p.shape.tokens && slots[mine].seq < 0); dead;
         dead &= dead - 1) {
      const int token = first + (__ffs(dead) - 1) * gridDim.x;
#pragma unroll 1
      for (int head = 0; head < p.shape.q_heads; ++head) {
        if (lane * 8 < p.shape.v_dim) reinterpret_cast<uint4*>(p.out.at<Element>(token, head))[lane] = {};
        if (p.lse && lane == 0)
          p.lse[token * p.shape.q_heads + head] =
              slots[token].seq == kNoKeys ? load_float<Element>(p.sinks, head, -INFINITY) : -INFINITY;
      }
    }
  }
}

// Checks the cache's scales. One warp of each CTA calls it, and takes a stride of them.
FDA_DEVICE void check_scales(const Params& p) {
  if (kQuantised && !kByToken &&
      has_bad_scale(p.shape, p.key_cache, p.value_cache, blockIdx.x * 32 + lane_id(), gridDim.x * 32))
    report(*plan_flag(p.plan, p.shape), Fault::kScale, 0);
}

// An item's sequence may have been refused after all (cuda/common/plan.cu).
FDA_DEVICE bool is_refused(const Params& p, const Item& item) {
  return item.rows && plan_sequences(p.plan)[item.seq].q_len == 0;
}

// Draws a worker's tickets: from the queue that its SM prefers until that is empty, then from the other.
// The SMs with the lowest ids prefer narrow work. Ids go round the GPCs, each of which can miss L2 at only a
// sixth of an H100's memory rate and stalls its wide work when it does.
class Tickets {
 public:
  FDA_DEVICE explicit Tickets(const Params& p) {
    unsigned sm, sms;
    asm("mov.u32 %0, %%smid; mov.u32 %1, %%nsmid;" : "=r"(sm), "=r"(sms));
    kind_ = sm * gridDim.x < p.schedule.queues[kNarrow].workers * sms ? kNarrow : kWide;
    wide_ = *reinterpret_cast<const int2*>(p.schedule.queues + kWide);
    narrow_ = *reinterpret_cast<const int2*>(p.schedule.queues + kNarrow);
  }

  // The next ticket's first item, or -1. One thread calls it, and never again after -1.
  FDA_DEVICE int draw(const Params& p) {
    for (; queues_left_; --queues_left_, kind_ ^= 1) {
      const auto [first_item, tickets] = kind_ == kWide ? wide_ : narrow_;
      if (tickets == 0) continue;
      const int ticket = atomicInc(&p.schedule.queues[kind_].drawn, tickets + gridDim.x - 1);
      if (ticket < tickets) return ++drawn_, first_item + ticket;
    }
    return -1;
  }
  FDA_DEVICE int drawn() const { return drawn_; }

 private:
  int2 wide_, narrow_;  // each queue's first item and tickets, so that a draw takes one trip to memory
  int kind_, queues_left_ = 2, drawn_ = 0;
};

}  // namespace fda
