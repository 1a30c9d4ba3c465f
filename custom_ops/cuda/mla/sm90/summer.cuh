// The two warpgroups that multiply the weights by half of the values each.
#pragma once

#include "cuda/mla/rows.cuh"
#include "cuda/mla/sm90/loader.cuh"

namespace fda::mla {

// Among four neighbouring lanes, lane i's value j becomes lane j's value i.
FDA_DEVICE void transpose_quad(uint32_t (&values)[4], int lane) {
#pragma unroll
  for (int step = 1; step <= 2; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      const uint32_t taken = __shfl_xor_sync(~0u, lane & step ? values[i] : values[i + step], step);
      values[i] = lane & step ? taken : values[i];
      values[i + step] = lane & step ? values[i + step] : taken;
    }
  }
}

// For store_rows(), in whole sectors.
struct WideWriter {
  template <class T, int kValues, class Address>
  FDA_DEVICE static void write(const float (&out)[kValues], float2 factors, int rows_left, Address address) {
    // All are rounded first, or the stores would find no four free registers in a row.
    uint32_t pairs[2][kValues / 16][4];
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      const float *values = out + place_of_chunk(i / 2) * 4 + i % 2 * 2,
                  factor = i % 2 ? factors.y : factors.x;
      pairs[i % 2][i / 8][i / 2 % 4] = finish_pair<T>(values[0], values[1], factor);
    }
    const int lane = lane_id();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      uint4* to = reinterpret_cast<uint4*>(address(r)) + lane % 4;
#pragma unroll
      for (auto& quad : pairs[r]) {
        transpose_quad(quad, lane);
        store_global(to, {quad[0], quad[1], quad[2], quad[3]}, 8 * r < rows_left);
        to += 4;
      }
    }
  }
};

class Summer {
 public:
  FDA_DEVICE Summer(const Params& p, const CUtensorMap& map, Shared& shared, int warp)
      : p_(p),
        shared_(shared),
        loader_(p, map, shared, warp),
        half_(warp / kRoleWarps),
        warp_(warp % kRoleWarps) {}

  FDA_DEVICE void run() {
    loader_.start();
    float out[kColumns / 2] = {};
    for (unsigned count = 0;; ++count) {
      loader_.widen(cursor_.previous());
      loader_.look_ahead();
      const float2 factors = wait_for_scorer();
      loader_.refill(cursor_.stage);
      if (count)
        store_rows<WideWriter>(p_, shared_.items[(count - 1) % kItems], warp_ * kWarpRows, half_ * kColumns,
                               out, factors);
      const Item& item = shared_.items[count % kItems];
      if (!uniform(item.rows)) return;
      cursor_ = cursor_.next();
      loader_.find_item(count + 2);
#pragma unroll
      for (float& value : out) value = 0;
      for (int left = uniform(item.tiles()); left > 0; --left) {
        add_tile(out);
        barrier_sync(kSummersBarrier, 256);
        loader_.refill(cursor_.stage);
        cursor_ = cursor_.next();
      }
    }
  }

 private:
  static constexpr int kColumns = kLatentDim / 2;

  FDA_DEVICE float2 wait_for_scorer() {
    Note& note = shared_.notes[cursor_.stage];
    note.weighed.wait(cursor_.parity);
    return note.factors[warp_ * 8 + lane_id() / 4];
  }

  FDA_DEVICE void add_tile(float (&out)[kColumns / 2]) {
    rescale(out, wait_for_scorer());
    const uint32_t tile = shared_address(shared_.tiles[cursor_.stage]);
    const TileOperand weights(tile + kRopeBlock * kBlockBytes),
        values(tile + half_ * (kColumns / 64 * kBlockBytes));
    pin(out);
    wgmma_begin();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16)
      wgmma_256<Element>(out, weights.at(0, key), values.at(key, 0));
    wgmma_commit();
    loader_.look_ahead();
    loader_.prefetch();
    loader_.widen(cursor_.previous());
    wgmma_wait<0>();
    pin(out);
  }

  const Params& p_;
  Shared& shared_;
  Loader loader_;
  const int half_, warp_;
  Cursor cursor_;
};

}  // namespace fda::mla
