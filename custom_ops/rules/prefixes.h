// Chooses the prefixes that a step reads once, from its sequences' lineages (rules/lineage.h).
//
// It goes by *levels*, such as a system prompt, a question and its samples. At each, a sequence picks a
// leader. Those with the same leader and the same prefixes so far are a group, and the members of a group
// that go on long enough share the keys up to where the first of them leaves, if that pays.
//
// A back end gives its Costs, in any one unit:
//   cost(tokens)    of kPrefixAlign keys for that many tokens' rows, as an int below 2^19
//   reread_cost(members)   what else it takes so many to read those keys each for itself
//   part_cost       of keeping and merging one token's partial result
//   prefix_cost     of starting a prefix's work
//   max_tokens      of a sequence that may share
//   slots           the tokens' partial results that there is room for
#pragma once

#include <climits>

#include "rules/plan.h"
#include "rules/softmax.h"

namespace fda {

constexpr int kMaxLevels = 3;

// What a sequence shares.
struct alignas(16) Member {
  int firsts[kMaxLevels];  // the first member of its prefix at each level, or -1
  int tokens;              // 0 if it may not share

  FDA_INLINE bool shares() const { return (firsts[0] & firsts[1] & firsts[2]) >= 0; }
};

struct alignas(16) Prefix {
  Range keys;
  int tokens;  // of all its members
  int piece;   // rules/cascade.h fills it in
};

struct Candidate {
  Range shared;    // so far
  int limit;       // of the keys that it could share
  int refused;     // a prefix that ended here did not pay
  int end;         // with this level's leader
  int group;       // or -1
  int first_join;  // rules/cascade.h fills it in
};

// An entry of a hash table.
struct Group {
  int key, count, lengths;       // of all that picked it
  int first, end, tokens, cost;  // of those that go on long enough
};

// Each array has an entry for each sequence, unless it says otherwise.
struct PrefixMemory {
  Member* members;
  Candidate* candidates;
  int* followed;     // the furthest key to which another sequence has it as a leader
  Prefix* prefixes;  // [first member][level]
  Group* groups;     // twice as many
};

// As if all members were like the first.
template <class Costs>
FDA_INLINE float reread_cost(const Costs& costs, int tokens, int first_tokens) {
  return costs.reread_cost(most(fast_divide(tokens, first_tokens), 1.f));
}

template <class Team, class Costs>
class PrefixChooser {
 public:
  FDA_INLINE PrefixChooser(Team& team, const PrefixMemory& memory, const Costs& costs, const Shape& shape,
                           const Mask& mask, const Sequence* sequences, const Lineage* lineages)
      : team_(team),
        m_(memory),
        costs_(costs),
        shape_(shape),
        mask_(mask),
        sequences_(sequences),
        lineages_(lineages) {}

  // Fills the members, their candidates' `shared`, and the prefixes. Returns whether there may be any.
  // is_live(seq) comes before any use of a lineage, and may drop the sequence from the step.
  template <class IsLive>
  FDA_INLINE bool run(IsLive is_live) {
    const int levels = enrol(is_live), count = shape_.num_seqs;
    int level = 0;
    for (; level < levels; ++level) {
      team_.each(2 * count, [&](int i) { m_.groups[i] = {0, 0, 0, INT_MAX, INT_MAX, 0, 0}; });
      if (!team_.any(count, [&](int seq) { return join_group(seq, level + 1 == levels); })) break;
      team_.each(count, [&](int seq) { count_in(seq); });
      team_.each(count, [&](int seq) { settle(seq, level); });
    }
    return level > 0;
  }

 private:
  FDA_INLINE Range keys_to_share(int seq, const Sequence& s) const {
    Range keys = shareable_keys(mask_, s);
    if (s.q_len > costs_.max_tokens || keys.size() < kMinPrefixKeys) return {};
    if (!mask_.reach) return keys;
    const Range all = keys_of_all(mask_, seq, s, 0, s.q_len - 1);
    keys.end = least(keys.end, (all.end - 1) & -kPrefixAlign);  // which leaves it a key of its own
    return all.begin <= keys.begin && keys.size() >= kMinPrefixKeys ? keys : Range{};
  }

