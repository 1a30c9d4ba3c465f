// Turns and quantises a group's index queries. A *column* is token * kHeads + head, where kHeads is the
// model's number of heads padded with zeros. Four lanes share a column, and each has whole pairs of RoPE.
#pragma once

#include "cuda/mla/chunk.cuh"
#include "cuda/mla/indexer/schedule.cuh"

namespace fda::indexer {

constexpr int kScoreThreads = 128;

// Calls store(column, chunk, codes), and fills `weights` with each column's weight times its scale.
// The CPU's factor 1 / sqrt(kIndexDim * heads) is left out, since it changes no order.
template <class T, int kHeads, bool kAdjusts, class Store>
FDA_DEVICE void quantise_queries(const MlaArgs& args, const Group& group, int columns, float* weights,
                                 Store store) {
  const Prologue& rope = args.prologue;
  const int lane = lane_id(), in_column = lane % 4;
  const bool neox = uniform(rope.neox);  // or what derives from it would hold registers throughout the kernel
  const int first_turned = kAdjusts ? uniform(args.rope_last * (kIndexDim - kRopeDim) / 8) : 0;
  const auto chunk_of = [&](int i) {
    return (i < 2 && !neox ? 2 * in_column + i : in_column + 4 * i) ^ first_turned;
  };
#pragma unroll 1
  for (int first = uniform(thread_id() / 32) * 16; first < columns; first += kScoreThreads / 2) {
    const int token = group.token + first / kHeads;
    uint4 bits[2][4] = {};
    float weight[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = first % kHeads + half * 8 + lane / 4;
      if (head >= args.shape.q_heads) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bits[half][i] = reinterpret_cast<const uint4*>(args.q.at<T>(token, head))[chunk_of(i)];
      weight[half] = load_float<T>(args.weights, token * args.weights_stride + head);
    }
    Chunk cos = {}, sin = {};
    if (rope.rotary_dim) {
      const int position =
          first < kHeads ? group.position : plan_slots(args.plan, args.shape)[token].position;
      const int64_t column = position * rope.rope_stride + in_column * 8;
      cos = Chunk::load<T>(rope.cos, column), sin = Chunk::load<T>(rope.sin, column);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Chunk x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = Chunk::widen<T>(bits[half][i]);
      if (rope.rotary_dim && neox) {
#pragma unroll
        for (int i = 0; i < 8; ++i) turn(x[0].x[i], x[1].x[i], cos[i], sin[i]);
      } else if (rope.rotary_dim) {
#pragma unroll
        for (int i = 0; i < 8; ++i) turn(x[i / 4].x[i % 4 * 2], x[i / 4].x[i % 4 * 2 + 1], cos[i], sin[i]);
      }
      const Chunk sizes = Chunk::of([&](int c) {
        return fmaxf(fmaxf(fabsf(x[0][c]), fabsf(x[1][c])), fmaxf(fabsf(x[2][c]), fabsf(x[3][c])));
      });
      const float scale = index_scale(sizes.largest_magnitude<4>());
      const int column = first + half * 8 + lane / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) store(column, chunk_of(i), x[i].index_codes(scale));
      if (in_column == 0) weights[column] = weight[half] * scale;
    }
  }
}

}  // namespace fda::indexer
