// The CPU's plan is the common part alone: attend.cc cuts the work afresh on each call, in microseconds.
#include "rules/plan.h"

#include <algorithm>

namespace fda {
namespace {

bool has_bad_entry(const PlanArgs& args, int seq, const Sequence& sequence) {
  const Range needed = needed_entries(args, sequence);
  const int* pages = args.table.row(seq);
  bool bad = false;
  for (int entry = 0; entry < needed.end; ++entry) bad |= entry_is_bad(args, needed, entry, pages[entry]);
  return bad;
}

}  // namespace

FDA_EXPORT const char* fda_plan_bytes(const PlanArgs* args, int64_t* bytes) {
  *bytes = plan_common_bytes(args->shape);
  return nullptr;
}

FDA_EXPORT const char* fda_plan(const PlanArgs* args) {
  TokenSlot* slots = plan_slots(args->plan, args->shape);
  std::fill_n(slots, args->shape.tokens, TokenSlot{-1, 0});
  bool reported = false;
  int64_t start = 0;
  for (int seq = 0; seq < args->shape.num_seqs; ++seq) {
    start = fold_rows(args->lengths, start, row_term(args->lengths, seq));
    auto [sequence, rows, fault] = resolve(*args, seq, start);
    if (sequence.q_len > 0 && has_bad_entry(*args, seq, sequence)) {
      fault = Fault::kPageId;
      sequence.q_len = sequence.kv_len = 0;
    }
    if (fault != Fault::kNone && !reported) {
      report(args->fault, fault, seq);
      reported = true;
    }
    plan_sequences(args->plan)[seq] = sequence;
    for (int token = rows.begin; token < rows.end; ++token) {
      slots[token] = token_slot(*args, seq, sequence, token);
    }
  }
  return nullptr;
}

}  // namespace fda
