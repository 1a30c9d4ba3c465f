// MLA attention for sm_80 and later: the narrow kernel takes every step.
#include "cuda/mla/entry.cuh"
#include "cuda/mla/narrow.cuh"

namespace fda::mla {

int workers_per_sm(const MlaArgs& args) { return narrow::workers_per_sm(args.launch); }
int pass_rows(const MlaArgs&) { return kWarpRows; }
void launch_attention(const Params& p) { narrow::launch_attention(p); }

}  // namespace fda::mla
