// MLA attention on mma.sync, 16 rows at a time, within the 99 KB of sm_86. Tokens stay in shared memory as
// the cache has them, and codes are widened in registers.
//
// Each of four warps owns a quarter of the channels, which share a scale. It scores them, the warps add up
// their scores, and each weighs them all and sums its own columns.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/mla/keys.cuh"
#include "cuda/mla/rows.cuh"

namespace fda::mla::narrow {

constexpr int kWarps = kQuarters, kStages = 4;
constexpr int kStepKeys = kQuantised ? 32 : 16, kWarpKeys = kStepKeys / kWarps, kScores = kStepKeys / 2;
constexpr int kPitch = kTokenBytes | 16;  // an odd number of chunks, for ldmatrix
constexpr int kChannelBytes = kQuantised ? 1 : 2, kQuarterBytes = kQuarterColumns * kChannelBytes;
constexpr int kBlocks = kQuarterColumns / 16;  // of a warp's latent channels; its rotary ones are one more

struct Shared {
  char keys[kStages][kStepKeys][kPitch];
  float4 scores[2][kWarps][kScores / 4][32];
  uint8_t live[kStages][kWarps];
};

// ldmatrix gives a lane four neighbouring codes, where it would give two pairs of values that are 8 apart.
// This is the first channel of a lane's pair i of 16 channels.
template <bool kCodes>
FDA_DEVICE int channel_of(int i, int lane) {
  return kCodes ? lane % 4 * 4 + 2 * i : lane % 4 * 2 + 8 * i;
}

// For store_rows(). With codes, a block's first product has its even channels and the second its odd ones.
struct Writer {
  template <class T, class Address>
  FDA_DEVICE static void write(const float (&out)[8 * kBlocks], float2 factors, int rows_left,
                               Address address) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (8 * r >= rows_left) continue;
      auto* to = address(r);
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const float* values = out + i / 2 * 8 + 2 * r + i % 2 * (kQuantised ? 1 : 4);
        *reinterpret_cast<uint32_t*>(to + i / 2 * 16 + channel_of<kQuantised>(i % 2, lane_id())) =
            finish_pair<T>(values[0], values[kQuantised ? 4 : 1], r ? factors.y : factors.x);
      }
    }
  }
};

class Pass {
 public:
  FDA_DEVICE Pass(const Params& p, Shared& shared, const Item& item, int first_row)
      : p_(p),
        shared_(shared),
        item_(item),
        first_row_(first_row),
        warp_(uniform(threadIdx.x / 32)),
        lane_(threadIdx.x % 32) {}

  FDA_DEVICE void run() {
    finder_.start(p_, item_, warp_);
    load_queries();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) copy(stage);
    wait_for_copies<kStages - 2>();
    __syncthreads();
    const float scale = p_.scale * kLog2E * p_.cache_scale();
    const int unmasked_end = causal_start(p_, item_);
    Softmax<kScores> softmax;
    float out[8 * kBlocks] = {};
    unsigned step = 0;
    for (int entry = item_.entries.begin; entry < item_.entries.end; entry += kStepKeys, ++step) {
      const int stage = step % kStages;
      float scores[kScores], factors[kScores / 2];
      score(stage, factors, scores);
      uint32_t live = 0;
      for (int warp = 0; warp < kWarps; ++warp) live |= shared_.live[stage][warp] << warp * kWarpKeys;
      add_up(step % 2, scores);
      copy((step + kStages - 1) % kStages);
      if (__popc(live) < kStepKeys || entry + kStepKeys > unmasked_end)
        mask_scores(p_, item_, first_row_, entry, live, scores);
      uint32_t weights[kScores / 2];
      rescale(out, softmax.weigh(scores, scale, [&](int block, const float (&own)[8]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* of = factors + 4 * block + i / 2 * 2;
          weights[4 * block + i] = kScalesWeights ? pack<Element>(own[2 * i] * of[0], own[2 * i + 1] * of[1])
                                                  : pack<Element>(own[2 * i], own[2 * i + 1]);
        }
      }));
      add_values(stage, factors, weights, out);
    }
    store_rows<Writer>(p_, item_, first_row_, warp_ * kQuarterColumns, out,
                       softmax.end(p_, item_, first_row_, warp_ == 0));
    wait_for_copies<0>();
    __syncthreads();
  }

 private:
  // fp16 lacks the range for that, and scales the values.
  static constexpr bool kScalesWeights = kQuantised && !kIsHalf<Element>;

  FDA_DEVICE void load_queries() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first_row_ + lane_ / 4 + 8 * r;
      const Element* from = p_.query(item_.first_row + min(row, item_.rows - 1));
