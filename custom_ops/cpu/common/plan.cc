// The CPU's plan is the common part alone: attend.cc cuts the work afresh on each call, in microseconds.
#include "rules/plan.h"

#include <algorithm>

#include "cpu/common/probes.h"
#include "rules/reach.h"
#include "rules/team.h"

namespace fda {

FDA_EXPORT const char* fda_plan_bytes(const PlanArgs* args, int64_t* bytes) {
  *bytes = plan_common_bytes(args->shape);
  return nullptr;
}

FDA_EXPORT const char* fda_plan(const PlanArgs* args) {
  TokenSlot* slots = plan_slots(args->plan, args->shape);
  std::fill_n(slots, args->shape.tokens, TokenSlot{kPadding, -1});
  if (args->head_windows)
    std::copy_n(args->head_windows, count_head_windows(args->shape),
                plan_head_windows(args->plan, args->shape));
  *plan_flag(args->plan, args->shape) = args->fault;
  LoopTeam team;
  bool reported = false;
  int64_t start = 0;
  for (int seq = 0; seq < args->shape.num_seqs; ++seq) {
    start = fold_rows(args->lengths.form, start, row_term(*args, seq));
    Resolved resolved = resolve(*args, seq, start);
    check_entries(*args, seq, resolved, team);
    const auto [sequence, rows, fault] = resolved;
    if (fault != Fault::kNone && !reported) {
      report(args->fault, fault, seq);
      reported = true;
    }
    plan_sequences(args->plan)[seq] = sequence;
    for (int token = rows.begin; token < rows.end; ++token) {
      slots[token] = token_slot(*args, seq, sequence, token);
    }
    if (args->mask.reach && sequence.q_len > 0) find_reach(team, args->mask, seq, sequence);
  }
  if (args->shape.sharing != Sharing::kNever) {
    cpu::trace_lineages(team, args->shape, args->mask, args->table, plan_sequences(args->plan),
                        plan_lineages(args->plan, args->shape));
  }
  if (args->claims_slots && !reported) {
    std::fill_n(plan_claims(args->plan, args->shape), 2 * int64_t(args->shape.tokens), 0);
    const auto take = [&](int& entry, int value) { return team.take(entry, value); };
    for (int token = 0; token < args->shape.tokens; ++token) claim_slot(*args, token, take);
  }
  return nullptr;
}

}  // namespace fda
