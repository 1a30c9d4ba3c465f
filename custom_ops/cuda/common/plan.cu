// Plans a step on the device. The first CTAs schedule it from its lengths, and beside them each of the others
// checks one sequence in full and finds its tokens' slots. So a sequence may be scheduled and yet refused,
// and the attention kernels pass over its items. Where prefixes may be shared, the schedulers are a second
// launch, and the first also traces each sequence's lineage. They wait for it only if two sequences begin
// alike. Where sequences may be widened ahead, a launch before all these chooses and schedules those.
#include "cuda/attention/scheduler.h"
#include "cuda/attention/sharing.h"
#include "cuda/attention/widening.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx.cuh"
#include "cuda/common/team.cuh"
#include "rules/reach.h"
#include "rules/team.h"

namespace fda {
namespace {

constexpr int kThreads = CtaTeam::kMostThreads, kWarps = kThreads / 32;
constexpr int kPlanThreads = kMaxSplitUnits + 1;  // two such CTAs on an SM have 72 registers for each thread
constexpr int kPublishingWarps = 8;
constexpr int kSlotsInFlight = 4;
// Teams for each queue, and for the joins. All decide alike, and each writes some of the results.
constexpr int kRoleTeams = 16, kScheduleTeams = 2 * kRoleTeams, kSharingTeams = 3 * kRoleTeams;
constexpr int kListsJoins = 2;  // the role that is no Kind
// Longer lists live in the plan, which leaves room for one team only.
constexpr int kMostSharedSeqs = 1279;
constexpr int kStaticSharedBytes = kKiB;  // room for check_sequence()'s own array

// One of the teams that scheduler.h asks for.
struct Team : CtaTeam {
  const unsigned count;  // 1, or kRoleTeams for each role
  unsigned next_warp = 0;

  __device__ bool publishes(int role) const { return count == 1 || blockIdx.x / kRoleTeams == role; }

