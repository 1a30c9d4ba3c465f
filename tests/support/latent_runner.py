"""Drives the backends for MLA_ATTN and DSA_ATTN as FastDeploy's runner and its DeepSeek models do."""

from types import SimpleNamespace

import numpy as np
import reference
from assertions import assert_output, assert_same_bits
from devices import BF16
from latents import SCALE, LatentCase, decode_latents, encode_latents, fastdeploy_indices, random_indices
from runner import ForwardMeta, ForwardMode, Resident, make_config, meta_arrays
from steps import Step

import fd_attention as fda

LAYERS, TOP_K = 2, 24
# Prompts, decodes, an empty slot, drafts and a one-token prompt. No prompt has a cached prefix.
MIXED = [(0, 37), (200, 1), (0, 75), (0, 0), (129, 4), (63, 1), (0, 1), (62, 3)]


def make_latent_config(page_size=64, dtype="bfloat16", **settings):
    """Settings are named section__field."""
    config = make_config(56, page_size, dtype=dtype)
    vars(config.model_config).update(
        kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128, index_head_dim=128,
        index_topk=TOP_K, num_hidden_layers=LAYERS,
        rope_scaling={"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
    )  # fmt: skip
    for path, value in settings.items():
        section, name = path.split("__")
        setattr(vars(config).setdefault(section, SimpleNamespace()), name, value)
    return config


class _Runner(Resident):
    """Each layer is a LatentCase, whose cache holds what the step should leave in it."""

    def __init__(self, device, step, heads=8, dtype=BF16, **settings):
        step, self.heads, self.dtype = Step.of(step), heads, dtype
        self.config = make_latent_config(step.page_size, dtype.name, **settings)
        self.backend = self.kind(self.config, kv_num_heads=heads, num_heads=heads, head_dim=56)
        self.layers = [SimpleNamespace(layer_id=i, sliding_window=0, out_scale=-1) for i in range(LAYERS)]
        self.cases, before = [], {}
        rng, (rows, _, *slots) = np.random.default_rng(5), step.new_tokens()
        for i in range(LAYERS):
            case = LatentCase(step, heads, self.format, dtype)
            case.q, case.new = (step.random_rows(rng, shape, dtype) for shape in [(heads, 576), (576,)])
            before[f"cache{i}"] = case.cache[:, None].copy()
            case.cache[tuple(slots)] = encode_latents(self.format, case.new[rows], dtype)
            self.cases.append(case)
        lengths = meta_arrays(step) | {"cu_seqlens_k": np.cumsum([0, *step.kv_lens], dtype="i4")}
        self.settle(device, step, lengths | before)
        index_cache = [None] * (self.format != "plain")
        self.meta = ForwardMeta(
            **{name: self.tensors[name] for name in lengths}, forward_mode=ForwardMode.MIXED,
            caches=[cache for name in before for cache in (self.tensors[name], *index_cache)],
            max_len_tensor_cpu=device.tensor(np.zeros(9, np.int32), host=True),
        )  # fmt: skip

    def arguments(self, i, q, k, v, rows=slice(None)):
        new = self.cases[i].new[rows]
        return q, k, v, None, new[:, :512], new[:, None, 512:]

    def tensors_of(self, arrays):
        return [None if array is None else self.device.tensor(array) for array in arrays]

    def call(self, i, q, k, v, meta=None, rows=slice(None)):
        tensors = self.tensors_of(self.arguments(i, q, k, v, rows))
        return self.device.numpy(self.backend.forward(*tensors, self.layers[i], meta or self.meta))

    def caches(self):
        return [self.device.numpy(cache)[:, 0] for cache in self.meta.caches if cache is not None]

    def check(self, init=True):
        __tracebackhide__ = True
        if init:
            self.backend.init_attention_metadata(self.meta)
        outs = [self.check_layer(i) for i in range(LAYERS)]
        for got, case in zip(self.caches(), self.cases, strict=True):
            assert_same_bits(got, case.cache, "the cache")
        return outs


class DenseRunner(_Runner):
    """With `expands_prefix` it is the later model, whose k and v begin with each slot's cached tokens.

    With `by_slot` its decode call has a row for each slot.
    """

    kind, format, expands_prefix, by_slot = fda.MLAAttentionBackend, "plain", False, False

    def prefill_inputs(self, i):
        """q, k and v, and the result."""
        step, case = self.step, self.cases[i]
        latents, starts = case.new.astype(np.float64), step.cu_seqlens_q
        if self.expands_prefix:
            latents = np.concatenate(
                [decode_latents("plain", case.cache[case.slots(s)]) for s in step.live()]
            )
            starts = np.cumsum([0, *step.kv_lens])
        kv_b_proj = np.random.default_rng(i).normal(0, 512**-0.5, (512, self.heads * 256))
        k, v = np.split((latents[:, :512] @ kv_b_proj).reshape(-1, self.heads, 256), 2, -1)
        k = np.concatenate([k, latents[:, None, 512:].repeat(self.heads, 1)], -1).astype(self.dtype)
        q, v = case.q[..., :192], np.pad(v, [(0, 0), (0, 0), (0, 64)]).astype(self.dtype)
        want = reference.empty(step.tokens, self.heads, 192)
        for seq in np.flatnonzero(step.prompt):
            rows, keys = step.rows(seq), np.arange(starts[seq], starts[seq + 1])
            hidden = reference.hidden_keys(keys[-step.new[seq] :], keys)
            want.put(rows, reference.attend(q[rows], k[keys], v[keys], hidden, scale=SCALE))
        return q, k, v, want

    def decode_inputs(self, i):
        return self.cases[i].q.reshape(self.step.tokens, -1), None, None

    def decode(self, i):
        if not self.by_slot:
            return self.call(i, *self.decode_inputs(i))
        step, (q, *_) = self.step, self.decode_inputs(i)
        live = np.flatnonzero(step.cached * step.new)
        rows = np.full((len(step.new), q.shape[1]), np.nan, q.dtype)
        rows[live] = q[step.cu_seqlens_q[live]]
        self.meta.cache_seqlens = self.device.tensor(
            np.where(step.cached > 0, step.cached + 1, 0).astype("i4")
        )
        result = self.call(i, rows, None, None)
        out = np.zeros((step.tokens, result.shape[1]), result.dtype)
        out[step.cu_seqlens_q[live]] = result[live]
        return out

    def check_layer(self, i):
        """Where both calls are made, each must leave the other's rows 0, since some models add them."""
        step, maxima = self.step, self.device.numpy(self.meta.max_len_tensor_cpu)
        if maxima[1]:
            *inputs, want = self.prefill_inputs(i)
            assert_output(self.call(i, *inputs), want, step)
        if maxima[2]:
            out, want = self.decode(i), self.cases[i].expected()
            for seq in np.flatnonzero(step.prompt) if maxima[1] else ():
                want.out[step.rows(seq)], want.lse[step.rows(seq)] = 0, -np.inf
            assert out.shape == (step.tokens, self.heads * 512)
            assert_output(out.reshape(want.out.shape), want, step)


class SparseRunner(_Runner):
    kind, format = fda.DSAAttentionBackend, "fp8_ds_mla"

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        for i, case in enumerate(self.cases):
            case.indices = random_indices(self.step, TOP_K, i)
            case.indices[0] = -1

    def selection(self, i):
        return fastdeploy_indices(self.cases[i])[:, None]

    def decode_inputs(self, i):
        return self.cases[i].q, self.cases[i].new[:, None], self.selection(i)

    def attend(self, i, selection=None):
        q, k, own = self.decode_inputs(i)
        return self.call(i, q, k, own if selection is None else selection)

    def check_layer(self, i):
        return self.cases[i].verify_output(self.device, self.attend(i))[0]
