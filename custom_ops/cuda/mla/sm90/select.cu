// The lightning indexer for sm_90a: fp8 wgmma, with the keys in registers and the queries in shared memory.
// Budget: three CTAs to an SM. Queries 32 + keys 16.5 KB; weights 64 + keys 16 + products 64 registers.
#include "cuda/common/hopper.cuh"
#include "cuda/mla/indexer/select.cuh"

namespace fda::indexer {
namespace {

// d[64 x kN] = a[64 x 32] * b + (accumulate ? d : 0). Its sums keep about 14 bits.
// clang-format off
template <int kN>
FDA_DEVICE void wgmma_fp8(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
  static_assert(kN == 64 || kN == 128);
#define FDA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate))
  if constexpr (kN == 64) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
                 "{" FDA_FIRST_32 "}, {%32, %33, %34, %35}, %36, p, 1, 1;}" : FDA_D32(0) : FDA_INPUTS);
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
                 "{" FDA_FIRST_64 "}, {%64, %65, %66, %67}, %68, p, 1, 1;}" : FDA_D32(0), FDA_D32(32) : FDA_INPUTS);
  }
#undef FDA_INPUTS
}
// clang-format on

class Cores {
 public:
  static constexpr int kColumns = 256, kBlock = 128, kCtasPerSm = 3;
  static constexpr bool kScoresFirst = true;  // 1% of a decode

  struct Queries {
    alignas(128) uint8_t codes[kColumns * kIndexDim];

    FDA_DEVICE void store(int column, int chunk, Codes eight) {
      *reinterpret_cast<Codes*>(codes + tile_offset<kColumns>(column, chunk / 2) + chunk % 2 * 8) = eight;
    }
    FDA_DEVICE void publish() { fence_async(); }
  };

  FDA_DEVICE Cores(uint32_t queries, int, uint32_t (&keys)[4][4]) : queries_(queries), keys_(keys) {}

  template <int kN>
  FDA_DEVICE void start(float (&d)[kN / 2], int column) {
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; ++step) wgmma_fp8<kN>(d, keys_[step], queries_.at(column, step * 16), step);
    wgmma_commit();
  }

  template <int kCount>
  FDA_DEVICE void finish(float (&d)[kCount]) {
    wgmma_wait<0>();
    pin(d);
  }

 private:
  const Operand<kColumns> queries_;
  uint32_t (&keys_)[4][4];
};

}  // namespace
}  // namespace fda::indexer

#include "cuda/mla/indexer/entry.cuh"
