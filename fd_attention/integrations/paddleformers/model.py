"""Puts a loaded paddleformers model on paged attention.

The model hands each layer's new keys to its cache, and what that returns to the function that the attention
registry names. Both are ours. A wrapper around the decoder tells the cache of each step and its padding.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.checks import UnsupportedOptionError, refuse_options
from fd_attention.core.layout import check_head_and_page
from fd_attention.integrations.paddleformers import generation
from fd_attention.integrations.paddleformers.cache import PAGE_SIZE, PagedCache, StoredLayer, Window
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor

FAMILIES = ("llama", "ernie4_5", "ernie4_5_moe", "gpt_oss", "gemma3_text", "phi3")
_CALL, _NAME = generation.CALL, "fd_attention"
# The fused RoPE starts at position 0 in every step. paddleformers accepts the last two, and drops them.
_REFUSED = ("sequence_parallel", "apply_rope_fusion", "attn_logit_softcapping", "use_bidirectional_attention")
_Model = TypeVar("_Model")


def use_paged_attention(model: _Model) -> _Model:
    """Puts a paddleformers model on paged attention, in place and for inference only, and returns it.

    Call it and its generate() as before. Its `past_key_values` are then paged caches, one for each batch.

    Args:
        model: a `...ForCausalLM` of the family llama, ernie4_5, ernie4_5_moe, gpt_oss, gemma3_text or phi3.
    """
    _install(model)
    return model


def _install(model: Any) -> None:
    from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
    from paddleformers.transformers import PretrainedModel

    if not (isinstance(model, PretrainedModel) and hasattr(model, "lm_head") and hasattr(model, "model")):
        raise TypeError(f"{_CALL}: model must be a paddleformers ...ForCausalLM, not {type(model).__name__}")
    config, decoder = model.config, model.model
    if config.model_type not in FAMILIES:
        raise UnsupportedOptionError(
            f"{_CALL}: the model is a {config.model_type}, but must be one of {', '.join(FAMILIES)}"
        )
    _check_config(config)
    check_head_and_page(f"{_CALL}: the model", decoder.layers[0].self_attn.head_dim, PAGE_SIZE)

    ALL_ATTENTION_FUNCTIONS.register(_NAME, _attention)
    config._attn_implementation = _NAME
    for layer in decoder.layers:
        layer.self_attn.attn_implementation = _NAME  # ERNIE and Gemma keep a copy
        if config.model_type == "gpt_oss":
            _wrap(layer.mlp.experts, "forward", _run_experts, layer.mlp.experts)
    _wrap(decoder, "forward", _forward, decoder)
    _wrap(model, "prepare_inputs_for_generation", generation.prepare_inputs)
    _wrap(model, "expand_inputs_for_generation", generation.expand_inputs, model)
    _wrap(model, "update_model_kwargs_for_generation", generation.keep_cache)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], *args: Any) -> None:
    """Wraps a method once. With setattr(), paddleformers would take return_dict out of forward()'s calls."""
    stock = getattr(owner, name)
    if getattr(stock, "func", None) is not wrapper:
        vars(owner)[name] = functools.partial(wrapper, stock, *args)


def _check_config(config: Any) -> None:
    refuse_options(_CALL, **{f"config.{name}": getattr(config, name, None) for name in _REFUSED})


