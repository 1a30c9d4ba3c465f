// The lightning indexer's two kernels, for either family's Cores (scores.cuh).
// Scores: persistent CTAs of one warpgroup, a few to an SM, so that one's sums overlap another's products.
// Choice: a CTA for each token. With more than kLag rounds, the scoring kernel chooses for the earlier ones.
// Sync:   a share of round r waits for all shares of round r - kLag, which have scored the rows that it
//         chooses from, and have chosen from the buffer that it fills. Shares are drawn in order, so each
//         waits only for CTAs that are running. The second kernel zeroes the counters for the next call.
// docs/contributing/indexer.md has the design.
#pragma once

#include "cuda/mla/indexer/scores.cuh"
#include "cuda/mla/indexer/top_k.cuh"

namespace fda::indexer {

template <class Cores>
union Shared {
  ScoreMemory<Cores> scoring;
  TopK<kScoreThreads>::Memory choosing;
  unsigned drawn;
};

// The last of these groups that starts at or before `cost`. The whole CTA calls this together.
FDA_DEVICE int find_group(const Schedule& s, Range groups, int64_t cost) {
  while (groups.size() > 1) {
    const int step = ceil_div(groups.size(), kScoreThreads), own = groups.begin + thread_id() * step;
    groups.begin += uniform(__syncthreads_count(own < groups.end && s.groups[own].cost <= cost) - 1) * step;
    groups.end = least(groups.end, groups.begin + step);
  }
  return groups.begin;
}

// A key for each thread, from `tile` on. The earlier kernel may still write them, but L2 stays coherent with
// it.
FDA_DEVICE void prefetch_keys(const MlaArgs& args, const Group& group, int tile) {
  const IndexPages& cache = args.index_cache;
  const int key = tile * kTileKeys + thread_id(), offset = args.shape.offset_of(key);
  if (key > group.last_key) return;
  const uint8_t* page =
      cache.data + args.table.row(group.seq)[args.shape.entry_of(key)] * uint64_t(cache.page_bytes);
  prefetch_l2(page + offset * kIndexDim), prefetch_l2(page + cache.page_size * kIndexDim + offset * 4);
}

template <class Cores, int kHeads, bool kAdjusts>
FDA_DEVICE void score_share(const MlaArgs& args, const Schedule& s, ScoreMemory<Cores>& memory, int round,
                            int share) {
  const Round first = s.rounds[round], next = s.rounds[round + 1];
  const uint32_t cost = next.cost - first.cost;
  const auto boundary = [&](uint32_t i) { return cost / gridDim.x * i + cost % gridDim.x * i / gridDim.x; };
  const int64_t begin = first.cost + boundary(share);
  int left = uniform(boundary(share + 1) - boundary(share)),
      i = find_group(s, {first.group, next.group}, begin);
  int tile = begin - s.groups[i].cost - kStartCost;
  if (left > 0) prefetch_keys(args, s.groups[i], most(tile, 0));
  wait_for_earlier();
  allow_later();
  for (; left > 0; tile = -kStartCost) {
    const Group group = s.groups[i++];
    const Range tiles = {uniform(most(tile, 0)), uniform(least(tile + left, group.tiles()))};
    left = uniform(left - group.tiles() + tile);
    if (tiles.size() > 0)
      score<Cores, kHeads, kAdjusts>(args, memory, group, tiles, s.scores + s.rows[group.token].first_score);
  }
}

FDA_DEVICE void choose_share(const MlaArgs& args, const Schedule& s, TopK<kScoreThreads>::Memory& memory,
                             int round, int share) {
  for (unsigned finished = 0; uniform(finished) < gridDim.x;) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(finished)
                 : "l"(&s.rounds[round].finished_shares)
                 : "memory");
  }
  TopK<kScoreThreads> top_k(memory, args.chosen.count);
  for (int token = s.rounds[round].token + share; token < s.rounds[round + 1].token; token += gridDim.x) {
    const Row row = s.rows[token];
    if (row.chosen_early) top_k.choose(s.scores + row.first_score, row.keys, held(args.chosen.row(token)));
  }
}

