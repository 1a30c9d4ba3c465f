// The one unit that knows tvm-ffi: it turns tensors into the descriptors of rules/abi.h and calls a kernel
// library through a function's address. The first argument of a call is always a tensor on the call's device,
// because tvm-ffi takes the framework's current stream from it.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <string>

#include "rules/abi.h"

namespace fda {
namespace {

namespace ffi = tvm::ffi;
using Tensor = ffi::TensorView;
using MaybeTensor = ffi::Optional<ffi::TensorView>;

template <class Function, class... Args>
void call(int64_t address, Args... args) {
  if (const char* error = reinterpret_cast<Function*>(address)(args...)) TVM_FFI_THROW(RuntimeError) << error;
}

template <class T = void>
T* data(const Tensor& t) {
  return reinterpret_cast<T*>(static_cast<char*>(t.data_ptr()) + t.byte_offset());
}
template <class T = void>
T* data(const MaybeTensor& t) {
  return t.has_value() ? data<T>(t.value()) : nullptr;
}

// `workers` counts threads on the CPU. On a GPU it is the most SMs to use, or 0 for all.
Launch launch_for(const Tensor& t, int workers) {
  const DLDevice device = t.device();
  if (device.device_type == kDLCPU) return {-1, nullptr, workers, 0};
  return {device.device_id, TVMFFIEnvGetStream(device.device_type, device.device_id), 0, workers};
}

// `layout` holds the fields of Layout in fd_attention/core/layout.py, in order.
Shape shape_of(const ffi::Shape& layout, int64_t num_seqs) {
  const auto field = [&](int i) { return int(layout[i]); };
  return {Dtype(field(0)),         field(1), field(2),     field(3), field(4), field(5),
          __builtin_ctz(field(6)), field(7), int(num_seqs)};
}
Mask mask_of(const ffi::Shape& layout) { return {layout[8] != 0, int(layout[9])}; }

// From [tokens, heads, dim], or from [tokens, heads * dim] starting at a head.
Rows rows_of(const Tensor& t, int dim, int first_head = 0) {
  if (t.ndim() == 3) return {data(t), t.stride(0), t.stride(1)};
  return {data<char>(t) + int64_t(first_head) * dim * t.dtype().bits / 8, t.stride(0), dim};
}
Pages pages_of(const Tensor& t) {
  // Frameworks give an axis of size 1 any stride, and TMA wants an aligned one.
  const auto stride = [&](int axis) { return t.size(axis) > 1 ? t.stride(axis) : t.stride(2); };
  return {data(t), stride(0), stride(1), stride(2)};
}
PageTable table_of(const Tensor& t) { return {data<int>(t), t.stride(0), int(t.size(1))}; }

// One record of int64 for each argument, as Spec in fd_attention/runtime/specs.py reads it. Equal bytes mean
// that the same checks pass, so Python checks each kind of call once.
void describe(ffi::PackedArgs args, ffi::Any* result) {
  constexpr int kMaxAxes = 6, kNone = -1, kNotATensor = -2;
  struct Record {
    int64_t ndim, dtype_code, dtype_bits, device_type, device_id, misalignment;
    int64_t shape[kMaxAxes], strides[kMaxAxes];
  };
  std::string records;
  for (int i = 0; i < args.size(); ++i) {
    Record record = {args[i] == nullptr ? kNone : kNotATensor};
    if (const auto t = args[i].try_cast<Tensor>()) {
      const DLDevice device = t->device();
      record = {t->ndim(),
                t->dtype().code,
                t->dtype().bits,
                device.device_type,
                device.device_type == kDLCPU ? 0 : device.device_id,
                reinterpret_cast<intptr_t>(data(*t)) % 16};
      for (int axis = 0; axis < std::min<int>(t->ndim(), kMaxAxes); ++axis) {
        record.shape[axis] = t->size(axis);
        record.strides[axis] = t->size(axis) > 1 ? t->stride(axis) : 0;
      }
    }
    records.append(reinterpret_cast<const char*>(&record), sizeof record);
  }
  *result = ffi::Bytes(std::move(records));
}

// Names the place in which a plan stays valid: minus the id of the capture under way, or else the stream.
int64_t context(Tensor any, int64_t capture_id) {
  void* stream = launch_for(any, 0).stream;
  uint64_t id = 0;
  call<CaptureIdFunction>(capture_id, stream, &id);
  return id ? -int64_t(id) : reinterpret_cast<int64_t>(stream);
}

int64_t mapped_words(int64_t function, int device, int count) {
  uint64_t* words = nullptr;
  call<MappedWordsFunction>(function, device, count, &words);
  return reinterpret_cast<int64_t>(words);
}

PlanArgs plan_args(const ffi::Shape& layout, int64_t num_seqs, int64_t tiling) {
  PlanArgs args = {};
  args.shape = shape_of(layout, num_seqs);
  args.mask = mask_of(layout);
  args.max_positions = int(layout[10]);
  args.attends = layout[11] != 0;
  args.tiling = reinterpret_cast<TilingFunction*>(tiling);
  return args;
}

int64_t plan_bytes(int64_t function, int64_t tiling, int device, int workers, ffi::Shape layout,
                   int64_t num_seqs) {
  PlanArgs args = plan_args(layout, num_seqs, tiling);
  args.launch = {device, nullptr, workers, workers};
  int64_t bytes = 0;
  call<PlanBytesFunction>(function, &args, &bytes);
  return bytes;
}

void plan(Tensor buffer, int64_t function, int64_t tiling, int workers, ffi::Shape layout, int64_t num_seqs,
          bool per_slot, Tensor q_lengths, Tensor kv_lengths, Tensor table, int64_t fault_word,
          int64_t fault_tag) {
  PlanArgs args = plan_args(layout, num_seqs, tiling);
  args.launch = launch_for(buffer, workers);
  args.lengths = {per_slot, data<int>(q_lengths), data<int>(kv_lengths)};
  args.table = table_of(table);
  args.fault = {reinterpret_cast<uint64_t*>(fault_word), uint32_t(fault_tag)};
  args.plan = data(buffer);
  call<PlanFunction>(function, &args);
}

// With q_out, k and v are both the fused [tokens, (q_heads + 2 * kv_heads) * dim] tensor, and q comes from it
// too.
void write(Tensor buffer, int64_t function, int workers, ffi::Shape layout, int64_t num_seqs, Tensor k,
           Tensor v, Tensor key_cache, Tensor value_cache, MaybeTensor q_out, MaybeTensor bias,
           MaybeTensor rope, int rotary_dim, bool neox, MaybeTensor q_norm, MaybeTensor k_norm,
           double norm_eps) {
  WriteArgs args = {launch_for(buffer, workers), shape_of(layout, num_seqs)};
  const Shape& shape = args.shape;
  if (q_out.has_value()) {
    args.q = rows_of(k, shape.qk_dim);
    args.q_out = rows_of(q_out.value(), shape.qk_dim);
  }
  args.k = rows_of(k, shape.qk_dim, shape.q_heads);
  args.v = rows_of(v, shape.v_dim, shape.q_heads + shape.kv_heads);
  args.key_cache = pages_of(key_cache);
  args.value_cache = pages_of(value_cache);
  args.prologue = {data(bias),          nullptr,        nullptr, 0, rotary_dim, neox, data<float>(q_norm),
                   data<float>(k_norm), float(norm_eps)};
  if (rope.has_value()) {  // [2, 1, positions, 1, columns]
    args.prologue.cos = data<float>(rope);
    args.prologue.sin = args.prologue.cos + rope.value().stride(0);
    args.prologue.rope_stride = rope.value().stride(2);
  }
  args.plan = data(buffer);
  call<WriteFunction>(function, &args);
}

void attend(Tensor buffer, int64_t function, int workers, ffi::Shape layout, int64_t num_seqs,
            bool plan_settled, Tensor q, Tensor key_cache, Tensor value_cache, Tensor table, double scale,
            MaybeTensor sinks, Tensor out, MaybeTensor lse) {
  AttendArgs args = {launch_for(buffer, workers), shape_of(layout, num_seqs), mask_of(layout)};
  args.q = rows_of(q, args.shape.qk_dim);
  args.out = rows_of(out, args.shape.v_dim);
  args.key_cache = pages_of(key_cache);
  args.value_cache = pages_of(value_cache);
  args.table = table_of(table);
  args.scale = float(scale);
  args.sinks = data(sinks);
  args.sinks_are_float32 = sinks.has_value() && sinks.value().dtype().bits == 32;
  args.lse = data<float>(lse);
  args.plan = data(buffer);
  args.plan_settled = plan_settled;
  call<AttendFunction>(function, &args);
}

// The CPU kernels that this host can run, best first and separated by spaces.
ffi::String cpu_kernels() {
  std::string names;
#ifdef __x86_64__
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names += "avx512 ";
  }
  if (avx2) names += "avx2 ";
#endif
  return names + "portable";
}

ffi::Function describer() { return ffi::Function::FromPacked(describe); }

}  // namespace
}  // namespace fda

TVM_FFI_DLL_EXPORT_TYPED_FUNC(describer, fda::describer);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(context, fda::context);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mapped_words, fda::mapped_words);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan_bytes, fda::plan_bytes);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan, fda::plan);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(write, fda::write);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(attend, fda::attend);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_kernels, fda::cpu_kernels);
