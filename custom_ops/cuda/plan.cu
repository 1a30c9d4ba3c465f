// Plans a step on the device in two launches: one checks the sequences, a CTA each, and one schedules them.
#include <cstring>

#include "cuda/launch.cuh"
#include "cuda/scheduler.h"

namespace fda {
namespace {

constexpr int kResolveThreads = 256, kScheduleThreads = 512;
constexpr int kSlotsInFlight = 8;
constexpr int kScheduleTeams = 32;  // half for each queue; each repeats its decisions and writes a part of it
constexpr int kSharedListSize = 1280;  // longer lists live in the plan, which leaves room for one team only

// The last CTA has no sequence: it takes the rows that no sequence owns.
__global__ void __launch_bounds__(kResolveThreads)
    resolve_kernel(const PlanArgs args, unsigned* counters, int num_counters) {
  __shared__ int64_t warp_starts[kResolveThreads / 32];
  const int seq = blockIdx.x, thread = threadIdx.x;
  wait_for_earlier();
  allow_later();
  for (int i = seq * kResolveThreads + thread; i < num_counters; i += gridDim.x * kResolveThreads)
    counters[i] = 0;

  int64_t start = 0;
  for (int i = thread; i <= seq; i += kResolveThreads)
    start = fold_rows(args.lengths, start, row_term(args.lengths, i));
  for (int step = 16; step; step /= 2)
    start = fold_rows(args.lengths, start, __shfl_xor_sync(~0u, start, step));
  if (thread % 32 == 0) warp_starts[thread / 32] = start;
  __syncthreads();
  start = 0;
  for (int64_t warp_start : warp_starts) start = fold_rows(args.lengths, start, warp_start);

  Resolved resolved = {{}, {int(least<int64_t>(start, args.shape.tokens)), args.shape.tokens}, Fault::kNone};
  if (seq < args.shape.num_seqs) resolved = resolve(args, seq, start);
  Sequence& sequence = resolved.sequence;
  if (sequence.q_len > 0) {
    const Range needed = needed_entries(args, sequence);
    bool bad = false;
#pragma unroll 4
    for (int i = thread; i < needed.end; i += kResolveThreads)
      bad |= entry_is_bad(args, needed, i, args.table.row(seq)[i]);
    if (__syncthreads_or(bad)) {
      resolved.fault = Fault::kPageId;
      sequence.q_len = sequence.kv_len = 0;
    }
  }
  if (thread == 0 && seq < args.shape.num_seqs) {
    plan_sequences(args.plan)[seq] = sequence;
    if (resolved.fault != Fault::kNone) report(args.fault, resolved.fault, seq);
  }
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
}

// The Team of scheduler.h, as a CTA.
struct Cta {
  static constexpr int kWarps = kScheduleThreads / 32;
  uint4 (&warp_sums)[kWarps][2];
  unsigned next_warp = 0;

  template <class F>
  __device__ void each(int n, F f) {
    for (int i = threadIdx.x; i < n; i += kScheduleThreads) f(i);
    __syncthreads();
  }

  __device__ bool publishes(Kind kind) const { return gridDim.x == 1 || blockIdx.x % 2 == kind; }

  // Each call starts at the warp after the last one's end, so that the two run side by side.
  template <class F>
  __device__ void publish(int n, F f) {
    const unsigned teams = gridDim.x == 1 ? 1 : kScheduleTeams / 2, warps = teams * kWarps;
    const unsigned warp = (threadIdx.x / 32 * teams + blockIdx.x / 2 - next_warp) & (warps - 1);
    for (int i = warp * 32 + threadIdx.x % 32; i < n; i += warps * 32) f(i);
    next_warp += ceil_div(n, 32);
  }

  // The value of a lane, or zero if `lane` is negative.
  template <class T>
  __device__ static T lane_value(T value, int lane) {
    int words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    for (int& word : words) word = __shfl_sync(~0u, word, lane);
    memcpy(&value, words, sizeof value);
    return lane < 0 ? T{} : value;
  }
  template <int kLanes, class T>
  __device__ static T warp_scan(T value) {
    for (int step = 1; step < kLanes; step *= 2)
      value = lane_value(value, int(threadIdx.x % 32) - step) + value;
    return value;
  }

  template <class Value, class Store>
  __device__ auto scan(int n, Value value, Store store) {
    using T = decltype(value(0));
    static_assert(sizeof(T) <= sizeof warp_sums[0]);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    T total = {};
    for (int i = threadIdx.x; i - int(threadIdx.x) < n; i += kScheduleThreads) {
      const bool has_work = i - lane < n;
      const T own = i < n ? value(i) : T{};
      const T through_own = has_work ? warp_scan<32>(own) : own;
      if (lane == 31) *reinterpret_cast<T*>(warp_sums[warp]) = through_own;
      __syncthreads();
      const T through_warp = warp_scan<kWarps>(*reinterpret_cast<T*>(warp_sums[lane % kWarps]));
      if (has_work) {
        const T before = total + lane_value(through_warp, warp - 1) + lane_value(through_own, lane - 1);
        if (i < n) store(i, before, own);
      }
      total = total + lane_value(through_warp, kWarps - 1);
      __syncthreads();
    }
    return total;
  }
};

struct ScheduleShared {
  SchedulerMemory memory;
  ListEntry lists[kSharedListSize];
  uint4 warp_sums[Cta::kWarps][2];
};

__global__ void __launch_bounds__(kScheduleThreads)
    schedule_kernel(const Sequence* sequences, const Shape shape, const Mask mask,
                    const __grid_constant__ Tiling tiling, const __grid_constant__ Schedule schedule) {
  extern __shared__ uint4 shared_bytes[];
  auto& shared = *reinterpret_cast<ScheduleShared*>(shared_bytes);
  Cta team = {shared.warp_sums};
  ListEntry* lists = shape.num_seqs < kSharedListSize ? shared.lists : schedule.lists;
  Scheduler<Cta> scheduler(team, shared.memory, lists, sequences, shape, mask, tiling, schedule);
  wait_for_earlier();
  allow_later();
  scheduler.run();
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
    allow_shared_bytes(schedule_kernel, sizeof(ScheduleShared));
    launch("scheduling the batch", schedule_kernel, num_seqs < kSharedListSize ? kScheduleTeams : 1,
           kScheduleThreads, sizeof(ScheduleShared), args->launch.stream, plan_sequences(args->plan),
           args->shape, args->mask, tiling, schedule);
  });
}