  // Each call starts at the warp after the last one's end, so that the two run side by side.
  template <class F>
  __device__ void publish(int n, F f) {
    const unsigned teams = count == 1 ? 1 : kRoleTeams, warps = teams * kPublishingWarps;
    const unsigned warp = (threadIdx.x / 32 * teams + blockIdx.x % kRoleTeams - next_warp) & (warps - 1);
#pragma unroll 1
    for (int i = threadIdx.x < 32 * kPublishingWarps ? warp * 32 + threadIdx.x % 32 : n; i < n;
         i += warps * 32)
      f(i);
    next_warp += ceil_div(n, 32);
  }
};

struct Shared {
  SchedulerMemory memory;
  Team::Memory team;
  Sequence sequences[1];  // one for each, then ListEntry[num_seqs + 1]
};

// Each of its kRangeStrides CTAs compares a stride of the ranges with those that the plan has kept.
__global__ void __launch_bounds__(kThreads) compare_kernel(const __grid_constant__ PlanArgs args) {
  wait_for_earlier();
  allow_later();
  int* kept = plan_claims(args.plan, args.shape);
  bool differs = args.replan == Replan::kKeepingRanges;
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < 2 * args.described_tokens;
       i += kRangeStrides * kThreads) {
    if (const int bound = args.mask.ranges[i]; bound != kept[i]) kept[i] = bound, differs = true;
  }
  differs = __syncthreads_or(differs);
  if (threadIdx.x == 0) plan_differences(args.plan, args.shape)[blockIdx.x] = differs;
}

// Whether the plan may stay as it is, once compare_kernel has ended.
__device__ bool stands(const PlanArgs& args) {
  static_assert(kRangeStrides == 32);
  return args.replan == Replan::kIfRangesDiffer &&
         !__any_sync(~0u, plan_differences(args.plan, args.shape)[threadIdx.x % 32]);
}

// From the caller's lengths, since the checks run beside it.
__device__ Lineage lineage_of(const PlanArgs& args, Team& team, int seq) {
  const int64_t most_keys = least<int64_t>(int64_t(args.table.width) * args.shape.page_size(), kMaxKvLen);
  const auto sequence_at = [&](int i) {
    const Claim claim = claim_of(args, i);
    const bool is_sound = 0 < claim.q_len && claim.q_len <= claim.kv_len && claim.kv_len <= most_keys;
    return is_sound ? Sequence{0, int(claim.q_len), int(claim.kv_len)} : Sequence{};
  };
  const Range keys = shareable_keys(args.mask, sequence_at(seq));
  return trace_lineage(team, args.shape, args.table, seq, keys, [&](int entry, int page) {
    if (!args.mask.may_begin_late())
      return team.first(seq, [&](int i) { return args.table.row(i)[entry] == page; });
    return team.first(seq, [&](int i) {
      return (args.table.row(i)[entry] == page) &
             (first_shared_key(args.mask, max(sequence_at(i).kv_len, 1)) == keys.begin);
    });
  });
}

// The last CTA has no sequence: it takes the rows that no sequence owns.
__device__ void check_sequence(const PlanArgs& args, const Schedule& schedule, Team& team, int seq) {
  __shared__ int64_t warp_starts[kWarps];
  const int thread = threadIdx.x, threads = blockDim.x;
#pragma unroll 1
  for (int i = seq * threads + thread; i < schedule.num_counters; i += (args.shape.num_seqs + 1) * threads)
    schedule.counters[kWide][i] = 0;
#pragma unroll 1
  for (int i = seq * threads + thread; args.claims_slots && i < 2 * args.shape.tokens;
       i += (args.shape.num_seqs + 1) * threads)
    plan_claims(args.plan, args.shape)[i] = 0;
  if (seq == args.shape.num_seqs && thread == 0) *plan_flag(args.plan, args.shape) = args.fault;
  if (seq == args.shape.num_seqs && args.head_windows) {
#pragma unroll 1
    for (int i = thread; i < count_head_windows(args.shape); i += threads)
      plan_head_windows(args.plan, args.shape)[i] = args.head_windows[i];
  }

  int64_t start = 0;
#pragma unroll 1
  for (int i = thread; i <= seq; i += threads) start = fold_rows(args.lengths.form, start, row_term(args, i));
  for (int step = 16; step; step /= 2)
    start = fold_rows(args.lengths.form, start, __shfl_xor_sync(~0u, start, step));
  if (thread % 32 == 0) warp_starts[thread / 32] = start;
  __syncthreads();
  start = 0;
#pragma unroll 1
  for (int warp = 0; warp < threads / 32; ++warp)
    start = fold_rows(args.lengths.form, start, warp_starts[warp]);

  Resolved resolved = {{}, {int(least<int64_t>(start, args.shape.tokens)), args.shape.tokens}, Fault::kNone};
  if (seq < args.shape.num_seqs) {
    resolved = resolve(args, seq, start);
    check_entries(args, seq, resolved, team);
    if (thread == 0) plan_sequences(args.plan)[seq] = resolved.sequence;
    if (thread == 0) plan_refused(args.plan, args.shape)[seq] = resolved.fault != Fault::kNone;
    if (thread == 0 && resolved.fault != Fault::kNone) report(args.fault, resolved.fault, seq);
  }
  const Sequence& sequence = resolved.sequence;
#pragma unroll 1
  for (int i = 4 * thread; args.mask.ranges && i < sequence.q_len; i += 4 * threads)  // a sector each
    prefetch_l1(args.mask.ranges + 2 * (sequence.q_start + i));
  TokenSlot* slots = plan_slots(args.plan, args.shape);
#pragma unroll 1
  for (int first = (seq ? resolved.rows.begin : 0) + thread; first < resolved.rows.end;
       first += kSlotsInFlight * threads) {
    TokenSlot found[kSlotsInFlight];
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      found[i] = token_slot(args, seq, sequence, min(first + i * threads, resolved.rows.end - 1));
    }
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      if (first + i * threads < resolved.rows.end) slots[first + i * threads] = found[i];
    }
  }
  if (args.mask.reach && sequence.q_len > 0) find_reach(team, args.mask, seq, sequence);
}

// fold_rows() as a sum. Its zero has the first form, and so takes that of whatever it meets.
struct RowFold {
  int64_t rows;
  LengthsForm form;

  __device__ RowFold operator+(const RowFold& b) const {
    return {fold_rows(most(form, b.form), rows, b.rows), most(form, b.form)};
  }
};

// keep(seq, sequence) for each, by its lengths alone.
template <class Keep>
__device__ void resolve_all(const PlanArgs& args, Team& team, Keep keep) {
  const auto term = [&](int seq) {
    if (args.lengths.kv) prefetch_l1(args.lengths.kv + seq);
    return RowFold{row_term(args, seq), args.lengths.form};
  };
  team.scan(args.shape.num_seqs, term, [&](int seq, RowFold before, RowFold own) {
    keep(seq, resolve(args, seq, (before + own).rows).sequence);
  });
}

