// Reads a call's arguments, as fd_attention/core/ passes them.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <cstring>

#include "rules/format.h"
#include "rules/plan.h"

namespace fda {

namespace ffi = tvm::ffi;
using Tensor = ffi::TensorView;

// Hands out a call's arguments in order.
class Reader {
 public:
  explicit Reader(ffi::PackedArgs args) : args_(args) {}

  template <class T>
  T next() {
    return args_[index_++].cast<T>();
  }
  // A struct that Python packed.
  template <class T>
  T unpack() {
    const auto bytes = next<ffi::Bytes>();
    TVM_FFI_ICHECK_EQ(bytes.size(), sizeof(T));
    T value;
    std::memcpy(&value, bytes.data(), sizeof value);
    return value;
  }

 private:
  ffi::PackedArgs args_;
  int index_ = 0;
};

// The next argument, a tensor or None. A struct of these reads a NamedTuple of the same fields.
class Argument {
 public:
  Argument(Reader& reader) : tensor_(reader.next<ffi::Optional<Tensor>>()) {}

  explicit operator bool() const { return tensor_.has_value(); }
  int ndim() const { return *this ? tensor_.value().ndim() : 0; }
  int64_t size(int axis) const { return tensor_.value().size(axis); }
  int64_t stride(int axis) const { return tensor_.value().stride(axis); }
  int64_t count() const { return tensor_.value().numel(); }
  int item_bytes() const { return tensor_.value().dtype().bits / 8; }
  DLDevice device() const { return tensor_.value().device(); }

  template <class T = void>
  T* data(int64_t skipped = 0) const {
    if (!*this) return nullptr;
    char* start = static_cast<char*>(tensor_.value().data_ptr()) + tensor_.value().byte_offset();
    return reinterpret_cast<T*>(start + skipped * item_bytes());
  }
  Floats floats(int64_t skipped = 0) const {
    if (!*this) return {};
    const bool bfloat = tensor_.value().dtype().code == kDLBfloat;
    return {data(skipped), item_bytes() == 4 ? Dtype::kFloat32 : bfloat ? Dtype::kBFloat16 : Dtype::kFloat16};
  }
  Integers integers() const { return {data(), *this && item_bytes() == 8}; }

  // From [tokens, heads, dim], or from [tokens, columns] starting at a column.
  Rows rows(int dim, int first_column = 0) const {
    if (!*this) return {};
    if (ndim() == 3) return {data(), stride(0), stride(1)};
    return {data(first_column), stride(0), dim};
  }

 private:
  ffi::Optional<Tensor> tensor_;
};

// The next four mirror their namesakes in fd_attention/core/.
struct Layout {
  int dtype, format, tokens, q_heads, kv_heads, qk_dim, v_dim, page_size, num_pages;
  int causal, window, sink_keys, max_positions, attends, invariant, adjusts;
  BlockPattern blocks;
};
struct Numbers {
  float scale, soft_cap, k_scale, v_scale;
  int rotary_dim, neox, norm_first;
  float q_eps, k_eps, out_scale, out_lowest, out_highest;
  int out_fp8;
};
struct Metadata {
  Reader& r;
  Argument table = r, offsets = r, tree = r, prompt = r, key_bounds = r;
};
struct Operands {
  Reader& r;
  Argument q = r, k = r, v = r, key_cache = r, value_cache = r;
  Argument k_scale = r, v_scale = r, k_write = r, v_write = r, k_zero = r, v_zero = r;
  Argument input_scale = r, bias = r, rope = r, q_norm = r, k_norm = r;
  Argument sinks = r, slopes = r, shift = r, smooth = r;
};

// What Plan in fd_attention/core/plan.py packs once.
struct PlanHeader {
  int64_t plan_bytes, plan, write, gather, quantise, recompute, attend, tiling;  // addresses of functions
  int device;
  int workers;  // threads on the CPU. On a GPU the most SMs to use, or 0 for all
  int num_seqs;
  Layout layout;

  Shape shape() const {
    const Layout& l = layout;
    return {Dtype(l.dtype),
            l.tokens,
            l.q_heads,
            l.kv_heads,
            l.qk_dim,
            l.v_dim,
            __builtin_ctz(l.page_size),
            l.num_pages,
            num_seqs,
            Format(l.format),
            l.invariant != 0};
  }
};

template <class Function, class... Args>
void call(int64_t address, Args... args) {
  if (const char* error = reinterpret_cast<Function*>(address)(args...))
    TVM_FFI_THROW(RuntimeError) << "fd_attention: " << error;
}

inline Launch launch_on(DLDevice device, int workers) {
  if (device.device_type == kDLCPU) return {-1, nullptr, workers, 0};
  return {device.device_id, TVMFFIEnvGetStream(device.device_type, device.device_id), 0, workers};
}

// The arguments that every call on a plan starts with.
struct Planned {
  Reader& r;
  Argument buffer = r;
  PlanHeader header = r.unpack<PlanHeader>();
  Metadata metadata = {r};
  Launch launch = launch_on(buffer.device(), header.workers);
  Shape shape = header.shape();
  void* plan = buffer.data();

  PageTable table() const {
    const Argument& t = metadata.table;
    return shape.contiguous() ? plan_table(plan) : PageTable{t.data<int>(), t.stride(0), int(t.size(1))};
  }

  Mask mask() const {
    const Metadata& m = metadata;
    Mask mask = {
        header.layout.causal != 0, header.layout.window,     m.offsets.data<int>(),
        header.layout.sink_keys,   m.tree.data<bool>(),      m.tree ? int(m.tree.size(1)) : 0,
        m.prompt.data<int>(),      m.key_bounds.data<int>(), m.key_bounds ? int(m.key_bounds.size(3)) : 0};
    if (mask.needs_reach()) mask.reach = plan_reach(plan, shape);
    return mask;
  }

  Pages pages(const Argument& cache, int dim, const Argument& read, float number, const Argument& write,
              const Argument& zero) const {
    // Frameworks give an axis of size 1 any stride, and TMA wants an aligned one.
    const auto stride = [&](const Argument& t, int axis, int64_t other) {
      return t.size(axis) > 1 ? t.stride(axis) : other;
    };
    if (shape.contiguous())
      return {cache.data(), stride(cache, 0, dim), stride(cache, 1, dim), stride(cache, 0, dim)};
    Scales scales = {read.floats(), number, write.floats(), zero.floats()};
    if (by_token(shape.format))
      scales.page_stride = stride(read, 0, 0), scales.head_stride = stride(read, 1, 0);
    else
      scales.head_stride = by_channel(shape.format) ? dim : 1;
    const int64_t row = cache.stride(2);
    return {cache.data(), stride(cache, 0, row), stride(cache, 1, row), row, scales};
  }
  Pages key_cache(const Operands& t, const Numbers& n) const {
    return pages(t.key_cache, shape.qk_dim, t.k_scale, n.k_scale, t.k_write, t.k_zero);
  }
  Pages value_cache(const Operands& t, const Numbers& n) const {
    return pages(t.value_cache, shape.v_dim, t.v_scale, n.v_scale, t.v_write, t.v_zero);
  }
};

}  // namespace fda
