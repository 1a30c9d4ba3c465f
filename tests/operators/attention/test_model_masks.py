"""The masks and M-RoPE of small models with random weights, against transformers' eager attention."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
from cases import make_layer

import fd_attention as fda

from .test_models import TOLERANCE, _one_torch_thread, torch, transformers  # noqa: F401

TOKENS, HEADS, KV_HEADS, DIM, PAGE = 70, 4, 2, 32, 48
TEXT = {
    "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": DIM, "vocab_size": 8,
    "hidden_size": HEADS * DIM, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def record(monkeypatch, family, config, **inputs):
    """Each layer's projected q and k, the q, k and v that attention gets, and its result."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=torch.float32)
    model.eval().requires_grad_(False)
    module, layers, projected = (
        importlib.import_module(f"transformers.models.{family}.modeling_{family}"),
        [],
        {},
    )
    eager = module.eager_attention_forward

    def attention(layer, q, k, v, *args, **keywords):
        out, weights = eager(layer, q, k, v, *args, **keywords)
        q, k, v = (x[0].transpose(0, 1).numpy() for x in (q, k, v))
        layers.append(SimpleNamespace(module=layer, q=q, k=k, v=v, out=out[0].numpy(), **projected))
        return out, weights

    for name, part in model.named_modules():
        if name.endswith(("q_proj", "k_proj")):
            part.weight.normal_(0, 1.5 * part.weight.shape[1] ** -0.5)
            part.register_forward_hook(
                lambda _, __, y, name=name: projected.update({name[-6:]: y[0].numpy()})
            )
    monkeypatch.setattr(module, "eager_attention_forward", attention)
    model(inputs_embeds=torch.randn(1, TOKENS, HEADS * DIM), use_cache=False, **inputs)
    assert len(layers) == 2
    return layers


def worst_error(device, layer, attend, cuts):
    """Serves the tokens in steps that end at `cuts`, through attend(rows, caches, lengths)."""
    caches = [device.tensor(np.full((2, KV_HEADS, PAGE, DIM), np.nan, np.float32)) for _ in "kv"]
    outs = []
    for start, end in zip([0, *cuts], [*cuts, TOKENS], strict=True):
        lengths = [device.tensor(np.int32(x)) for x in ([0, end - start], [end], [[1, 0]])]
        outs.append(device.numpy(attend(slice(start, end), caches, lengths)).reshape(-1, HEADS, DIM))
    return (
        np.linalg.norm(np.concatenate(outs) - layer.out, axis=-1) / np.linalg.norm(layer.out, axis=-1)
    ).max()


def masked_error(device, layer, cuts, key_ranges=None, **options):
    def attend(rows, caches, lengths):
        q, k, v = (device.tensor(x[rows]) for x in (layer.q, layer.k, layer.v))
        ranges = None if key_ranges is None else device.tensor(key_ranges[rows])
        return fda.write_and_attend(
            q, k, v, *caches, fda.Batch(*lengths), scale=layer.module.scaling, key_ranges=ranges, **options
        )

    return worst_error(device, layer, attend, cuts)


def test_gemma_3_sees_whole_images_beside_its_window(cpu, monkeypatch):
    text = TEXT | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    images, types = [(5, 14), (30, 40)], torch.zeros(1, TOKENS, dtype=torch.long)
    ranges = np.stack([np.zeros(TOKENS), np.arange(TOKENS) + 1], 1).astype(np.int32)
    for start, end in images:
        types[0, start:end], ranges[start:end, 1] = 1, end
    layers = record(monkeypatch, "gemma3", config, token_type_ids=types)
    for layer, window in zip(layers, (12, None), strict=True):
        for cuts in ([], [20, 41, 42]):
            assert masked_error(cpu, layer, cuts, ranges, window=window) < TOLERANCE
        assert masked_error(cpu, layer, [], window=window) > 0.05
    assert masked_error(cpu, layers[0], [], ranges) > 0.05


def test_llama_4_keeps_to_its_chunks(cpu, monkeypatch):
    fields = {
        "attention_chunk_size": 24,
        "no_rope_layers": [1, 0],
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
    }
    layers = record(monkeypatch, "llama4", transformers.Llama4TextConfig(**TEXT, **fields))
    for layer, chunk in zip(layers, (24, None), strict=True):
        for cuts in ([], [23, 24, 25, 60]):
            assert masked_error(cpu, layer, cuts, chunk=chunk) < TOLERANCE
    assert masked_error(cpu, layers[0], [], window=24) > 0.05


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_qwen_vl_turns_each_frequency_by_its_own_axis(cpu, monkeypatch, family):
    interleaved, sections = family == "qwen3_vl", [6, 5, 5] if family == "qwen3_vl" else [4, 6, 6]
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = transformers.AutoConfig.for_model(f"{family}_text", **TEXT, rope_parameters=rope)
    positions = np.random.default_rng(0).integers(50, size=(3, TOKENS), dtype=np.int32)
    layer = record(monkeypatch, family, config, position_ids=torch.tensor(positions)[:, None].long())[0]
    angles = np.outer(np.arange(50), 100.0 ** (-np.arange(0, DIM, 2) / DIM))
    table = cpu.tensor(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))
    norms = {
        name: SimpleNamespace(weight=cpu.tensor(norm.weight.numpy()), eps=norm.variance_epsilon)
        for name, norm in layer.module.named_children()
        if name.endswith("_norm")
    }

    def error(interleaved):
        rotary_emb = SimpleNamespace(
            cos_sin_cache=table, is_neox_style=True, mrope_section=sections, mrope_interleaved=interleaved
        )
        attention = make_layer(cpu, HEADS, DIM, DIM**-0.5, KV_HEADS, rotary_emb=rotary_emb, **norms)

        def attend(rows, caches, lengths):
            q, k, v = (cpu.tensor(x[rows]) for x in (layer.q_proj, layer.k_proj, layer.v))
            return attention(None, q, k, v, caches, fda.Batch(*lengths), cpu.tensor(positions[:, rows]))

        return worst_error(cpu, layer, attend, [50, 51])

    assert error(interleaved) < TOLERANCE
    assert error(not interleaved) > 0.05
