// A kernel of its own for small heads under a short window, on both families. There the others spend their
// time on starting items and on scores that the window hides.
// A CTA holds all of a unit's keys at once. A warp scores only the *band* that its 16 rows see. Nothing is
// split or pipelined: several CTAs share an SM and cover each other's loads.
#pragma once

#include "cuda/attention/wide.cuh"

namespace fda::band {

constexpr bool kExists = kQkDim == 64 && kVDim == 64 && !kQuantised && !kInvariant && !kAdjusts && !kSparse;
constexpr int kWarps = 4, kMaxWindow = 128;
// In slices of 16 keys: what a unit of up to 33 tokens spans, and a step of the softmax.
constexpr int kUnitSlices = 11, kStepSlices = 3;
constexpr int kRowBytes = 128, kSliceBytes = 16 * kRowBytes;

inline bool serves(const Shape& shape, const Mask& mask) {
  return kExists && mask.causal && 0 < mask.window && mask.window <= kMaxWindow && shape.group_size() > 1;
}

struct Shared {
  char k[kUnitSlices][kSliceBytes], v[kUnitSlices][kSliceBytes];
  char staging[kWarps][kWarpRows * kRowBytes];
  Item item, next;
  int first_warp, workers, ticket;  // the next to fetch. Registers are short
};

// Decodes have rows for one warp. An SM's CTAs number theirs differently, to spread those over its
// schedulers.
FDA_DEVICE int own_warp(const Shared& shared) {
  return (uniform(thread_id() / 32) + shared.first_warp) % unsigned(kWarps);
}

FDA_DEVICE int origin_of(const Item& item) { return item.keys.begin & -16; }
FDA_DEVICE int count_slices(const Item& item) {
  return max((item.keys.end - origin_of(item) + 15) >> 4, kStepSlices);
}

// Lane i gets the page of the unit's slice i.
FDA_DEVICE int own_page(const Params& p, const Item& item) {
  const int key = origin_of(item) + 16 * lane_id();
  return key < item.keys.end ? p.table.row(item.seq)[p.shape.entry_of(key)] : 0;
}

// One warp brings a unit's keys into L2. A bad page does no harm here.
FDA_DEVICE void prefetch_keys(const Params& p, const Item& item) {
  const int page = own_page(p, item), lane = lane_id();
  const Pages& cache = lane < 16 ? p.key_cache : p.value_cache;
#pragma unroll 1
  for (int slice = 0, key = origin_of(item); key < item.keys.end; ++slice, key += 16)
    prefetch_l2(
        cache.at<Element>(__shfl_sync(~0u, page, slice), item.kv_head, p.shape.offset_of(key) + lane % 16));
}

// Starts copying a unit's keys, with zeros for those that it does not see. A lane has a chunk of every
// fourth.
FDA_DEVICE void copy_keys(const Params& p, const Item& item, int page, int slices, int warp, Shared& shared) {
  const int lane = lane_id(), column = lane % 8 * 8, size = item.keys.size();
  const Element *k = p.key_cache.at<Element>(0, item.kv_head, 0) + column,
                *v = p.value_cache.at<Element>(0, item.kv_head, 0) + column;
  uint32_t to = shared_address(shared.k[warp]) + tile_offset<16>(lane / 8, lane % 8);
  int key = origin_of(item) + 16 * warp + lane / 8;
#pragma unroll 1
  for (int slice = warp; slice < slices; slice += kWarps, key += 16 * kWarps, to += kWarps * kSliceBytes) {
    const int own = __shfl_sync(~0u, page, slice), offset = p.shape.offset_of(key);
    const Element* from_k = k + own * p.key_cache.page_stride + offset * p.key_cache.token_stride;
    const Element* from_v = v + own * p.value_cache.page_stride + offset * p.value_cache.token_stride;
#pragma unroll
    for (int row = 0; row < 16;
         row += 4, from_k += 4 * p.key_cache.token_stride, from_v += 4 * p.value_cache.token_stride) {
      const bool live = unsigned(key + row - item.keys.begin) < unsigned(size);
      const uint32_t at = (to ^ (row % 8 * 16)) + row * kRowBytes;
      copy_async(at, from_k, live && column < p.shape.qk_dim);
      copy_async(at + sizeof shared.k, from_v, live && column < p.shape.v_dim);
    }
  }
  commit_copies();
}

// Q never passes through shared memory. A lane takes 16 channels in a row, of both Q and K, which changes
// only the order of a product's terms.
struct Queries {
  uint4 chunks[2][2];

