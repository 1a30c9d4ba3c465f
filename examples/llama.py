"""A Llama-style model in Paddle whose attention is FlashAttentionBackend. It reads a Hugging Face folder."""

import json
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
    """Computes in float32, since Paddle's CPU has no 16-bit matmul. Attention runs in the cache's dtype."""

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
        """A key cache and a value cache for each layer, in FastDeploy's order."""
        shapes = self.backend.get_kv_cache_shape(num_pages)
        return [paddle.empty(shape, dtype) for _ in self.layers for shape in shapes]

    def __call__(self, step: fda.Step[Any], caches: list[Tensor]) -> Tensor:
        """Runs a step, and returns the logits of step.ready: [sequences, vocabulary]."""
        forward_meta = step.forward_meta(caches, self.rotary_embs)
        self.backend.init_attention_metadata(forward_meta)
        x = F.embedding(forward_meta.ids_remove_padding, self.embedding)  # [tokens, hidden], with no padding
        for layer in self.layers:
            x = layer(x, forward_meta)
        x = rms_norm(x.index_select(paddle.to_tensor(step.last_rows)), self.norm, self.eps)
        return paddle.matmul(x, self.head, transpose_y=True)


class Layer:
    """One decoder layer. The backend reads its options here, as it does on FastDeploy's Attention layer."""

    use_neox_rotary_style = True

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
        qkv = (rms_norm(x, self.attention_norm, self.eps) @ self.qkv_proj).astype(
            forward_meta.caches[0].dtype
        )
        # RoPE, the cache write and attention, for prefill and decode rows alike.
        attended = self.backend.forward(None, None, None, qkv, None, None, self, forward_meta)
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
