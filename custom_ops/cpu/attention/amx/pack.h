// Rearranges rows of bfloat16 into tiles.
#pragma once

#include "cpu/attention/amx/instructions.h"
#include "cpu/attention/tile.h"

namespace fda::cpu::amx {

using Square = Bits[kTileRows];  // a whole tile register, in memory

inline constexpr BFloat16 kZeroRow[kMaxDim] = {};  // stands in for a key that must not be read

inline const BFloat16* query_of(const Tile& tile, int row) {
  return tile.args->q.at<BFloat16>(tile.token(row), tile.head(row));
}

// Channels `c` to `c + kSpan` of a row of `dim`, with zeros past its end.
FDA_HOT Bits load_span(const BFloat16* row, int c, int dim) {
  return Bits(_mm512_maskz_loadu_epi16(dim - c >= kSpan ? ~0u : (1u << (dim - c)) - 1, row + c));
}

// Of 32-bit elements, as four perfect shuffles. row(i) gives the source's rows, and `to` may be the source.
template <class Row>
FDA_HOT void transpose(Row row, Square& to) {
  const Ints zip = (kLaneIds >> 1) + (kLaneIds & 1) * kLanes;
  Square rounds[5];
  FDA_UNROLL for (int i = 0; i < kTileRows; ++i) rounds[0][i] = row(i);
  FDA_UNROLL for (int r = 0; r < 4; ++r) {
    FDA_UNROLL for (int i = 0; i < kTileRows; ++i) {
      rounds[r + 1][i] = __builtin_shuffle(rounds[r][i / 2], rounds[r][i / 2 + 8], zip + i % 2 * 8);
    }
  }
  FDA_UNROLL for (int i = 0; i < kTileRows; ++i) to[i] = rounds[4][i];
}

// A right-hand side whose columns are 16 rows, and whose depth is their channels from `c` on.
FDA_HOT void pack_columns(const BFloat16* const* rows, int c, int dim, Square& to) {
  transpose([&](int i) { return load_span(rows[i], c, dim); }, to);
}

// Row `pair` of right-hand sides whose columns are channels, two for each span of them. The cheap way to
// interleave two keys deals their channels to the two four at a time,
// which unpack_channels() undoes once, in the result.
FDA_HOT void pack_pair(const BFloat16* const* rows, int pair, int dim, Square (*to)[2]) {
  const BFloat16 *even = rows[2 * pair], *odd = rows[2 * pair + 1];
  for (int c = 0; c < dim; c += kSpan, ++to) {
    const auto a = __m512i(load_span(even, c, dim)), b = __m512i(load_span(odd, c, dim));
    (*to)[0][pair] = Bits(_mm512_unpacklo_epi16(a, b));
    (*to)[1][pair] = Bits(_mm512_unpackhi_epi16(a, b));
  }
}

FDA_HOT void unpack_channels(float* row, int dim) {
  const Ints order = (kLaneIds & 3) + (kLaneIds & 4) * 4 + (kLaneIds & 8) / 2;
  for (int c = 0; c < dim; c += kSpan) {
    const Vec low = load(row + c), high = load(row + c + kLanes);
    store(row + c, __builtin_shuffle(low, high, order));
    store(row + c + kLanes, __builtin_shuffle(low, high, order + 8));
  }
}

}  // namespace fda::cpu::amx
