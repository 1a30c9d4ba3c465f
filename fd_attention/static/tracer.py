"""Puts a call into the graph that to_static is building.

A full graph calls these functions with symbolic values. SOT instead simulates bytecode, up to a function that
is marked `unified`, which it then calls with symbolic values too. So backend_layer() only gathers tensors and
constants, in Python plain enough to cause no graph break. The core's calls leave SOT before they get here.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import paddle
from paddle.jit.dy2static.convert_operators import convert_load
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map
from paddle.pir import Value

from fd_attention.core.batch import _BATCH, Batch
from fd_attention.core.checks import refuse_options
from fd_attention.core.operands import Caller, Operands, Options
from fd_attention.fastdeploy import attributes, step
from fd_attention.fastdeploy.layer import result_dtype, result_width, without_window
from fd_attention.runtime.frameworks import Tensor, dtype_name
from fd_attention.static import guards, load_paddle_op
from fd_attention.static.description import Description, encode

_LAYER_FIELDS = tuple(attributes._NAMES.split())
_META_FIELDS = (*step._FIELDS, "caches", "rotary_embs", "swa_rotary_embs", "rope_already_applied")
_NUMBERS = ("form", "select", "key_rows")  # the fields of Lengths that are no tensors


class _Result(NamedTuple):
    sizes: list[int]  # after the axis of tokens
    dtype: str
    lse: bool = False


def backend_layer(backend: Any, qkv: Tensor, layer: Any, forward_meta: Any) -> Tensor:
    """In place of FlashAttentionBackend.forward_mixed()."""
    return _backend_layer(backend, qkv, _gather(layer, _LAYER_FIELDS), _gather(forward_meta, _META_FIELDS))


def _gather(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name, None) for name in names}


def _backend_layer(backend: Any, qkv: Tensor, layer: dict[str, Any], meta: dict[str, Any]) -> Tensor:
    refuse_options(step.CALL, **{"the staged route in a static graph": backend._route == "staged"})
    backend._signals.enter_static_graph()
    forward_meta = SimpleNamespace(**{name: _latest(value) for name, value in meta.items()})
    get = {name: _latest(value) for name, value in layer.items() if value is not None}.get
    caller, operands, options = backend._translate(qkv, layer["layer_id"], get, forward_meta)
    batch, result = (
        step.SlotBatch(forward_meta, {}),
        _Result([result_width(options)], result_dtype(qkv, options)),
    )

    def attend(options: Options) -> Tensor:
        return _append("write_and_attend", caller, batch, operands, options, result)[0]

    if options.window and (columns := backend._full_columns(options)):  # as attend_with_full_heads()
        return paddle.concat([attend(without_window(options))[:, :columns], attend(options)[:, columns:]], 1)
    return attend(options)


def write(caller: Caller, batch: Batch, operands: Operands, options: Options) -> None:
    """In place of operations.write()."""
    _append("write", _with_batch_names(caller), batch, operands, options, _Result([0], "float32"))


def attend(
    caller: Caller, batch: Batch, operands: Operands, options: Options, out: Tensor, lse: bool
) -> tuple[Tensor, Tensor]:
    """In place of operations.attend(). A wrong shape is refused when the op runs."""
    refuse_options(caller.call, **{"out in a static graph": out})
    sizes = [*operands.q.shape[1:2], *getattr(operands.value_cache, "shape", ())[-1:]]
    result = _Result(sizes, dtype_name(operands.q), bool(lse))
    return _append("attend", _with_batch_names(caller), batch, operands, options, result)


def _with_batch_names(caller: Caller) -> Caller:
    return Caller(caller.call, **_BATCH.names | caller.names)


def _latest(value: Any) -> Any:
    """An eager tensor as a parameter of the graph, and then a cache as the last op that wrote it left it."""
    return convert_load(convert_load(value)) if isinstance(value, Value | paddle.Tensor) else value


def _append(
    work: str, caller: Caller, batch: Batch, operands: Operands, options: Options, out: _Result
) -> tuple[Tensor, Tensor]:
    given = operands._asdict() | batch._lengths._asdict() | batch._metadata._asdict()
    read = {field: _latest(x) for field, x in given.items() if x is not None and field not in _NUMBERS}
    for field, value in read.items():
        if not (isinstance(value, Value) and value.is_dense_tensor_type()):  # or Paddle would abort
            raise TypeError(f"{caller.call}: {caller.name_of(field)} must be a Paddle tensor")
    by_token = [field for field in ("k_scale", "v_scale") if field in read and read[field].ndim == 3]
    stored = [] if work == "attend" else ["key_cache", "value_cache", *by_token]
    written = {field: read.pop(field) for field in stored if field in read}
    for field, cache in written.items():
        guards.check_not_a_copy(f"{caller.call}: {caller.name_of(field)}", cache)
    text = encode(Description(work, caller, options, batch._lengths.form, [*read, *written], out.lse))
    load_paddle_op()
    result, sums, *updated = paddle._C_ops._run_custom_op(
        "fd_attention", list(read.values()), *written.values(), *[None] * (4 - len(written)),
        text, out.sizes, out.dtype, out.sizes[0] if out.lse and out.sizes else 0,
    )  # fmt: skip
    for value in (result, sums, *updated[: len(written)]):
        value.stop_gradient = True  # guards.py refuses the gradient when the graph runs
    for before, after in zip(written.values(), updated, strict=False):  # as Paddle's own x[i] = y does
        _global_inplace_map.add(paddle.static.default_main_program(), before, after)
    return result, sums


for _function in (_backend_layer, write, attend):  # so that Paddle calls them as they are written
    paddle.jit.marker.unified(_function)
