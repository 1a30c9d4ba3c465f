"""Llama and its close relatives in Paddle, on FlashAttentionBackend. It reads a Hugging Face folder."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from functools import partial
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

SUPPORTED = {"hidden_act": "silu", "quantization_config": None} | dict.fromkeys(
    ("attention_bias", "mlp_bias", "use_bias", "use_sliding_window"), False
)


class Weights(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise ValueError(f"the checkpoint has no {name}; this example needs Hugging Face's names and layout")

    def take(self, layer: int, *names: str, kind: str = "weight") -> Tensor:
        """A layer's named weights, side by side, as [inputs, outputs]. The originals are freed."""
        keys = [f"model.layers.{layer}.{name}.{kind}" for name in names]
        joined = paddle.concat([self[key].t() for key in keys], -1)
        for key in keys:
            del self[key]
        return joined


class Llama:
    """Computes in float32, since Paddle's CPU has no 16-bit matmul. Attention has its own dtype."""

    # Qwen2.5, a "qwen2", adds a bias to qkv. Qwen3 norms q and k. ERNIE's RoPE pairs neighbouring channels.
    families: tuple[str, ...] = ("llama", "qwen2", "qwen3", "ernie4_5")

    def __init__(self, folder: Path, page_size: int) -> None:
        config = self.read_config(folder)
        for name, value in SUPPORTED.items():
            if config.get(name, value) != value:
                raise ValueError(f"this example needs {name}={value!r}, but the model has {config[name]!r}")
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        self.max_len: int = config["max_position_embeddings"]
        self.rotary_embs = self.rotary_table(config, head_dim)

        # What the backend reads of FastDeploy's FDConfig.
        fd_config = SimpleNamespace(
            model_config=SimpleNamespace(head_dim=head_dim, max_model_len=self.max_len),
            cache_config=SimpleNamespace(block_size=page_size),
        )
        kv_heads = config.get("num_key_value_heads", heads)
        self.backend = fda.FlashAttentionBackend(fd_config, kv_heads, heads, head_dim)

        device = paddle.get_device()
        weights = Weights((name, w.astype("float32").to(device)) for name, w in self.read_weights(folder))
        self.eps = config["rms_norm_eps"]
        self.embedding, self.norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        tied = config.get("tie_word_embeddings", "lm_head.weight" not in weights)
        self.head = self.embedding if tied else weights["lm_head.weight"]
        self.blocks = self.make_blocks(weights, config)
        self.layers = [block for block in self.blocks if isinstance(block, Layer)]  # those with a KV cache

    def read_config(self, folder: Path) -> dict[str, Any]:
        return read_config(folder, self.families)

    def read_weights(self, folder: Path) -> Iterator[tuple[str, Tensor]]:
        if not (files := sorted(folder.glob("*.safetensors"))):
            raise FileNotFoundError(f"{folder} has no .safetensors file")
        for file in files:
            yield from load_file(file).items()

    def rotary_table(self, config: dict[str, Any], head_dim: int) -> Tensor:
        """FastDeploy's cosines and sines, [2, 1, positions, 1, head_dim / 2], or for neox head_dim."""
        table = cos_sin(config, head_dim, default_theta=1e4 if is_neox(config) else 5e5)
        return paddle.to_tensor(np.tile(table, 1 + is_neox(config))[:, None, :, None])

    def make_blocks(self, weights: Weights, config: dict[str, Any]) -> list["Block"]:
        return [Layer(weights, i, config, self.backend, i) for i in range(config["num_hidden_layers"])]

    def new_states(self, num_slots: int, drafts: int = 0) -> list[Any] | None:
        """What a PagePool takes as `states`. Only a hybrid model has any."""
        return None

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
        forward_meta = self.describe(step, caches)
        x = F.embedding(forward_meta.ids_remove_padding, self.embedding)  # [tokens, hidden], with no padding
        for block in self.blocks:
            x = block(x, forward_meta)
        x = x.index_select(paddle.to_tensor(step.sampled_rows if rows is None else rows))
        return paddle.matmul(rms_norm(x, self.norm, self.eps), self.head, transpose_y=True)

    def describe(self, step: fda.Step[Any], caches: list[Tensor]) -> Any:
        """The step as the blocks take it."""
        forward_meta = step.forward_meta(caches, self.rotary_embs)
        self.backend.init_attention_metadata(forward_meta)
        return forward_meta


