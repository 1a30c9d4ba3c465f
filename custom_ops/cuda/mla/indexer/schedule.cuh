// The indexer's scratch, and the kernel that lays a step out in it once for all its layers.
// Group:  a few consecutive tokens of a sequence, each with more than top_k keys, which are scored together.
// Round:  consecutive groups whose scores fit one of kBuffers buffers, or a whole step that fits them all.
// Cost:   counts tiles of keys, and kStartCost more for each group. CTAs take equal shares of a round's.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/ptx.cuh"
#include "cuda/common/team.cuh"
#include "rules/mla.h"

namespace fda::indexer {

constexpr int kTileKeys = 64, kStartCost = 4;
constexpr int kLag = 2, kBuffers = 2 * kLag;  // round r's keys are chosen while round r + kLag is scored
constexpr int64_t kBufferScores = 12 << 20;

struct Group {
  int token, count, seq;
  int length;           // of the sequence, up to the first token
  int last_key;         // of the last token
  int position;         // of the first token, for RoPE, which spares a decode one trip to memory
  bool alone;           // no other group reads its keys
  int64_t cost, space;  // of all earlier groups

  FDA_DEVICE int tiles() const { return last_key / kTileKeys + 1; }
};

struct Round {
  int group, token;  // its first
  int64_t cost;      // of all earlier rounds
  unsigned finished_shares;
};

// A token's scores are the high words of rank_of(), and then 0 to the end of its group's last tile.
struct Row {
  int64_t first_score;
  int keys;
  bool chosen_early;  // by the scoring kernel
};

struct Totals {
  int rounds;
  unsigned shares_drawn;
};

struct Schedule {
  Totals* totals;
  Round* rounds;  // and one more, where they end
  Group* groups;
  Row* rows;
  uint32_t* scores;
  int group_tokens;
  int64_t capacity, buffer, round_space;  // in scores. A round's last group starts within round_space
  int64_t bytes = 0;

  Schedule(const MlaArgs& args, int most_group_tokens) {
    const int64_t span = least<int64_t>(int64_t(args.table.width) * args.shape.page_size(), kMaxKvLen);
    const int64_t tokens = args.shape.tokens, longest = align_up(most<int64_t>(span, 1), kTileKeys);
    group_tokens = least<int64_t>(most<int64_t>(kBufferScores / 2 / longest, 1), most_group_tokens);
    buffer = most(kBufferScores, 2 * longest), round_space = buffer - group_tokens * longest;
    capacity = span > args.chosen.count ? least(tokens * longest, kBuffers * buffer) : 0;
    const Placer place = {args.scratch, bytes};
    place(totals, 1), place(rounds, tokens * longest / round_space + 2), place(groups, tokens);
    place(rows, tokens), place(scores, capacity);
  }
};

struct Sums {
  int64_t cost, space;
  int groups;

  FDA_DEVICE Sums operator+(const Sums& other) const {
    return {cost + other.cost, space + other.space, groups + other.groups};
  }
};

constexpr int kScheduleThreads = CtaTeam::kMostThreads;

static __global__ void __launch_bounds__(kScheduleThreads)
    schedule_kernel(const __grid_constant__ MlaArgs args, const __grid_constant__ Schedule s) {
  __shared__ CtaTeam::Memory memory;
  CtaTeam team(memory);
  wait_for_earlier();
  allow_later();
  const int top_k = args.chosen.count, tokens = args.shape.tokens;

  Group group;  // that this thread's token leads, if it has a count
  const auto measure = [&](int token) {
    group = {token, 0, plan_slots(args.plan, args.shape)[token].seq};
    group.position = plan_slots(args.plan, args.shape)[token].position;
    if (group.seq >= 0) {
      const Sequence sequence = plan_sequences(args.plan)[group.seq];
      const int64_t most_unscored = (top_k + 1ll) * args.ratio.value - 1;  // as a length
      const int index = token - sequence.q_start,
                unscored = most<int64_t>(most_unscored - sequence.first_position(), 0);
      group.length = sequence.first_position() + index + 1, group.alone = sequence.q_len <= s.group_tokens;
      if (index >= unscored && (index - unscored) % s.group_tokens == 0)
        group.count = least(s.group_tokens, sequence.q_len - index);
      group.last_key = args.entries_of(group.length + most(group.count - 1, 0)) - 1;
    }
    if (const int keys = args.entries_of(group.length); keys <= top_k) s.rows[token] = {0, keys, false};
    if (!group.count) return Sums{};
    return Sums{kStartCost + group.tiles(), int64_t(group.count) * group.tiles() * kTileKeys, 1};
  };
  const Sums all = team.scan(tokens, measure, [&](int, const Sums& before, const Sums& own) {
    group.cost = before.cost, group.space = before.space;
    if (own.groups) s.groups[before.groups] = group;
  });

  const bool fits = all.space <= s.capacity;
  const auto round_of = [&](int i) { return fits ? 0 : int(s.groups[i].space / s.round_space); };
  const int rounds = all.groups ? round_of(all.groups - 1) + 1 : 0;
  if (threadIdx.x == 0) *s.totals = {rounds, 0}, s.rounds[rounds] = {all.groups, tokens, all.cost, 0};
  team.each(all.groups, [&](int i) {
    const Group g = s.groups[i];
    const int round = round_of(i);
    if (i == 0 || round_of(i - 1) != round) s.rounds[round] = {i, g.token, g.cost, 0};
    const int64_t first = round % kBuffers * s.buffer + g.space - round * s.round_space;
    for (int j = 0; j < g.count; ++j)
      s.rows[g.token + j] = {first + int64_t(j) * g.tiles() * kTileKeys, args.entries_of(g.length + j),
                             round + kLag < rounds};
  });
}

}  // namespace fda::indexer
