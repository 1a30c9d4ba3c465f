// Answers the question of rules/lineage.h, which earlier row has a page at an entry, from a hash table.
//
// Only the rows that have asked are in it. That is enough: the first row to branch off a leader asked for its
// own page just there, and so does each later row that takes the same branch.
#pragma once

#include <algorithm>

#include "rules/lineage.h"

namespace fda::cpu {

// Each sequence may add one probe, since its search ends when it finds no earlier row.
class Probes {
 public:
  explicit Probes(int num_seqs) : size_(2 * num_seqs) { std::fill_n(seqs_, size_, -1); }

  int first_with(int seq, int first_shared_key, int entry, int page) {
    const uint32_t hash = (uint32_t(page) + (uint32_t(entry) + first_shared_key) * 0x85ebca6bu) * 0x9e3779b1u;
    uint32_t i = uint64_t(hash) * size_ >> 32;
    for (; seqs_[i] >= 0; i = i + 1 < size_ ? i + 1 : 0) {
      const Probe& other = probes_[seqs_[i]];
      if (other.page == page && other.entry == entry && other.first_shared_key == first_shared_key)
        return seqs_[i];
    }
    probes_[seq] = {first_shared_key, entry, page};
    return seqs_[i] = seq;
  }

 private:
  struct Probe {
    int first_shared_key, entry, page;
  };

  const uint32_t size_;
  int16_t seqs_[2 * kMaxSharingSeqs];
  Probe probes_[kMaxSharingSeqs];
};

// For checked sequences. A refused or empty one has no leaders, and is no leader.
template <class Team>
void trace_lineages(Team& team, const Shape& shape, const Mask& mask, const PageTable& table,
                    const Sequence* sequences, Lineage* lineages) {
  Probes probes(shape.num_seqs);
  for (int seq = 0; seq < shape.num_seqs; ++seq) {
    const Range keys = shareable_keys(mask, sequences[seq]);
    lineages[seq] = trace_lineage(team, shape, table, seq, keys, [&](int entry, int page) {
      return probes.first_with(seq, keys.begin, entry, page);
    });
  }
}

}  // namespace fda::cpu