// Its teams are those of plan_kernel. The narrow queue stays empty, so its teams list the blocks.
__global__ void __launch_bounds__(kThreads, 1)
    widening_kernel(const __grid_constant__ PlanArgs args, const __grid_constant__ Widening widening) {
  extern __shared__ uint4 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  Team team = {CtaTeam(shared.team), kScheduleTeams};
  const int num_seqs = args.shape.num_seqs;
  auto* lists = reinterpret_cast<ListEntry*>(shared.sequences + num_seqs);
  int* first_blocks = reinterpret_cast<int*>(lists);
  wait_for_earlier();
  allow_later();
  resolve_all(args, team, [&](int seq, const Sequence& s) { shared.sequences[seq] = s; });
  const int blocks = choose_widened(team, shared.sequences, first_blocks, args.shape, args.mask, widening);
  if (team.publishes(kNarrow)) {
    team.publish(1, [&](int) { *widening.used_blocks = blocks; });
    team.publish(num_seqs, [&](int seq) { widening.sequences[seq] = shared.sequences[seq]; });
    team.publish(blocks, [&](int block) {
      widening.sources[block] = source_of(block, shared.sequences, first_blocks, args.shape, args.table);
    });
  }
  __syncthreads();
  Scheduler<Team>(team, shared.memory, lists, {shared.sequences, num_seqs}, widening.shape, args.mask,
                  args.blocks, widening.tiling, widening.schedule, false)
      .run();
}

// `widened` is Widening::sequences, or null.
__device__ Sequence unless_widened(const Sequence* widened, int seq, const Sequence& s) {
  return widened && widened[seq].q_len ? Sequence{} : s;
}

// What a plan_kernel is compiled for. It runs once, from cold caches, so even code that it skips costs time.
// A window for each head takes registers that the others lack.
enum class Masks { kPlain, kPlainInvariant, kAny, kHeadWindows };

// With no CTA that checks, the sequences have been checked already. With one team, the lists are in the plan.
template <bool kOneTeam, Masks kMasks>
__global__ void __launch_bounds__(kPlanThreads, kMasks == Masks::kHeadWindows ? 1 : 2)
    plan_kernel(const __grid_constant__ PlanArgs args, const __grid_constant__ Tiling tiling,
                const __grid_constant__ Schedule schedule, unsigned teams, const Sequence* widened) {
  extern __shared__ uint4 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  Team team = {CtaTeam(shared.team), teams};
  const int num_seqs = args.shape.num_seqs;
  // These copies tell the compiler what is plain.
  constexpr bool kIsPlain = kMasks == Masks::kPlain || kMasks == Masks::kPlainInvariant;
  const Mask plain = {args.mask.causal, args.mask.window, args.mask.chunk};
  const BlockPattern none = {};
  Shape shape = args.shape;
  shape.invariant = kMasks == Masks::kPlainInvariant;
  Scheduler<Team> scheduler(
      team, shared.memory,
      kOneTeam ? schedule.lists : reinterpret_cast<ListEntry*>(shared.sequences + num_seqs),
      {kOneTeam ? plan_sequences(args.plan) : shared.sequences, num_seqs}, kIsPlain ? shape : args.shape,
      kIsPlain ? plain : args.mask, kIsPlain ? none : args.blocks, tiling, schedule,
      kMasks == Masks::kHeadWindows && args.head_windows);
  wait_for_earlier();
  allow_later();
  if (stands(args)) return;
  if (!kOneTeam && blockIdx.x >= teams) return check_sequence(args, schedule, team, blockIdx.x - teams);
  if (!kOneTeam && gridDim.x == teams) {
    team.each(num_seqs, [&](int seq) { shared.sequences[seq] = plan_sequences(args.plan)[seq]; });
  } else if (!kOneTeam) {
    resolve_all(args, team,
                [&](int seq, const Sequence& s) { shared.sequences[seq] = unless_widened(widened, seq, s); });
  }
  scheduler.run();
}

// The first `tracers` CTAs trace a lineage each, and the others check.
__global__ void __launch_bounds__(kThreads, 2)
    check_kernel(const __grid_constant__ PlanArgs args, const __grid_constant__ Schedule schedule,
                 int tracers) {
  __shared__ Team::Memory memory;
  Team team = {CtaTeam(memory), 1};
  wait_for_earlier();
  allow_later();
  if (stands(args)) return;
  if (blockIdx.x >= tracers) return check_sequence(args, schedule, team, blockIdx.x - tracers);
  const Lineage lineage = lineage_of(args, team, blockIdx.x);
  if (threadIdx.x == 0) plan_lineages(args.plan, args.shape)[blockIdx.x] = lineage;
}

