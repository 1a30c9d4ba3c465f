"""The attention layers of small models with random weights, against transformers' eager ones."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from cases import make_layer

import fd_attention as fda

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PAGE, HIDDEN, WINDOW = 16, 96, 20
LENGTHS = (75, 41)  # of the two sequences that share each step
YARN = {
    "rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "original_max_position_embeddings": 32,
    "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
}  # fmt: skip
GEMMA2 = {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 144}
# Heads, KV heads, head_dim and the rest. The first layer of gpt-oss and of Gemma-2 has the window.
MODELS = {
    "qwen3": (8, 2, 128, {}),
    "gpt_oss": (8, 1, 64, {"sliding_window": WINDOW, "rope_parameters": YARN, "num_local_experts": 4}),
    "gemma2": (4, 2, 256, {"sliding_window": WINDOW} | GEMMA2),
    "ernie4_5": (10, 2, 128, {}),
}  # fmt: skip
TOLERANCE = 2e-5  # of a row's norm. Both sides are float32, whose sums of a few hundred terms differ by 1e-6


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Its idle threads would spin while the kernels' run."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@functools.cache
def recorded(name):
    """Each layer's module, and its inputs and outputs in transformers' own model, which makes the masks."""
    heads, kv_heads, dim, rest = MODELS[name]
    config = transformers.AutoConfig.for_model(
        name, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=dim, hidden_size=HIDDEN,
        intermediate_size=32, num_hidden_layers=2, vocab_size=8, max_position_embeddings=1024, **rest,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=torch.float32)
    model.eval().requires_grad_(False)
    cos, sin = model.rotary_emb(torch.zeros(1), torch.arange(max(LENGTHS))[None])
    layers = []
    for decoder in model.layers:
        module = decoder.self_attn
        for weight in module.parameters():  # the defaults give flat softmaxes, zero biases and unit norms
            weight.normal_(0, 1.5 * weight.shape[1] ** -0.5 if weight.ndim == 2 else 1)
        layer = SimpleNamespace(
            module=module, x=[], y=[], cos=cos[0, :, : dim // 2], sin=sin[0, :, : dim // 2]
        )

        def record(_, args, kwargs, result, layer=layer):
            layer.x.append(kwargs["hidden_states"][0])
            layer.y.append(result[0][0])

        module.register_forward_hook(record, with_kwargs=True)
        layers.append(layer)
    for length in LENGTHS:
        model(inputs_embeds=torch.randn(1, length, HIDDEN), use_cache=False)
    return layers


def through_paged_attention(device, name, layers, **changes):
    heads, kv_heads, dim, _ = MODELS[name]

    def build(number, layer):
        module = layer.module
        table = device.tensor(torch.cat([layer.cos, layer.sin], -1).numpy())
        options = {
            "scale": module.scaling,
            "sliding_window": getattr(module, "sliding_window", None),
            "logits_soft_cap": getattr(module, "attn_logit_softcapping", None),
            "rotary_emb": SimpleNamespace(cos_sin_cache=table, is_neox_style=name != "ernie4_5"),
            "sinks": device.tensor(module.sinks.numpy()) if name == "gpt_oss" else None,
        }
        for field in ("q_norm", "k_norm") * (name == "qwen3"):
            norm = getattr(module, field)
            options[field] = SimpleNamespace(
                weight=device.tensor(norm.weight.numpy()), eps=norm.variance_epsilon
            )
        sizes = {"num_heads": heads, "head_dim": dim, "num_kv_heads": kv_heads}
        return make_layer(device, **sizes, layer_num=number, **options | changes)

    ours = [build(*item) for item in enumerate(layers)]

    def run(step, caches, inputs):
        meta = step.forward_meta(caches)
        pages = device.numpy(meta.block_tables)[device.numpy(meta.batch_id_per_token), step.positions // PAGE]
        attn_metadata = SimpleNamespace(
            cu_seqlens_q=meta.cu_seqlens_q,
            context_lens=meta.seq_lens_decoder + meta.seq_lens_this_time,
            block_tables=meta.block_tables,
            slot_mapping=device.tensor(pages * PAGE + step.positions % PAGE),
        )
        position = device.tensor(step.positions)
        with fda.forward_context(attn_metadata, {f"layer_{i}": caches[2 * i : 2 * i + 2] for i in range(2)}):
            for attention, layer, x in zip(ours, layers, inputs, strict=True):
                q, k, v = (device.tensor(project(x).numpy()) for project in projections(layer.module))
                yield attention(None, q, k, v, position=position)

    return lambda *arguments: list(run(*arguments))


def through_the_backend(device, name, layers):
    """It has no scale and no norm before RoPE, so the model applies those, as FastDeploy's models do."""
    heads, kv_heads, dim, _ = MODELS[name]
    config = SimpleNamespace(
        model_config=SimpleNamespace(head_dim=dim, max_model_len=max(LENGTHS)),
        cache_config=SimpleNamespace(block_size=PAGE),
    )
    backend = fda.FlashAttentionBackend(config, kv_heads, heads, dim)
    table = device.tensor(torch.stack([layers[0].cos, layers[0].sin])[:, None, :, None].numpy())

    def attend(number, module, x, meta):
        layer = SimpleNamespace(
            layer_id=number,
            use_neox_rotary_style=name != "ernie4_5",
            sliding_window=getattr(module, "sliding_window", None) or 0,
            logits_soft_cap=getattr(module, "attn_logit_softcapping", None),
        )
        q, k, v = (x @ project.weight.T for project in projections(module))
        if name == "gpt_oss":
            layer.sinks = device.tensor(module.sinks.numpy())
            layer.qkv_bias = device.tensor(torch.cat([p.bias for p in projections(module)]).numpy())
        if name == "qwen3":
            q, k = (
                norm(t.view(len(x), -1, dim)).flatten(1)
                for norm, t in [(module.q_norm, q), (module.k_norm, k)]
            )
            layer.q_norm_weight = device.tensor(module.q_norm.weight.numpy())
            layer.k_norm_weight = device.tensor(module.k_norm.weight.numpy())
            layer.qk_norm_before_rope = True
        qkv = torch.cat([q * (module.scaling * dim**0.5), k, v], -1)
        return backend.forward(None, None, None, device.tensor(qkv.numpy()), None, None, layer, meta)

    def run(step, caches, inputs):
        backend.init_attention_metadata(meta := step.forward_meta(caches, table))
        return [attend(i, layers[i].module, x, meta) for i, x in enumerate(inputs)]

    return run


