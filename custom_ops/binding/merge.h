// The call behind fd_attention/operators/merge.py.
#pragma once

#include "binding/plan.h"
#include "rules/merge.h"

namespace fda {

// It takes out, lse, the entry point and the CPU's threads, and then each part's out and lse.
inline void merge(ffi::PackedArgs arguments, ffi::Any*) {
  Reader r(arguments);
  const Argument out = r, lse = r;
  const auto function = r.next<int64_t>();
  MergeArgs args = {launch_on(out.device(), r.next<int>()), int(out.size(0)), int(out.size(1)),
                    int(out.size(2))};
  args.out = out.floats(), args.lse = lse.data<float>();
  for (MergedPart& part : args.parts) {
    const Argument own = r, sums = r;
    if (!own) break;
    part = {own.rows(args.dim), own.floats().dtype, sums.data<float>(), sums.stride(0), sums.stride(1)};
    ++args.count;
  }
  call<MergeFunction>(function, &args);
}

}  // namespace fda

FDA_BIND(merge);
