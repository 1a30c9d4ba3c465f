// Runs rules/lineage.h, prefixes.h and cascade.h over random steps. Each token must get each key that it sees
// once, from its own pages, and usual nestings must be found.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <vector>

#include "cpu/common/probes.h"
#include "rules/cascade.h"
#include "rules/reach.h"
#include "rules/team.h"

using namespace fda;

int seed;

#define REQUIRE(condition) \
  if (!(condition)) std::printf("seed %d, line %d: %s\n", seed, __LINE__, #condition), std::exit(1)

// A GPU's threads come in any order.
struct BackwardTeam : LoopTeam {
  template <class F>
  void each(int n, F f) {
    while (n--) f(n);
  }
  template <class F>
  bool any(int n, F f) {
    return LoopTeam::any(n, [&](int i) { return f(n - 1 - i); });
  }
};

struct Costs {
  int max_tokens = 16, slots = 1 << 14, split_keys = 1 << 20;
  float part_cost = 2, prefix_cost = 30;

  int cost(int tokens) const { return 8 + tokens; }
  float reread_cost(float) const { return 0; }
  int row_tiles(int tokens) const { return tokens > 200 ? 0 : ceil_div(tokens, 16); }
  int decide(const Tally&) const { return split_keys; }
};

// Keys that all the sequences which name the same stretches so far have on the same pages.
struct Stretch {
  int name, keys;
};

struct Step {
  static constexpr int kWidth = 512, kTreeSize = 4;

  Shape shape = {};
  Mask mask = {true};
  std::vector<Sequence> sequences;
  std::vector<int> pages;
  std::map<std::vector<int>, int> page_ids;

  explicit Step(int page_size) { shape.page = Divisor::of(page_size), shape.sharing = Sharing::kAlways; }

  PageTable table() const { return {pages.data(), kWidth, kWidth}; }
  int page_of(int seq, int key) const { return table().row(seq)[shape.entry_of(key)]; }

  void add(const std::vector<Stretch>& stretches, int own, int tokens) {
    int* row = &*pages.insert(pages.end(), kWidth, -1);
    std::vector<int> path;
    int keys = 0, entry = 0;
    const auto fill = [&](int name, int entries) {
      for (path.push_back(name); entry < entries; ++entry) {
        path.push_back(entry);
        row[entry] = page_ids.emplace(path, page_ids.size()).first->second;
        path.pop_back();
      }
    };
    for (const Stretch& stretch : stretches) fill(stretch.name, (keys += stretch.keys) / shape.page_size());
    keys += own + tokens;
    REQUIRE(keys <= kWidth * shape.page_size());
    fill(-1 - shape.num_seqs++, ceil_div(keys, shape.page_size()));
    sequences.push_back(tokens ? Sequence{shape.tokens, tokens, keys} : Sequence{});
    shape.tokens += tokens;
  }
};

// As the CPU finds them, or from a search of all earlier rows, live or not.
std::vector<Lineage> lineages_of(const Step& step, bool hashes) {
  LoopTeam team;
  std::vector<Lineage> lineages(step.shape.num_seqs);
  if (hashes) {
    cpu::trace_lineages(team, step.shape, step.mask, step.table(), step.sequences.data(), lineages.data());
    return lineages;
  }
  for (int seq = 0; seq < step.shape.num_seqs; ++seq) {
    const Range keys = shareable_keys(step.mask, step.sequences[seq]);
    lineages[seq] = trace_lineage(team, step.shape, step.table(), seq, keys, [&](int entry, int page) {
      return team.first(seq, [&](int row) {
        return step.table().row(row)[entry] == page &&
               first_shared_key(step.mask, most(step.sequences[row].kv_len, 1)) == keys.begin;
      });
    });
  }
  return lineages;
}

// Every array has just its promised size, and starts as garbage.
struct Cut {
  std::vector<std::shared_ptr<void>> arrays;
  CascadeMemory memory;
  int pieces, slots;
  std::vector<Join> joins;
  std::vector<int> gathered;

  template <class Team>
  Cut(Team team, const Step& step, const Costs& costs, bool hashes) {
    const int count = step.shape.num_seqs;
    const auto place = [&](auto*& array, int size) {
      void* bytes = std::memset(std::malloc(size * sizeof *array), 0x5a, size * sizeof *array);
      array = static_cast<decltype(+array)>(arrays.emplace_back(bytes, std::free).get());
    };
    memory.place_with(place, count, step.mask.may_begin_late());
    place(memory.groups, 2 * count);
    std::copy(step.sequences.begin(), step.sequences.end(), memory.sequences);
    Cascade<Team, Costs> cascade(team, memory, costs, step.shape, step.mask);
    const auto counts = cascade.cut(lineages_of(step, hashes).data());
    pieces = counts.pieces, slots = counts.slots;
    REQUIRE(pieces <= CascadeMemory::max_pieces(count, step.mask.may_begin_late()) && slots <= costs.slots);
    joins.resize(counts.joins, {-1}), gathered.resize(slots, -1);
    for (int seq = 0; counts.joins && seq < count; ++seq)
      cascade.list_tokens(seq, joins.data(), gathered.data());
  }
};

// What the pieces leave in a slot.
struct Part {
  int token = -1, seq;
  Range keys;
  bool is_masked;
};

std::vector<Part> parts_of(const Step& step, const Cut& cut) {
  std::vector<Part> parts(cut.slots);
  for (int index = 0; index < cut.pieces; ++index) {
    const Piece& piece = cut.memory.pieces[index];
    const Sequence& s = cut.memory.sequences[index];
    REQUIRE(index >= step.shape.num_seqs ? piece.first_slot >= 0 : piece.seq == index && !piece.is_prefix());
    REQUIRE(piece.splits <= kMaxPrefixSplits);
    for (int split = 0; piece.first_slot >= 0 && split < most(piece.splits, 1); ++split) {
      const Range keys = piece.is_prefix() ? piece.keys_of_split(split) : piece.keys;
      REQUIRE(keys.size() > 0 && keys.begin % kPrefixAlign == 0);
      for (int i = 0; i < s.q_len; ++i) {
        const int slot = piece.first_slot + split * s.q_len + i;
        REQUIRE(slot < cut.slots && parts[slot].token < 0);
        const int token = piece.is_prefix() ? cut.gathered[piece.first_slot + i] : s.q_start + i;
        parts[slot] = {token, piece.seq, keys, !piece.is_prefix()};
      }
    }
  }
  return parts;
}

void check_cover(const Step& step, const Cut& cut) {
  std::vector<Part> parts = parts_of(step, cut);
  std::map<int, Join> joins;
  for (const Join& join : cut.joins) REQUIRE(joins.emplace(join.token, join).second);
  for (int seq = 0; seq < step.shape.num_seqs; ++seq) {
    const Sequence& s = step.sequences[seq];
    for (int token = s.q_start; token < s.q_start + s.q_len; ++token) {
      const auto found = joins.extract(token);
      REQUIRE(found.empty() == (cut.memory.pieces[seq].first_slot < 0));
      if (!found) continue;
      const RowMask row(step.mask, seq, s, token - s.q_start, -1);
      std::vector<int> times(s.kv_len);
      for (int i = 0; i < found.mapped().parts; ++i) {
        const int slot = found.mapped().slot_of(i);
        REQUIRE(0 <= slot && slot < cut.slots);
        const Part part = std::exchange(parts[slot], {});
        REQUIRE(part.token == token &&
                (part.is_masked ? part.seq == seq : part.keys.end <= s.first_position()));
        for (int key = part.keys.begin; key < least(part.keys.end, s.kv_len); ++key) {
          times[key] += !part.is_masked || row.sees(key);
          REQUIRE(key % 16 || step.page_of(part.seq, key) == step.page_of(seq, key));
        }
      }
      for (int key = 0; key < s.kv_len; ++key) REQUIRE(times[key] == row.sees(key));
    }
  }
  REQUIRE(joins.empty());
  for (const Part& part : parts) REQUIRE(part.token < 0);
}

// Returns whether it shared anything.
bool check_a_random_step() {
  std::mt19937 random(seed);
  const auto pick = [&](std::vector<int> from) { return from[random() % from.size()]; };
  Step step(pick({16, 16, 48, 64, 256, 544}));
  std::vector<int> lengths(pick({1, 2, 3, 4, 6}));
  for (int& keys : lengths) keys = pick({30, 128, 200, 256, 700});
  const int branches = pick({1, 2, 3}), most_own = pick({1, 40, 600});
  for (int count = pick({2, 5, 9, 30}); count--;) {
    std::vector<Stretch> stretches;
    for (int keys : lengths)
      if (random() % 8) stretches.push_back({int(random() % branches) * 1000 + keys, keys});
    step.add(stretches, random() % most_own, pick({0, 1, 1, 1, 1, 4, 20}));
    if (random() % 10 == 0) step.pages[step.pages.size() - Step::kWidth + random() % 20] = 1 << 20;
  }

  Mask& mask = step.mask;
  mask = {random() % 5 > 0, pick({0, 0, 0, 300, 600, 1100}), Divisor::of(pick({0, 0, 0, 0, 500, 1024}))};
  const int tree_entries = step.shape.num_seqs * Step::kTreeSize * Step::kTreeSize;
  const auto tree = std::make_unique<bool[]>(tree_entries);
  for (int i = 0; i < tree_entries; ++i) tree[i] = random() % 2;
  if (random() % 4 == 0) mask.tree = tree.get(), mask.tree_size = Step::kTreeSize;
  if (mask.window && random() % 6 == 0) mask.sink_keys = pick({4, 200});
  std::vector<int> ranges;
  for (const Sequence& s : step.sequences) {
    for (int i = 0; i < s.q_len; ++i)
      ranges.insert(ranges.end(), {pick({0, 0, 0, 0, 0, 130}), s.kv_len - pick({0, 0, 0, 1, 128, 300})});
  }
  if (random() % 5 == 0) mask.ranges = ranges.data();
  std::vector<Reach> reach(step.shape.tokens + 1);
  if (mask.needs_reach()) mask.reach = reach.data();
  LoopTeam team;
  for (int seq = 0; seq < step.shape.num_seqs; ++seq) {
    const Sequence& s = step.sequences[seq];
    if (s.q_len && mask.reach) find_reach(team, mask, seq, s);
    if (s.q_len && !mask.may_see_any_key() && seed % 2)
      std::fill_n(&step.pages[seq * Step::kWidth],
                  step.shape.entry_of(first_key_of(mask, s.first_position())), -1);
  }

  step.shape.sharing = random() % 4 ? Sharing::kAlways : Sharing::kAuto;
  const Costs costs = {pick({1, 4, 64}), pick({0, 7, 40, 200, 200, 5000, 5000, 5000}),
                       pick({0, 1, 1, 1, 3, 3, 1000, 1000})};
  const bool hashes = random() % 2;
  const Cut cut(team, step, costs, hashes), backward(BackwardTeam(), step, costs, hashes);
  check_cover(step, cut);
  REQUIRE(cut.pieces == backward.pieces && cut.gathered == backward.gathered);
  REQUIRE(!std::memcmp(cut.memory.pieces, backward.memory.pieces, cut.pieces * sizeof(Piece)));
  return !cut.joins.empty();
}

using Found = std::multiset<std::vector<int>>;  // each prefix's first key, end and tokens

// For decodes with these stretches, in any order.
void expect(std::vector<std::vector<Stretch>> members, const Found& wanted, int window = 0,
            Sharing sharing = Sharing::kAlways) {
  std::shuffle(members.begin(), members.end(), std::mt19937(seed));
  Step step(seed % 2 ? 16 : 64);
  step.mask.window = window, step.shape.sharing = sharing;
  for (const auto& stretches : members) step.add(stretches, 20, 1);
  for (const bool hashes : {false, true}) {
    const Cut cut(LoopTeam(), step, Costs(), hashes);
    check_cover(step, cut);
    Found found;
    for (int index = 0; index < cut.pieces; ++index) {
      const Piece& piece = cut.memory.pieces[index];
      if (piece.is_prefix())
        found.insert({piece.keys.begin, piece.keys.end, cut.memory.sequences[index].q_len});
    }
    REQUIRE(found == wanted);
  }
}

void check_usual_nestings() {
  const auto each_of = [](int count, auto stretches_of) {
    std::vector<std::vector<Stretch>> members;
    for (int i = 0; i < count; ++i) members.push_back(stretches_of(i));
    return members;
  };
  using S = std::vector<Stretch>;
  expect(each_of(9, [](int i) { return S{{i, 700}}; }), {});
  expect(each_of(9, [](int) { return S{{0, 100}}; }), {});
  expect(each_of(9, [](int) { return S{{0, 700}}; }), {{0, 640, 9}});
  expect(each_of(9, [](int) { return S{{0, 2048}}; }), {{1152, 2048, 9}}, 1000);
  expect(each_of(11, [](int i) { return S{{i / 5, 512}}; }), {{0, 512, 5}, {0, 512, 5}});
  expect(each_of(2, [](int) { return S{{0, 256}}; }), {}, 0, Sharing::kAuto);
  expect(each_of(2, [](int) { return S{{0, 2048}}; }), {{0, 2048, 2}}, 0, Sharing::kAuto);
  // A system prompt, questions and their samples.
  expect(each_of(12, [](int i) { return S{{0, 1024}, {i / 4, 512}}; }),
         {{0, 1024, 12}, {1024, 1536, 4}, {1024, 1536, 4}, {1024, 1536, 4}});
  // The same with documents in between.
  expect(each_of(12, [](int i) { return S{{0, 1024}, {i / 6, 512}, {i / 3, 256}}; }), {{0, 1024, 12},
                                                                                       {1024, 1536, 6},
                                                                                       {1024, 1536, 6},
                                                                                       {1536, 1792, 3},
                                                                                       {1536, 1792, 3},
                                                                                       {1536, 1792, 3},
                                                                                       {1536, 1792, 3}});
}

int main() {
  constexpr int kSteps = 3000;
  int shared = 0;
  for (seed = 0; seed < kSteps; ++seed) shared += check_a_random_step();
  REQUIRE(shared > kSteps / 5);
  for (seed = 0; seed < 20; ++seed) check_usual_nestings();
}
