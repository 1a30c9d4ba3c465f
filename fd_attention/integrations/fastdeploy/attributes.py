"""Reads a layer's optional attributes quickly."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

# Every attribute that the backend reads of a layer.
NAMES = """
    layer_id kv_num_heads v_head_dim
    use_neox_rotary_style qkv_bias qkv_scale sinks sliding_window alibi_slopes logits_soft_cap
    q_norm_weight k_norm_weight rms_norm_eps qk_norm_before_rope cache_quant_type_str
    cache_k_scale cache_v_scale cache_k_out_scale cache_v_out_scale cache_k_zp cache_v_zp
    out_scale quant_max_bound quant_min_bound linear_shift linear_smooth
"""
_FRAMEWORK_MODULES = ("paddle.nn.layer.layers", "torch.nn.modules.module")

Reader = Callable[[str, Any], Any]


def reader(layer: Any) -> Reader:
    """getattr() with a default, for this layer as it is now.

    A framework's layer takes over a microsecond to find that it lacks an attribute, and most layers lack six
    of them. So its own dictionaries are read instead, when they are all that getattr() would consult.
    """
    if not _has_only_dictionaries(layer.__class__):
        return functools.partial(getattr, layer)
    found = layer.__dict__
    if found.get("_parameters") or found.get("_buffers"):
        found = {**found["_buffers"], **found["_parameters"], **found}
    return found.get  # type: ignore[no-any-return]


@functools.cache
def _has_only_dictionaries(cls: type) -> bool:
    if cls is SimpleNamespace:
        return True
    module = getattr(getattr(cls, "__getattr__", None), "__module__", None)
    return module in _FRAMEWORK_MODULES and not any(hasattr(cls, name) for name in NAMES.split())
