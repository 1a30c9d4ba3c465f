// What a library's one attention kernel was compiled for: Variant in fd_attention/operators/attention/.
// The two head sizes are multiples of 64; smaller heads are padded with zeros as they are loaded.
#pragma once

#include "cuda/common/codes.cuh"

namespace fda {

using Element = FDA_ELEMENT;
constexpr int kQkDim = FDA_QK_DIM, kVDim = FDA_V_DIM;
constexpr Format kFormat = Format(FDA_FORMAT);
constexpr bool kInvariant = FDA_INVARIANT;
constexpr bool kAdjusts = FDA_ADJUSTS;             // a soft cap, ALiBi, or a mask that is not plain
constexpr bool kSparse = FDA_BLOCKS;               // a block-sparse pattern, which sink tokens use too
constexpr bool kShares = !kInvariant && !kSparse;  // it may be given shared prefixes

constexpr bool kQuantised = kFormat != Format::kPlain, kByChannel = by_channel(kFormat),
               kByToken = by_token(kFormat);
constexpr bool kHasZeros = kFormat == Format::kInt4;
constexpr int kCacheBits = kQuantised ? code_bits(kFormat) : 16;

// The type of both products. Codes widen to fp16 in a third of the instructions that bfloat16 would take, and
// cuda/attention/scales.cuh keeps queries and weights within its range.
using Half = std::conditional_t<kQuantised, __half, Element>;

// A narrow item's Q and O must fit the registers.
constexpr int kNarrowRows = kQkDim + kVDim <= 256 || kInvariant ? 16 : 8;

}  // namespace fda