// Whether two sequences that could share have one page where that would begin. `groups` holds a hash table.
__device__ bool any_begin_alike(const PlanArgs& args, Team& team, const SharingMemory& memory) {
  const uint32_t entries = 2 * args.shape.num_seqs;
  return team.any(args.shape.num_seqs, [&](int seq) {
    const Range keys = shareable_keys(args.mask, memory.sequences[seq]);
    if (keys.size() < kMinPrefixKeys) return false;
    const int key = args.table.row(seq)[args.shape.entry_of(keys.begin + kMinPrefixKeys - 1)] | INT_MIN;
    for (uint32_t i = __umulhi(key * 0x9e3779b1u, entries);; i = i + 1 < entries ? i + 1 : 0)
      if (const int other = team.take(memory.groups[i].key, key); !other || other == key) return other != 0;
  });
}

// Runs beside check_kernel, which has waited for all earlier work. So it may allow later kernels at once, and
// need wait only before it reads the checks' results or ends. With one team, its memory is in the plan.
template <bool kOneTeam>
__global__ void __launch_bounds__(kThreads, 1)
    sharing_kernel(const __grid_constant__ PlanArgs args, const __grid_constant__ Tiling tiling,
                   const __grid_constant__ Schedule schedule, const Sequence* widened) {
  extern __shared__ uint4 shared_bytes[];
  auto& shared = *reinterpret_cast<Shared*>(shared_bytes);
  Team team = {CtaTeam(shared.team), gridDim.x};
  const int num_seqs = args.shape.num_seqs;
  const SharingMemory memory(kOneTeam ? static_cast<void*>(schedule.workspace) : shared.sequences, num_seqs,
                             args.mask.may_begin_late());
  __builtin_assume(memory.pieces != nullptr);
  __builtin_assume(!args.shape.invariant);
  allow_later();
  if (threadIdx.x < num_seqs) prefetch_l1(args.table.row(threadIdx.x));
  if (args.mask.reach) wait_for_earlier();
  if (stands(args)) return;
  resolve_all(args, team, [&](int seq, const Sequence& s) {
    memory.sequences[seq] =
        args.mask.reach ? plan_sequences(args.plan)[seq] : unless_widened(widened, seq, s),
    memory.pieces[seq] = Piece::whole(seq);
    memory.groups[2 * seq].key = memory.groups[2 * seq + 1].key = 0;
  });
  Work work = {memory.sequences, num_seqs, memory.pieces};
  const SharingCosts costs(team, args.shape, tiling);
  if (any_begin_alike(args, team, memory) && costs.could_pay(memory.sequences)) {
    Cascade<Team, SharingCosts<Team>> cascade(team, memory, costs, args.shape, args.mask);
    const auto counts = cascade.cut(plan_lineages(args.plan, args.shape), [&](int seq) {
      wait_for_earlier();
      prefetch_l1(plan_lineages(args.plan, args.shape) + seq);
      memory.sequences[seq] = unless_widened(widened, seq, plan_sequences(args.plan)[seq]);
      return memory.sequences[seq].q_len > 0;
    });
    if (team.publishes(kListsJoins) && counts.joins)
      team.publish(num_seqs, [&](int seq) { cascade.list_tokens(seq, schedule.joins, schedule.gathered); });
    work.count = counts.pieces, work.joins = counts.joins, work.prefix_items = costs.prefix_items;
  }
  if (team.publishes(kWide) || team.publishes(kNarrow))
    Scheduler<Team>(team, shared.memory, memory.lists, work, args.shape, args.mask, args.blocks, tiling,
                    schedule, false)
        .run();
  wait_for_earlier();
}

__global__ void __launch_bounds__(kThreads) claim_kernel(const __grid_constant__ PlanArgs args) {
  wait_for_earlier();
  allow_later();
  const int token = blockIdx.x * kThreads + threadIdx.x;
  if (token < args.shape.tokens)
    claim_slot(args, token, [](int& entry, int value) { return atomicCAS(&entry, 0, value); });
}

Widening widening_for(const PlanArgs& args, const Schedule& schedule) {
  if (!args.plain_tiling || args.shape.tokens < kLeastFp8Tokens) return {};
  const Tiling second = tiling_from(args.plain_tiling, args);
  if (!may_widen(args.shape, second)) return {};
  const Widening widening(args.plan, args.shape, args.mask.window, schedule, second);
  return widening ? widening : Widening{};
}

size_t lists_bytes(int num_seqs) {
  return sizeof(Shared) + (num_seqs + 1) * (sizeof(Sequence) + sizeof(ListEntry));
}