def projections(module):
    return module.q_proj, module.k_proj, module.v_proj


def worst_error(device, name, route, chunk, **changes):
    """Serves both sequences, `chunk` tokens of each in a step. Returns the worst row's relative error."""
    layers, (_, kv_heads, dim, _) = recorded(name), MODELS[name]
    run = route(device, name, layers, **changes)
    pool = fda.PagePool(10, PAGE, prefix_reuse=False)
    caches = [device.tensor(np.full((10, kv_heads, PAGE, dim), np.nan, np.float32)) for _ in range(4)]
    sequences = [fda.PagedSequence([0] * length) for length in LENGTHS]
    for sequence in sequences:
        pool.reserve(sequence)
    errors = []
    for start in range(0, max(LENGTHS), chunk):
        step = fda.Step(sequences, [min(chunk, sequence.num_pending) for sequence in sequences])
        inputs = [torch.cat([x[start : start + chunk] for x in layer.x]) for layer in layers]
        for layer, attended in zip(layers, run(step, caches, inputs), strict=True):
            got = layer.module.o_proj(torch.from_numpy(device.numpy(attended)))
            want = torch.cat([y[start : start + chunk] for y in layer.y])
            errors += ((got - want).norm(dim=-1) / want.norm(dim=-1)).tolist()
        step.commit()
    assert len(errors) == 2 * sum(LENGTHS)
    return np.max(errors)


@pytest.mark.parametrize("chunk", [max(LENGTHS), 23, 1], ids=["whole", "chunked", "token_by_token"])
@pytest.mark.parametrize("route", [through_paged_attention, through_the_backend])
@pytest.mark.parametrize("name", MODELS)
def test_attention_layers_match_transformers(cpu, name, route, chunk):
    assert worst_error(cpu, name, route, chunk) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "option", "wrong"),
    [
        ("qwen3", "q_norm", None),
        ("qwen3", "k_norm", None),
        ("gpt_oss", "sinks", None),
        ("gpt_oss", "sliding_window", None),
        ("gemma2", "sliding_window", None),
        ("gemma2", "logits_soft_cap", None),
        ("gemma2", "scale", 256**-0.5),
        ("ernie4_5", "rotary_emb", None),
    ],
)
def test_each_models_options_matter_at_these_weights(cpu, name, option, wrong):
    assert worst_error(cpu, name, through_paged_attention, max(LENGTHS), **{option: wrong}) > 0.05