  FDA_DEVICE void load(const Params& p, const Item& item, int first_row) {
    const int lane = lane_id();
    const RowChunks rows(p, item, p.q);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + lane / 4 + i / 2 * 8, chunk = lane % 4 * 2 + i % 2;
      const uint4* from = static_cast<const uint4*>(p.q.data) + rows.of(row) + chunk;
      chunks[i / 2][i % 2] = row < item.rows && 8 * chunk < p.shape.qk_dim ? __ldcg(from) : uint4{};
    }
  }
};

// What a warp has of 16 rows.
class BandRows {
 public:
  FDA_DEVICE BandRows(const Params& p, const Item& item, int first_row, const Queries& q) : p_(p) {
#pragma unroll
    for (int i = 0; i < 16;
         ++i)  // This adds 0. Without it ptxas gathers four registers again for each product.
      q_[i / 4][i % 4] =
          reinterpret_cast<const uint32_t*>(q.chunks[i % 2])[i / 2] + (uint32_t(item.rows) >> 8);
#pragma unroll
    for (int r = 0; r < 2; ++r) seen_[r] = plain_keys_of(p, item, first_row + lane_id() / 4 + 8 * r);
  }

  // The tiles hold the keys from `origin` on, and a step may start at `last_start` at most.
  FDA_DEVICE void attend(uint32_t k, uint32_t v, int origin, int last_start) {
    const int lane = lane_id(), end = __shfl_sync(~0u, seen_[1].end, 31);
    const Range by_all = {__shfl_sync(~0u, seen_[1].begin, 31), uniform(seen_[0].end)};
    k += tile_offset<16>(lane / 4, lane % 4 * 2) - uint32_t(origin) * kRowBytes;
    v += tile_offset<16>(lane % 16, lane / 16) - uint32_t(origin) * kRowBytes;
    int done = uniform(seen_[0].begin) & -16;
    const auto next = [&](bool is_first) {
      const int key = min(done, last_start);  // the last step may go back
      step(is_first, k + uint32_t(key) * kRowBytes, v + uint32_t(key) * kRowBytes, key, done,
           {max(by_all.begin, done), by_all.end});
      done += 16 * kStepSlices;
    };
    next(true);
#pragma unroll 1
    while (done < end) next(false);
  }

  FDA_DEVICE void store(const Item& item, int first_row, uint32_t staging) {
    const RowState rows[2] = {{max_[0], sums_[0]}, {max_[1], sums_[2]}};
    store_rows<64>(p_, item, first_row, out_, rows, staging);
  }

 private:
  // Keys below `done` do not count, and those in `unmasked` need no test.
  FDA_DEVICE void step(bool is_first, uint32_t k, uint32_t v, int key, int done, Range unmasked) {
    float scores[8 * kStepSlices] = {};
#pragma unroll
    for (int n = 0; n < 2 * kStepSlices; ++n) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 chunk = load_shared((k ^ 16 * half) + n * 8 * kRowBytes);
        const uint32_t b[2][2] = {{chunk.x, chunk.y}, {chunk.z, chunk.w}};
        mma<Element>(scores + 4 * n, q_[2 * half], b[0]),
            mma<Element>(scores + 4 * n, q_[2 * half + 1], b[1]);
      }
    }
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
      if (unmasked.begin <= key + 16 * slice && key + 16 * slice + 16 <= unmasked.end) continue;
      const int own = key + 16 * slice + lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Range columns = {max(seen_[i / 2 % 2].begin, done) - own, seen_[i / 2 % 2].end - own};
        if (!columns.contains(i / 4 * 8 + i % 2)) scores[8 * slice + i] = -INFINITY;
      }
    }
    const ScoreFactors factors = ScoreFactors().or_plain(p_);
    OnlineSoftmax softmax = {
        {{max_[0], 0}, {max_[1], 0}}};  // for its maxima: the tensor cores add up the weights
    if (is_first) {
      softmax.start(scores, factors);
    } else if (softmax.follow(scores, factors)) {
      softmax.rescale(out_);
      sums_[0] *= softmax.carry[0], sums_[2] *= softmax.carry[1];
    }
    max_[0] = softmax.rows[0].max, max_[1] = softmax.rows[1].max;
    uint32_t weights[4 * kStepSlices];
    softmax.weigh<0, 8 * kStepSlices>(scores, factors, nullptr);
    pack_weights(scores, weights);
    constexpr uint32_t kOnes = kIsHalf<Element> ? 0x3c003c00 : 0x3f803f80;
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
      const uint32_t ones[] = {kOnes, kOnes};
      mma<Element>(sums_, weights + 4 * slice, ones);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        uint32_t b[4];
        load_matrices_transposed(b, tile_advance<16>(v, 2 * n) + slice * kSliceBytes);
        mma<Element>(out_ + 8 * n, weights + 4 * slice, b),
            mma<Element>(out_ + 8 * n + 4, weights + 4 * slice, b + 2);
      }
    }
  }

  const Params& p_;
  uint32_t q_[4][4];
  Range seen_[2];
  float out_[kVDim / 2] = {}, sums_[4] = {}, max_[2] = {};
};

