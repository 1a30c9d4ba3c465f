// Plans a step on the device in two launches: one checks the sequences, a CTA each, and one schedules them.
#include "cuda/launch.cuh"
#include "cuda/scheduler.h"
#include "cuda/team.cuh"
#include "rules/reach.h"

namespace fda {
namespace {

constexpr int kResolveThreads = 256, kScheduleThreads = 512;
constexpr int kSlotsInFlight = 8;
constexpr int kScheduleTeams = 32;  // half for each queue; each repeats its decisions and writes a part of it
constexpr int kSharedListSize = 1280;  // longer lists live in the plan, which leaves room for one team only

// The last CTA has no sequence: it takes the rows that no sequence owns.
__global__ void __launch_bounds__(kResolveThreads)
    resolve_kernel(const __grid_constant__ PlanArgs args, unsigned* counters, int num_counters) {
  __shared__ int64_t warp_starts[kResolveThreads / 32];
  __shared__ CtaTeam<kResolveThreads>::Memory team_memory;
  CtaTeam<kResolveThreads> team(team_memory);
  const int seq = blockIdx.x, thread = threadIdx.x;
  wait_for_earlier();
  allow_later();
  for (int i = seq * kResolveThreads + thread; i < num_counters; i += gridDim.x * kResolveThreads)
    counters[i] = 0;

  int64_t start = 0;
  for (int i = thread; i <= seq; i += kResolveThreads) start = fold_rows(args, start, row_term(args, i));
  for (int step = 16; step; step /= 2) start = fold_rows(args, start, __shfl_xor_sync(~0u, start, step));
  if (thread % 32 == 0) warp_starts[thread / 32] = start;
  __syncthreads();
  start = 0;
  for (int64_t warp_start : warp_starts) start = fold_rows(args, start, warp_start);

  Resolved resolved = {{}, {int(least<int64_t>(start, args.shape.tokens)), args.shape.tokens}, Fault::kNone};
  if (seq < args.shape.num_seqs) {
    resolved = resolve(args, seq, start);
    check_entries(args, seq, resolved, [&](int n, auto holds) { return team.any(n, holds); });
    if (thread == 0) plan_sequences(args.plan)[seq] = resolved.sequence;
    if (thread == 0 && resolved.fault != Fault::kNone) report(args.fault, resolved.fault, seq);
  }
  const Sequence& sequence = resolved.sequence;
  TokenSlot* slots = plan_slots(args.plan, args.shape);
  for (int first = (seq ? resolved.rows.begin : 0) + thread; first < resolved.rows.end;
       first += kSlotsInFlight * kResolveThreads) {
    TokenSlot found[kSlotsInFlight];
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      found[i] = token_slot(args, seq, sequence, min(first + i * kResolveThreads, resolved.rows.end - 1));
    }
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      if (first + i * kResolveThreads < resolved.rows.end) slots[first + i * kResolveThreads] = found[i];
    }
  }
  if (args.mask.reach && sequence.q_len > 0) find_reach(team, args.mask, seq, sequence);
}

// One of the teams that scheduler.h asks for.
struct ScheduleTeam : CtaTeam<kScheduleThreads> {
  using CtaTeam::CtaTeam;
  unsigned next_warp = 0;

  __device__ bool publishes(Kind kind) const { return gridDim.x == 1 || blockIdx.x % 2 == kind; }

  // Each call starts at the warp after the last one's end, so that the two run side by side.
  template <class F>
  __device__ void publish(int n, F f) {
    const unsigned teams = gridDim.x == 1 ? 1 : kScheduleTeams / 2, warps = teams * kWarps;
    const unsigned warp = (threadIdx.x / 32 * teams + blockIdx.x / 2 - next_warp) & (warps - 1);
    for (int i = warp * 32 + threadIdx.x % 32; i < n; i += warps * 32) f(i);
    next_warp += ceil_div(n, 32);
  }
};

struct ScheduleShared {
  SchedulerMemory memory;
  Sequence sequences[kSharedListSize];
  ListEntry lists[kSharedListSize];
  ScheduleTeam::Memory team;
};

// A sequence's lengths as they will be if it passes the checks, and harmless if it does not.
__device__ Sequence presumed(const PlanArgs& args, int seq) {
  const Claim claim = claim_of(args, seq);
  const bool live = claim.q_len > 0 && claim.q_len <= least<int64_t>(args.shape.tokens, claim.kv_len) &&
                    claim.kv_len <= kMaxKvLen && is_selected(args.lengths, seq);
  return live ? Sequence{0, int(claim.q_len), int(claim.kv_len)} : Sequence{};
}

// It decides while the sequences are still being checked, and again in the rare step where one is refused.
// Without kShared, the lists and everything else that it reads are in the plan, so it waits first.
template <bool kShared>
__global__ void __launch_bounds__(kScheduleThreads)
    schedule_kernel(const __grid_constant__ PlanArgs args, const __grid_constant__ Tiling tiling,
                    const __grid_constant__ Schedule schedule) {
  extern __shared__ uint4 shared_bytes[];
  auto& shared = *reinterpret_cast<ScheduleShared*>(shared_bytes);
  ScheduleTeam team(shared.team);
  const Sequence* checked = plan_sequences(args.plan);
  Scheduler<ScheduleTeam> scheduler(team, shared.memory, kShared ? shared.lists : schedule.lists,
                                    kShared ? shared.sequences : checked, args.shape, args.mask, tiling,
                                    schedule);
  bool decided = false;
#pragma unroll 1
  for (bool presumes = kShared && !args.mask.reach;; presumes = false) {
    if (presumes) {
      team.each(args.shape.num_seqs, [&](int seq) { shared.sequences[seq] = presumed(args, seq); });
    } else {
      wait_for_earlier();
      allow_later();
      const bool differs = team.any(kShared ? args.shape.num_seqs : 0, [&](int seq) {
        const Sequence before = shared.sequences[seq], after = shared.sequences[seq] = checked[seq];
        return before.q_len != after.q_len || before.kv_len != after.kv_len;
      });
      if (decided && !differs) break;
    }
    scheduler.decide();
    decided = true;
    if (!presumes) break;
  }
  scheduler.publish();
}

Tiling tiling_for(const PlanArgs& args) {
  Tiling tiling;
  if (const char* error = args.tiling(&args.launch, &tiling)) throw std::runtime_error(error);
  return tiling;
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_plan_bytes(const PlanArgs* args, int64_t* bytes) {
  return guarded([&] {
    *bytes = args->attends ? Schedule(nullptr, args->shape, tiling_for(*args)).plan_bytes
                           : plan_common_bytes(args->shape);
  });
}

FDA_EXPORT const char* fda_plan(const PlanArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const int num_seqs = args->shape.num_seqs;
    const auto resolve = [&](unsigned* counters, int count) {
      launch("checking the batch", resolve_kernel, num_seqs + 1, kResolveThreads, 0, args->launch.stream,
             *args, counters, count);
    };
    if (!args->attends) return resolve(nullptr, 0);
    const Tiling tiling = tiling_for(*args);
    const Schedule schedule(args->plan, args->shape, tiling);
    resolve(schedule.counters[kWide], schedule.num_counters);
    const bool few = num_seqs < kSharedListSize;
    const auto kernel = few ? schedule_kernel<true> : schedule_kernel<false>;
    allow_shared_bytes(kernel, sizeof(ScheduleShared));
    launch("scheduling the batch", kernel, few ? kScheduleTeams : 1, kScheduleThreads, sizeof(ScheduleShared),
           args->launch.stream, *args, tiling, schedule);
  });
}
