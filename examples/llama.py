"""Llama and its close relatives in Paddle, on FlashAttentionBackend. It reads a Hugging Face folder."""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from rope import cos_sin
from safetensors.paddle import load_file

import fd_attention as fda

# Qwen2.5, a "qwen2", adds a bias to qkv. Qwen3 norms q and k. ERNIE's RoPE pairs neighbouring channels.
FAMILIES = ("llama", "qwen2", "qwen3", "ernie4_5")
SUPPORTED = {"hidden_act": "silu", "quantization_config": None} | dict.fromkeys(
    ("attention_bias", "mlp_bias", "use_bias", "use_sliding_window"), False
)


class Weights(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise ValueError(f"the checkpoint has no {name}; this example needs Hugging Face's names and layout")


class Llama:
    """Computes in float32, since Paddle's CPU has no 16-bit matmul. Attention has its own dtype."""

    def __init__(self, folder: Path, page_size: int) -> None:
        config = json.loads((folder / "config.json").read_text())
        if (family := config.get("model_type")) not in FAMILIES:
            raise ValueError(f"this example runs {', '.join(FAMILIES)}, but the model_type is {family!r}")
        for name, value in SUPPORTED.items():
            if config.get(name, value) != value:
                raise ValueError(f"this example needs {name}={value!r}, but the model has {config[name]!r}")
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        self.max_len: int = config["max_position_embeddings"]
        self.rotary_embs = rotary_table(config, head_dim)

        # What the backend reads of FastDeploy's FDConfig.
        fd_config = SimpleNamespace(
            model_config=SimpleNamespace(head_dim=head_dim, max_model_len=self.max_len),
            cache_config=SimpleNamespace(block_size=page_size),
        )
        kv_heads = config.get("num_key_value_heads", heads)
        self.backend = fda.FlashAttentionBackend(fd_config, kv_heads, heads, head_dim)

        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise FileNotFoundError(f"{folder} has no .safetensors file")
        device = paddle.get_device()
        weights = Weights((n, w.astype("float32").to(device)) for f in files for n, w in load_file(f).items())
        self.eps = config["rms_norm_eps"]
        self.embedding, self.norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        tied = config.get("tie_word_embeddings", "lm_head.weight" not in weights)
        self.head = self.embedding if tied else weights["lm_head.weight"]
        self.layers = [Layer(weights, i, config, self.backend) for i in range(config["num_hidden_layers"])]

    def new_caches(self, num_pages: int, dtype: str) -> list[Tensor]:
        """Each layer's caches in its format, in FastDeploy's order. From now on attention runs in `dtype`."""
        caches = []
        for layer in self.layers:
            layer.dtype, quant_type = dtype, layer.cache_quant_type_str
            shapes = self.backend.get_kv_cache_shape(num_pages, "int4_zp" if "int4" in quant_type else None)
            caches += [paddle.empty(shape, dtype if quant_type == "none" else "uint8") for shape in shapes]
            if quant_type == "block_wise_fp8":
                caches += [paddle.empty(shape[:3], dtype) for shape in shapes]
        return caches

    def __call__(self, step: fda.Step[Any], caches: list[Tensor], rows: Any = None) -> Tensor:
        """Runs a step. Returns the logits [rows, vocabulary] of `rows`, by default step.sampled_rows."""
        forward_meta = step.forward_meta(caches, self.rotary_embs)
        self.backend.init_attention_metadata(forward_meta)
        x = F.embedding(forward_meta.ids_remove_padding, self.embedding)  # [tokens, hidden], with no padding
        for layer in self.layers:
            x = layer(x, forward_meta)
        x = x.index_select(paddle.to_tensor(step.sampled_rows if rows is None else rows))
        return paddle.matmul(rms_norm(x, self.norm, self.eps), self.head, transpose_y=True)


class Layer:
    """One decoder layer. The backend reads its options here, as it does on FastDeploy's Attention layer."""

    cache_quant_type_str = "none"  # formats.py sets this and the scales
    dtype = "float32"  # of qkv
    on_written: Callable[[int], None] | None = None  # told the layer_id once the step's K and V are cached

    def __init__(
        self, weights: Weights, layer_id: int, config: dict[str, Any], backend: fda.FlashAttentionBackend
    ) -> None:
        def take(*names: str, kind: str = "weight") -> Tensor:
            """The named weights, side by side, as [inputs, outputs]. The originals are freed."""
            keys = [f"model.layers.{layer_id}.{name}.{kind}" for name in names]
            joined = paddle.concat([weights[key].t() for key in keys], -1)
            for key in keys:
                del weights[key]
            return joined

        family, qkv = config["model_type"], [f"self_attn.{letter}_proj" for letter in "qkv"]
        self.layer_id, self.eps, self.backend = layer_id, config["rms_norm_eps"], backend
        self.use_neox_rotary_style = is_neox(config)
        self.attention_norm, self.mlp_norm = take("input_layernorm"), take("post_attention_layernorm")
        self.qkv_proj, self.o_proj = take(*qkv), take("self_attn.o_proj")
        self.gate_up_proj, self.down_proj = take("mlp.gate_proj", "mlp.up_proj"), take("mlp.down_proj")
        self.bias = take(*qkv, kind="bias") if family == "qwen2" else None
        self.qk_norm = None  # [heads + kv_heads, head_dim]. It comes before RoPE, and the backend's after it
        if family == "qwen3":
            q_norm, k_norm = take("self_attn.q_norm"), take("self_attn.k_norm")
            self.qk_norm = paddle.stack([q_norm] * backend.num_heads + [k_norm] * backend.kv_num_heads)

    def project(self, x: Tensor) -> Tensor:
        qkv = F.linear(rms_norm(x, self.attention_norm, self.eps), self.qkv_proj, self.bias)
        if self.qk_norm is not None:
            count, head_dim = self.qk_norm.shape
            qk, v = qkv.reshape([len(x), -1, head_dim]).split([count, -1], 1)
            qkv = paddle.concat([rms_norm(qk, self.qk_norm, self.eps), v], 1).flatten(1)
        return qkv.astype(self.dtype)

    def __call__(self, x: Tensor, forward_meta: Any) -> Tensor:
        qkv = self.project(x)
        # RoPE, the cache write and attention, for prefill and decode rows alike.
        attended = self.backend.forward(None, None, None, qkv, None, None, self, forward_meta)
        if self.on_written:
            self.on_written(self.layer_id)
        x = x + attended.astype(x.dtype) @ self.o_proj
        return x + F.swiglu(rms_norm(x, self.mlp_norm, self.eps) @ self.gate_up_proj) @ self.down_proj


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # Paddle's float32 rsqrt on a CPU rounds a row differently according to its place in the batch.
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True).astype("float64") + eps).astype(x.dtype) * weight


def is_neox(config: dict[str, Any]) -> bool:
    return bool(config["model_type"] != "ernie4_5")


def rotary_table(config: dict[str, Any], head_dim: int) -> Tensor:
    """FastDeploy's table of cosines and sines, [2, 1, positions, 1, head_dim / 2], or for neox head_dim."""
    table = cos_sin(config, head_dim, default_theta=1e4 if is_neox(config) else 5e5)
    return paddle.to_tensor(np.tile(table, 1 + is_neox(config))[:, None, :, None])
