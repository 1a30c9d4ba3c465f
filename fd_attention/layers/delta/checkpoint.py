"""From a checkpoint's weights to those that one rank's layer holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fd_attention.core.layout import DTYPES
from fd_attention.layers.delta.config import CALL, LayerConfig
from fd_attention.layers.weights import Floats, Weights, as_floats, own_weights
from fd_attention.runtime.frameworks import dtype_name

_CALL = f"{CALL}.load_weights"
Shapes = dict[str, tuple[int, ...]]


def held_layout(c: LayerConfig, dtype: str) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and dtype of each tensor of a rank whose share is `c`. Matrices are [out, in]."""
    inputs, values = sum(c.input_widths), c.heads * c.value_dim
    matrices: Shapes = {
        "input_proj": (inputs + -inputs % 8, c.hidden),  # so that rows of its result are aligned
        "o_proj": (c.hidden, values),
    }
    if c.is_kimi:
        matrices |= {"z_proj": (values, c.key_dim), "g_proj": (values, c.key_dim)}
    small: Shapes = {
        "conv_weight": (c.taps, sum(c.conv_widths)),
        "decay_rates": (c.heads,),
        "dt_bias": (c.heads, c.key_dim) if c.is_kimi else (c.heads,),
        "norm": (c.value_dim,),
    }
    return {
        name: (shape, "float32" if name in small else dtype) for name, shape in (matrices | small).items()
    }


def convert(c: LayerConfig, weights: Weights, prefix: str, rank: int, ranks: int) -> dict[str, Floats]:
    """An array for each name of held_layout(). `c` has every rank's heads."""
    given = own_weights(_CALL, weights, prefix)
    # transformers' module nests some of Kimi's, and joins its three convolutions.
    given = {name.removeprefix("forget_gate."): given[name] for name in given}
    _check(given, _shapes(c, joins_convs="conv1d.weight" in given), prefix)
    w = {name.removesuffix(".weight"): as_floats(weight) for name, weight in given.items()}

    def share(by_head: Floats, axis: int = 0) -> Floats:
        return np.split(by_head, ranks, axis)[rank]

    def qkv_of(joined: Floats) -> list[Floats]:
        return np.split(joined, np.cumsum(c.conv_widths)[:-1])

    held = {}
    if c.is_kimi:
        inputs = [*(share(w[f"{x}_proj"]) for x in "qkv"), w["g_a_proj"], w["f_a_proj"], share(w["b_proj"])]
        held = {"z_proj": share(w["g_b_proj"]), "g_proj": share(w["f_b_proj"])}
    elif c.family == "qwen3_5":
        inputs = [share(x) for x in (*qkv_of(w["in_proj_qkv"]), *(w[f"in_proj_{x}"] for x in "zab"))]
    else:
        group = c.heads // c.key_heads
        qkvz = _by_key_head(c, w["in_proj_qkvz"], [c.key_dim] * 2 + [group * c.value_dim] * 2)
        b, a = _by_key_head(c, w["in_proj_ba"], [group] * 2)
        inputs = [share(x) for x in (*qkvz, a, b)]
    convs = qkv_of(w["conv1d"]) if "conv1d" in w else [w[f"{x}_conv1d"] for x in "qkv"]
    fused = np.concatenate(inputs)
    return held | {
        "input_proj": np.pad(fused, [(0, -len(fused) % 8), (0, 0)]),
        "o_proj": share(w["o_proj" if c.is_kimi else "out_proj"], 1),
        "conv_weight": np.concatenate([share(x) for x in convs])[:, 0].T,
        "decay_rates": np.exp(share(w["A_log"].ravel())),
        "dt_bias": share(w["dt_bias"].reshape(c.heads, -1) if c.is_kimi else w["dt_bias"]),
        "norm": w["o_norm" if c.is_kimi else "norm"],
    }


def _by_key_head(c: LayerConfig, weight: Floats, widths: list[int]) -> list[Floats]:
    """The parts of one of Qwen3-Next's matrices, whose rows have all parts of one key head together."""
    parts = np.split(weight.reshape(c.key_heads, -1, c.hidden), np.cumsum(widths)[:-1], 1)
    return [part.reshape(-1, c.hidden) for part in parts]


def _shapes(c: LayerConfig, joins_convs: bool) -> Shapes:
    channels, values = sum(c.conv_widths), c.heads * c.value_dim
    modules: Shapes = {"conv1d": (channels, 1, c.taps)}
    if c.is_kimi:
        modules = modules if joins_convs else {f"{x}_conv1d": (values, 1, c.taps) for x in "qkv"}
        modules |= {f"{x}_proj": (values, c.hidden) for x in "qkv"} | {"b_proj": (c.heads, c.hidden)}
        for x in "fg":
            modules |= {f"{x}_a_proj": (c.key_dim, c.hidden), f"{x}_b_proj": (values, c.key_dim)}
        modules |= {"o_norm": (c.value_dim,), "o_proj": (c.hidden, values)}
        others: Shapes = {"A_log": (1, 1, c.heads, 1), "dt_bias": (values,)}
    else:
        rows = {"qkv": channels, "z": values, "a": c.heads, "b": c.heads}
        if c.family == "qwen3_next":
            rows = {"qkvz": channels + values, "ba": 2 * c.heads}
        modules |= {f"in_proj_{name}": (count, c.hidden) for name, count in rows.items()}
        modules |= {"norm": (c.value_dim,), "out_proj": (c.hidden, values)}
        others = {"A_log": (c.heads,), "dt_bias": (c.heads,)}
    return {f"{name}.weight": shape for name, shape in modules.items()} | others


def _check(given: Mapping[str, Any], shapes: Shapes, prefix: str) -> None:
    if missing := [name for name in shapes if name not in given]:
        raise ValueError(f"{_CALL}: {', '.join(missing)} not found, with or without the prefix {prefix!r}")
    for name, shape in shapes.items():
        if (dtype := dtype_name(given[name])) not in (*DTYPES, "float64"):
            raise TypeError(f"{_CALL}: {name} has dtype {dtype}, but must be a float of 16 bits or more")
        if tuple(given[name].shape) != shape:
            raise ValueError(
                f"{_CALL}: {name} has shape {list(given[name].shape)}, but must be {list(shape)}: "
                "a matrix is [out, in], with every rank's heads"
            )
    if unknown := [name for name in given if name not in shapes]:
        raise ValueError(f"{_CALL}: this layer has no use for {', '.join(unknown)}")