def _forward(stock: Callable[..., Any], decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The decoder's own forward(), as one step of a paged cache."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    given, config = call.arguments, decoder.config

    def option(name: str) -> Any:
        return getattr(config, name) if given.get(name) is None else given[name]

    _check_config(config)
    if config._attn_implementation != _NAME:
        raise ValueError(
            f"{_CALL}: config._attn_implementation has since become {config._attn_implementation!r}; "
            "load the model again to use that"
        )
    refuse_options(
        _CALL,
        output_attentions=option("output_attentions"),
        attn_mask_startend_row_indices=given.get("attn_mask_startend_row_indices"),
    )
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if inputs is None or inputs.ndim < 2 or 0 in inputs.shape:
        raise ValueError(
            f"{_CALL}: the model needs input_ids [rows, columns] or inputs_embeds, and not empty"
        )
    (rows, columns), weight = inputs.shape[:2], decoder.norm.weight  # the inputs may be on the host
    past = given.get("past_key_values")
    cache = _cache_for(past, _windows(decoder), rows)
    mask = _read_mask(given.get("attention_mask"), cache, columns)

    if given.get("position_ids") is None:  # only llama's default counts the cached columns
        positions = np.arange(cache.get_seq_length(), mask.shape[1])
        given["position_ids"] = frameworks.from_numpy(weight, np.tile(positions, (rows, 1)))
    elif (width := given["position_ids"].shape[-1]) != columns:
        raise ValueError(f"{_CALL}: position_ids has {width} columns, but the input has {columns}")
    # Given row indices, even none, the model builds no dense mask, and Gemma does not switch to "sdpa".
    no_indices = frameworks.zeros(weight, (0, 0, 0, 1), "int32")
    given.update(past_key_values=cache, attention_mask=None, attn_mask_startend_row_indices=no_indices)
    with cache.step(mask, weight):
        outputs = stock(*call.args, **call.kwargs)

    if past is not None or option("use_cache"):
        return outputs
    if isinstance(outputs, tuple):
        return tuple(output for output in outputs if output is not cache)
    return type(outputs)(**{name: output for name, output in outputs.items() if output is not cache})


def _windows(decoder: Any) -> list[Window]:
    """As in the model's masks. Phi-3 passes `sliding_window` to the layers that have none, too."""
    slides = (getattr(layer, "attention_type", None) == "sliding_attention" for layer in decoder.layers)
    return [decoder.config.sliding_window if sliding else None for sliding in slides]


def _cache_for(past: Any, windows: list[Window], rows: int) -> PagedCache:
    if past is None:
        return PagedCache(windows, rows)
    if not isinstance(past, PagedCache) or past.windows != windows:
        raise TypeError(
            f"{_CALL}: past_key_values must come from this model, and this {type(past).__name__} does not"
        )
    if len(past.mask) != rows:
        raise ValueError(f"{_CALL}: the input has {rows} rows, but past_key_values has {len(past.mask)}")
    return past


def _read_mask(attention_mask: Tensor | None, cache: PagedCache, columns: int) -> NDArray[np.bool_]:
    """Which columns hold tokens, the cached ones included."""
    rows, cached = cache.mask.shape
    shape = [rows, cached + columns]
    if attention_mask is not None and list(attention_mask.shape) != shape:
        raise ValueError(
            f"{_CALL}: attention_mask has shape {list(attention_mask.shape)}, but must be {shape}, for "
            f"{cached} cached and {columns} new columns. It can only mark padding"
        )
    mask = np.ones(shape, bool) if attention_mask is None else attention_mask.astype("bool").numpy()
    if not np.array_equal(mask[:, :cached], cache.mask):
        raise ValueError(f"{_CALL}: attention_mask must mark the same padding as when the cache was filled")
    # The cache holds no padding, so its windows count tokens where the model's would count columns.
    if any(cache.windows) and (np.diff(mask.astype(np.int8), prepend=0) > 0).sum(1).max() > 1:
        raise UnsupportedOptionError(
            f"{_CALL}: attention_mask has padding between tokens, which a sliding window does not support"
        )
    return mask


def _attention(
    module: Any,
    query: Tensor,
    key: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sink: Tensor | None = None,
    **_: Any,  # the masks and the window, which `key` knows, and Phi-3's leftovers from its caller
) -> tuple[Tensor, None]:
    import paddle

    if not isinstance(key, StoredLayer):
        raise ValueError(f"the config names {_NAME!r}, but this model has not had {_CALL}()")
    if dropout:
        raise UnsupportedOptionError(f"{_CALL}: attention dropout is not supported; call model.eval()")
    out = key.attend(query, scaling, sink)
    if paddle.is_grad_enabled():  # backward() would otherwise skip attention without a word
        out.stop_gradient = False
        out.register_hook(_refuse_gradient)
    return out, None


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise UnsupportedOptionError(f"{_CALL}: paged attention has no gradient; train the stock model")


def _run_experts(stock: Callable[..., Any], experts: Any, /, *args: Any, **kwargs: Any) -> Any:
    """After eval(), gpt-oss's experts take other tokens' routing weights. Their other path has no dropout."""
    experts.training = True
    return stock(*args, **kwargs)
