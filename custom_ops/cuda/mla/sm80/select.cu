// The lightning indexer for sm_80 and later: codes widen exactly to fp16, and go through mma.sync.
// Budget: queries 32 + keys 16.5 KB, so that two CTAs fit an SM of 100 KB.
#include "cuda/mla/indexer/select.cuh"

namespace fda::indexer {
namespace {

// Of each 16 channels a lane has four in a row, where mma expects two and two. Queries are stored to match.
class Cores {
 public:
  static constexpr int kColumns = 128, kBlock = 32, kCtasPerSm = 2;
  static constexpr bool kScoresFirst = false;  // it would spill

  struct Queries {
    alignas(128) uint8_t halves[kColumns * kIndexDim * 2];

    FDA_DEVICE void store(int column, int chunk, Codes codes) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<uint2*>(halves + tile_offset<kColumns>(column, chunk / 2 * 2 + i) +
                                  chunk % 2 * 8) = {widen_pair<Format::kFp8>(codes, i),
                                                    widen_pair<Format::kFp8>(codes, i + 2)};
      }
    }
    FDA_DEVICE void publish() {}
  };

  FDA_DEVICE Cores(uint32_t queries, int columns, const uint32_t (&codes)[4][4])
      : queries_(queries), columns_(columns) {
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const uint32_t* rows = &codes[step / 2][step % 2 * 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) keys_[step][i] = widen_pair<Format::kFp8>({rows[i % 2]}, i / 2);
    }
  }

  template <int kN>
  FDA_DEVICE void start(float (&d)[kN / 2], int column) {
    const int lane = threadIdx.x % 32;
    const uint32_t own = tile_offset<kColumns>(lane % 8, lane / 8);
#pragma unroll
    for (float& sum : d) sum = 0;
    if (column >= columns_) return;  // a branch also keeps ptxas from loading all columns early, and spilling
#pragma unroll
    for (int step = 0; step < 8; step += 2) {
#pragma unroll
      for (int n = 0; n < kN; n += 8) {
        uint32_t b[4];
        load_matrices(b, queries_ + tile_advance<kColumns>(own, 2 * step) + (column + n) * 128);
        mma<__half>(d + n / 2, keys_[step], b), mma<__half>(d + n / 2, keys_[step + 1], b + 2);
      }
    }
  }

  FDA_DEVICE void finish(float*) {}

 private:
  const uint32_t queries_;
  const int columns_;
  uint32_t keys_[8][4];
};

}  // namespace
}  // namespace fda::indexer

#include "cuda/mla/indexer/entry.cuh"
