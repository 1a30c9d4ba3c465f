// Chooses listed blocks (rules/selection.h). One launch summarises the blocks that the step completes. In the
// next a CTA takes up to 16 tokens of a sequence and one of their lists: it scores their blocks on mma.sync,
// into its own rows of scratch, and then each warp finds a token's best.
#include "rules/selection.h"

#include "cuda/common/codes.cuh"
#include "cuda/common/launch.cuh"
#include "rules/mla.h"

namespace fda {
namespace {

constexpr int kThreads = 256, kThreadsPerSm = 512;
constexpr int kTokens = 16, kWarpBlocks = 32;  // of a warp's products
constexpr int64_t kMostScratchBytes = 64 << 20;
constexpr int kSummaryThreads = 128, kMostSummaryCtas = 4096;  // for a head

// blockIdx.y is the head, and blockIdx.z the chooser. A thread takes a channel.
template <class T>
__global__ void __launch_bounds__(kSummaryThreads)
    summarise_kernel(const __grid_constant__ SelectArgs args, int tokens_per_cta) {
  wait_for_earlier();
  allow_later();
  const Chooser& chooser = args.choosers[blockIdx.z];
  const int first = blockIdx.x * tokens_per_cta, end = min(first + tokens_per_cta, args.shape.tokens);
  for (int token = first; token < end; ++token) {
    const int seq = plan_slots(args.plan, args.shape)[token].seq;
    if (seq < 0 || !args.ends_block(args.position_of(seq, token))) continue;
    const int block = args.position_of(seq, token) >> args.size_log2;
    for (int c = threadIdx.x; c < args.shape.qk_dim; c += kSummaryThreads) {
      args.summary<T>(chooser, seq, blockIdx.y, block)[c] =
          T(summarise<T>(args, chooser.weights, seq, blockIdx.y, block, c, [](T x) { return float(x); }));
    }
  }
}

// A warp scores kWarpBlocks blocks from `first_block` on. A lane takes 8 adjoining channels of each 32 for
// both operands, which only reorders a product's terms.
template <class T>
FDA_DEVICE void score_blocks(const SelectArgs& args, int seq, Range tokens, int list, Range scored,
                             int first_block, uint32_t* scores, int pitch) {
  constexpr int kTiles = kWarpBlocks / 8;
  const Chooser& chooser = args.chooser_of(seq);
  const int lane = lane_id(), group_size = args.shape.q_heads / args.lists, channel = lane % 4 * 8;
  const T* queries[2];
#pragma unroll
  for (int r = 0; r < 2; ++r)
    queries[r] = args.q.at<T>(min(tokens.begin + lane / 4 + 8 * r, tokens.end - 1), list * group_size);
  const auto chunk = [&](const T* row, int first) {
    return first + channel < args.shape.qk_dim ? *reinterpret_cast<const uint4*>(row + first + channel)
                                               : uint4{};
  };
  float best[kTiles][4];
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) best[i / 4][i % 4] = -INFINITY;
#pragma unroll 1
  for (int row = 0; row < args.rows_in_block(chooser); ++row) {
    const T* keys[kTiles];
#pragma unroll
    for (int n = 0; n < kTiles; ++n)
      keys[n] =
          args.scored_row<T>(chooser, seq, list, min(first_block + 8 * n + lane / 4, scored.end - 1), row);
    float sums[kTiles][4] = {};
#pragma unroll 1
    for (int first = 0; first < args.shape.qk_dim; first += 32) {
      uint4 k[kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n) k[n] = chunk(keys[n], first);
#pragma unroll 1
      for (int head = 0; head < group_size; ++head) {
        const uint4 low = chunk(queries[0] + head * args.q.head_stride, first),
                    high = chunk(queries[1] + head * args.q.head_stride, first);
        const uint32_t q[2][4] = {{low.x, high.x, low.y, high.y}, {low.z, high.z, low.w, high.w}};
#pragma unroll
        for (int n = 0; n < kTiles; ++n) {
          const uint32_t halves[2][2] = {{k[n].x, k[n].y}, {k[n].z, k[n].w}};
          mma<T>(sums[n], q[0], halves[0]), mma<T>(sums[n], q[1], halves[1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) best[i / 4][i % 4] = fmaxf(best[i / 4][i % 4], sums[i / 4][i % 4]);
  }
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    const int block = first_block + i / 4 * 8 + lane % 4 * 2 + i % 2, token = lane / 4 + i / 2 % 2 * 8;
    if (block < scored.end && token < tokens.size())
      scores[token * pitch + block - scored.begin] = rank_of(best[i / 4][i % 4], 0) >> 32;
  }
}

// A warp's exact top-k, in the order of the blocks. It finds the threshold bit by bit. The rows are short and
// many, and the indexer's histograms (cuda/mla/indexer/top_k.cuh) would be longer than they are.
FDA_DEVICE void keep_best(const uint32_t* scores, const Choice& choice, int* best) {
  constexpr int kHeld = 32;  // a lane's scores that stay in registers
  const int lane = lane_id(), size = choice.scored.size();
  uint32_t held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = 32 * i + lane < size ? scores[32 * i + lane] : 0;
  const auto count_above = [&](uint32_t score) {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i % 8 == 0 && 32 * i >= size) break;
      count += held[i] > score;
    }
#pragma unroll 4
    for (int i = 32 * kHeld + lane; i < size; i += 32) count += scores[i] > score;
    return __reduce_add_sync(~0u, count);
  };
  uint32_t floor = 0;
  int kept = size;  // that are at least `floor`
  for (uint32_t bit = 1u << 31; bit && kept > choice.wanted; bit /= 2) {
    if (const int count = count_above((floor | bit) - 1); count >= choice.wanted) floor |= bit, kept = count;
  }
  const uint32_t earlier = (1u << lane) - 1;
  for (int first = 0, ties = choice.wanted - count_above(floor); first < size; first += 32) {
    const int i = first + lane;
    const bool is_tie = i < size && scores[i] == floor;
    const uint32_t equal = __ballot_sync(~0u, is_tie);
    const bool is_best = is_tie ? __popc(equal & earlier) < ties : i < size && scores[i] > floor;
    const uint32_t taken = __ballot_sync(~0u, is_best);
    if (is_best) best[__popc(taken & earlier)] = choice.scored.begin + i;
    best += __popc(taken), ties -= __popc(equal);
  }
}

// A group of tokens starts with each sequence, and at each multiple of kTokens among the step's rows.
FDA_INLINE int64_t count_items(const SelectArgs& args) {
  return int64_t(args.shape.num_seqs + ceil_div(args.shape.tokens, kTokens)) * args.lists;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kThreadsPerSm / kThreads)
    choose_kernel(const __grid_constant__ SelectArgs args, int pitch) {
  wait_for_earlier();
  allow_later();
  const Shape& shape = args.shape;
  const TokenSlot* slots = plan_slots(args.plan, shape);
  uint32_t* scores = static_cast<uint32_t*>(args.scratch) + int64_t(blockIdx.x) * kTokens * pitch;
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
  for (int item = blockIdx.x; item < count_items(args); item += gridDim.x) {
    const int group = item / args.lists, list = item % args.lists;
    const bool starts_sequence = group < shape.num_seqs;
    const int first =
        starts_sequence ? plan_sequences(args.plan)[group].q_start : (group - shape.num_seqs) * kTokens;
    const int end = min((first | (kTokens - 1)) + 1, shape.tokens);
    for (int token = first + warp; !starts_sequence && token < end; token += warps) {
      for (int i = lane; slots[token].seq < 0 && i < args.width; i += 32) args.list(token, list)[i] = -1;
    }
    const int seq = starts_sequence ? group : slots[first].seq;
    if (seq < 0) continue;
    const Sequence s = plan_sequences(args.plan)[seq];
    if (s.q_len == 0 || (!starts_sequence && first == s.q_start)) continue;

    const Range tokens = {first, min(end, s.q_start + s.q_len)};
    const auto choice_of = [&](int token) {
      return args.choice_at(args.chooser_of(seq), s.first_position() + token - s.q_start);
    };
    const Choice last = choice_of(tokens.end - 1);  // which scores all that the others do
    for (int block = last.scored.begin + warp * kWarpBlocks; last.wanted && block < last.scored.end;
         block += warps * kWarpBlocks)
      score_blocks<T>(args, seq, tokens, list, last.scored, block, scores, pitch);
    __syncthreads();
    for (int token = first + warp; token < tokens.end; token += warps) {
      const Choice choice = choice_of(token);
      int* indices = args.list(token, list);
      for (int i = lane; i < args.width; i += 32) {
        if (choice.is_fixed(i)) indices[i] = choice.fixed_entry(i);
      }
      if (choice.wanted) keep_best(scores + (token - first) * pitch, choice, indices + choice.scored.begin);
    }
    __syncthreads();
  }
}

// A thread copies 8 channels.
__global__ void __launch_bounds__(kThreads) store_keys_kernel(const __grid_constant__ StoreKeysArgs args) {
  wait_for_earlier();
  allow_later();
  const int chunks = args.shape.qk_dim / 8, heads = args.shape.kv_heads;
  const unsigned i = blockIdx.x * kThreads + threadIdx.x;
  const int token = i / chunks / heads, head = i / chunks % heads, channel = i % chunks * 8;
  if (token >= args.shape.tokens) return;
  const TokenSlot slot = plan_slots(args.plan, args.shape)[token];
  if (slot.page < 0) return;
  *reinterpret_cast<uint4*>(args.key_cache.at<uint16_t>(slot.page, head, slot.offset) + channel) =
      *reinterpret_cast<const uint4*>(args.k.at<uint16_t>(token, head) + channel);
}

int pitch_of(const SelectArgs& args) {
  return align_up(most(most_keys(args.shape, args.table) >> args.size_log2, 1), 32);
}
int64_t cta_bytes(const SelectArgs& args) { return int64_t(kTokens) * pitch_of(args) * sizeof(uint32_t); }
// Where there are items enough, more CTAs of fewer warps wait less at their barriers.
int threads_of(const SelectArgs& args) {
  return count_items(args) * kThreads >= 4 * kThreadsPerSm * sms_for(args.launch) ? kThreads / 2 : kThreads;
}
int ctas_of(const SelectArgs& args) {
  const int64_t resident = kThreadsPerSm / threads_of(args) * sms_for(args.launch);
  return std::min({count_items(args), resident, most<int64_t>(kMostScratchBytes / cta_bytes(args), 1)});
}

template <class T>
void select(const SelectArgs& args) {
  const auto& [first, second] = args.choosers;
  if (first.summaries.data) {
    const int tokens_per_cta = ceil_div(args.shape.tokens, kMostSummaryCtas);
    const dim3 grid(ceil_div(args.shape.tokens, tokens_per_cta), args.shape.kv_heads,
                    second.summaries.data == first.summaries.data ? 1 : 2);
    launch("summarising blocks", summarise_kernel<T>, grid, kSummaryThreads, 0, args.launch.stream, args,
           tokens_per_cta);
  }
  launch("choosing blocks", choose_kernel<T>, ctas_of(args), threads_of(args), 0, args.launch.stream, args,
         pitch_of(args));
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_select_bytes(const SelectArgs* args, int64_t* bytes) {
  return guarded([&] { *bytes = ctas_of(*args) * cta_bytes(*args); });
}

FDA_EXPORT const char* fda_select_blocks(const SelectArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    args->shape.dtype == Dtype::kFloat16 ? fda::select<__half>(*args) : fda::select<__nv_bfloat16>(*args);
  });
}

FDA_EXPORT const char* fda_store_keys(const StoreKeysArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const int64_t chunks = int64_t(args->shape.tokens) * args->shape.kv_heads * args->shape.qk_dim / 8;
    launch("storing keys", store_keys_kernel, int((chunks + kThreads - 1) / kThreads), kThreads, 0,
           args->launch.stream, *args);
  });
}
