// A CTA's exact choice of a row's highest ranks (rules/mla.h), in the order of their positions.
// A histogram of the ranks' next 12 bits narrows the range that holds the threshold. Once what lies in and
// above that range fits shared memory, it is listed there, so most rows are read twice.
#pragma once

#include "cuda/common/ptx.cuh"
#include "rules/mla.h"

namespace fda::indexer {

template <int kThreads>
class TopK {
  static constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kListed = 4096, kWarps = kThreads / 32;

  // `kept` ranks are at least `floor`, and `above` of them are at least floor + 2^bits.
  struct Threshold {
    uint64_t floor;
    int bits, above, kept;
  };

 public:
  struct Memory {  // shared
    alignas(16) uint32_t bins[kBins], scores[kListed], positions[kListed];
    int by_warp[2][kWarps];
    Threshold threshold;
  };

  FDA_DEVICE TopK(Memory& memory, int top_k) : m_(memory), top_k_(top_k) {
#pragma unroll
    for (int i = 0; i < kBins / 4; i += kThreads) reinterpret_cast<uint4*>(m_.bins)[i + thread_id()] = {};
    __syncthreads();
  }

  // There are more than top_k scores, all above 0, and then 0 up to a multiple of 4.
  FDA_DEVICE void choose(const uint32_t* scores, int count, int* chosen) {
    const auto output = [&](uint32_t i, uint32_t, uint32_t position) { chosen[i] = position; };
    const Source<false> row = {scores, nullptr, ceil_div(count, 4)};
    Threshold threshold = narrow(row, {0, 64, 0, count});
    while (threshold.kept > most(top_k_, +kListed)) threshold = narrow(row, threshold);
    if (threshold.kept == top_k_) return each_kept(row, threshold.floor, output);

    if (const int i = threshold.kept + threadIdx.x; i < align_up(threshold.kept, 4)) m_.scores[i] = 0;
    each_kept(row, threshold.floor, [&](uint32_t i, uint32_t score, uint32_t position) {
      m_.scores[i] = score, m_.positions[i] = position;
    });
    const Source<true> list = {m_.scores, m_.positions, ceil_div(threshold.kept, 4)};
    while (threshold.kept > top_k_) threshold = narrow(list, threshold);
    each_kept(list, threshold.floor, output);
  }

 private:
  struct Quad {
    uint32_t scores[4], positions[4];

    FDA_DEVICE uint64_t rank(int i) const { return uint64_t(scores[i]) << 32 | ~positions[i]; }
  };

  template <bool kIsList>
  struct Source {
    static constexpr int kQuadsAtOnce = kIsList && kListed / 4 / kThreads < 4 ? kListed / 4 / kThreads : 4;

    const uint32_t *scores, *positions;
    int quads;

    // Past the end the scores are 0, which is below every threshold.
    FDA_DEVICE uint4 load(int i) const {
      return i < quads ? reinterpret_cast<const uint4*>(scores)[i] : uint4{};
    }
    FDA_DEVICE Quad quad(uint32_t i, uint4 s) const {
      const uint4 p = kIsList ? reinterpret_cast<const uint4*>(positions)[i]
                              : uint4{4 * i, 4 * i + 1, 4 * i + 2, 4 * i + 3};
      return {{s.x, s.y, s.z, s.w}, {p.x, p.y, p.z, p.w}};
    }
  };