class Block(ABC):
    """A decoder layer: something that mixes the tokens, and then the MLP."""

    def __init__(self, weights: Weights, index: int, config: dict[str, Any]) -> None:
        take, self.eps = partial(weights.take, index), config["rms_norm_eps"]
        self.input_norm, self.mlp_norm = take("input_layernorm"), take("post_attention_layernorm")
        self.gate_up_proj, self.down_proj = take("mlp.gate_proj", "mlp.up_proj"), take("mlp.down_proj")

    @abstractmethod
    def mix(self, x: Tensor, forward_meta: Any) -> Tensor: ...

    def __call__(self, x: Tensor, forward_meta: Any) -> Tensor:
        x = x + self.mix(rms_norm(x, self.input_norm, self.eps), forward_meta)
        return x + F.swiglu(rms_norm(x, self.mlp_norm, self.eps) @ self.gate_up_proj) @ self.down_proj


class Layer(Block):
    """One with attention. The backend reads its options here, as it does on FastDeploy's Attention layer."""

    cache_quant_type_str = "none"  # formats.py sets this and the scales
    dtype = "float32"  # of qkv
    on_written: Callable[[int], None] | None = None  # told the layer_id once the step's K and V are cached

    def __init__(
        self,
        weights: Weights,
        index: int,
        config: dict[str, Any],
        backend: fda.FlashAttentionBackend,
        layer_id: int,  # its place among those with a KV cache
    ) -> None:
        super().__init__(weights, index, config)
        take, family = partial(weights.take, index), config["model_type"]
        qkv = [f"self_attn.{letter}_proj" for letter in "qkv"]
        self.layer_id, self.backend, self.use_neox_rotary_style = layer_id, backend, is_neox(config)
        self.qkv_proj, self.o_proj = take(*qkv), take("self_attn.o_proj")
        self.bias = take(*qkv, kind="bias") if family == "qwen2" else None
        self.qk_norm = None  # [heads + kv_heads, head_dim]. It comes before RoPE, and the backend's after it
        if family in ("qwen3", "qwen3_5_text"):
            q_norm, k_norm = take("self_attn.q_norm"), take("self_attn.k_norm")
            self.qk_norm = paddle.stack([q_norm] * backend.num_heads + [k_norm] * backend.kv_num_heads)

    def project(self, x: Tensor) -> Tensor:
        qkv = F.linear(x, self.qkv_proj, self.bias)
        if self.qk_norm is not None:
            count, head_dim = self.qk_norm.shape
            qk, v = qkv.reshape([len(x), -1, head_dim]).split([count, -1], 1)
            qkv = paddle.concat([rms_norm(qk, self.qk_norm, self.eps), v], 1).flatten(1)
        return qkv.astype(self.dtype)

    def attend(self, x: Tensor, forward_meta: Any) -> Tensor:
        qkv = self.project(x)
        # RoPE, the cache write and attention, for prefill and decode rows alike.
        attended = self.backend.forward(None, None, None, qkv, None, None, self, forward_meta)
        if self.on_written:
            self.on_written(self.layer_id)
        return attended.astype(x.dtype)

    def mix(self, x: Tensor, forward_meta: Any) -> Tensor:
        return self.attend(x, forward_meta) @ self.o_proj


def read_config(folder: Path, families: Collection[str]) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_text())
    if (family := config.get("model_type")) not in families:
        names = ", ".join(families)
        raise ValueError(f"this example runs the dense models {names}, but the model_type is {family!r}")
    return config


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # Paddle's float32 rsqrt on a CPU rounds a row differently according to its place in the batch.
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True).astype("float64") + eps).astype(x.dtype) * weight


def is_neox(config: dict[str, Any]) -> bool:
    return bool(config["model_type"] != "ernie4_5")
