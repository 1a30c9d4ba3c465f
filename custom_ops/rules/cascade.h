// Cuts a step whose sequences share prefixes (rules/prefixes.h) into *pieces*, which a back end schedules as
// it would sequences. A piece that is not a whole sequence leaves a *part* for each of its tokens: the rows'
// sums and softmax states, in float32. A token's Join lists the slots of its parts, to be merged in that
// order.
//
//   sequence 0   | head |    prefix     |  prefix  | tail |       Only a window or a chunk makes a head.
//   sequence 1   | head |  (0, 1 and 2) | (0 and 1)| tail   |     A prefix's rows are *gathered* from its
//   members, sequence 2     |head|               | tail       |            and see all of its keys.
//
// Besides the Costs of rules/prefixes.h, a back end gives:
//   row_tiles(tokens)    that a prefix has, if it is to be split here, or else 0
//   decide(Tally)        the most keys in a split, or 0 if sharing does not pay after all
#pragma once

#include "rules/prefixes.h"

namespace fda {

// It goes with a Sequence. A prefix's has its members' tokens, which stand just after its keys.
struct Piece {
  int seq;         // whose pages it reads
  Range keys;      // that it is limited to, on multiples of kPrefixAlign
  int first_slot;  // of [split][token], or -1 for a whole sequence
  int splits;      // of a prefix; otherwise 0

  FDA_INLINE static Piece whole(int seq) { return {seq, {0, INT_MAX}, -1, 0}; }
  FDA_INLINE bool is_prefix() const { return splits; }
  FDA_INLINE Range keys_of_split(int split) const {
    const int tiles = keys.size() / kPrefixAlign;
    return {keys.begin + tiles * split / splits * kPrefixAlign,
            keys.begin + tiles * (split + 1) / splits * kPrefixAlign};
  }
};

constexpr int kMaxPrefixSplits = 128;

struct alignas(16) Join {
  struct Slots {
    int first, count, stride;
  };
  int token, parts;
  Slots slots[kMaxLevels + 1];  // of its prefixes, and then of its tail and head

  FDA_INLINE int slot_of(int part) const {
    int slot = 0;
    for (const Slots& s : slots) slot = part >= 0 ? s.first + part * s.stride : slot, part -= s.count;
    return slot;
  }
};

// A step's sums, as it would be with its prefixes shared. Keys are counted in kPrefixAlign.
struct Tally {
  float cost, saved;  // of all pieces, and what they save, parts included
  float keys;         // that the pieces read
  float split_keys;   // of the prefixes that may be split, for each of their row tiles
  float split_slots;  // the same for each of their tokens
  int longest;        // of those
  int slots, prefixes;

  FDA_INLINE Tally operator+(const Tally& b) const {
    return {cost + b.cost,
            saved + b.saved,
            keys + b.keys,
            split_keys + b.split_keys,
            split_slots + b.split_slots,
            most(longest, b.longest),
            slots + b.slots,
            prefixes + b.prefixes};
  }
};

struct CascadeMemory : PrefixMemory {
  Sequence* sequences;  // for each piece. The first are the step's, and the caller fills those in
  Piece* pieces;        // the tails or whole sequences, and then the heads and prefixes

  FDA_INLINE static int max_pieces(int num_seqs, bool may_begin_late) {
    return (2 + may_begin_late) * num_seqs;
  }

  // Places all but `groups`, which is free again once the pieces are cut.
  template <class Place>
  FDA_INLINE void place_with(Place place, int num_seqs, bool may_begin_late) {
    place(members, num_seqs), place(candidates, num_seqs), place(followed, num_seqs);
    place(prefixes, num_seqs * kMaxLevels);
    place(sequences, max_pieces(num_seqs, may_begin_late)),
        place(pieces, max_pieces(num_seqs, may_begin_late));
  }
};

template <class Team, class Costs>
class Cascade {
 public:
  struct Counts {
    int pieces, slots, joins;

    FDA_INLINE Counts operator+(const Counts& b) const {
      return {pieces + b.pieces, slots + b.slots, joins + b.joins};
    }
  };

  FDA_INLINE Cascade(Team& team, const CascadeMemory& memory, const Costs& costs, const Shape& shape,
                     const Mask& mask)
      : team_(team), m_(memory), costs_(costs), shape_(shape), mask_(mask) {}

  // Fills the pieces. With no joins, they are the step's sequences.
  FDA_INLINE Counts cut(const Lineage* lineages) {
    return cut(lineages, [](int) { return true; });
  }
  template <class IsLive>  // as in rules/prefixes.h
  FDA_INLINE Counts cut(const Lineage* lineages, IsLive is_live) {
    const int count = shape_.num_seqs;
    split_keys_ = 0;
    if (PrefixChooser<Team, Costs>(team_, m_, costs_, shape_, mask_, m_.sequences, lineages).run(is_live)) {
      const Tally tally = team_.scan(count, [&](int seq) { return tally_of(seq); }, [](int, Tally, Tally) {});
      if (tally.prefixes && tally.prefixes <= count) split_keys_ = costs_.decide(tally);
      // A prefix's further splits are fewer than its keys over those of one.
      const float for_slots = tally.split_slots / (costs_.slots - tally.slots + 0.5f) * 1.01f;
      if (split_keys_)
        split_keys_ = most(most(split_keys_, int(least(for_slots, 1e8f)) + 1),
                           ceil_div(tally.longest, kMaxPrefixSplits));
    }
    if (!split_keys_) {
      team_.each(count, [&](int seq) { m_.pieces[seq] = Piece::whole(seq); });
      return {count, 0, 0};
    }
    const auto counts_of = [&](int seq) { return cut_sequence<false>(seq, {}); };
    const auto keep = [&](int seq, Counts before, Counts) { cut_sequence<true>(seq, before); };
    return Counts{count} + team_.scan(count, counts_of, keep);
  }