void launch_widening(const PlanArgs& args, const Widening& widening) {
  static_assert(kMostWideningSeqs <= kMostSharedSeqs);
  const size_t bytes = lists_bytes(args.shape.num_seqs);
  if (bytes > kDefaultSharedBytes) allow_shared_bytes(widening_kernel, lists_bytes(kMostWideningSeqs));
  launch("planning", widening_kernel, kScheduleTeams, kThreads, bytes, args.launch.stream, args, widening);
}

// Warps that have nothing to do would only slow the others down.
void launch_checks(const PlanArgs& args, const Schedule& schedule, bool traces) {
  const int num_seqs = args.shape.num_seqs, tracers = traces ? num_seqs : 0;
  const int threads = num_seqs < 32 || args.shape.tokens > 16 * num_seqs ? kThreads : 128;
  launch("planning", check_kernel, tracers + num_seqs + 1, threads, 0, args.launch.stream, args, schedule,
         tracers);
}

void launch_plain(const PlanArgs& args, const Tiling& tiling, const Schedule& schedule,
                  const Sequence* widened) {
  const int num_seqs = args.shape.num_seqs;
  const unsigned teams = num_seqs <= kMostSharedSeqs ? kScheduleTeams : 1;
  const bool is_plain = args.mask.is_plain() && !args.blocks.phases && !args.blocks;
  const auto kernel = teams == 1             ? plan_kernel<true, Masks::kHeadWindows>
                      : args.head_windows    ? plan_kernel<false, Masks::kHeadWindows>
                      : !is_plain            ? plan_kernel<false, Masks::kAny>
                      : args.shape.invariant ? plan_kernel<false, Masks::kPlainInvariant>
                                             : plan_kernel<false, Masks::kPlain>;
  const size_t bytes = lists_bytes(teams > 1 ? num_seqs : 0);
  if (bytes > kDefaultSharedBytes - kStaticSharedBytes)
    allow_shared_bytes(kernel, lists_bytes(kMostSharedSeqs));
  const bool checks_first = teams == 1 || args.mask.reach;  // the scheduler needs what they write
  if (checks_first) launch_checks(args, schedule, false);
  launch("planning", kernel, teams + (checks_first ? 0 : num_seqs + 1), kPlanThreads, bytes,
         args.launch.stream, args, tiling, schedule, teams, widened);
}

void launch_sharing(const PlanArgs& args, const Tiling& tiling, const Schedule& schedule,
                    const Sequence* widened) {
  const size_t most_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, args.launch.device);
  const size_t bytes =
      sizeof(Shared) + SharingMemory(nullptr, args.shape.num_seqs, args.mask.may_begin_late()).bytes;
  launch_checks(args, schedule, true);
  if (bytes > most_bytes)
    return launch("planning", sharing_kernel<true>, 1, kThreads, sizeof(Shared), args.launch.stream, args,
                  tiling, schedule, widened);
  if (bytes > kDefaultSharedBytes) allow_shared_bytes(sharing_kernel<false>, most_bytes);
  launch("planning", sharing_kernel<false>, kSharingTeams, kThreads, bytes, args.launch.stream, args, tiling,
         schedule, widened);
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_plan_bytes(const PlanArgs* args, int64_t* bytes) {
  return guarded([&] {
    *bytes = plan_common_bytes(args->shape);
    if (!args->tiling) return;
    const Schedule schedule(nullptr, args->shape, args->blocks, tiling_from(args->tiling, *args));
    *bytes = most(schedule.plan_bytes, widening_for(*args, schedule).plan_bytes);
  });
}

FDA_EXPORT const char* fda_plan(const PlanArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const Tiling tiling = args->tiling ? tiling_from(args->tiling, *args) : Tiling{};
    const Schedule schedule =
        args->tiling ? Schedule(args->plan, args->shape, args->blocks, tiling) : Schedule();
    const Widening widening = widening_for(*args, schedule);
    if (args->replan != Replan::kAlways)
      launch("comparing ranges", compare_kernel, kRangeStrides, kThreads, 0, args->launch.stream, *args);
    if (widening) launch_widening(*args, widening);
    LoopTeam host;
    const bool may_share = args->shape.sharing != Sharing::kNever;
    if (!args->tiling)
      launch_checks(*args, schedule, may_share);
    else if (may_share && SharingCosts(host, args->shape, tiling).could_pay(args->table))
      launch_sharing(*args, tiling, schedule, widening.sequences);
    else
      launch_plain(*args, tiling, schedule, widening.sequences);
    if (args->claims_slots && args->shape.tokens > 1)
      launch("claiming slots", claim_kernel, ceil_div(args->shape.tokens, kThreads), kThreads, 0,
             args->launch.stream, *args);
  });
}
