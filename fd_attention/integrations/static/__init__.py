"""Paddle's static graphs, in which a call becomes one native op.

Only this file, hooks.py and faults.py import without Paddle.
"""

import importlib


def load_paddle_op() -> None:
    """Makes the op of static graphs known to Paddle, and compiles it if the cache lacks it.

    Tracing and Paddle's loaders call it by themselves. Call it to choose when that time is spent.
    """
    importlib.import_module("fd_attention.integrations.static.op").load()