  FDA_DEVICE static uint32_t sum_through_lane(uint32_t x) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const uint32_t earlier = __shfl_up_sync(~0u, x, step);
      if (lane_id() >= step) x += earlier;
    }
    return x;
  }

  struct WarpSums {
    int earlier, all;
  };

  // Of each warp's last lane. Two calls with no barrier between them differ in `parity`.
  FDA_DEVICE WarpSums sum_over_warps(int x, int parity) {
    const int lane = lane_id(), warp = thread_id() / 32;
    if (lane == 31) m_.by_warp[parity][warp] = x;
    __syncthreads();
    x = lane < kWarps ? m_.by_warp[parity][lane] : 0;
    return {__reduce_add_sync(~0u, lane < warp ? x : 0), __reduce_add_sync(~0u, x)};
  }

  template <bool kIsList>
  FDA_DEVICE Threshold narrow(const Source<kIsList>& source, const Threshold& threshold) {
    constexpr int kLoads = Source<kIsList>::kQuadsAtOnce * (kIsList || kWarps > 4 ? 1 : 2);
    constexpr int kOwnBins = kBins / kThreads;
    const int thread = thread_id(), bits = most(threshold.bits - kDigitBits, 0);
#pragma unroll 1
    for (int start = 0; start < source.quads; start += kLoads * kThreads) {
      const int first = start + thread;
      uint4 scores[kLoads];
#pragma unroll
      for (int j = 0; j < kLoads; ++j) scores[j] = source.load(first + j * kThreads);
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        if (start + j * kThreads >= source.quads) break;
        const Quad quad = source.quad(first + j * kThreads, scores[j]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint64_t digit = (quad.rank(i) ^ threshold.floor) >> bits;
          if (digit < 1u << (threshold.bits - bits)) atomicAdd(&m_.bins[digit], 1);
        }
      }
    }
    __syncthreads();

    // Thread 0 has the highest bins. Lanes start at different ones, and so in different banks.
    const int lowest = kBins - (thread + 1) * kOwnBins;
    const auto own_quad = [&](int j) -> uint4& {
      const unsigned turn = unsigned(thread * kOwnBins) / 32 + j;
      return reinterpret_cast<uint4*>(m_.bins + lowest)[turn % (kOwnBins / 4)];
    };
    int own = 0;
#pragma unroll
    for (int j = 0; j < kOwnBins / 4; ++j) {
      const uint4 counts = own_quad(j);
      own += counts.x + counts.y + counts.z + counts.w;
    }
    const int through_own = sum_through_lane(own);
    int above = threshold.above + sum_over_warps(through_own, 0).earlier + through_own - own;
    if (above < top_k_ && top_k_ <= above + own) {
      int bin = lowest + kOwnBins - 1;
      while (above + m_.bins[bin] < top_k_) above += m_.bins[bin--];
      m_.threshold = {threshold.floor | uint64_t(bin) << bits, bits, above, above + int(m_.bins[bin])};
    }
#pragma unroll
    for (int j = 0; j < kOwnBins / 4; ++j) own_quad(j) = {};
    __syncthreads();
    const Threshold& next = m_.threshold;
    return {next.floor, bits, next.above, uniform(next.kept)};
  }

  // Calls emit(i, score, position) for the i-th of the ranks that are at least `floor`.
  template <bool kIsList, class Emit>
  FDA_DEVICE void each_kept(const Source<kIsList>& source, uint64_t floor, Emit emit) {
    constexpr int kQuads = Source<kIsList>::kQuadsAtOnce, kStep = kQuads * kThreads;
    const int lane = lane_id(), warp = thread_id() / 32, own = warp * 32 * kQuads + lane;
    uint4 next[kQuads];
#pragma unroll
    for (int j = 0; j < kQuads; ++j) next[j] = source.load(own + j * 32);
#pragma unroll 1
    for (int first = 0, emitted = 0; first < source.quads; first += kStep) {
      Quad quads[kQuads];
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        quads[j] = source.quad(first + own + j * 32, next[j]);
        next[j] = source.load(first + kStep + own + j * 32);
      }
      uint32_t kept = 0, counts = 0;  // a bit for each rank, and a byte for each quad
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) kept |= (quads[i / 4].scores[i % 4] >= uint32_t(floor >> 32)) << i;
      if (uint32_t(floor)) {  // seldom: the threshold lies among equal scores
#pragma unroll
        for (int i = 0; i < 4 * kQuads; ++i) kept &= ~((quads[i / 4].rank(i % 4) < floor) << i);
      }
#pragma unroll
      for (int j = 0; j < kQuads; ++j) counts += __popc(kept & 15 << 4 * j) << 8 * j;
      const uint32_t through_own = sum_through_lane(counts), totals = __shfl_sync(~0u, through_own, 31);
      const auto [earlier, all] = sum_over_warps(__dp4a(totals, 0x01010101u, 0u), first / kStep % 2);
      int start = emitted + earlier;
      emitted += all;
#pragma unroll
      for (int j = 0; j < kQuads; ++j) {
        int place = start + ((through_own - counts) >> 8 * j & 0xff);
        start += totals >> 8 * j & 0xff;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (kept >> (4 * j + i) & 1) emit(place++, quads[j].scores[i], quads[j].positions[i]);
        }
      }
    }
    __syncthreads();
  }

  Memory& m_;
  const int top_k_;
};

}  // namespace fda::indexer
