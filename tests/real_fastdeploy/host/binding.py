"""Puts fd_attention's ops in the place of FastDeploy's."""

import functools
import importlib
import inspect

import compiled_ops
import scenarios

import fd_attention as fda

_ATTENTION = "fastdeploy.model_executor.layers.attention"
_OURS = {name: getattr(fda.ops, name) for name in fda.ops.__all__} | {"flash_attn_func": fda.flash_attn_func}


def bind():
    """Replaces the compiled ops, their Python wrappers and flash_attn_func.

    Returns a set, which each of them joins when it is called.
    """
    called = set()

    def recorded(name):
        @functools.wraps(_OURS[name])
        def call(*args, **keywords):
            called.add(name)
            return _OURS[name](*args, **keywords)

        return call

    def reload_and_bind(module):
        reload(module)
        flash.flash_attn_func = recorded("flash_attn_func")
        return module

    for module in (compiled_ops, importlib.import_module(f"{_ATTENTION}.ops")):
        vars(module).update({name: recorded(name) for name in fda.ops.__all__})
    flash = importlib.import_module(f"{_ATTENTION}.flash_attn_backend")
    flash.flash_attn_func = recorded("flash_attn_func")
    flash.flash_attention_v3_varlen = flash.flash_attn_func  # which 2.4 calls directly
    reload, importlib.reload = importlib.reload, reload_and_bind  # as one of FastDeploy's tests does
    return called


def teach(**arguments):
    called = bind()
    return scenarios.teach(**arguments) | {"ops": sorted(called)}


def signatures():
    """For each of ours that has a namesake in Python: its parameters and their defaults, and then ours."""

    def parameters(function):
        return [(name, repr(each.default)) for name, each in inspect.signature(function).parameters.items()]

    theirs = {}
    for module in ("flash_attn_backend", "ops"):
        theirs |= vars(importlib.import_module(f"{_ATTENTION}.{module}"))
    theirs.pop("merge_prefill_decode_output", None)  # which is compiled
    return {name: (parameters(theirs[name]), parameters(op)) for name, op in _OURS.items() if name in theirs}
