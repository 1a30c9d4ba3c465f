// An indexer library's entry points. The file that includes this has defined its family's Cores.
#pragma once

#include "cuda/mla/indexer/select.cuh"

namespace fda::indexer {

FDA_EXPORT const char* fda_mla_scratch_bytes(const MlaArgs* args, int64_t* bytes) {
  return guarded([&] { *bytes = schedule_for<Cores>(*args).bytes; });
}

FDA_EXPORT const char* fda_mla_select(const MlaArgs* args) {
  return guarded([&] { select<Cores>(*args); });
}

}  // namespace fda::indexer
