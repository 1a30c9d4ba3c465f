"""What a model's config.json, in Hugging Face's or Paddle's form, says of its attention."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from fd_attention.core.checks import whole_number
from fd_attention.core.layout import PAGE_SIZES, check_head_and_page
from fd_attention.core.mla.signature import LATENT_DIM, ROPE_DIM


class Attention(NamedTuple):
    kind: str  # "dense", "block-sparse", "MLA" or "sparse MLA"
    dtype: str | None
    head_dims: list[tuple[int, int]]  # QK and V, for each kind of layer. MLA's are its expanded form's


def read_attention(path: Path) -> Attention:
    """`path` is the file or its folder. Raises ValueError for a model that no kernel serves."""
    path = path / "config.json" if path.is_dir() else path
    try:
        outer = json.loads(path.read_bytes())
        config = outer | (outer.get("text_config") or {})
        return _attention(str(path), {name: value for name, value in config.items() if value is not None})
    except (OSError, UnicodeError, json.JSONDecodeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be read as a JSON object: {error}") from error
    except TypeError as error:
        raise ValueError(str(error)) from error


def _attention(path: str, config: dict[str, Any]) -> Attention:
    def size(name: str, default: int | None = None) -> int:
        if name not in config and default is None:
            raise ValueError(f"{path} has no {name}, so its attention is unknown")
        return whole_number(path, name, config.get(name, default), 1)

    dtype = config.get("dtype", config.get("torch_dtype"))
    if "kv_lora_rank" in config:
        if (sizes := (size("kv_lora_rank"), size("qk_rope_head_dim"))) != (LATENT_DIM, ROPE_DIM):
            raise ValueError(
                f"{path}: kv_lora_rank and qk_rope_head_dim are {sizes}, but MLA needs (512, 64)"
            )
        dim = size("qk_nope_head_dim") + ROPE_DIM
        kind = "sparse MLA" if "index_topk" in config else "MLA"
        return Attention(kind, dtype, _checked(path, [(dim, size("v_head_dim", dim))]))
    heads = size("num_attention_heads")
    if heads % (kv_heads := size("num_key_value_heads", heads)):
        raise ValueError(f"{path}: {heads} heads are no whole multiple of {kv_heads} KV heads")
    named = [size(name) for name in ("head_dim", "kv_channels") if name in config]
    dim = named[0] if named else size("hidden_size") // heads
    head_dims = [(dim, size("v_head_dim", dim))]
    for layers in ("swa", "global"):  # some models give their windowed or their full layers other sizes
        if f"{layers}_head_dim" in config:
            other = size(f"{layers}_head_dim")
            head_dims.append((other, size(f"{layers}_v_head_dim", other)))
    kind = "block-sparse" if "blocksparse_block_size" in config else "dense"
    return Attention(kind, dtype, _checked(path, head_dims))


def _checked(path: str, head_dims: list[tuple[int, int]]) -> list[tuple[int, int]]:
    for dim in (dim for pair in head_dims for dim in pair):
        check_head_and_page(path, dim, PAGE_SIZES[0])
    return head_dims
