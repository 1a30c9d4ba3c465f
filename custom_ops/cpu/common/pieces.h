// A step as the pieces of rules/cascade.h, with room for the parts that they leave.
// A step that shares nothing takes no memory here, and its pieces are its sequences.
#pragma once

#include <memory>
#include <vector>

#include "cpu/common/fold.h"
#include "cpu/common/threads.h"
#include "rules/cascade.h"
#include "rules/team.h"

namespace fda::cpu {

constexpr int kMaxPartBytes = 16 << 20;
constexpr int kMaxMemberRows = 64;  // more keep the FMA units busy by themselves

// What the Costs of attention and of MLA have in common. Their schedules split a prefix as they would any
// tile, and merge the splits before they leave a part.
struct CommonCosts {
  int max_tokens, slots;
  float part_cost, prefix_cost;
  float step_cost;  // of cutting the pieces, and of a second round of tasks for the joins
  bool always;

  // `rows` is how many of a token's read one key.
  CommonCosts(const Shape& shape, int rows)
      : max_tokens(std::max(kMaxMemberRows / rows, 1)),
        slots(kMaxPartBytes / slot_bytes(shape.q_heads, shape.v_dim)),
        always(shape.sharing == Sharing::kAlways) {}

  static int slot_bytes(int heads, int dim) {  // a token with a Join has two slots or more
    return heads * (sizeof(RowState) + dim * sizeof(float)) + sizeof(int) + sizeof(Join) / 2;
  }

  float reread_cost(float) const { return 0; }
  int row_tiles(int) const { return 0; }
  // Fewer and taller tasks leave threads less level, so a slight gain is none.
  int decide(const Tally& tally) const { return always || tally.saved > step_cost + tally.cost / 16; }
};

class Pieces {
 public:
  Pieces(const Shape& shape, const void* plan)
      : shape_(shape), plan_(plan), sequences_(plan_sequences(plan)), size_(shape.num_seqs) {}

  bool may_share() const {
    const Lineage* lineages = plan_lineages(plan_, shape_);
    return shape_.sharing != Sharing::kNever &&
           std::any_of(lineages, lineages + shape_.num_seqs, [](auto& own) { return own.leaders[0].end; });
  }

  // Only if may_share().
  template <class Costs>
  void share(const Mask& mask, const Costs& costs) {
    if (!costs.always && most_saved(costs) <= costs.step_cost) return;
    CascadeMemory memory;
    lists_.reset(new Chunk[place(memory, nullptr, shape_.num_seqs) / sizeof(Chunk)]);
    place(memory, lists_.get(), shape_.num_seqs);
    std::copy_n(sequences_, shape_.num_seqs, memory.sequences);
    LoopTeam team;
    Cascade<LoopTeam, Costs> cascade(team, memory, costs, shape_, mask);
    const auto counts = cascade.cut(plan_lineages(plan_, shape_));
    if (!counts.joins) return;
    sequences_ = memory.sequences, pieces_ = memory.pieces, size_ = counts.pieces;
    joins_.resize(counts.joins);
    gathered_.resize(counts.slots);
    states_.resize(counts.slots * shape_.q_heads, {-INFINITY, 0});
    sums_.reset(new float[states_.size() * shape_.v_dim]);
    std::vector<int> listed(shape_.num_seqs * kMaxLevels);  // each prefix's tokens so far
    for (int seq = 0; seq < shape_.num_seqs; ++seq) {
      const Member& member = memory.members[seq];
      int before[kMaxLevels] = {};
      for (int level = 0; level < kMaxLevels; ++level) {
        if (member.firsts[level] < 0) continue;
        int& tokens = listed[member.firsts[level] * kMaxLevels + level];
        before[level] = std::exchange(tokens, tokens + member.tokens);
      }
      cascade.list_tokens(seq, before, joins_.data(), gathered_.data());
    }
  }

  // The most that share() takes for a step of up to these sizes.
  static int64_t most_bytes(const Shape& shape) {
    if (shape.invariant || shape.num_seqs < 2) return 0;
    const int count = std::min(shape.num_seqs, kMaxSharingSeqs);
    const int64_t slots = int64_t(shape.tokens) * (kMaxLevels + 2);
    CascadeMemory memory;
    return place(memory, nullptr, count) + count * kMaxLevels * sizeof(int) +
           std::min<int64_t>(kMaxPartBytes, slots * CommonCosts::slot_bytes(shape.q_heads, shape.v_dim));
  }

  bool shares() const { return pieces_; }
  int size() const { return size_; }
  const Sequence& sequence(int index) const { return sequences_[index]; }
  // Null for a whole sequence, whose number is `index`.
  const Piece* piece(int index) const {
    return pieces_ && pieces_[index].first_slot >= 0 ? pieces_ + index : nullptr;
  }
  // A prefix's tokens, or null for any other piece.
  const int* gathered(const Piece* piece) const {
    return piece && piece->is_prefix() ? &gathered_[piece->first_slot] : nullptr;
  }

  // Keeps a row's result for the piece's token `index`. One that is never kept counts as having seen no key.
  void keep(const Piece& piece, int index, int head, RowState state, const float* sums) {
    const int part = (piece.first_slot + index) * shape_.q_heads + head;
    states_[part] = state;
    std::copy_n(sums, shape_.v_dim, &sums_[part * shape_.v_dim]);
  }

  // Once all pieces have run, calls store(token, head, total) for each row that has parts.
  template <int kDim, class Store>
  void join(int threads, Store store) const {
    const int heads = shape_.q_heads, dim = shape_.v_dim;
    run_tasks(joins_.size(), threads_for(states_.size() * dim, threads), [&](int index, int) {
      const Join& join = joins_[index];
      for (int head = 0; head < heads; ++head) {
        PartialRow<kDim> total;
        total.state = {-INFINITY, 0};
        std::fill_n(total.out, dim, 0.f);
        for (int i = 0; i < join.parts; ++i) {
          const int part = join.slot_of(i) * heads + head;
          if (states_[part].sum != 0) fold(total, states_[part], &sums_[part * dim], dim);
        }
        store(join.token, head, total);
      }
    });
  }

 private:
  struct alignas(16) Chunk {
    char bytes[16];
  };

  // As if sequences had their leaders' keys for nothing. It spares short prefixes the choosing.
  template <class Costs>
  float most_saved(const Costs& costs) const {
    float saved = 0;
    for (int seq = 0; seq < shape_.num_seqs; ++seq) {
      const int tokens = sequences_[seq].q_len;
      int end = 0;
      for (const Leader& leader : plan_lineages(plan_, shape_)[seq].leaders) end = std::max(end, leader.end);
      if (end && tokens <= costs.max_tokens)
        saved +=
            std::max(float(costs.cost(tokens)) * (end / kPrefixAlign) - 2 * tokens * costs.part_cost, 0.f);
    }
    return saved;
  }

  static int64_t place(CascadeMemory& memory, void* base, int num_seqs) {
    int64_t bytes = 0;
    const Placer placer = {base, bytes};
    memory.place_with(placer, num_seqs, true);
    placer(memory.groups, 2 * num_seqs);
    return bytes;
  }

  const Shape& shape_;
  const void* plan_;
  const Sequence* sequences_;
  const Piece* pieces_ = nullptr;
  int size_;
  std::unique_ptr<Chunk[]> lists_;
  std::vector<Join> joins_;
  std::vector<int> gathered_;
  std::vector<RowState> states_;   // [slot][head]
  std::unique_ptr<float[]> sums_;  // [slot][head][channel]
};

}  // namespace fda::cpu
