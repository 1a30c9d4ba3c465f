"""A Llama-style model in Paddle whose attention is FlashAttentionBackend. It reads a Hugging Face folder."""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from safetensors.paddle import load_file

import fd_attention as fda

SUPPORTED = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


class Llama:
    """Computes in float32, since Paddle's CPU has no 16-bit matmul. Attention has its own dtype."""

    def __init__(self, folder: Path, page_size: int) -> None:
        config = json.loads((folder / "config.json").read_text())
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
        weights = {n: w.astype("float32").to(device) for file in files for n, w in load_file(file).items()}
        self.eps = config["rms_norm_eps"]
        self.embedding, self.norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        self.head = self.embedding if config.get("tie_word_embeddings") else weights["lm_head.weight"]
        self.layers = [Layer(weights, i, self.eps, self.backend) for i in range(config["num_hidden_layers"])]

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
        """Runs a step. Returns the logits [rows, vocabulary] of `rows`, or by default those of step.ready."""
        forward_meta = step.forward_meta(caches, self.rotary_embs)
        self.backend.init_attention_metadata(forward_meta)
        x = F.embedding(forward_meta.ids_remove_padding, self.embedding)  # [tokens, hidden], with no padding
        for layer in self.layers:
            x = layer(x, forward_meta)
        x = x.index_select(paddle.to_tensor(step.last_rows if rows is None else rows))
        return paddle.matmul(rms_norm(x, self.norm, self.eps), self.head, transpose_y=True)


class Layer:
    """One decoder layer. The backend reads its options here, as it does on FastDeploy's Attention layer."""

    use_neox_rotary_style = True
    cache_quant_type_str = "none"  # formats.py sets this and the scales
    dtype = "float32"  # of qkv
    on_written: Callable[[int], None] | None = None  # told the layer_id once the step's K and V are cached

    def __init__(
        self, weights: dict[str, Tensor], layer_id: int, eps: float, backend: fda.FlashAttentionBackend
    ) -> None:
        def take(*names: str) -> Tensor:
            """The named weights, side by side, as [inputs, outputs]."""
            return paddle.concat([weights.pop(f"model.layers.{layer_id}.{n}.weight").t() for n in names], -1)

        self.layer_id, self.eps, self.backend = layer_id, eps, backend
        self.attention_norm, self.mlp_norm = take("input_layernorm"), take("post_attention_layernorm")
        self.qkv_proj = take("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.o_proj = take("self_attn.o_proj")
        self.gate_up_proj, self.down_proj = take("mlp.gate_proj", "mlp.up_proj"), take("mlp.down_proj")

    def __call__(self, x: Tensor, forward_meta: Any) -> Tensor:
        qkv = (rms_norm(x, self.attention_norm, self.eps) @ self.qkv_proj).astype(self.dtype)
        # RoPE, the cache write and attention, for prefill and decode rows alike.
        attended = self.backend.forward(None, None, None, qkv, None, None, self, forward_meta)
        if self.on_written:
            self.on_written(self.layer_id)
        x = x + attended.astype(x.dtype) @ self.o_proj
        return x + F.swiglu(rms_norm(x, self.mlp_norm, self.eps) @ self.gate_up_proj) @ self.down_proj


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


def rotary_table(config: dict[str, Any], head_dim: int) -> Tensor:
    """FastDeploy's table for neox RoPE: cosines and sines, [2, 1, positions, 1, head_dim]."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError(f"this example has no RoPE scaling, but the model asks for {rope}")
    theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    angles = np.outer(np.arange(config["max_position_embeddings"]), np.tile(frequencies, 2))
    return paddle.to_tensor(np.stack([np.cos(angles), np.sin(angles)])[:, None, :, None].astype(np.float32))
