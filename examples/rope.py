"""RoPE's angles, with the scalings that Hugging Face's configs name."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def cos_sin(config: dict[str, Any], head_dim: int, default_theta: float) -> NDArray[np.float32]:
    """[2, positions, head_dim / 2]."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind, theta = rope.get("rope_type", rope.get("type")), rope.get("rope_theta", config.get("rope_theta"))
    pairs, theta, positions = (
        np.arange(head_dim // 2),
        theta or default_theta,
        config["max_position_embeddings"],
    )
    frequencies = theta ** (-2 * pairs / head_dim)
    factor, trained = rope.get("factor") or 1, rope.get("original_max_position_embeddings", positions)
    slowed: Any = 1  # how far each frequency goes from its own to that over `factor`
    gain = 1.0
    if kind == "llama3":
        turns = trained * frequencies / math.tau
        slowed = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1, 0])
    elif kind == "yarn" and "mscale" not in rope and rope.get("factor"):
        fast, slow = (
            head_dim / 2 * math.log(trained / math.tau / (rope.get(name) or default), theta)
            for name, default in (("beta_fast", 32), ("beta_slow", 1))
        )
        if rope.get("truncate", True):
            fast, slow = math.floor(fast), math.ceil(slow)
        slowed = np.interp(pairs, [max(fast, 0), min(slow, head_dim - 1)], [0, 1])
        gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    elif kind not in (None, "default", "linear"):
        raise ValueError(
            f"this example scales RoPE as linear, llama3 or plain yarn, but the model has {rope}"
        )
    elif kind != "linear":
        slowed = 0
    angles = np.outer(np.arange(positions), frequencies * (1 - slowed + slowed / factor))
    return np.asarray(gain * np.stack([np.cos(angles), np.sin(angles)]), np.float32)
