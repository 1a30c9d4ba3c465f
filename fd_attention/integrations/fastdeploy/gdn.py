"""The backend for delta-rule layers, with the call and the pools that FastDeploy has proposed."""

from typing import Any, NamedTuple

import numpy as np

from fd_attention.core.batch import Batch
from fd_attention.core.checks import Caller, describe, whole_number
from fd_attention.core.layout import DTYPES
from fd_attention.core.tensors import shape_of
from fd_attention.integrations.fastdeploy.gdn_step import CALL, Sequences, field, read_sequences
from fd_attention.integrations.fastdeploy.host import with_host_base
from fd_attention.operators.delta import operators
from fd_attention.operators.delta.signature import Operands, Options, check_states
from fd_attention.runtime import frameworks, tracing
from fd_attention.runtime.frameworks import Tensor, as_float32

_CALLER = Caller(CALL, states="ssm_pool", state_slots="gdn_slot_ids")
_SIZES = ("num_k_heads_local", "num_v_heads_local", "head_k_dim", "head_v_dim", "conv_dim")


class _Layer(NamedTuple):
    """One that agrees with its pools."""

    key_heads: int
    states: Tensor  # [slots + 1, heads, key_dim, value_dim]
    history: Tensor  # [slots + 1, channels, taps - 1], the oldest input first
    conv_weight: Tensor  # float32 [channels, taps]
    a_log: Tensor  # float32 [heads]
    dt_bias: Tensor  # likewise


class GDNAttentionBackend:
    """For `forward_meta.gdn_attn_backend`: a delta-rule layer's convolution, gates and rule, on the CPU.

    Where FastDeploy is installed, an instance is also its AttentionBackend.
    """

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        return object.__new__(with_host_base(cls))

    def __init__(self) -> None:
        """It takes no config: the sizes come with each layer."""

    def init_attention_metadata(self, forward_meta: Any) -> None:
        """A step needs no preparation: each call reads its own metadata."""

    def forward(self, mixed_qkv: Tensor, a: Tensor, b: Tensor, layer: Any, forward_meta: Any) -> Tensor:
        """One layer of a step. It updates both pools in place, and neither if it raises.

        Args:
            mixed_qkv: [tokens, conv_dim] before the convolution, in the dtype of the convolution's pool.
            a, b: [tokens, heads], from which the decay and beta come.
            layer: has gdn_layer_idx, num_k_heads_local, num_v_heads_local, head_k_dim, head_v_dim, conv_dim,
                conv1d_weight [conv_dim, taps], A_log and dt_bias [heads]. Where these three, a or b have more
                channels or heads, the first are this rank's.
            forward_meta: has gdn_state_pool, whose get_layer_conv_pool() and get_layer_ssm_pool() give views,
                and int32 gdn_slot_ids, in which s names the pools' slot s + 1 and -1 is padding. If
                forward_mode.is_decode(), each sequence has one token and a state. Otherwise they follow int32
                cu_seqlens_q and bool gdn_has_initial_state.

        Returns:
            [tokens, heads, head_v_dim] in mixed_qkv's dtype, before the gated norm. Padding rows are 0.
        """
        tracing.leave_sot(recursive=True)
        own = _read_layer(layer, field(forward_meta, "forward_meta", "gdn_state_pool"))
        slots, heads, _, value_dim = own.states.shape
        tokens = _check_inputs(own, mixed_qkv, a, b)
        step = read_sequences(forward_meta, own.states, tokens, slots)
        if not len(step.rows):
            return frameworks.zeros(mixed_qkv, (tokens, heads, value_dim), frameworks.dtype_name(mixed_qkv))

        convolved, history = _convolve(own, step, as_float32(mixed_qkv))
        out = _run_rule(own, step, convolved, *(_take(as_float32(x)[:, :heads], step.rows) for x in (a, b)))
        for slot, inputs in zip(step.slots[step.is_live].tolist(), history, strict=True):
            own.history[slot] = inputs
        if len(step.rows) < tokens:
            places = np.zeros(tokens, np.int64)
            places[step.rows] = 1 + np.arange(len(step.rows))
            out = _take(_after_zeros(out), places)
        return out.to(mixed_qkv.dtype)


