// The one unit that knows tvm-ffi: it turns tensors into the descriptors of rules/abi.h and calls a kernel
// library through a function's address. The first argument of a call is always a tensor on the call's device,
// because tvm-ffi takes the framework's current stream from it.
#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "binding/arguments.h"
#include "binding/mla.h"
#include "cpu/families.h"

namespace fda {
namespace {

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
  args.blocks = header.layout.blocks;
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
  args.claims_slots = r.next<bool>();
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

// A q of two axes is fused, and holds k and v too.
WriteArgs write_args(const Planned& p, const Operands& t, const Numbers& n) {
  const Shape& s = p.shape;
  // Python's checks are remembered by shape, and so see no address.
  if (t.key_cache.data() == t.value_cache.data() ||
      (by_token(s.format) && t.k_scale.data() == t.v_scale.data()))
    TVM_FFI_THROW(ValueError) << "cache write: K and V are given the same memory, for their caches or scales";
  const bool fused = t.q.ndim() == 2;
  WriteArgs args = {p.launch, s, t.q.rows(s.qk_dim),
                    (fused ? t.q : t.k).rows(s.qk_dim, s.fused_column(s.q_heads)),
                    (fused ? t.q : t.v).rows(s.v_dim, s.fused_column(s.q_heads + s.kv_heads))};
  args.key_cache = p.key_cache(t, n), args.value_cache = p.value_cache(t, n);
  args.prologue = prologue_of(t, n), args.plan = p.plan;
  return args;
}

// On a GPU the kernels look for themselves.
bool refuses_scales(const Planned& p, const Operands& t, const Numbers& n) {
  const bool bad = p.launch.device < 0 && has_bad_scale(p.shape, p.key_cache(t, n), p.value_cache(t, n));
  if (bad) report(*plan_flag(p.plan, p.shape), Fault::kScale, 0);
  return bad;
}

// A layer's work, in one call to spare the host's time: the write if asked for, attention if there is an
// `out`, and then the quantised copy of that if there is one. The write leaves q in `spare`, or else in
// `out`.
void run(ffi::PackedArgs arguments, ffi::Any*) {
  Reader r(arguments);
  const Planned p = {r};
  const bool plan_settled = r.next<bool>(), writes = r.next<bool>();
  const auto n = r.unpack<Numbers>();
  const Argument out = r, lse = r, quantised = r, spare = r;
  const Argument& finished_q = spare ? spare : out;
  const Operands t = {r};
  const Shape& s = p.shape;
  if (refuses_scales(p, t, n)) return;
  if (writes) {
    WriteArgs args = write_args(p, t, n);
    args.q_out = finished_q.rows(s.qk_dim);
    call<WriteFunction>(p.header.write, &args);
  }
  if (out) {
    const AttendArgs args = {p.launch,
                             s,
                             p.mask(),
                             (writes ? finished_q : t.q).rows(s.qk_dim),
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
                             plan_settled || writes,
                             p.header.layout.blocks};
    TVM_FFI_ICHECK(args.mask.is_plain() || args.q.data != args.out.data);
    call<AttendFunction>(p.header.attend, &args);
    if (!args.mask.is_plain()) call<AttendFunction>(p.header.recompute, &args);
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
  if (refuses_scales(p, t, n)) return;
  WriteArgs write = write_args(p, t, n);
  write.q_out = finished.rows(s.qk_dim);
  write.k_out = finished.rows(s.qk_dim, s.fused_column(s.q_heads));
  write.v_out = finished.rows(s.v_dim, s.fused_column(s.q_heads + s.kv_heads));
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

// The first seven take no arguments and return the function of that name.
TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe, fda::packed<fda::describe>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan_bytes, fda::packed<fda::plan_bytes>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(plan, fda::packed<fda::plan>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, fda::packed<fda::run>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run_again, fda::packed<fda::run_again>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(write_and_gather, fda::packed<fda::write_and_gather>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla, fda::packed<fda::mla>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mla_scratch_bytes, fda::packed<fda::mla_scratch_bytes>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(context, fda::context);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(mapped_words, fda::mapped_words);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cpu_kernels, fda::cpu_kernels);
