"""Makes Paddle's loaders load the op before they read a model that has it. Paddle would crash without."""

import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

from fd_attention.integrations.static import load_paddle_op

_SIGN = b'.fd_attention_"'  # the end of the op's name in a saved program
_CONFIG_METHODS = ("__init__", "set_model", "set_prog_file")
# For a predictor whose model has the op: its device, and which of its inputs are caches.
_predictors = weakref.WeakKeyDictionary[Any, tuple[Any, list[int]]]()


def install_for_programs() -> None:
    """For paddle.jit.load and paddle.static."""
    read = paddle.base.core.deserialize_pir_program

    def read_with_op(file_path: str, *args: Any, **keywords: Any) -> Any:
        _load_op_for(file_path)
        return read(file_path, *args, **keywords)

    paddle.base.core.deserialize_pir_program = read_with_op


def install_for_predictors() -> None:
    """Most of it is on the classes, which a program may have imported by name already."""
    inference = paddle.inference
    for name in _CONFIG_METHODS:
        setattr(inference.Config, name, _then_prepare(getattr(inference.Config, name)))
    set_buffer, create = inference.Config.set_model_buffer, inference.create_predictor
    run, clone = inference.Predictor.run, inference.Predictor.clone

    def set_buffer_with_op(config: Any, program: str | bytes, *args: Any) -> None:
        if _SIGN in (program.encode() if isinstance(program, str) else program):
            load_paddle_op()
        set_buffer(config, program, *args)

    def create_and_note_caches(config: Any) -> Any:
        path = config.prog_file()
        place = paddle.CUDAPlace(config.gpu_device_id()) if config.use_gpu() else paddle.CPUPlace()
        predictor = create(config)
        if _load_op_for(path):
            names = _caches_of(path)[0]
            caches = [index for index, name in enumerate(predictor.get_input_names()) if name in names]
            _predictors[predictor] = place, caches
        return predictor

    def clone_with_note(predictor: Any, *args: Any) -> Any:
        other = clone(predictor, *args)
        if predictor in _predictors:
            _predictors[other] = _predictors[predictor]
        return other

    def run_but_move_no_cache(predictor: Any, *args: Any, **keywords: Any) -> Any:
        inputs = args[0] if args else keywords.get("inputs")
        if inputs and predictor in _predictors:
            from fd_attention.integrations.static import guards

            place, caches = _predictors[predictor]
            for index in caches:
                if index < len(inputs):
                    guards.check_place(inputs[index], place, "choose its device with Config.enable_use_gpu()")
        return run(predictor, *args, **keywords)

    inference.Config.set_model_buffer, inference.create_predictor = set_buffer_with_op, create_and_note_caches
    inference.Predictor.run, inference.Predictor.clone = run_but_move_no_cache, clone_with_note


def _then_prepare(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def call(config: Any, *args: Any, **keywords: Any) -> None:
        method(config, *args, **keywords)
        if _load_op_for(config.prog_file()) and _caches_of(config.prog_file())[1]:
            config.delete_pass("constant_folding_pass")  # it would read such a cache once, while loading

    return call


def _load_op_for(path: str) -> bool:
    """Whether the program has the op. A file that is not there is for Paddle to report."""
    has_op = os.path.isfile(path) and _SIGN in Path(path).read_bytes()
    if has_op:
        load_paddle_op()
    return has_op


def _caches_of(path: str) -> tuple[list[str], bool]:
    """The names of the inputs that the op writes, and whether it writes a buffer of the model's."""
    from fd_attention.integrations.static import programs

    program = paddle.static.Program()
    paddle.base.core.deserialize_pir_program(path, program)
    makers = [cache.get_defining_op() for op in program.global_block().ops for cache in programs.written(op)]
    makers = [op for op in makers if op is not None]
    names = [op.attrs()["name"] for op in makers if op.name() in ("pd_op.data", "pd_op.feed")]
    return names, any(op.name() == "builtin.parameter" for op in makers)
