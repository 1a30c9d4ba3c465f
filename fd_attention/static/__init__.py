"""Paddle's static graphs, in which a call becomes one native op. Only this file imports without Paddle."""

import importlib


def load_paddle_op() -> None:
    """Makes the op of static graphs known to Paddle, and compiles it if the cache lacks it.

    Call it before paddle.inference or paddle.jit.load reads a saved model. Tracing calls it by itself.
    """
    importlib.import_module("fd_attention.static.op").load()