  // After cut() has made joins, for each sequence: writes those of its tokens, and lists the tokens in
  // gathered[slot] for its prefixes' first splits. `before` has the tokens of the earlier members of each.
  FDA_INLINE void list_tokens(int seq, const int (&before)[kMaxLevels], Join* joins, int* gathered) const {
    const Member member = m_.members[seq];
    if (!member.shares()) return;
    Join join = {m_.sequences[seq].q_start, own_parts(seq)};
    join.slots[kMaxLevels] = {m_.pieces[seq].first_slot, join.parts, member.tokens};
    for (int level = 0; level < kMaxLevels; ++level) {
      if (member.firsts[level] < 0) continue;
      const Prefix prefix = m_.prefixes[member.firsts[level] * kMaxLevels + level];
      const Piece& piece = m_.pieces[prefix.piece];
      join.slots[level] = {piece.first_slot + before[level], piece.splits, prefix.tokens};
      join.parts += piece.splits;
    }
    for (int i = 0; i < member.tokens; ++i, ++join.token) {
      joins[m_.candidates[seq].first_join + i] = join;
      for (int level = 0; level <= kMaxLevels; ++level) {
        if (level < kMaxLevels && join.slots[level].count) gathered[join.slots[level].first] = join.token;
        ++join.slots[level].first;
      }
    }
  }

  // The same for a team whose members each count for themselves.
  FDA_INLINE void list_tokens(int seq, Join* joins, int* gathered) const {
    const Member own = m_.members[seq];
    int before[kMaxLevels] = {};
    for (int earlier = own.shares() ? seq : 0; earlier--;) {
      const Member other = m_.members[earlier];
      for (int level = 0; level < kMaxLevels; ++level)
        before[level] += other.firsts[level] == own.firsts[level] ? other.tokens : 0;
    }
    list_tokens(seq, before, joins, gathered);
  }

 private:
  FDA_INLINE Range keys_seen(int seq) const {
    const Sequence s = m_.sequences[seq];
    return s.q_len ? keys_of_any(mask_, s, 0, s.q_len - 1) : Range{};
  }
  FDA_INLINE int own_parts(int seq) const {
    return 1 + (mask_.may_begin_late() && keys_seen(seq).begin < m_.candidates[seq].shared.begin);
  }

  FDA_INLINE Tally tally_of(int seq) const {
    const Member member = m_.members[seq];
    const int tokens = m_.sequences[seq].q_len, shared = m_.candidates[seq].shared.size() / kPrefixAlign;
    const float own = float(keys_seen(seq).size()) / kPrefixAlign - shared,
                cost = tokens ? costs_.cost(tokens) : 0;
    Tally tally = {cost * own, cost * shared, own};
    if (member.shares()) tally.slots = tokens * own_parts(seq);
    for (int level = 0; level < kMaxLevels; ++level) {
      if (member.firsts[level] != seq) continue;
      const Prefix prefix = m_.prefixes[seq * kMaxLevels + level];
      const int keys = prefix.keys.size() / kPrefixAlign, row_tiles = costs_.row_tiles(prefix.tokens);
      const float all = float(costs_.cost(prefix.tokens)) * keys + costs_.prefix_cost;
      tally.saved += reread_cost(costs_, prefix.tokens, member.tokens) * keys;
      tally = tally + Tally{all,
                            -all,
                            float(keys),
                            float(keys) * row_tiles,
                            row_tiles ? float(keys) * prefix.tokens : 0,
                            row_tiles ? keys : 0,
                            prefix.tokens,
                            1};
    }
    tally.saved -= tally.slots * costs_.part_cost;
    return tally;
  }

  // Adds a sequence's head and the prefixes that it is first in to `at`, and with kKeeps writes its pieces.
  template <bool kKeeps>
  FDA_INLINE Counts cut_sequence(int seq, Counts at) const {
    const Member member = m_.members[seq];
    if (kKeeps) m_.pieces[seq] = Piece::whole(seq);
    if (!member.shares()) return at;
    const auto add = [&](const Sequence& s, Range keys, int splits) {
      const int piece = shape_.num_seqs + at.pieces++;
      if (kKeeps) m_.sequences[piece] = s, m_.pieces[piece] = {seq, keys, at.slots, splits};
      at.slots += s.q_len * most(splits, 1);
      return piece;
    };
    const Range shared = m_.candidates[seq].shared;
    if (kKeeps)
      m_.pieces[seq] = {seq, {shared.end, INT_MAX}, at.slots, 0}, m_.candidates[seq].first_join = at.joins;
    at.slots += member.tokens, at.joins += member.tokens;
    if (own_parts(seq) > 1) add(m_.sequences[seq], {0, shared.begin}, 0);
    for (int level = 0; level < kMaxLevels; ++level) {
      if (member.firsts[level] != seq) continue;
      Prefix& prefix = m_.prefixes[seq * kMaxLevels + level];
      const int splits =
          costs_.row_tiles(prefix.tokens) ? ceil_div(prefix.keys.size() / kPrefixAlign, split_keys_) : 1;
      const int piece = add({0, prefix.tokens, prefix.keys.end + prefix.tokens}, prefix.keys, splits);
      if (kKeeps) prefix.piece = piece;
    }
    return at;
  }

  Team& team_;
  const CascadeMemory& m_;
  const Costs& costs_;
  const Shape& shape_;
  const Mask& mask_;
  int split_keys_;
};

}  // namespace fda
