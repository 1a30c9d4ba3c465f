// The AMX instructions. They are written in assembly because GCC's intrinsics do not tell the compiler which
// memory they read. Registers are named by template arguments, and strides are in bytes.
#pragma once

#include "cpu/common/simd.h"

namespace fda::cpu::amx {

constexpr int kTileRows = 16;  // at most; a row is one Vec
constexpr int kSpan = 32;      // the bfloat16 in a row, and so the depth of a product

// While one lives, this thread's registers 0 to 5 have `height` rows, and 6 and 7 have kTileRows. Other
// libraries set shapes of their own, so none is assumed to last.
struct TileShapes {
  explicit TileShapes(int height) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int i = 0; i < 8; ++i) {
      shapes.row_bytes[i] = sizeof(Vec);
      shapes.rows[i] = i < 6 ? height : kTileRows;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~TileShapes() { asm volatile("tilerelease"); }
};

template <int kTile>
FDA_HOT void clear_tile() {
  asm volatile("tilezero %%tmm%c0" ::"n"(kTile));
}

template <int kTile>
FDA_HOT void load_tile(const void* from, int64_t stride = sizeof(Vec)) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(kTile) : "memory");
}

// For data that should not push other data out of the L1 cache.
template <int kTile>
FDA_HOT void stream_tile(const void* from, int64_t stride = sizeof(Vec)) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(kTile) : "memory");
}

template <int kTile>
FDA_HOT void store_tile(void* to, int64_t stride = sizeof(Vec)) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "n"(kTile) : "memory");
}

// sums[m][n] += left[m][2 * i] * right[i][2 * n] + left[m][2 * i + 1] * right[i][2 * n + 1], over i < 16.
template <int kSums, int kLeft, int kRight>
FDA_HOT void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kSums), "n"(kLeft), "n"(kRight));
}

FDA_HOT void prefetch_to_l2(const void* line) { __builtin_prefetch(line, 0, 2); }

}  // namespace fda::cpu::amx
