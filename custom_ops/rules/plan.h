// The part of a plan that every back end shares: the step's sequences, checked, and each token's place in the
// cache. A sequence that fails a check is kept with no tokens, so no later kernel needs to check anything.
//
//   plan = Sequence[num_seqs] | TokenSlot[tokens] | whatever the back end adds
#pragma once

#include <cstdint>

#include "rules/abi.h"
#include "rules/mask.h"

namespace fda {

constexpr int kMaxKvLen = 1 << 30;  // leaves int32 room to round up to tiles

struct alignas(16) Sequence {
  int q_start, q_len, kv_len;

  FDA_INLINE int first_position() const { return kv_len - q_len; }
};

// page is -1 for padding and for the rows of a refused sequence: not written, and answered with zeros.
struct alignas(8) TokenSlot {
  int page, position;
};

FDA_INLINE constexpr int64_t align_up(int64_t n, int64_t to) { return (n + to - 1) / to * to; }
FDA_INLINE constexpr int ceil_div(int n, int by) { return (n + by - 1) / by; }

FDA_INLINE Sequence* plan_sequences(const void* plan) {
  return static_cast<Sequence*>(const_cast<void*>(plan));
}
FDA_INLINE TokenSlot* plan_slots(const void* plan, const Shape& shape) {
  return reinterpret_cast<TokenSlot*>(plan_sequences(plan) + shape.num_seqs);
}
FDA_INLINE int64_t plan_common_bytes(const Shape& shape) {
  return align_up(shape.num_seqs * sizeof(Sequence) + shape.tokens * sizeof(TokenSlot) + 1, 256);
}

// fd_attention/runtime/faults.py words these, in this order.
enum class Fault : int { kNone, kRows, kKvLen, kPastTable, kPastRope, kPageId };

FDA_INLINE void report(FaultFlag flag, Fault fault, int seq) {
  *flag.word = uint64_t(flag.tag) << 40 | uint64_t(fault) << 32 | uint32_t(seq);
}

// A sequence's rows start where all earlier ones end: a fold of row_term() over 0 <= i <= seq with
// fold_rows(), from 0. Folding running sums by their maximum gives every row one owner even when they are
// garbage.
FDA_INLINE int64_t row_term(const Lengths& lengths, int i) {
  const int term = !lengths.per_slot ? lengths.q[i] : i > 0 ? lengths.q[i - 1] : 0;
  return term > 0 ? term : 0;
}
FDA_INLINE int64_t fold_rows(const Lengths& lengths, int64_t a, int64_t b) {
  return lengths.per_slot ? a + b : a > b ? a : b;
}

struct Resolved {
  Sequence sequence;
  Range rows;  // the rows that it owns, also when refused
  Fault fault;
};

// Checks sequence `seq`, whose rows start at `start`, but for its page ids.
FDA_INLINE Resolved resolve(const PlanArgs& args, int seq, int64_t start) {
  const Lengths& lengths = args.lengths;
  const int tokens = args.shape.tokens;
  const int64_t end = fold_rows(lengths, start, row_term(lengths, seq + 1));
  const Range rows = {int(start < tokens ? start : tokens), int(end < tokens ? end : tokens)};
  const int64_t q_len = lengths.per_slot ? lengths.q[seq] : int64_t(lengths.q[seq + 1]) - lengths.q[seq];
  const int64_t kv_len = lengths.kv[seq] + (lengths.per_slot ? q_len : 0);

  Fault fault = Fault::kNone;
  if (q_len != rows.size() || (seq == 0 && start != 0))
    fault = Fault::kRows;
  else if (q_len == 0)
    fault = Fault::kNone;
  else if (kv_len < q_len || kv_len > kMaxKvLen)
    fault = Fault::kKvLen;
  else if (kv_len > int64_t(args.table.width) << args.shape.page_size_log2)
    fault = Fault::kPastTable;
  else if (kv_len > args.max_positions)
    fault = Fault::kPastRope;
  const bool live = fault == Fault::kNone && q_len > 0;
  return {{rows.begin, live ? int(q_len) : 0, live ? int(kv_len) : 0}, rows, fault};
}

// The entries of a live sequence's table row that must be pages: those its rows see, or only those it writes.
FDA_INLINE Range needed_entries(const PlanArgs& args, const Sequence& s) {
  const int first =
      args.attends ? visible_keys(args.mask, s.first_position(), s.kv_len).begin : s.first_position();
  return {first >> args.shape.page_size_log2, ((s.kv_len - 1) >> args.shape.page_size_log2) + 1};
}

// For any entry before needed.end. Earlier ones may be negative: they have expired behind a window.
FDA_INLINE bool entry_is_bad(const PlanArgs& args, Range needed, int entry, int page) {
  return page >= args.shape.num_pages || (page < 0 && entry >= needed.begin);
}

FDA_INLINE TokenSlot token_slot(const PlanArgs& args, int seq, const Sequence& s, int token) {
  if (s.q_len == 0) return {-1, 0};
  const int position = s.first_position() + token - s.q_start;
  return {args.table.row(seq)[position >> args.shape.page_size_log2], position};
}

}  // namespace fda
