// The descriptors that cross from the binding into a kernel library, and the functions such a library
// exports. Python has checked every shape, dtype and stride by now. Strides count elements, the last axis is
// dense, and every row starts on a 16-byte boundary.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FDA_INLINE __host__ __device__ __forceinline__
#else
#define FDA_INLINE inline
#endif
#define FDA_EXPORT extern "C" __attribute__((visibility("default")))

namespace fda {

enum class Dtype : int { kFloat32, kFloat16, kBFloat16 };

// Where a call runs: `device`, `stream` and `max_sms` (0 for all) on a GPU, `threads` on the CPU.
struct Launch {
  int device;
  void* stream;
  int threads, max_sms;
};

struct Shape {
  Dtype dtype;
  int tokens;  // rows of q, padding included
  int q_heads, kv_heads;
  int qk_dim, v_dim;
  int page_size_log2, num_pages;
  int num_seqs;

  FDA_INLINE int group_size() const { return q_heads / kv_heads; }
  FDA_INLINE int page_size() const { return 1 << page_size_log2; }
};

struct Mask {
  bool causal;
  int window;  // keys that a row sees, its own included; 0 for no limit. Set only with `causal`.
};

// [tokens, heads, dim]
struct Rows {
  void* data;
  int64_t token_stride, head_stride;

  template <class T>
  FDA_INLINE T* at(int token, int head) const {
    return static_cast<T*>(data) + token * token_stride + head * head_stride;
  }
};

// [pages, kv_heads, page_size, dim]
struct Pages {
  void* data;
  int64_t page_stride, head_stride, token_stride;

  template <class T>
  FDA_INLINE T* at(int page, int head, int offset) const {
    return static_cast<T*>(data) + page * page_stride + head * head_stride + offset * token_stride;
  }
};

// [sequences, width]
struct PageTable {
  const int* ids;
  int64_t stride;
  int width;

  FDA_INLINE const int* row(int seq) const { return ids + seq * stride; }
};

// A step's lengths, in either of two forms.
struct Lengths {
  bool per_slot;
  const int* q;   // per_slot: new tokens of each sequence. Otherwise their running sum, num_seqs + 1 entries.
  const int* kv;  // per_slot: tokens cached before this step. Otherwise the new ones count too.
};

// A host word that the device can write. The tag tells its owner from an earlier one whose kernels still run.
struct FaultFlag {
  volatile uint64_t* word;
  uint32_t tag;
};

struct Tiling;  // cuda/schedule.h
using TilingFunction = const char*(const Launch* launch, Tiling* tiling);

struct PlanArgs {
  Launch launch;
  Shape shape;
  Mask mask;
  Lengths lengths;
  PageTable table;
  int max_positions;       // rows of the RoPE table, or INT_MAX
  bool attends;            // false for a plan that only writes
  TilingFunction* tiling;  // of the GPU kernel that will attend; null on the CPU and when only writing
  FaultFlag fault;
  void* plan;
};

// What happens to a token on its way to the cache, in this order and in float32, with one rounding at the
// end.
struct Prologue {
  const void* bias;        // [(q_heads + 2 * kv_heads) * dim] in the model's dtype, or null
  const float *cos, *sin;  // [positions, rope_stride]; pair i uses column i
  int64_t rope_stride;
  int rotary_dim;  // leading channels of q and k that turn: even, and 0 for none
  bool neox;
  const float *q_norm, *k_norm;  // RMSNorm weights [qk_dim], or null
  float norm_eps;
};

struct WriteArgs {
  Launch launch;
  Shape shape;
  Rows q, q_out;  // null when only K and V are written
  Rows k, v;
  Pages key_cache, value_cache;
  Prologue prologue;
  const void* plan;
};

struct AttendArgs {
  Launch launch;
  Shape shape;
  Mask mask;
  Rows q, out;  // may be the same memory
  Pages key_cache, value_cache;
  PageTable table;
  float scale;             // above 0
  const void* sinks;       // [q_heads], or null
  bool sinks_are_float32;  // otherwise they have the model's dtype
  float* lse;              // [tokens, q_heads], or null
  void* plan;
  bool plan_settled;  // an earlier launch on this stream has already waited for the plan
};

// A library's entry points. Each returns null, or an error message that stays valid on the calling thread.
using PlanBytesFunction = const char*(const PlanArgs* args, int64_t* bytes);  // fda_plan_bytes
using PlanFunction = const char*(const PlanArgs* args);                       // fda_plan
using WriteFunction = const char*(const WriteArgs* args);                     // fda_write
using AttendFunction = const char*(const AttendArgs* args);                   // fda_attend
// GPU only. The first gives the id of the graph capture under way on a stream, or 0.
using CaptureIdFunction = const char*(void* stream, uint64_t* id);                 // fda_capture_id
using MappedWordsFunction = const char*(int device, int count, uint64_t** words);  // fda_mapped_words

}  // namespace fda