def _read_layer(layer: Any, pool: Any) -> _Layer:
    key_heads, heads, key_dim, value_dim, channels = (
        whole_number(CALL, f"layer.{name}", field(layer, "layer", name), 1) for name in _SIZES
    )
    if channels != (needed := 2 * key_heads * key_dim + heads * value_dim):
        raise ValueError(f"{CALL}: layer.conv_dim is {channels}, but its heads have {needed} channels")
    index = whole_number(CALL, "layer.gdn_layer_idx", field(layer, "layer", "gdn_layer_idx"), 0)
    try:
        states, history = (
            field(pool, "gdn_state_pool", f"get_layer_{x}_pool")(index) for x in ("ssm", "conv")
        )
    except IndexError as error:
        raise ValueError(
            f"{CALL}: layer.gdn_layer_idx is {index}, but the pools have no such layer"
        ) from error
    check_states(describe(CALL, states=states))
    weights = {name: field(layer, "layer", name) for name in ("conv1d_weight", "A_log", "dt_bias")}
    given = describe(CALL, ssm_pool=states, conv_pool=history, **weights)
    slots = given.expect("ssm_pool", ("slots", heads, key_dim, value_dim), "float32").shape[0]
    taps = given.expect("conv_pool", (slots, channels, "taps - 1"), *DTYPES).shape[2] + 1
    leading = []
    for name, shape in zip(weights, ((channels, taps), (heads,), (heads,)), strict=True):
        found = given.expect_dtype(name, *DTYPES).shape
        if not found or found[0] < shape[0] or found[1:] != shape[1:]:
            raise given.error(f"layer.{name} has shape {list(found)}, but the pools need {list(shape)}")
        leading.append(as_float32(weights[name])[: shape[0]])
    return _Layer(key_heads, states, history, *leading)


def _check_inputs(layer: _Layer, mixed_qkv: Tensor, a: Tensor, b: Tensor) -> int:
    """Returns the tokens."""
    given = describe(CALL, conv_pool=layer.history, mixed_qkv=mixed_qkv, a=a, b=b)
    pool, heads = given["conv_pool"], layer.states.shape[1]
    tokens = given.expect("mixed_qkv", ("tokens", pool.shape[1]), pool.dtype).shape[0]
    for name, gate in (("a", a), ("b", b)):
        given.expect_dtype(name, *DTYPES)
        if len(shape := shape_of(CALL, name, gate)) != 2 or shape[0] != tokens or shape[1] < heads:
            raise given.error(f"{name} has shape {shape}, but must be [{tokens}, {heads}]")
    return tokens


def _convolve(layer: _Layer, step: Sequences, x: Tensor) -> tuple[Tensor, Tensor]:
    """The results of the step's rows, and what the pool is to keep for each sequence that has some."""
    channels, kept = layer.history.shape[1:]
    framework, slots = frameworks.module_of(x), step.slots[step.is_live].tolist()
    earlier = framework.stack([as_float32(layer.history[slot]).T for slot in slots]).reshape([-1, channels])
    inputs = _after_zeros(earlier, x)
    windows = step.windows(kept)
    weight = layer.conv_weight.T.contiguous()
    total = sum(_take(inputs, windows[:, tap]) * weight[tap] for tap in range(kept + 1))
    last = windows[np.cumsum(step.counts[step.is_live]) - 1, 1:]
    history = _take(inputs.detach(), last.ravel()).reshape([-1, kept, channels]).mT
    return framework.nn.functional.silu(total), history.contiguous().to(layer.history.dtype)


def _run_rule(layer: _Layer, step: Sequences, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
    _, heads, key_dim, value_dim = layer.states.shape
    functions, width = frameworks.module_of(qkv).nn.functional, layer.key_heads * key_dim
    q, k = (qkv[:, start : start + width].reshape([-1, layer.key_heads, key_dim]) for start in (0, width))
    v = qkv[:, 2 * width :].reshape([-1, heads, value_dim])
    g, beta = -layer.a_log.exp() * functions.softplus(a + layer.dt_bias), functions.sigmoid(b)
    # Without a journal the rule asks only whether a sequence has a cached token, so one stands for all.
    arrays = (
        step.slots,
        np.cumsum([0, *step.counts]),
        step.counts + step.has_state,
        np.zeros((len(step.slots), 0)),
    )
    slots, *lengths = (frameworks.from_numpy(qkv, x.astype(np.int32)) for x in arrays)
    operands = Operands(q, k, v, None, g, beta, layer.states, slots)
    return operators.delta(_CALLER, Batch(*lengths), operands, Options())[0]


def _take(x: Tensor, rows: Any) -> Tensor:
    return x[frameworks.from_numpy(x, np.ascontiguousarray(rows))]


def _after_zeros(*parts: Tensor) -> Tensor:
    """One row of zeros, and then theirs."""
    zeros = frameworks.zeros(parts[0], (1, *parts[0].shape[1:]), "float32")
    return frameworks.module_of(zeros).cat([zeros, *parts])