#pragma unroll
      for (int i = 0; i < 2 * (kBlocks + 1); ++i) {
        const bool rotary = i / 2 == kBlocks, codes = kQuantised && !(rotary && kTiled);
        const int block = rotary ? kLatentDim + warp_ * 16 : warp_ * kQuarterColumns + i / 2 * 16;
        const int channel =
            block + (codes ? channel_of<true>(i % 2, lane_) : channel_of<false>(i % 2, lane_));
        const uint32_t pair = *reinterpret_cast<const uint32_t*>(from + channel);
        q_[2 * i + r] = codes ? times_latent_divisor(pair) : pair;
      }
    }
  }

  // Past the item's end this reads nothing.
  FDA_DEVICE void copy(int stage) {
    const uint32_t live = shared_.live[stage][warp_] = finder_.keys().live_bits();
    const uint8_t* tokens[kWarpKeys / 4];
    for (int round = 0; round < kWarpKeys / 4; ++round)
      tokens[round] = token_of_lane(finder_.keys().token(p_), 4 * round + lane_ / 8);
    finder_.advance(p_, item_);
#pragma unroll
    for (int round = 0; round < kWarpKeys / 4; ++round) {
      const int key = 4 * round + lane_ / 8, own = lane_ % 8 * 16;
      const uint32_t to = shared_address(shared_.keys[stage][warp_ * kWarpKeys + key]);
#pragma unroll
      for (int at = 0; at < kTokenBytes; at += 128)
        if (at + 128 <= kTokenBytes || at + own < kTokenBytes)
          copy_async(to + own + at, tokens[round] + own + at, live >> key & 1);
    }
    commit_copies();
  }

  // For ldmatrix: 8 keys for each matrix with codes, and otherwise two matrices for each 8.
  FDA_DEVICE uint32_t matrices_at(int stage, bool codes) const {
    return shared_address(shared_.keys[stage][codes ? lane_ : lane_ / 16 * 8 + lane_ % 8]) +
           (codes ? 0 : lane_ / 8 % 2 * 16);
  }

  // `factors` turn the codes of the lane's keys into their values.
  FDA_DEVICE void score(int stage, float (&factors)[kScores / 2], float (&scores)[kScores]) const {
    const uint32_t at = matrices_at(stage, kQuantised);
    for (float& score : scores) score = 0;
#pragma unroll
    for (int block = 0; block < kBlocks + !kTiled; ++block) {
      uint32_t k[4];
      load_matrices(k, at + kChannelBytes * (block < kBlocks ? warp_ * kQuarterColumns + block * 16
                                                             : kLatentDim + warp_ * 16));
#pragma unroll
      for (int i = 0; i < kScores / 4; ++i) {
        const uint32_t widened[] = {shift_codes<0, 1>(k[i]), shift_codes<2, 3>(k[i])};
        mma<Element>(scores + 4 * i, q_ + 4 * block, kQuantised ? widened : k + 2 * i);
      }
    }
#pragma unroll
    for (int i = 0; i < kScores / 2 * kQuantised; ++i) {
      const auto& token =
          reinterpret_cast<const TiledLatent&>(shared_.keys[stage][i / 2 * 8 + lane_ % 4 * 2 + i % 2]);
      factors[i] = kTiled ? token.scales[warp_] * kCodeFactor : kCodeFactor;
    }
#pragma unroll
    for (int i = 0; i < kScores * kQuantised; ++i) scores[i] *= factors[i / 4 * 2 + i % 2];
#pragma unroll
    for (int key = 0; key < kStepKeys * kTiled; key += 16) {
      uint32_t k[4];
      load_matrices(k, matrices_at(stage, false) + key * kPitch + offsetof(TiledLatent, rope) + warp_ * 32);
      for (uint32_t& pair : k) pair = from_bfloat16(pair);
      mma<Element>(scores + key / 2, q_ + 4 * kBlocks, k),
          mma<Element>(scores + key / 2 + 4, q_ + 4 * kBlocks, k + 2);
    }
  }

  // Its barrier also shows that the next step has landed, and that the one before is done with.
  FDA_DEVICE void add_up(int buffer, float (&scores)[kScores]) {
    auto& partials = shared_.scores[buffer];
#pragma unroll
    for (int i = 0; i < kScores; i += 4)
      partials[warp_][i / 4][lane_] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    wait_for_copies<kStages - 3>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      float4 sum = partials[0][i / 4][lane_];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) {
        const float4 partial = partials[warp][i / 4][lane_];
        sum = {sum.x + partial.x, sum.y + partial.y, sum.z + partial.z, sum.w + partial.w};
      }
      scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
    }
  }

  FDA_DEVICE void add_values(int stage, const float (&factors)[kScores / 2], const uint32_t* weights,
                             float (&out)[8 * kBlocks]) const {
    const uint32_t at = matrices_at(stage, kQuantised) + warp_ * kQuarterBytes;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t v[4];
      load_matrices_transposed(v, at + block * 16 * kChannelBytes);
#pragma unroll
      for (int keys = 0; keys < kStepKeys / 16; ++keys) {
        uint32_t first[] = {v[0], v[2]}, second[] = {v[1], v[3]};
#pragma unroll
        for (int i = 0; i < 2 * kQuantised; ++i) {
          first[i] = shift_codes<0, 2>(v[2 * keys + i]), second[i] = shift_codes<1, 3>(v[2 * keys + i]);
          if (kScalesWeights) continue;
          const PairFactor factor(factors[4 * keys + 2 * i], factors[4 * keys + 2 * i + 1]);
          first[i] = factor(first[i]), second[i] = factor(second[i]);
        }
        mma<Element>(out + 8 * block, weights + 4 * keys, first),
            mma<Element>(out + 8 * block + 4, weights + 4 * keys, second);
      }
    }
  }

  const Params& p_;
  Shared& shared_;
  const Item& item_;
  const int first_row_, warp_, lane_;
  KeyFinder<kWarpKeys, kStepKeys> finder_;
  uint32_t q_[4 * (kBlocks + 1)];
};

__global__ void __launch_bounds__(kWarps * 32, 2) attend_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char shared_bytes[];
  if (!p.prepared) wait_for_earlier();
  const Share share = p.schedule.shares[blockIdx.x];
  int unit = share.begin.unit;
  Item item = next_item(p, p.schedule, share, unit);
  wait_for_earlier();
  allow_later();
  for (; uniform(item.rows); item = next_item(p, p.schedule, share, unit)) {
    trim_entries(p, item);
    item.entries = {uniform(item.entries.begin), uniform(item.entries.end)};
    for (int row = 0; row < uniform(item.rows); row += kWarpRows)
      Pass(p, *reinterpret_cast<Shared*>(shared_bytes), item, row).run();
  }
}

inline int workers_per_sm(const Launch& launch) {
  const int bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, launch.device);
  return least<int>(bytes / (sizeof(Shared) + kReservedSharedBytes), 2);
}

inline void launch_attention(const Params& p) {
  static_assert(sizeof(Shared) <= kSm86SharedBytes);
  allow_shared_bytes(attend_kernel, sizeof(Shared));
  launch("attending", attend_kernel, p.schedule.workers, kWarps * 32, sizeof(Shared), p.launch.stream, p);
}

}  // namespace fda::mla::narrow
