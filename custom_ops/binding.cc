// The one unit that knows tvm-ffi: it turns tensors into the descriptors of rules/abi.h and calls a kernel
// library through a function's address. The first argument of a call is always a tensor on the call's device,
// because tvm-ffi takes the framework's current stream from it.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "cpu/families.h"
#include "rules/format.h"
#include "rules/plan.h"

namespace fda {
namespace {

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

  // From [tokens, heads, dim], or from [tokens, heads * dim] starting at a head.
  Rows rows(int dim, int first_head = 0) const {
    if (!*this) return {};
    if (ndim() == 3) return {data(), stride(0), stride(1)};
    return {data(int64_t(first_head) * dim), stride(0), dim};
  }

 private:
  ffi::Optional<Tensor> tensor_;
};

// The next four mirror their namesakes in fd_attention/core/.
struct Layout {
  int dtype, format, tokens, q_heads, kv_heads, qk_dim, v_dim, page_size, num_pages;
  int causal, window, sink_keys, max_positions, attends, invariant, adjusts;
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
  int64_t plan_bytes, plan, write, gather, quantise, attend, tiling;  // addresses of functions
  int device;
  int workers;  // threads on the CPU. On a GPU the most SMs to use, or 0 for all
  int num_seqs, unused;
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
  if (const char* error = reinterpret_cast<Function*>(address)(args...)) TVM_FFI_THROW(RuntimeError) << error;
}

Launch launch_on(DLDevice device, int workers) {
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
    return {header.layout.causal != 0,
            header.layout.window,
            m.offsets.data<int>(),
            header.layout.sink_keys,
            m.tree.data<bool>(),
            m.tree ? int(m.tree.size(1)) : 0,
            m.prompt.data<int>(),
            m.key_bounds.data<int>(),
            m.key_bounds ? int(m.key_bounds.size(3)) : 0,
            m.offsets || m.key_bounds ? plan_reach(plan, shape) : nullptr};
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

// One record of int64 for each argument, as read_specs() in fd_attention/runtime/specs.py reads it. Equal
// bytes mean that the same checks pass, so Python checks each kind of call once.
std::string records_of(ffi::PackedArgs args) {
  constexpr int kNone = -1, kNotATensor = -2;
  std::string records;
  records.reserve(1024);
  const auto add = [&](auto... values) {
    const int64_t words[] = {int64_t(values)...};
    records.append(reinterpret_cast<const char*>(words), sizeof words);
  };
  for (int i = 0; i < args.size(); ++i) {
    const auto t = args[i] == nullptr ? std::nullopt : args[i].try_cast<Tensor>();
    if (!t) {
      add(args[i] == nullptr ? kNone : kNotATensor);
      continue;
    }
    const DLDevice device = t->device();
    add(t->ndim(), t->dtype().code, t->dtype().bits, device.device_type,
        device.device_type == kDLCPU ? 0 : device.device_id,
        (reinterpret_cast<uintptr_t>(t->data_ptr()) + t->byte_offset()) % 16);
    for (int axis = 0; axis < t->ndim(); ++axis) add(t->size(axis), t->size(axis) > 1 ? t->stride(axis) : 0);
  }
  return records;
}
void describe(ffi::PackedArgs args, ffi::Any* result) { *result = ffi::Bytes(records_of(args)); }

// Names the place in which a plan stays valid: minus the id of the capture under way, or else the stream.
int64_t context(Tensor any, int64_t capture_id) {
  void* stream = launch_on(any.device(), 0).stream;
  uint64_t id = 0;
  call<CaptureIdFunction>(capture_id, stream, &id);
  return id ? -int64_t(id) : reinterpret_cast<int64_t>(stream);
}

int64_t mapped_words(int64_t function, int device, int count) {
  uint64_t* words = nullptr;
  call<MappedWordsFunction>(function, device, count, &words);
  return reinterpret_cast<int64_t>(words);
}

PlanArgs plan_args(const PlanHeader& header) {
  PlanArgs args = {{header.device, nullptr, header.workers, header.workers}, header.shape()};
  args.max_positions = header.layout.max_positions;
  args.attends = header.layout.attends != 0;
  args.tiling = reinterpret_cast<TilingFunction*>(header.tiling);
  return args;
}

void plan_bytes(ffi::PackedArgs arguments, ffi::Any* result) {
  const auto header = Reader(arguments).unpack<PlanHeader>();
  const PlanArgs args = plan_args(header);
  int64_t bytes = 0;
  call<PlanBytesFunction>(header.plan_bytes, &args, &bytes);
  *result = bytes;
}

void plan(ffi::PackedArgs arguments, ffi::Any*) {
  Reader r(arguments);
  const Planned p = {r};
  PlanArgs args = plan_args(p.header);
  args.launch = p.launch, args.mask = p.mask(), args.table = p.table(), args.plan = p.plan;
  // The fields of Lengths in fd_attention/core/plan.py, then the flag.
  args.lengths = {LengthsForm(r.next<int>()),
                  Argument(r).data<int>(),
                  Argument(r).data<int>(),
                  Select(r.next<int>()),
                  p.metadata.prompt.data<int>(),
                  Argument(r).data<int>(),
                  r.next<int>()};
  const Argument slots = r, positions = r;
  args.slots = slots.integers(), args.positions = positions.integers();
  const auto tokens = [&](const Argument& t, int each) { return t ? t.count() / each : p.shape.tokens; };
  args.described_tokens = int(
      std::min<int64_t>({tokens(slots, 1), tokens(positions, 1), tokens(p.metadata.offsets, 2), INT32_MAX}));
  args.fault = {reinterpret_cast<uint64_t*>(r.next<int64_t>()), r.next<uint32_t>()};
  call<PlanFunction>(p.header.plan, &args);
}

Prologue prologue_of(const Operands& t, const Numbers& n) {
  Prologue prologue = {t.input_scale.data<float>(), t.bias.data(), t.rope.floats()};
  if (const int axes = t.rope.ndim(); axes == 2) {  // [positions, cosines then sines]
    prologue.sin = t.rope.floats(n.rotary_dim / 2);
    prologue.rope_stride = t.rope.stride(0);
  } else if (t.rope) {  // [2, 1, positions, 1, columns], or one of those for each sequence
    prologue.sin = t.rope.floats(t.rope.stride(axes - 5));
    prologue.rope_stride = t.rope.stride(axes - 3);
    prologue.rope_seq_stride = axes == 6 ? t.rope.stride(0) : 0;
  }
  prologue.rotary_dim = n.rotary_dim, prologue.neox = n.neox, prologue.norm_first = n.norm_first;
  prologue.q_norm = {t.q_norm.floats(), n.q_eps}, prologue.k_norm = {t.k_norm.floats(), n.k_eps};
  return prologue;
}

// A q of two axes is the fused [tokens, (q_heads + 2 * kv_heads) * dim], and holds k and v too.
WriteArgs write_args(const Planned& p, const Operands& t, const Numbers& n) {
  const Shape& s = p.shape;
  const bool fused = t.q.ndim() == 2;
  WriteArgs args = {p.launch, s, t.q.rows(s.qk_dim), (fused ? t.q : t.k).rows(s.qk_dim, s.q_heads),
                    (fused ? t.q : t.v).rows(s.v_dim, s.q_heads + s.kv_heads)};
  args.key_cache = p.key_cache(t, n), args.value_cache = p.value_cache(t, n);
  args.prologue = prologue_of(t, n), args.plan = p.plan;
  return args;
}

// A layer's work, in one call to spare the host's time: the write if asked for, attention if there is an
// `out`, and then the quantised copy of that if there is one. After a write, q is in `out`.
void run(ffi::PackedArgs arguments, ffi::Any*) {
  Reader r(arguments);
  const Planned p = {r};
  const bool plan_settled = r.next<bool>(), writes = r.next<bool>();
  const auto n = r.unpack<Numbers>();
  const Argument out = r, lse = r, quantised = r;
  const Operands t = {r};
  const Shape& s = p.shape;
  if (writes) {
    WriteArgs args = write_args(p, t, n);
    args.q_out = out.rows(s.qk_dim);
    call<WriteFunction>(p.header.write, &args);
  }
  if (out) {
    const AttendArgs args = {p.launch,
                             s,
                             p.mask(),
                             (writes ? out : t.q).rows(s.qk_dim),
                             out.rows(s.v_dim),
                             p.key_cache(t, n),
                             p.value_cache(t, n),
                             p.table(),
                             n.scale,
                             n.soft_cap,
                             t.slopes.floats(),
                             t.sinks.floats(),
                             lse.data<float>(),
                             p.plan,
                             plan_settled || writes};
    call<AttendFunction>(p.header.attend, &args);
  }
  if (quantised) {
    const QuantiseArgs args = {p.launch,
                               s,
                               out.data(),
                               quantised.data<uint8_t>(),
                               n.out_fp8 != 0,
                               t.shift.floats(),
                               t.smooth.floats(),
                               n.out_scale,
                               n.out_lowest,
                               n.out_highest,
                               p.plan};
    call<QuantiseFunction>(p.header.quantise, &args);
  }
}

// run(), if the operands and the context are still those that were checked and planned for. Returns whether
// so. It takes the records that begin with the Operands', the function and the result of context(), and then
// the arguments of run().
void run_again(ffi::PackedArgs arguments, ffi::Any* result) {
  constexpr int kOwn = 3, kOperands = (sizeof(Operands) - sizeof(Reader*)) / sizeof(Argument);
  const auto records = arguments[0].cast<ffi::Bytes>();
  const std::string now = records_of(arguments.Slice(arguments.size() - kOperands));
  const bool same =
      std::string_view(records.data(), records.size()).substr(0, now.size()) == now &&
      context(arguments[kOwn].cast<Tensor>(), arguments[1].cast<int64_t>()) == arguments[2].cast<int64_t>();
  if (same) run(arguments.Slice(kOwn), result);
  *result = same;
}

// The write, which also leaves its results in the fused `finished`, and then the gather into k and v.
void write_and_gather(ffi::PackedArgs arguments, ffi::Any*) {
  Reader r(arguments);
  const Planned p = {r};
  const auto n = r.unpack<Numbers>();
  const Argument finished = r, k = r, v = r;
  const Operands t = {r};
  const Shape& s = p.shape;
  WriteArgs write = write_args(p, t, n);
  write.q_out = finished.rows(s.qk_dim);
  write.k_out = finished.rows(s.qk_dim, s.q_heads);
  write.v_out = finished.rows(s.v_dim, s.q_heads + s.kv_heads);
  call<WriteFunction>(p.header.write, &write);
  const GatherArgs gather = {p.launch,    s,           write.key_cache,  write.value_cache, p.table(),
                             write.k_out, write.v_out, k.rows(s.qk_dim), v.rows(s.v_dim),   int(k.size(0)),
                             p.plan};
  call<GatherFunction>(p.header.gather, &gather);
}

ffi::String cpu_kernels() { return cpu::families_here(); }

template <auto kFunction>
ffi::Function packed() {
  return ffi::Function::FromPacked(kFunction);
}

}  // namespace
}  // namespace fda

// The first six take no arguments and return the function of that name.
TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe, fda::packed<fda::describe>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan_bytes, fda::packed<fda::plan_bytes>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan, fda::packed<fda::plan>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, fda::packed<fda::run>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run_again, fda::packed<fda::run_again>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(write_and_gather, fda::packed<fda::write_and_gather>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(context, fda::context);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mapped_words, fda::mapped_words);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_kernels, fda::cpu_kernels);
