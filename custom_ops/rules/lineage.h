// Finds, from the page table alone, the earlier sequences that begin with a sequence's pages.
#pragma once

#include "rules/mask.h"

namespace fda {

constexpr int kPrefixAlign = 128;    // shared keys begin and end on whole tiles, and so need no mask
constexpr int kMinPrefixKeys = 128;  // fewer are never shared
constexpr int kMaxLeaders = 4, kMaxLeaderSearches = 8;
constexpr int kMaxSharingSeqs = 4096;  // the search takes time with their square

// A row of the table, and the key up to which it is the sequence's own. It only names those pages: it need
// not be live, or share them itself.
struct Leader {
  int seq, end;
};

// Each leader is the first row that stays with the sequence where the one before it has left.
// Unused entries are 0.
struct alignas(16) Lineage {
  Leader leaders[kMaxLeaders];
};

// Where sharing may begin: a key that every new token sees. Under a window it goes in steps of up to a
// quarter of that, so that sequences of about one length agree on it.
FDA_INLINE int first_shared_key(const Mask& mask, int kv_len) {
  int step = kPrefixAlign;
  while (step <= mask.window / 8) step *= 2;
  return -(-first_key_of(mask, kv_len - 1) & -step);
}

// The keys that a sequence could share under a plain mask. The end may lie before the begin.
FDA_INLINE Range shareable_keys(const Mask& mask, const Sequence& s) {
  return s.q_len ? Range{first_shared_key(mask, s.kv_len), s.first_position() & -kPrefixAlign} : Range{};
}

// For a checked sequence. first_with(entry, page) is the first row before it that has this page there, or
// else `seq`. It must pass over rows whose first_shared_key() differs, and may pass over any others.
template <class Team, class FirstWith>
FDA_INLINE Lineage trace_lineage(Team& team, const Shape& shape, const PageTable& table, int seq, Range keys,
                                 FirstWith first_with) {
  Lineage lineage = {};
  if (keys.size() < kMinPrefixKeys) return lineage;
  const int first = shape.entry_of(keys.begin), entries = shape.entry_of(keys.end - 1) + 1 - first;
  const int* own = table.row(seq) + first;
  int at = shape.entry_of(keys.begin + kMinPrefixKeys - 1) - first;
  for (int found = 0; found < kMaxLeaderSearches && at < entries; ++found) {
    const int leader = first_with(first + at, own[at]);
    if (leader == seq) break;
    const int* theirs = table.row(leader) + first;
    const int common = team.first(entries, [&](int i) { return own[i] != theirs[i]; });
    if (common <= at) break;
    const int end = least((first + common) * shape.page_size() & -kPrefixAlign, keys.end);
    for (int i = 0; i < kMaxLeaders; ++i)  // the last place goes to the longest
      if (i == least(found, kMaxLeaders - 1)) lineage.leaders[i] = {leader, end};
    at = common;
  }
  return lineage;
}

}  // namespace fda
