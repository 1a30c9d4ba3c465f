// Takes each token through the prologue and stores its K and V in their page, and its q in q_out.
#include <algorithm>
#include <cmath>

#include "cpu/common/prologue.h"
#include "cpu/common/threads.h"
#include "rules/format.h"
#include "rules/plan.h"

namespace fda::cpu {
namespace {

// One scale for each channel, whether or not the format has so many.
void spread(Format format, const Floats& scales, int64_t first, int dim, float* to) {
  if (by_channel(format)) return widen_row(scales, first, dim, to);
  std::fill_n(to, dim, widen_one(scales, first));
}

// Never inlined, so that no compiler fuses the product into the addition of a zero point.
__attribute__((noinline)) void multiply_in(Dtype dtype, float* x, const float* factors, int dim) {
  for (int c = 0; c < dim; ++c) x[c] *= factors[c];
  with_element(dtype, [&](auto element) {
    decltype(element) rounded[kMaxDim];
    narrow_row(x, dim, rounded);
    widen_row(rounded, dim, x);
  });
}

// Stores a token's scale. Returns it as a reader will find it.
float store_token_scale(const float* x, int dim, const Floats& scales, int64_t index) {
  const float scale[kDimStep] = {token_scale(largest_magnitude(x, dim))};
  with_element(scales.dtype, [&](auto element) {
    decltype(element) rounded[kDimStep];
    narrow_row(scale, kDimStep, rounded);
    static_cast<decltype(element)*>(scales.data)[index] = rounded[0];
  });
  return widen_one(scales, index);
}

// Overwrites `x`.
void store_codes(Format format, float* x, int dim, const Pages& cache, const TokenSlot& slot, int head) {
  const Scales& scales = cache.scales;
  const int64_t first = scale_index(format, scales, slot.page, head, slot.offset, 0);
  uint8_t* to = cache.at<uint8_t>(slot.page, head, slot.offset);
  if (scales.write.data) {
    float factors[kMaxDim];
    spread(format, scales.write, first, dim, factors);
    multiply_in(is_fp8(format) ? Dtype::kFloat32 : scales.write.dtype, x, factors, dim);
  } else if (by_channel(format)) {
    float read[kMaxDim];
    widen_row(scales.read, first, dim, read);
    for (int c = 0; c < dim; ++c) x[c] = divide_by_scale(x[c], read[c]);
  } else {
    const float read = by_token(format)   ? store_token_scale(x, dim, scales.read, first)
                       : scales.read.data ? widen_one(scales.read, first)
                                          : scales.number;
    for (int c = 0; c < dim; ++c) x[c] = divide_by_scale(x[c], read);
  }
  if (is_fp8(format)) {
    for (int c = 0; c < dim; ++c) to[c] = encode_e4m3(x[c]);
  } else if (format == Format::kInt4) {
    float zero[kMaxDim];
    uint8_t codes[kMaxDim];
    spread(format, scales.zero, first, dim, zero);
    for (int c = 0; c < dim; ++c) codes[c] = encode_integer(Format::kInt4, x[c], zero[c]);
    for (int i = 0; i < dim / 2; ++i) to[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  } else {
    for (int c = 0; c < dim; ++c) to[c] = encode_integer(Format::kInt8, x[c], 0);
  }
}

// One token's heads. T is the model's dtype.
template <class T>
class TokenWriter {
 public:
  TokenWriter(const WriteArgs& args, int token, const TokenSlot& slot)
      : args_(args), token_(token), slot_(slot), rotation_(args.prologue, slot, token) {}

  void run() const {
    const Shape& shape = args_.shape;
    const Projection q = {args_.q, 0, shape.qk_dim, &args_.prologue.q_norm};
    const Projection k = {args_.k, shape.q_heads, shape.qk_dim, &args_.prologue.k_norm};
    const Projection v = {args_.v, shape.q_heads + shape.kv_heads, shape.v_dim, nullptr};
    for (int head = 0; args_.q.data && head < shape.q_heads; ++head)
      finish(q, head, args_.q_out.at<T>(token_, head));
    for (int head = 0; args_.k.data && head < shape.kv_heads; ++head) {
      write(k, head, args_.key_cache, args_.k_out);
      write(v, head, args_.value_cache, args_.v_out);
    }
  }

 private:
  // q, k or v.
  struct Projection {
    const Rows& rows;
    int first_fused_head, dim;
    const Norm* norm;  // null for v, which does not turn either
  };

  __attribute__((noinline)) void finish(const Projection& projection, int head, T* to) const {
    const Prologue& prologue = args_.prologue;
    const int dim = projection.dim;
    const bool turns = projection.norm && rotation_.turns(),
               norms = projection.norm && projection.norm->weight.data;
    if (!prologue.input_scale && !prologue.bias && !turns && !norms) {
      std::memmove(to, projection.rows.template at<T>(token_, head), dim * sizeof(T));
      return;
    }
    const int column = args_.shape.fused_column(projection.first_fused_head + head);
    float x[kMaxDim];
    if (prologue.input_scale) {
      const int32_t* from = projection.rows.template at<int32_t>(token_, head);
      for (int c = 0; c < dim; ++c) x[c] = float(from[c]) * prologue.input_scale[column + c];
      std::fill(x + dim, x + align_up(dim, kLanes), 0.f);
    } else {
      widen_row(projection.rows.template at<T>(token_, head), dim, x);
    }
    if (prologue.bias) {
      float addend[kMaxDim];
      widen_row(static_cast<const T*>(prologue.bias) + column, dim, addend);
      for (int c = 0; c < dim; ++c) x[c] += addend[c];
    }
    if (norms && prologue.norm_first) normalize(x, dim, *projection.norm);
    if (turns) rotation_.apply(x);
    if (norms && !prologue.norm_first) normalize(x, dim, *projection.norm);
    narrow_row(x, dim, to);
  }

  void write(const Projection& projection, int head, const Pages& cache, const Rows& copy) const {
    const bool stored = slot_.page >= 0, plain = args_.shape.format == Format::kPlain;
    T spare[kMaxDim];
    T* finished = stored && plain ? cache.at<T>(slot_.page, head, slot_.offset) : spare;
    finish(projection, head, finished);
    if (copy.data) std::copy_n(finished, projection.dim, copy.at<T>(token_, head));
    if (!stored || plain) return;
    float x[kMaxDim];
    widen_row(finished, projection.dim, x);
    store_codes(args_.shape.format, x, projection.dim, cache, slot_, head);
  }

  const WriteArgs& args_;
  const int token_;
  const TokenSlot slot_;
  const Rotation rotation_;
};

}  // namespace

FDA_EXPORT const char* fda_write(const WriteArgs* args) {
  const Shape& shape = args->shape;
  const int64_t heads = (args->q.data ? shape.q_heads : 0) + (args->k.data ? 2 * shape.kv_heads : 0);
  run_tokens(shape.tokens, heads * shape.qk_dim, args->launch.threads, [&](int token) {
    const TokenSlot slot = plan_slots(args->plan, shape)[token];
    if (slot.seq < 0) return;
    with_element(shape.dtype,
                 [&](auto element) { TokenWriter<decltype(element)>(*args, token, slot).run(); });
  });
  return nullptr;
}

}  // namespace fda::cpu