// `next` lands with the keys.
FDA_DEVICE void run_item(const Params& p, const Item& item, const Item& next, Shared& shared) {
  const int page = own_page(p, item);
  int row = own_warp(shared) * kWarpRows;
  Queries q;
  q.load(p, item, row);
  if (is_refused(p, item)) return;
  copy_keys(p, item, page, count_slices(item), own_warp(shared), shared);
  wait_for_copies<0>();
  __syncthreads();
  if (row == (kWarps - 1) * kWarpRows && row >= item.rows) prefetch_keys(p, next);
#pragma unroll 1
  for (; row < item.rows; row += kWarps * kWarpRows) {
    BandRows own(p, item, row, q);
    const int origin = origin_of(item);
    own.attend(shared_address(shared.k), shared_address(shared.v), origin,
               origin + 16 * (count_slices(item) - kStepSlices));
    q.load(p, item, row + kWarps * kWarpRows);
    own.store(item, row, shared_address(shared.staging[thread_id() / 32]));
  }
}

template <bool kCompiles>
__global__ void __launch_bounds__(32 * kWarps, 4) band_kernel(const __grid_constant__ Params p) {
  if constexpr (kCompiles) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
    if (!p.plan_settled) wait_for_earlier();
    const Queue& queue = p.schedule.queues[kWide];
    // A warp starts copying a ticket's item, or one with no rows.
    const auto fetch = [&](int ticket) {
      __syncwarp();
      const uint4* from = reinterpret_cast<const uint4*>(p.schedule.items + queue.first_item + ticket);
      if (const int i = thread_id(); i < sizeof(Item) / 16)
        copy_async(shared_address(&shared.next) + 16 * i, from + i, ticket < queue.tickets);
      commit_copies();
      if (thread_id() == 0) shared.ticket = ticket + shared.workers;
    };
    if (thread_id() < 32) {
      shared.first_warp = blockIdx.x * kWarps / gridDim.x, shared.workers = gridDim.x;
      fetch(blockIdx.x);
      wait_for_copies<0>();
      __syncwarp();
      if (p.plan_settled) prefetch_keys(p, shared.next);
    }
    wait_for_earlier();
    allow_later();
#pragma unroll 1
    while (true) {
      wait_for_copies<0>();
      __syncthreads();
      if (thread_id() < 32) {
        if (thread_id() < sizeof(Item) / 4)
          reinterpret_cast<int*>(&shared.item)[thread_id()] =
              reinterpret_cast<int*>(&shared.next)[thread_id()];
        fetch(uniform(shared.ticket));
      }
      __syncthreads();
      if (!uniform(shared.item.rows)) break;
      run_item(p, shared.item, shared.next, shared);
    }
    if (thread_id() < 32) clear_dead_rows(p);
  }
}

inline Tiling tiling_for(const Launch& launch, const Shape& shape) {
  const auto prepare = [] {
    allow_shared_bytes(band_kernel<kExists>, sizeof(Shared));
    return resident_ctas(band_kernel<kExists>, 32 * kWarps, sizeof(Shared));
  };
  // Up to 32 tokens, and 256 rows only where that leaves each SM enough units.
  const int group = shape.group_size();
  const bool is_large = int64_t(shape.tokens) * shape.q_heads >= 8 * 256 * sms_for(launch);
  return make_tiling(launch,
                     group >= 8 && is_large ? 256
                     : group >= 4           ? 128
                                            : 64,
                     64, {1600, 12}, prepare, true);
}

inline void launch_attention(const Params& p, const Tiling& tiling) {
  launch("attending", band_kernel<kExists>, tiling.workers, 32 * kWarps, sizeof(Shared), p.launch.stream, p);
}

}  // namespace fda::band