// kAdjusts is for a ratio or rope_last, whose instructions would delay a short step's start.
template <class Cores, int kHeads, bool kAdjusts>
__global__ void __launch_bounds__(kScoreThreads, Cores::kCtasPerSm)
    score_kernel(const __grid_constant__ MlaArgs args, const __grid_constant__ Schedule s) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Cores>*>(shared_bytes);
  if (!args.prepared) wait_for_earlier();                         // or else the schedule is complete
  const auto rounds = [&] { return uniform(s.totals->rounds); };  // read each time, to spare registers
  if (rounds() != 1) wait_for_earlier(), allow_later();
  const auto draw = [&](int finished_round) -> unsigned {
    if (threadIdx.x == 0) {
      if (finished_round >= 0) arrive_last(&s.rounds[finished_round].finished_shares, gridDim.x + 1);
      shared.drawn = atomicAdd(&s.totals->shares_drawn, 1);
    }
    __syncthreads();
    const unsigned drawn = shared.drawn;
    __syncthreads();
    return uniform(drawn);
  };
  // With kScoresFirst a share that also chooses takes two turns, so that the code for scores comes first.
  bool has_chosen = false;
  for (unsigned drawn = rounds() > 1 ? draw(-1) : blockIdx.x; drawn < rounds() * gridDim.x;) {
    const int round = drawn / gridDim.x, share = drawn % gridDim.x;
    if (!Cores::kScoresFirst && round >= kLag) choose_share(args, s, shared.choosing, round - kLag, share);
    const bool scores = !Cores::kScoresFirst || round < kLag || has_chosen;
    if (scores) {
      score_share<Cores, kHeads, kAdjusts>(args, s, shared.scoring, round, share);
      if (rounds() == 1) return;
      drawn = draw(round);
    }
    has_chosen = Cores::kScoresFirst && uniform(!scores);
    if (has_chosen) choose_share(args, s, shared.choosing, round - kLag, share);
  }
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    choose_kernel(const __grid_constant__ MlaArgs args, const __grid_constant__ Schedule s) {
  extern __shared__ __align__(1024) char shared_bytes[];
  const int token = blockIdx.x, rounds = s.totals->rounds;  // the scoring kernel has waited for the schedule
  const Row row = s.rows[token];
  int* chosen = held(args.chosen.row(token));
  TopK<kThreads> top_k(*reinterpret_cast<typename TopK<kThreads>::Memory*>(shared_bytes), args.chosen.count);
  wait_for_earlier();
  allow_later();
  if (threadIdx.x == 0 && token < rounds) s.totals->shares_drawn = s.rounds[token].finished_shares = 0;
  if (row.keys <= args.chosen.count) {
    for (int i = threadIdx.x; i < args.chosen.count; i += kThreads) chosen[i] = i < row.keys ? i : -1;
  } else if (!row.chosen_early) {
    top_k.choose(s.scores + row.first_score, row.keys, chosen);
  }
}

inline int padded_heads(const MlaArgs& args) {
  return args.shape.q_heads <= 32 ? 32 : args.shape.q_heads <= 64 ? 64 : 128;
}

template <class Cores>
Schedule schedule_for(const MlaArgs& args) {
  return {args, Cores::kColumns / padded_heads(args)};
}

// How many CTAs of a kernel the call's device holds at once.
template <auto kKernel, int kThreads, int kBytes>
static int resident_ctas(const Launch& launch) {
  thread_local int device = -1, ctas_per_sm;
  if (device != launch.device) {
    allow_shared_bytes(kKernel, kBytes);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&ctas_per_sm, kKernel, kThreads, kBytes),
          "counting an SM's CTAs");
    device = launch.device;
  }
  return sms_for(launch) * ctas_per_sm;
}

template <class Cores, int kHeads, bool kAdjusts>
void launch_scores(const MlaArgs& args, const Schedule& schedule) {
  constexpr auto kKernel = score_kernel<Cores, kHeads, kAdjusts>;
  constexpr int kBytes = sizeof(Shared<Cores>);
  launch("scoring the index keys", kKernel, resident_ctas<kKernel, kScoreThreads, kBytes>(args.launch),
         kScoreThreads, kBytes, args.launch.stream, args, schedule);
}

// Takes the most threads to a token that leave all tokens running at once.
template <int kThreads = 1024>
void launch_choice(const MlaArgs& args, const Schedule& schedule) {
  constexpr auto kKernel = choose_kernel<kThreads>;
  constexpr int kBytes = sizeof(typename TopK<kThreads>::Memory);
  const int resident = resident_ctas<kKernel, kThreads, kBytes>(args.launch);
  if constexpr (kThreads > 256) {
    if (args.shape.tokens > resident) return launch_choice<kThreads / 2>(args, schedule);
  }
  launch("choosing the best keys", kKernel, args.shape.tokens, kThreads, kBytes, args.launch.stream, args,
         schedule);
}

template <class Cores>
void select(const MlaArgs& args) {
  DeviceGuard guard(args.launch.device);
  const Schedule schedule = schedule_for<Cores>(args);
  if (!args.prepared)
    launch("scheduling the indexer", schedule_kernel, 1, kScheduleThreads, 0, args.launch.stream, args,
           schedule);
  const auto launch_for = [&](auto adjusts) {
    const int heads = padded_heads(args);
    (heads == 32   ? launch_scores<Cores, 32, adjusts>
     : heads == 64 ? launch_scores<Cores, 64, adjusts>
                   : launch_scores<Cores, 128, adjusts>)(args, schedule);
  };
  args.ratio.value > 1 || args.rope_last ? launch_for(std::true_type()) : launch_for(std::false_type());
  launch_choice(args, schedule);
}

}  // namespace fda::indexer
