// The call behind every MLA operation.
#pragma once

#include "binding/arguments.h"
#include "rules/mla.h"

namespace fda {

// These two mirror fd_attention/core/mla/signature.py.
struct MlaNumbers {
  int format, neox;
  float scale, k_scale, eps, index_eps;
};
struct MlaOperands {
  Reader& r;
  Argument q = r, latent = r, k_rope = r, index_k = r, latent_cache = r, index_cache = r, k_scale = r;
  Argument cos_sin = r, norm = r, index_norm = r, index_bias = r, weights = r, indices = r;
  Argument out = r, lse = r, chosen = r;
};

inline Indices indices_of(const Argument& t) {
  return t ? Indices{t.data<int>(), t.stride(0), int(t.size(1))} : Indices{};
}

inline MlaArgs read_mla(Reader& r) {
  const Planned p = {r};
  MlaArgs args = {p.launch, p.shape, p.table(), p.metadata.prompt.data<int>(), p.plan};
  args.fault = {reinterpret_cast<uint64_t*>(r.next<int64_t>()), r.next<uint32_t>()};
  const auto n = r.unpack<MlaNumbers>();
  const MlaOperands t = {r};
  if (const Argument& c = t.latent_cache) {
    args.latent_cache = {c.data<uint8_t>(),      c.stride(0) * c.item_bytes(), c.stride(1) * c.item_bytes(),
                         LatentFormat(n.format), t.k_scale.floats(),           n.k_scale};
  }
  if (const Argument& c = t.index_cache) args.index_cache = {c.data<uint8_t>(), c.stride(0), int(c.size(1))};
  args.latent = t.latent.rows(0), args.k_rope = t.k_rope.rows(0), args.index_k = t.index_k.rows(0);
  args.q = t.q.rows(0), args.out = t.out.rows(0);
  if (t.cos_sin) {
    args.prologue.cos = t.cos_sin.floats(), args.prologue.sin = t.cos_sin.floats(kRopeDim / 2);
    args.prologue.rope_stride = t.cos_sin.stride(0), args.prologue.rotary_dim = kRopeDim;
  }
  args.prologue.neox = n.neox, args.prologue.k_norm = {t.norm.floats(), n.eps};
  args.index_norm = {t.index_norm.floats(), n.index_eps}, args.index_bias = t.index_bias.floats();
  args.weights = t.weights.floats(), args.weights_stride = t.weights ? t.weights.stride(0) : 0;
  args.indices = indices_of(t.indices), args.chosen = indices_of(t.chosen);
  args.scale = n.scale, args.lse = t.lse.data<float>();
  return args;
}

inline void mla(ffi::PackedArgs arguments, ffi::Any*) {
  Reader r(arguments);
  const auto function = r.next<int64_t>();
  const Argument scratch = r;
  const bool prepared = r.next<bool>();
  MlaArgs args = read_mla(r);
  args.scratch = scratch.data(), args.prepared = prepared;
  if (args.launch.device < 0 && refuses_scale(args, true)) return;
  call<MlaFunction>(function, &args);
}

inline void mla_scratch_bytes(ffi::PackedArgs arguments, ffi::Any* result) {
  Reader r(arguments);
  const auto function = r.next<int64_t>();
  const MlaArgs args = read_mla(r);
  int64_t bytes;
  call<MlaBytesFunction>(function, &args, &bytes);
  *result = bytes;
}

}  // namespace fda
