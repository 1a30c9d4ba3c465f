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
  Item items[2];
};

// Starts copying the keys from `origin` on, with zeros for those that the unit does not see.
FDA_DEVICE void copy_keys(const Params& p, const Item& item, int origin, int slices, int warp,
                          Shared& shared) {
  const int lane = lane_id();
  const Range keys = item.keys;
  const int own_key = origin + 16 * lane;
  const int own_page = own_key < keys.end ? p.table.row(item.seq)[p.shape.entry_of(own_key)] : 0;
  const auto copy = [&](const Pages& cache, int dim, uint32_t to) {
#pragma unroll 1
    for (int slice = warp; slice < slices; slice += kWarps) {
      const int key = origin + 16 * slice + lane / 8;
      const Element* from =
          cache.at<Element>(__shfl_sync(~0u, own_page, slice), item.kv_head, p.shape.offset_of(key)) +
          lane % 8 * 8;
#pragma unroll
      for (int row = 0; row < 16; row += 4, from += 4 * cache.token_stride) {
        copy_async(to + slice * kSliceBytes + tile_offset<16>(row + lane / 8, lane % 8), from,
                   keys.contains(key + row) && lane % 8 * 8 < dim);
      }
    }
  };
  copy(p.key_cache, p.shape.qk_dim, shared_address(shared.k));
  copy(p.value_cache, p.shape.v_dim, shared_address(shared.v));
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

// A warp's rows from `first_row` on. It leaves its next rows' queries in `q`.
FDA_DEVICE void attend_rows(const Params& p, const Item& item, int first_row, Queries& q, int origin,
                            int slices, int warp, Shared& shared) {
  const int lane = lane_id();
  uint32_t a[4][4];
#pragma unroll
  for (int i = 0; i < 16;
       ++i)  // This adds 0. Without it ptxas gathers four registers again for each product.
    a[i / 4][i % 4] = reinterpret_cast<const uint32_t*>(q.chunks[i % 2])[i / 2] + (uint32_t(item.rows) >> 8);

  const Range seen[2] = {plain_keys_of(p, item, first_row + lane / 4),
                         plain_keys_of(p, item, first_row + lane / 4 + 8)};
  const Range by_all = {__shfl_sync(~0u, seen[1].begin, 31), uniform(seen[0].end)};
  const int end = __shfl_sync(~0u, seen[1].end, 31), last_start = origin + 16 * (slices - kStepSlices);
  const ScoreFactors factors = ScoreFactors().or_plain(p);
  OnlineSoftmax softmax;
  float out[kVDim / 2] = {};
#pragma unroll 1
  for (int done = uniform(seen[0].begin) & -16, step = 0; done < end; done += 16 * kStepSlices, ++step) {
    const int key = min(done, last_start);  // the last step may go back, to stay within what was copied
    const uint32_t offset = (key - origin) * kRowBytes;
    float scores[8 * kStepSlices] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t at = shared_address(shared.k) + offset + tile_offset<16>(lane / 4, lane % 4 * 2 + half);
#pragma unroll
      for (int n = 0; n < 2 * kStepSlices; ++n) {
        const uint4 chunk = load_shared(at + n * 8 * kRowBytes);
        const uint32_t b[2][2] = {{chunk.x, chunk.y}, {chunk.z, chunk.w}};
        mma<Element>(scores + 4 * n, a[2 * half], b[0]), mma<Element>(scores + 4 * n, a[2 * half + 1], b[1]);
      }
    }
    if (key < max(by_all.begin, done) || key + 16 * kStepSlices > by_all.end) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int own = key + lane % 4 * 2;
        const Range columns = {max(seen[r].begin, done) - own, seen[r].end - own};
#pragma unroll
        for (int i = 2 * r; i < 8 * kStepSlices; i += i % 2 * 2 + 1)
          if (!columns.contains(i / 4 * 8 + i % 2)) scores[i] = -INFINITY;
      }
    }
    if (step == 0)
      softmax.start(scores, factors);
    else if (softmax.follow(scores, factors))
      softmax.rescale(out);
    uint32_t weights[4 * kStepSlices];
    softmax.weigh<0, 8 * kStepSlices>(scores, factors, nullptr);
    pack_weights(scores, weights);
    const uint32_t at = tile_offset<16>(lane % 16, lane / 16);
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        uint32_t b[4];
        load_matrices_transposed(
            b, shared_address(shared.v) + offset + tile_advance<16>(at, 2 * n) + slice * kSliceBytes);
        mma<Element>(out + 8 * n, weights + 4 * slice, b),
            mma<Element>(out + 8 * n + 4, weights + 4 * slice, b + 2);
      }
    }
  }
  q.load(p, item, first_row + kWarps * kWarpRows);
  sum_over_columns(softmax.rows);
  store_rows<64>(p, item, first_row, out, softmax.rows, shared_address(shared.staging[warp]));
}

// `first_warp` takes the first rows, so that decodes spread over an SM's schedulers.
FDA_DEVICE void run_item(const Params& p, const Item& item, int warp, int first_warp, Shared& shared) {
  const int rows = uniform(item.rows), origin = uniform(item.keys.begin) & -16;
  const int slices = max(ceil_div(uniform(item.keys.end) - origin, 16), kStepSlices);
  int row = (warp - first_warp + kWarps) % kWarps * kWarpRows;
  Queries q;
  q.load(p, item, row);
  copy_keys(p, item, origin, slices, warp, shared);
  wait_for_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (; row < rows; row += kWarps * kWarpRows) attend_rows(p, item, row, q, origin, slices, warp, shared);
}

template <bool kCompiles>
__global__ void __launch_bounds__(32 * kWarps, 4) band_kernel(const __grid_constant__ Params p) {
  if constexpr (kCompiles) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
    const int warp = uniform(threadIdx.x / 32);
    if (!p.plan_settled) wait_for_earlier();
    const Queue& queue = p.schedule.queues[kWide];
    const int tickets = queue.tickets, first_item = queue.first_item;
    const auto fetch = [&](int ticket, int turn) {
      if (threadIdx.x < sizeof(Item) / 16 && ticket < tickets) {
        copy_async(shared_address(shared.items + turn % 2) + 16 * threadIdx.x,
                   reinterpret_cast<const uint4*>(p.schedule.items + first_item + ticket) + threadIdx.x,
                   true);
      }
      commit_copies();
    };
    fetch(blockIdx.x, 0);
    wait_for_earlier();
    allow_later();
#pragma unroll 1
    for (int ticket = blockIdx.x, turn = 0; ticket < tickets; ticket += gridDim.x, ++turn) {
      wait_for_copies<0>();
      __syncthreads();
      fetch(ticket + gridDim.x, turn + 1);
      const Item& item = shared.items[turn % 2];
      if (!is_refused(p, item)) run_item(p, item, warp, (turn + blockIdx.x / 128) % kWarps, shared);
    }
    if (warp == 0) clear_dead_rows(p);
  }
}

inline Tiling tiling_for(const Launch& launch, const Shape& shape) {
  const auto prepare = [] {
    allow_shared_bytes(band_kernel<kExists>, sizeof(Shared));
    return resident_ctas(band_kernel<kExists>, 32 * kWarps, sizeof(Shared));
  };
  return make_tiling(launch, shape.group_size() < 4 ? 64 : 128, 64, {1600, 12}, prepare, true);
}

inline void launch_attention(const Params& p, const Tiling& tiling) {
  launch("attending", band_kernel<kExists>, tiling.workers, 32 * kWarps, sizeof(Shared), p.launch.stream, p);
}

}  // namespace fda::band
