// Runs the GPU's scheduler on the CPU over seeded random steps, and checks what the kernels rely on:
// each key of each unit is in exactly one item that some worker reaches, and no two pieces share a slot.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "cuda/scheduler.h"
#include "rules/team.h"

using namespace fda;

static int seed;
#define REQUIRE(condition) \
  if (!(condition)) std::printf("seed %d, line %d: %s\n", seed, __LINE__, #condition), std::exit(1)

struct Loop : LoopTeam {
  bool publishes(Kind) const { return true; }
  template <class F>
  void publish(int n, F f) {
    each(n, f);
  }
};

struct Step {
  Shape shape;
  Mask mask;
  Tiling tiling;
  std::vector<Sequence> sequences;
};

Step random_step() {
  std::mt19937 random(seed);
  const auto pick = [&](std::vector<int> values) { return values[random() % values.size()]; };
  const int kv_heads = pick({1, 2, 3, 8}), group = pick({1, 4, 5, 8, 16, 71, 130}),
            workers = pick({1, 7, 78, 132, 264});
  const bool causal = random() % 4, alike = random() % 2;
  Step step = {{Dtype::kBFloat16, 0, kv_heads * group, kv_heads, 128, 128, 6, 1, pick({0, 1, 2, 9, 40, 300})},
               {causal, causal ? pick({0, 0, 0, 1, 100, 4096}) : 0},
               {workers, pick({8, 16}), pick({64, 128}), pick({64, 128}), 128, 1400, 1200, 21}};
  const int longest = pick({10, 1000, 30000, 1 << 20}), prefill_percent = pick({0, 0, 3, 50, 100});
  const int most_new = std::max(2, pick({20, 3000, 60000}) / group / std::max(1, step.shape.num_seqs / 4));
  for (int i = 0; i < step.shape.num_seqs; ++i) {
    const int q_len =
        int(random() % 100) < prefill_percent ? 1 + random() % most_new : pick({0, 1, 1, 1, 1, 2, 4});
    step.sequences.push_back(
        {step.shape.tokens, q_len, q_len ? q_len + int(alike ? longest : random() % longest) : 0});
    step.shape.tokens += q_len;
  }
  step.shape.invariant = seed % 3 == 2;
  return step;
}

// Checks that an item of invariant mode is one segment, and widens it to those that its worker runs next.
void join_segments(Item& item) {
  const Item first = item;
  REQUIRE(item.pieces == 1 ? item.piece == 0 : item.next < 0);
  while (true) {
    REQUIRE(item.keys.size() > 0 && count_segments(item.keys) == 1);
    REQUIRE((item.next < 0 && item.piece + 1 >= item.pieces) || item.keys.end % kSegmentKeys == 0);
    if (item.next < 0) break;
    item.keep_segment(item.keys.end, item.next);
    REQUIRE(item.piece > 0);
  }
  item.keys.begin = first.keys.begin, item.piece = first.piece;
}

// Every item that the workers reach.
std::vector<Item> reached_items(const Step& step) {
  std::vector<char> plan(Schedule(nullptr, step.shape, step.tiling).plan_bytes, -1);
  const Schedule schedule(plan.data(), step.shape, step.tiling);
  Loop team;
  const auto memory = std::make_unique<SchedulerMemory>();
  Scheduler<Loop> scheduler(team, *memory, schedule.lists, step.sequences.data(), step.shape, step.mask,
                            step.tiling, schedule);
  scheduler.run();

  std::vector<Item> items;
  const auto follow = [&](int index) {
    for (; index >= 0; index = items.back().next) {
      REQUIRE(static_cast<void*>(schedule.items + index + 1) <= schedule.lists);
      items.push_back(schedule.items[index]);
      if (step.shape.invariant) join_segments(items.back());
    }
  };
  for (int worker = 0; worker < step.tiling.workers; ++worker) {
    if (schedule.items[worker].rows) follow(worker);
  }
  for (const Queue& queue : {schedule.queues[kWide], schedule.queues[kNarrow]}) {
    REQUIRE(queue.drawn == 0 && queue.tickets >= 0);
    for (int ticket = 0; ticket < queue.tickets; ++ticket) follow(queue.first_item + ticket);
  }
  return items;
}

// Returns the number of pieces of split units.
size_t check(const Step& step) {
  const int group = step.shape.group_size(), tile_rows = step.tiling.tile_rows;
  std::map<std::tuple<int, int, int>, std::map<int, Item>> units;
  std::set<std::pair<int, int>> slots;
  for (const Item& item : reached_items(step)) {
    const int row = (item.first_token - step.sequences.at(item.seq).q_start) * group + item.first_head;
    REQUIRE((units[{item.seq, item.kv_head, row}].emplace(item.piece, item).second));
    if (item.pieces == 1) continue;
    const int slot = step.shape.invariant ? item.first_slot + item.piece : item.slot_of(item.piece);
    const int narrow_slots =
        Schedule::max_narrow_cuts(step.shape, step.tiling) * (step.shape.invariant ? 1 : 2);
    REQUIRE(slots.emplace(item.kind, slot).second);
    REQUIRE(slot >= 0 && slot < (item.kind == kWide ? Schedule::max_wide_pieces(step.tiling) : narrow_slots));
  }
  size_t expected = 0;
  for (int seq = 0; seq < step.shape.num_seqs; ++seq) {
    const Sequence& s = step.sequences[seq];
    for (int head = 0; head < step.shape.kv_heads; ++head) {
      for (int row = 0; row < s.q_len * group; row += tile_rows, ++expected) {
        const int rows = std::min(tile_rows, s.q_len * group - row),
                  position = s.kv_len - s.q_len + row / group;
        const auto& pieces = units[{seq, head, row}];
        int key = step.mask.window ? std::max(0, position + 1 - step.mask.window) : 0, count = 0;
        for (const auto& [piece, item] : pieces) {
          REQUIRE(piece == count++ && item.pieces == int(pieces.size()) &&
                  item.first_slot == pieces.at(0).first_slot);
          REQUIRE(item.rows == rows && item.first_position == position &&
                  (item.kind == kWide || rows <= step.tiling.narrow_rows));
          REQUIRE(item.keys.begin == key && item.keys.end > key &&
                  (piece == 0 || key % step.tiling.tile_keys == 0));
          key = item.keys.end;
        }
        REQUIRE(key == (step.mask.causal ? s.kv_len - s.q_len + (row + rows - 1) / group + 1 : s.kv_len));
      }
    }
  }
  REQUIRE(units.size() == expected);
  return slots.size();
}

int main() {
  int split_steps[2] = {};
  for (seed = 0; seed < 900; ++seed) {
    const Step step = random_step();
    split_steps[step.shape.invariant] += check(step) > 0;
  }
  REQUIRE(split_steps[false] > 120 && split_steps[true] > 20);
}
