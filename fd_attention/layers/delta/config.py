"""The sizes of a delta-rule layer, from a model's config."""

from typing import Any, NamedTuple

from fd_attention.core.checks import MAX_HEADS, positive_number, refuse_options, whole_number
from fd_attention.core.configs import as_object
from fd_attention.operators.delta.signature import MAX_TAPS, check_head_dims

CALL = "GatedDeltaNet"
# By model_type, whose names a checkpoint has. Other models have the same fields, but other gates.
_FAMILIES = {
    "qwen3_next": "qwen3_next",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5",
    "kimi_linear": "kimi_linear",
}
# Kimi Linear's config.json has the keys in its linear_attn_config, and transformers' class the values.
_KIMI_FIELDS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
_KIMI_LAYER_LISTS = ("kda_layers", "full_attn_layers")


class LayerConfig(NamedTuple):
    family: str
    hidden: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float

    @property
    def is_kimi(self) -> bool:
        """Its decay is by channel and its output gate a sigmoid. Both have projections of low rank."""
        return self.family == "kimi_linear"

    @property
    def conv_widths(self) -> list[int]:
        """Of q, k and v."""
        return [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]

    @property
    def input_widths(self) -> list[int]:
        """Of q, k and v together, and of z, g and beta. Kimi's z and g have a second projection to come."""
        gates = [self.key_dim] * 2 if self.is_kimi else [self.heads * self.value_dim, self.heads]
        return [sum(self.conv_widths), *gates, self.heads]

    def share(self, ranks: int) -> "LayerConfig":
        """One rank's."""
        if self.key_heads % ranks:
            raise ValueError(f"{CALL}: {ranks} ranks cannot share {self.key_heads} key heads evenly")
        return self._replace(key_heads=self.key_heads // ranks, heads=self.heads // ranks)


def read_config(config: Any) -> LayerConfig:
    config = as_object(config)
    config = as_object(getattr(config, "text_config", None) or config)
    model_type = getattr(config, "model_type", None)
    if model_type not in _FAMILIES:
        raise ValueError(
            f"{CALL}: config.model_type is {model_type!r}, but must be one of {', '.join(_FAMILIES)}"
        )
    for name in ("hidden_act", "output_gate_type"):
        if (activation := getattr(config, name, None)) not in (None, "silu", "swish"):
            refuse_options(CALL, **{f"config.{name}={activation!r}": True})
    nested = getattr(config, "linear_attn_config", None) or {}
    others = [name for name in nested if name not in (*_KIMI_FIELDS, *_KIMI_LAYER_LISTS)]
    refuse_options(CALL, **{f"config.linear_attn_config.{name}": nested[name] for name in others})
    stated = {field: nested[name] for name, field in _KIMI_FIELDS.items() if name in nested}

    def size(name: str, high: int = MAX_HEADS, low: int = 1) -> int:
        return whole_number(CALL, f"config.{name}", stated.get(name, getattr(config, name, None)), low, high)

    if model_type == "kimi_linear":
        key_heads = heads = size("linear_num_heads")
        key_dim = value_dim = size("linear_head_dim")
    else:
        key_heads, heads = size("linear_num_key_heads"), size("linear_num_value_heads")
        key_dim, value_dim = size("linear_key_head_dim"), size("linear_value_head_dim")
    check_head_dims(f"{CALL}: the config", key_dim, value_dim)
    if heads % key_heads:
        raise ValueError(f"{CALL}: {heads} value heads are no whole multiple of {key_heads} key heads")
    hidden, taps = size("hidden_size", 2**20), size("linear_conv_kernel_dim", MAX_TAPS, 2)
    eps = positive_number(CALL, "config.rms_norm_eps", getattr(config, "rms_norm_eps", None))
    return LayerConfig(_FAMILIES[model_type], hidden, key_heads, heads, key_dim, value_dim, taps, eps)
