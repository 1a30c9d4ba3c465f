"""Puts a layer of FlashAttentionBackend into the graph that to_static is building.

SOT simulates bytecode up to a function that is marked `unified`, which it then calls with symbolic values. So
backend_layer() only gathers tensors and constants, in Python plain enough to cause no graph break.
"""

from types import SimpleNamespace
from typing import Any

import paddle

from fd_attention.core.checks import refuse_options
from fd_attention.integrations.fastdeploy import attributes, step
from fd_attention.integrations.fastdeploy.layer import with_full_heads
from fd_attention.integrations.static import tracer
from fd_attention.operators.attention.operands import Operands
from fd_attention.operators.attention.operators import write_and_attend
from fd_attention.runtime.frameworks import Tensor

_LAYER_FIELDS = tuple(attributes.NAMES.split())
_META_FIELDS = (*step.FIELDS, "caches", "rotary_embs", "swa_rotary_embs", "rope_already_applied")


def backend_layer(backend: Any, qkv: Tensor, layer: Any, forward_meta: Any) -> Tensor:
    """In place of forward_mixed()."""
    return _backend_layer(backend, qkv, _gather(layer, _LAYER_FIELDS), _gather(forward_meta, _META_FIELDS))


def _gather(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name, None) for name in names}


def _backend_layer(backend: Any, qkv: Tensor, layer: dict[str, Any], meta: dict[str, Any]) -> Tensor:
    refuse_options(step.CALL, **{"the staged route in a static graph": backend._route == "staged"})
    backend._signals.enter_static_graph()
    forward_meta = SimpleNamespace(**{name: tracer.latest(value) for name, value in meta.items()})
    get = {name: tracer.latest(value) for name, value in layer.items() if value is not None}.get
    caller, tensors, options = backend._translate(qkv, layer["layer_id"], get, forward_meta)
    batch, columns = step.batch_of(forward_meta, None), backend._full_columns(options)
    first, *rest = (
        tracer.call(write_and_attend, caller, batch, Operands._make(tensors), each)[0]
        for each in with_full_heads(options, columns)
    )
    return paddle.concat([first[:, :columns], rest[0][:, columns:]], 1) if rest else first


paddle.jit.marker.unified(_backend_layer)
