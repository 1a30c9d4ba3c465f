// The kernels for Intel's AMX: bfloat16 products with float32 sums, and softmax weights rounded to bfloat16.
#pragma once

#include "cpu/attention/amx/decode.h"
#include "cpu/attention/amx/prefill.h"

namespace fda::cpu::amx {

// Any other call runs on the vector kernels.
inline bool serves(const AttendArgs& args) { return args.shape.dtype == Dtype::kBfloat16 && args.is_plain(); }

}  // namespace fda::cpu::amx
