// How queries and keys lie in shared memory, and how they get there. A warp takes a group of 8, in two rounds
// of eight lanes to a row. Nothing is read for a row that holds nothing.
#pragma once

#include "cuda/mla/keys.cuh"

namespace fda::mla {

// A group of 8 keys or queries is a swizzled tile (cuda/common/ptx.cuh) of nine blocks:
// 8 of 64 latent columns, and then the rotary one.
constexpr int kGroupRows = 8, kGroups = kTileKeys / kGroupRows, kRopeBlock = kLatentDim / 64;
constexpr int kBlockBytes = kGroupRows * 128, kGroupBytes = (kRopeBlock + 1) * kBlockBytes;

FDA_DEVICE uint32_t offset_of(int row, int chunk) {
  return row / kGroupRows * kGroupBytes + tile_offset<kGroupRows>(row % kGroupRows, chunk);
}

// A lane widens 16 codes into the same chunk of two blocks, which needs no other lane and meets no bank
// conflict. This is where a latent's chunk of 8 channels then lies. Q is loaded in the same order.
__host__ __device__ constexpr int place_of_chunk(int chunk) {
  return kQuantised ? chunk / 16 * 16 + chunk % 2 * 8 + chunk % 16 / 2 : chunk;
}

// The group of an item's rows that begins with `first`.
FDA_DEVICE void copy_queries(const Params& p, const Item& item, int first, uint32_t group) {
  const int lane = lane_id();
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    const int i = 4 * round + lane / 8;
    const bool live = first + i < item.rows;
    const uint4* from = reinterpret_cast<const uint4*>(p.query(item.first_row + (live ? first + i : 0)));
    const uint32_t to = group + tile_offset<kGroupRows>(i, lane % 8);
#pragma unroll
    for (int block = 0; block < kRopeBlock; ++block) {
      const int chunk = kQuantised ? block / 2 * 16 + block % 2 + lane % 8 * 2 : block * 8 + lane % 8;
      copy_async(to + block * kBlockBytes, from + chunk, live);
    }
    copy_async(to + kRopeBlock * kBlockBytes, from + kRopeBlock * 8 + lane % 8, live);
  }
}

// A key's codes, and its scales after them, wait to be widened just below the rotary block.
constexpr int kCodeBytes = kTiled ? offsetof(TiledLatent, rope) : kLatentDim,
              kCodePitch = offsetof(TiledLatent, rope);
FDA_DEVICE uint32_t codes_of(uint32_t group, int key) {
  return group + kRopeBlock * kBlockBytes + (key - kGroupRows) * kCodePitch;
}

// `token` and `live` are a KeyFinder's. Codes are the caller's to copy.
FDA_DEVICE void copy_keys(const uint8_t* token, uint32_t live, uint32_t group) {
  const int lane = lane_id();
  const uint8_t* tokens[] = {token_of_lane(token, lane / 8), token_of_lane(token, 4 + lane / 8)};
#pragma unroll
  for (int round = 0; round < 2; ++round) {
    const int key = 4 * round + lane / 8;
    const bool wanted = live >> key & 1;
    const uint8_t* from = tokens[round] + lane % 8 * 16;
    const uint32_t to = group + tile_offset<kGroupRows>(key, lane % 8);
#pragma unroll
    for (int block = 0; block < kRopeBlock * !kQuantised; ++block)
      copy_async(to + block * kBlockBytes, from + block * 128, wanted);
    if (kFormat == LatentFormat::kFp8)
      copy_few_async<8>(to + kRopeBlock * kBlockBytes, tokens[round] + kLatentDim + lane % 8 * 8, wanted);
    else
      copy_async(to + kRopeBlock * kBlockBytes, from + kTokenBytes - 2 * kRopeDim, wanted);
  }
}

FDA_DEVICE uint4 widen(const PairFactor& factor, uint32_t a, uint32_t b) {
  return {factor(shift_codes<0, 1>(a)), factor(shift_codes<2, 3>(a)), factor(shift_codes<0, 1>(b)),
          factor(shift_codes<2, 3>(b))};
}

// In place, once the warp's copies have landed.
// Any codes give finite values, so a key that is not live needs only scales of 0.
FDA_DEVICE void widen_keys(uint32_t group) {
  struct ScaledCodes {  // a lane's 16 of the 128 codes that share scale i / 2, of a key of round i % 2
    uint4 codes;
    float scale;
  };
  const int lane = lane_id();
  const auto place = [&](int round) {
    return group + tile_offset<kGroupRows>(4 * round + lane / 8, lane % 8);
  };
  const auto read = [&](int i) {
    const int key = i % 2 * 4 + lane / 8;
    ScaledCodes own = {load_shared(codes_of(group, key) + i / 2 * 128 + lane % 8 * 16), 1};
    if (kTiled)
      asm volatile("ld.shared.f32 %0, [%1];"
                   : "=f"(own.scale)
                   : "r"(codes_of(group, key) + kLatentDim + i / 2 * 4)
                   : "memory");
    return own;
  };
  // Results 4 and 6 overwrite the codes of keys 0 to 3 and 4 to 7. This order reads those codes before that.
  constexpr int kOrder[] = {0, 1, 2, 3, 4, 6, 5, 7}, kAhead = kIsHalf<Element> ? 1 : 2;  // as registers allow
  ScaledCodes loaded[8];
#pragma unroll
  for (int i = -kAhead; i < 8; ++i) {
    if (i + kAhead < 8) loaded[kOrder[i + kAhead]] = read(kOrder[i + kAhead]);
    if (i < 0) continue;
    const ScaledCodes& own = loaded[i];
    __syncwarp();
    const PairFactor factor(own.scale * kCodeFactor);
    store_shared(place(i % 2) + i / 2 * 2 * kBlockBytes, widen(factor, own.codes.x, own.codes.y));
    store_shared(place(i % 2) + (i / 2 * 2 + 1) * kBlockBytes, widen(factor, own.codes.z, own.codes.w));
  }
#pragma unroll
  for (int round = 0; round < 2 * (!kTiled || kIsHalf<Element>); ++round) {
    const uint32_t at = place(round) + kRopeBlock * kBlockBytes;
    const uint4 rope = load_shared(at);
    store_shared(at, kTiled ? uint4{from_bfloat16(rope.x), from_bfloat16(rope.y), from_bfloat16(rope.z),
                                    from_bfloat16(rope.w)}
                            : widen(PairFactor(kCodeDivisor), rope.x, rope.y));
  }
}

}  // namespace fda::mla
