// Turns FastDeploy's sparse indices into positions: a prompt's name rows of the step, and a decode's name
// slots. In invariant mode a token's positions are then sorted, with -1 last.
#include <algorithm>
#include <vector>

#include "cpu/mla/rows.h"

namespace fda::cpu {
namespace {

void find_positions(const MlaArgs& args) {
  const int page_size = args.shape.page_size();
  for (int token = 0; token < args.shape.tokens; ++token)
    std::fill_n(args.chosen.row(token), args.chosen.count, -1);
  std::vector<int> entry_of_page(args.shape.num_pages);  // an earlier sequence's is caught by looking it up
  for (int seq = 0; seq < args.shape.num_seqs; ++seq) {
    const Sequence s = plan_sequences(args.plan)[seq];
    const int *pages = args.table.row(seq), entries = ceil_div(s.kv_len, page_size);
    for (int entry = 0; entry < entries; ++entry) entry_of_page[pages[entry]] = entry;
    const auto position_at = [&](int index) {
      if (args.prompt[seq] > 0)
        return Range{s.q_start, s.q_start + s.q_len}.contains(index) ? s.first_position() + index - s.q_start
                                                                     : -1;
      const int page = args.shape.entry_of(index);
      if (index < 0 || page >= args.shape.num_pages) return -1;
      const int entry = entry_of_page[page], position = entry * page_size + args.shape.offset_of(index);
      return entry < entries && pages[entry] == page && position < s.kv_len ? position : -1;
    };
    for (int token = s.q_start; token < s.q_start + s.q_len; ++token) {
      for (int i = 0; i < args.indices.count; ++i) {
        const int index = args.indices.row(token)[i];
        if (index != -1 && (args.chosen.row(token)[i] = position_at(index)) < 0)
          return report(args.fault, Fault::kIndex, seq);
      }
      unsigned* row = reinterpret_cast<unsigned*>(args.chosen.row(token));
      if (args.shape.invariant) std::sort(row, row + args.chosen.count);
    }
  }
}

}  // namespace

FDA_EXPORT const char* fda_mla_positions(const MlaArgs* args) {
  return with_scratch([&] { find_positions(*args); });
}

}  // namespace fda::cpu
