"""Reads FastDeploy's config, any section or field of which may be absent."""

import numbers
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from fd_attention.core.checks import UnsupportedOptionError, refuse_options
from fd_attention.core.mla.signature import INDEX_DIM, LATENT_DIM, ROPE_DIM


def as_object(config: Any) -> Any:
    """A mapping's items as attributes, or else all of them would count as absent."""
    return SimpleNamespace(**config) if isinstance(config, Mapping) else config


def setting(fd_config: Any, section: str, name: str, default: Any = None) -> Any:
    return getattr(as_object(getattr(as_object(fd_config), section, None)), name, default)


def has_rope_3d(fd_config: Any) -> bool:
    """A draft model never has it. Older versions keep the switch in the model's config."""
    older = any(setting(fd_config, "model_config", name) for name in ("rope_3d", "use_3d_rope"))
    is_main = setting(fd_config, "speculative_config", "model_type", "main") == "main"
    return is_main and bool(getattr(fd_config, "enable_rope_3d_runtime", older))


def page_exchange(fd_config: Any) -> str | None:
    """The setting, if any, under which this instance's pages reach another."""
    for section, name, off in (
        ("parallel_config", "pd_disaggregation_mode", "None"),
        ("scheduler_config", "splitwise_role", "mixed"),
        ("cache_config", "kvcache_storage_backend", ""),
    ):
        if isinstance(value := setting(fd_config, section, name), str) and value != off:
            return f"{name}={value!r}"
    return None


def refuse_unimplemented(call: str, fd_config: Any) -> None:
    for name in ("window_size", "sink_size", "head_wise_swa_ratio"):  # FastDeploy's default backend has them
        value = setting(fd_config, "model_config", name)
        refuse_options(call, **{f"model_config.{name}": isinstance(value, numbers.Real) and float(value) > 0})


def check_latent_sizes(call: str, model_config: Any) -> None:
    sizes = {"kv_lora_rank": LATENT_DIM, "qk_rope_head_dim": ROPE_DIM, "index_head_dim": INDEX_DIM}
    for name, size in sizes.items():
        if (value := getattr(model_config, name, size)) != size:
            raise UnsupportedOptionError(f"{call}: {name} is {value}, but must be {size}")
