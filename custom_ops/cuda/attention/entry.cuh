// An attention library's entry points. The file that includes this defines the two functions that they call.
#pragma once

#include "cuda/attention/attend.cuh"

namespace fda {
namespace {

Tiling tiling_for(const Launch& launch);
void launch_attention(const Params& params, const Tiling& tiling);

}  // namespace

FDA_EXPORT const char* fda_tiling(const Launch* launch, Tiling* tiling) {
  return guarded([&] { *tiling = tiling_for(*launch); });
}

FDA_EXPORT const char* fda_attend(const AttendArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const Tiling tiling = tiling_for(args->launch);
    launch_attention(Params(*args, tiling), tiling);
  });
}

}  // namespace fda
