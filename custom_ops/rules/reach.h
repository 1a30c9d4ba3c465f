// Offsets and key bounds let a row see any keys. A token's *reach* begins at the first key that it or a later
// token sees, and ends after the last that it or an earlier one sees. So neither end decreases, as with a
// plain mask, and the keys of a tile of rows can be read off its first and last token.
#pragma once

#include "rules/mask.h"

namespace fda {

// The first and last of `rows` that see a key, as a range.
FDA_INLINE Range rows_that_see(HiddenRows hidden, Range rows) {
  const Range runs[] = {hidden.a, hidden.b, hidden.a};  // either may cover the end of the other
  for (const Range run : runs) {
    if (run.contains(rows.begin)) rows.begin = run.end;
    if (run.contains(rows.end - 1)) rows.end = run.begin;
  }
  return rows;
}

// A fold whose zero is the empty range.
struct Hull {
  int from_top, end;  // begin = INT32_MAX - from_top

  FDA_INLINE Hull operator+(const Hull& b) const { return {most(from_top, b.from_top), most(end, b.end)}; }
};

// Fills in one live sequence's reach. The team is that of rules/team.h.
template <class Team>
FDA_INLINE void find_reach(Team& team, const Mask& mask, int seq, const Sequence& s) {
  Range* reach = const_cast<Range*>(mask.reach) + s.q_start;
  team.each(s.q_len, [&](int token) {
    const Range keys = mask.key_bounds ? Range{} : RowMask(mask, seq, s, token).keys;
    reach[token] = keys.size() > 0 ? keys : Range{s.kv_len, 0};
  });
  team.each(mask.key_bounds ? s.kv_len : 0, [&](int key) {
    const Range rows = rows_that_see(hidden_rows(mask, key), {0, s.q_len});
    if (rows.begin < rows.end)
      team.lower(reach[rows.end - 1].begin, key), team.raise(reach[rows.begin].end, key + 1);
  });
  // One pass takes the begins from the back and the ends from the front.
  const int last = s.q_len - 1;
  team.scan(
      s.q_len, [&](int i) { return Hull{INT32_MAX - reach[last - i].begin, reach[i].end}; },
      [&](int i, Hull before, Hull own) {
        reach[last - i].begin = INT32_MAX - (before + own).from_top;
        reach[i].end = (before + own).end;
      });
}

}  // namespace fda
