"""Puts an operator's call into the graph that to_static is building. Its tensors are symbolic values."""

import re
from typing import Any, NamedTuple

import paddle
from paddle.jit.dy2static.convert_operators import convert_load
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map
from paddle.pir import Value

from fd_attention.core.batch import Batch
from fd_attention.core.checks import Caller, refuse_options
from fd_attention.core.operator import Operator, Result
from fd_attention.integrations.static import guards, load_paddle_op
from fd_attention.integrations.static.description import Description, encode
from fd_attention.runtime.frameworks import Tensor, dtype_name

_NUMBERS = ("form", "select", "key_rows")  # the fields of Lengths that are no tensors
_MOST_WRITTEN = 4  # as custom_ops/paddle/op.cc declares
_NO_RESULT = Result((0, 0), "float32")


class _Shaped(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def latest(value: Any) -> Any:
    """An eager tensor as a parameter of the graph, and then a cache as the last op that wrote it left it."""
    return convert_load(convert_load(value)) if isinstance(value, Value | paddle.Tensor) else value


def parameter(layer: Any, tensor: Tensor) -> Tensor:
    """jit.save finds a graph's parameters in the model's state, so this adds one that is elsewhere."""
    if type(tensor) is paddle.Tensor and isinstance(layer, paddle.nn.Layer):
        name = "_in_graph_" + re.sub(r"\W", "_", tensor.name)
        layer.register_buffer(name, tensor, persistable=False)
    return latest(tensor)


def call(
    operator: Operator,
    caller: Caller,
    batch: Batch,
    operands: Any,
    options: Any,
    out: Tensor = None,
    lse: bool = False,
) -> list[Tensor]:
    """In place of the operator's own. A wrong shape is refused when the op runs."""
    refuse_options(caller.call, **{f"{caller.name_of('out')} in a static graph": out})
    caller = Caller(caller.call, **batch._caller.names | caller.names)
    given = operands._asdict() | batch._lengths._asdict() | batch._metadata._asdict()
    read = {field: latest(x) for field, x in given.items() if x is not None and field not in _NUMBERS}
    for field, value in read.items():
        if not (isinstance(value, Value) and value.is_dense_tensor_type()):  # or Paddle would abort
            raise TypeError(f"{caller.call}: {caller.name_of(field)} must be a Paddle tensor")
    shapes = {field: _Shaped(tuple(x.shape), dtype_name(x)) for field, x in read.items()}
    ((_, *sizes), dtype, _), *_ = results = operator.results(shapes, options, 0) or (_NO_RESULT,)
    assert len(results) == 1, "the op has one result besides the log-sum-exp"
    written = {field: read.pop(field) for field in operator.writes(shapes, options)}
    for field, cache in written.items():
        guards.check_not_a_copy(f"{caller.call}: {caller.name_of(field)}", cache)
    lengths = batch._lengths
    text = encode(
        Description(
            operator.name, caller, options, lengths.form, [*read, *written], bool(lse), batch._claims_slots
        )
    )
    load_paddle_op()
    result, sums, *updated = paddle._C_ops._run_custom_op(
        "fd_attention", list(read.values()), *written.values(), *[None] * (_MOST_WRITTEN - len(written)),
        text, sizes, dtype, sizes[0] if lse and sizes else 0,
    )  # fmt: skip
    for value in (result, sums, *updated[: len(written)]):
        value.stop_gradient = True  # guards.py refuses the gradient when the graph runs
    for before, after in zip(written.values(), updated, strict=False):  # as Paddle's own x[i] = y does
        _global_inplace_map.add(paddle.static.default_main_program(), before, after)
    return [result, sums] if operator.has_lse else [result]


paddle.jit.marker.unified(call)  # so that Paddle calls it as it is written