  // Admits sequences while slots last. Returns the levels that there are slots for.
  template <class IsLive>
  FDA_INLINE int enrol(IsLive is_live) {
    const int own_parts = mask_.may_begin_late() ? 2 : 1, most_tokens = costs_.slots / (own_parts + 1);
    const auto tokens_of = [&](int seq) {
      const Sequence s = sequences_[seq];
      const Range keys = keys_to_share(seq, s);
      m_.candidates[seq] = {{keys.begin, keys.begin}, keys.end, 0, 0, -1}, m_.followed[seq] = 0;
      return keys.size() ? s.q_len : 0;
    };
    const int tokens = team_.scan(shape_.num_seqs, tokens_of, [&](int seq, int before, int own) {
      m_.members[seq] = {{-1, -1, -1}, before + own <= most_tokens ? own : 0};
    });
    const bool any_follows = team_.any(shape_.num_seqs, [&](int seq) {
      if (!is_live(seq)) m_.members[seq].tokens = 0;
      if (!m_.members[seq].tokens) return false;
      const Lineage lineage = lineages_[seq];
      for (const Leader& leader : lineage.leaders)
        if (leader.end) team_.raise(m_.followed[leader.seq], leader.end);
      return lineage.leaders[0].end > 0;
    });
    return any_follows ? most(least(costs_.slots / tokens - own_parts, +kMaxLevels), 1) : 0;
  }

  // The nearest leader, unless it adds so little that the level is better spent on a further one.
  FDA_INLINE Leader pick_leader(int seq, const Candidate& c, bool is_last_level) const {
    const Lineage lineage = lineages_[seq];
    Leader best = {};
    int longest = 0;
    const auto consider = [&](Leader leader) {
      const int end = least(leader.end, c.limit), length = end - c.shared.end;
      if (length < kMinPrefixKeys || end <= c.refused) return;
      longest = most(longest, length);
      if (length >= longest / (is_last_level ? 2 : 8)) best = {leader.seq, end};
    };
    for (const Leader& leader : lineage.leaders) longest = most(longest, leader.end);
    const bool leads = m_.followed[seq] > longest;
    longest = 0;
    if (leads) consider({seq, m_.followed[seq]});
    for (int i = kMaxLeaders - 1; i >= 0; --i) consider(lineage.leaders[i]);
    return best;
  }

  FDA_INLINE static int length_of(const Candidate& c) {
    return least((c.end - c.shared.end) / kPrefixAlign, 1 << 17);
  }

  FDA_INLINE bool join_group(int seq, bool is_last_level) {
    Candidate& c = m_.candidates[seq];
    const Member member = m_.members[seq];
    const Leader leader = member.tokens ? pick_leader(seq, c, is_last_level) : Leader{};
    c.end = leader.end, c.group = -1;
    if (!leader.end) return false;
    int latest = 0;  // names its latest prefix
    for (int level = 0; level < kMaxLevels; ++level)
      if (member.firsts[level] >= 0) latest = member.firsts[level] * kMaxLevels + level + 1;
    const int key = 1 + leader.seq + latest * kMaxSharingSeqs;
    const uint32_t entries = 2 * shape_.num_seqs;
    uint32_t i = uint64_t(key * 0x9e3779b1u) * entries >> 32;
    for (int other; (other = team_.take(m_.groups[i].key, key)) && other != key;)
      i = i + 1 < entries ? i + 1 : 0;
    c.group = i;
    team_.add(m_.groups[i].count, 1), team_.add(m_.groups[i].lengths, length_of(c));
    return true;
  }

  // One that has under half of the group's mean length would cut the others short. It tries the next level.
  FDA_INLINE void count_in(int seq) {
    Candidate& c = m_.candidates[seq];
    if (c.group < 0) return;
    Group& group = m_.groups[c.group];
    if (2 * length_of(c) * group.count < group.lengths) {
      c.group = -1;
      return;
    }
    const int tokens = m_.members[seq].tokens;
    team_.lower(group.first, seq), team_.lower(group.end, c.end);
    team_.add(group.tokens, tokens), team_.add(group.cost, costs_.cost(tokens));
  }

  FDA_INLINE void settle(int seq, int level) {
    Candidate& c = m_.candidates[seq];
    if (c.group < 0) return;
    const Group group = m_.groups[c.group];
    const Prefix prefix = {{c.shared.end, group.end}, group.tokens};
    const float saved = (float(group.cost) - costs_.cost(group.tokens) +
                         reread_cost(costs_, group.tokens, m_.members[group.first].tokens)) *
                        (prefix.keys.size() / kPrefixAlign);
    const bool pays =
        shape_.sharing == Sharing::kAlways || saved > group.tokens * costs_.part_cost + costs_.prefix_cost;
    if (!pays || group.tokens == m_.members[seq].tokens) {
      c.refused = group.end;
      return;
    }
    m_.members[seq].firsts[level] = group.first, c.shared.end = group.end;
    if (seq == group.first) m_.prefixes[seq * kMaxLevels + level] = prefix;
  }

  Team& team_;
  const PrefixMemory& m_;
  const Costs& costs_;
  const Shape& shape_;
  const Mask& mask_;
  const Sequence* sequences_;
  const Lineage* lineages_;
};

}  // namespace fda
