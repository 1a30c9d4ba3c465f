// Copies each sequence's keys and values out of the cache into contiguous rows.
#include "cpu/common/codes.h"
#include "cpu/common/threads.h"
#include "rules/plan.h"

namespace fda::cpu {
namespace {

void widen_codes(const Shape& shape, const void* from, int dim, float* to) {
  with_cache_element(shape,
                     [&](auto code) { widen_cache_row(static_cast<const decltype(code)*>(from), dim, to); });
}

// One head of one sequence's K or V.
void gather_head(const GatherArgs& args, int seq, int head, int dim, const Pages& cache, const Rows& fresh,
                 const Rows& to) {
  const Shape& shape = args.shape;
  const Format format = shape.format;
  const Sequence sequence = plan_sequences(args.plan)[seq];
  if (sequence.q_len == 0) return;
  const int cached = sequence.first_position();
  const auto page_of = [&](int key) { return args.table.row(seq)[shape.entry_of(key)]; };

  with_element(shape.dtype, [&](auto element) {
    using T = decltype(element);
    const auto row = [&](int key) { return to.at<T>(sequence.first_key_row + key, head); };
    for (int token = 0; token < sequence.q_len; ++token)
      std::copy_n(fresh.at<T>(sequence.q_start + token, head), dim, row(cached + token));
    if (format == Format::kPlain) {
      for (int key = 0; key < cached; ++key)
        std::copy_n(cache.at<T>(page_of(key), head, shape.offset_of(key)), dim, row(key));
      return;
    }
    const HeadScales scales(format, cache.scales, head, dim);
    for (int key = 0; key < cached; ++key) {
      const int page = page_of(key), offset = shape.offset_of(key);
      float x[kMaxDim];
      widen_codes(shape, cache.at<uint8_t>(page, head, offset), dim, x);
      const float own = by_token(format) ? widen_one(cache.scales.read,
                                                     scale_index(format, cache.scales, page, head, offset, 0))
                                         : 1;
      for (int c = 0; c < dim; ++c) x[c] = (x[c] - scales.zero[c]) * scales.factor[c] * own;
      narrow_row(x, dim, row(key));
    }
  });
}

}  // namespace

FDA_EXPORT const char* fda_gather(const GatherArgs* args) {
  const Shape& shape = args->shape;
  const int64_t size = int64_t(args->key_rows) * shape.kv_heads * (shape.qk_dim + shape.v_dim);
  run_tasks(int64_t(shape.num_seqs) * shape.kv_heads, threads_for(size, args->launch.threads),
            [&](int64_t task, int) {
              const int seq = task / shape.kv_heads, head = task % shape.kv_heads;
              gather_head(*args, seq, head, shape.qk_dim, args->key_cache, args->new_k, args->k);
              gather_head(*args, seq, head, shape.v_dim, args->value_cache, args->new_v, args->v);
            });
  return nullptr;
}

}  // namespace fda::cpu
