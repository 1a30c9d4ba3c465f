// An MLA attention library's entry points. The including file defines the two functions that they call.
#pragma once

#include "cuda/common/team.cuh"
#include "cuda/mla/merge.cuh"

namespace fda::mla {

int workers_per_sm(const MlaArgs& args);
void launch_attention(const Params& p);

using Team = CtaTeam<512>;

__global__ void __launch_bounds__(512, 1) schedule_kernel(const __grid_constant__ Params p) {
  __shared__ Team::Memory team_memory;
  __shared__ Scheduler<Team>::Memory memory;
  Team team(team_memory);
  wait_for_earlier();
  allow_later();
  Scheduler<Team>(team, memory, p, p.schedule).run();
}

FDA_EXPORT const char* fda_mla_scratch_bytes(const MlaArgs* args, int64_t* bytes) {
  return guarded([&] { *bytes = Schedule(*args, sms_for(args->launch) * workers_per_sm(*args)).bytes; });
}

FDA_EXPORT const char* fda_mla_attend(const MlaArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    if (most<uint64_t>(args->latent_cache.page_bytes, args->latent_cache.token_bytes) > UINT32_MAX)
      throw std::runtime_error("on a GPU, a latent cache's strides must be below 4 GiB");
    const int sms = sms_for(args->launch);
    const Params p = {*args, Schedule(*args, sms * workers_per_sm(*args))};
    if (!p.prepared) launch("scheduling MLA", schedule_kernel, 1, 512, 0, p.launch.stream, p);
    launch_attention(p);
    launch("merging MLA", merge_kernel, sms, kMergeWarps * 32, 0, p.launch.stream, p);
  });
}

}  // namespace fda::mla
