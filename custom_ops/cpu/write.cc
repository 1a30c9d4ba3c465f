// Takes each token through the prologue and stores its K and V in their page, and its q in q_out.
#include <algorithm>
#include <cmath>

#include "cpu/elements.h"
#include "cpu/threads.h"
#include "rules/plan.h"
#include "rules/rope.h"

namespace fda::cpu {
namespace {

constexpr int kTokensPerTask = 8;
constexpr int64_t kMinThreadedElements = 1 << 17;  // some 50 us of work: less does not repay waking threads

// The rotation at one position, spread over the channels once for all of a token's heads.
class Rotation {
 public:
  Rotation(const Prologue& prologue, int position) : dim_(prologue.rotary_dim) {
    for (int c = 0; c < dim_; ++c) {
      const RopePair pair = rope_pair(c, dim_, prologue.neox);
      const int64_t entry = position * prologue.rope_stride + pair.column;
      partner_[c] = pair.partner;
      cos_[c] = static_cast<const float*>(prologue.cos.data)[entry];
      sin_[c] = static_cast<const float*>(prologue.sin.data)[entry] * pair.sign;
    }
  }

  bool turns() const { return dim_ > 0; }

  void apply(float* x) const {
    float partners[kMaxDim];
    for (int c = 0; c < dim_; ++c) partners[c] = x[partner_[c]];
    for (int c = 0; c < dim_; ++c) x[c] = x[c] * cos_[c] + partners[c] * sin_[c];
  }

 private:
  int dim_, partner_[kMaxDim];
  float cos_[kMaxDim], sin_[kMaxDim];
};

// `x` is padded with zeros to whole vectors.
void normalize(float* x, int dim, const float* weights, float eps) {
  Vec squares = {};
  for (int c = 0; c < dim; c += kLanes) squares = mul_add(load(x + c), load(x + c), squares);
  const float factor = 1.f / std::sqrt(sum_of_lanes(squares) / dim + eps);
  for (int c = 0; c < dim; ++c) x[c] = x[c] * factor * weights[c];
}

// Each of bias, rotation and norm may be null.
template <class T>
void write_head(const T* from, T* to, int dim, const T* bias, const Rotation* rotation, const float* norm,
                float norm_eps) {
  if (!bias && !rotation && !norm) {
    std::memmove(to, from, dim * sizeof(T));
    return;
  }
  float x[kMaxDim];
  widen_row(from, dim, x);
  if (bias) {
    float addend[kMaxDim];
    widen_row(bias, dim, addend);
    for (int c = 0; c < dim; ++c) x[c] += addend[c];
  }
  if (rotation) rotation->apply(x);
  if (norm) normalize(x, dim, norm, norm_eps);
  narrow_row(x, dim, to);
}

template <class T>
void write_token(const WriteArgs& args, int token) {
  const Shape& shape = args.shape;
  const Prologue& prologue = args.prologue;
  const auto [seq, page, offset, position] = plan_slots(args.plan, shape)[token];
  if (page < 0) return;
  const Rotation at_position(prologue, position);
  const Rotation* rotation = at_position.turns() ? &at_position : nullptr;
  const auto bias = [&](int64_t fused_head) {
    return prologue.bias ? static_cast<const T*>(prologue.bias) + fused_head * shape.qk_dim : nullptr;
  };

  for (int head = 0; args.q.data && head < shape.q_heads; ++head) {
    write_head(args.q.at<T>(token, head), args.q_out.at<T>(token, head), shape.qk_dim, bias(head), rotation,
               static_cast<const float*>(prologue.q_norm.weight.data), prologue.q_norm.eps);
  }
  for (int head = 0; head < shape.kv_heads; ++head) {
    write_head(args.k.at<T>(token, head), args.key_cache.at<T>(page, head, offset), shape.qk_dim,
               bias(shape.q_heads + head), rotation, static_cast<const float*>(prologue.k_norm.weight.data),
               prologue.k_norm.eps);
    write_head(args.v.at<T>(token, head), args.value_cache.at<T>(page, head, offset), shape.v_dim,
               bias(shape.q_heads + shape.kv_heads + head), nullptr, nullptr, 0.f);
  }
}

}  // namespace

FDA_EXPORT const char* fda_write(const WriteArgs* args) {
  const Shape& shape = args->shape;
  const int64_t heads = (args->q.data ? shape.q_heads : 0) + int64_t(2) * shape.kv_heads;
  const int threads = shape.tokens * heads * shape.qk_dim < kMinThreadedElements ? 1 : args->launch.threads;
  with_element(shape.dtype, [&](auto element) {
    run_tasks(ceil_div(shape.tokens, kTokensPerTask), threads, [&](int task, int) {
      const int begin = task * kTokensPerTask, end = std::min(begin + kTokensPerTask, shape.tokens);
      for (int token = begin; token < end; ++token) write_token<decltype(element)>(*args, token);
    });
  });
  return nullptr;
}

}  // namespace fda::cpu
