"""The shapes and the mask of one kind of layer: all that a plan depends on, besides the step's lengths."""

import functools
import numbers
from dataclasses import dataclass
from typing import Any

from fd_attention.core.checks import INT32_MAX, Arguments
from fd_attention.runtime import native

DTYPES = ("float32", "float16", "bfloat16")  # in the order of Dtype in custom_ops/rules/abi.h
PAGE_SIZES = tuple(2**n for n in range(4, 11))
MAX_HEADS = 4096
MAX_ROWS_BYTES = 2**36  # that q or out spans; the GPU kernels count 16-byte chunks in 32 bits
MAX_ROWS = 2**26  # tokens times query heads, so that a dense result stays within that


@dataclass(frozen=True, eq=False)
class Layout:
    """Compared by identity: check_layout() gives one object for equal fields."""

    dtype: str
    tokens: int
    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    page_size: int
    num_pages: int
    causal: bool
    window: int  # 0 for none
    max_positions: int
    attends: bool

    @functools.cached_property
    def packed(self) -> Any:
        """The fields in order, as custom_ops/binding.cc reads them."""
        fields = [getattr(self, name) for name in self.__dataclass_fields__]
        return native.binding().pack([DTYPES.index(self.dtype), *map(int, fields[1:])])


_layout = functools.lru_cache(maxsize=4096)(Layout)


def model_dtypes(arguments: Arguments) -> tuple[str, ...]:
    return DTYPES if arguments.device.kind == "cpu" else DTYPES[1:]


def check_head_and_page(subject: str, head_dim: int, page_size: int, hint: str = "") -> None:
    if page_size not in PAGE_SIZES:
        raise ValueError(
            f"{subject} has a page_size of {page_size}, not a power of two from 16 to 1024{hint}"
        )
    if head_dim % 8 or not 8 <= head_dim <= 256:
        raise ValueError(f"{subject} has a head_dim of {head_dim}, not a multiple of 8 up to 256")


def check_window(call: str, window: Any, causal: bool) -> int:
    """The window as kernels take it. None and -1 mean no window."""
    if window is None:
        return 0
    if isinstance(window, bool) or not isinstance(window, numbers.Integral):
        raise TypeError(f"{call}: window must be a whole number or None, not {type(window).__name__}")
    keys = int(window)
    if keys == -1:
        return 0
    if keys < 1:
        raise ValueError(f"{call}: window is {keys}, but must be at least 1, or None for no window")
    if not causal:
        raise ValueError(f"{call}: a window ends at the token itself, so it needs causal=True")
    return min(keys, INT32_MAX)


def check_layout(
    arguments: Arguments,
    dtype: str,
    tokens: int,
    qk_dim: int,
    *,
    q_heads: int | None = None,
    kv_heads: int | None = None,
    v_dim: int | None = None,
    causal: bool = True,
    window: int = 0,
    max_positions: int = INT32_MAX,
) -> Layout:
    """Checks key_cache and value_cache against the call's other tensors. With no q_heads, it only writes."""
    hint = "; the layout is [pages, kv_heads, page_size, head_dim]"
    key_shape = ("pages", kv_heads or "kv_heads", "page_size", qk_dim)
    num_pages, kv_heads, page_size, _ = arguments.expect("key_cache", key_shape, dtype, hint=hint).shape
    value_shape = (num_pages, kv_heads, page_size, v_dim or "v_dim")
    v_dim = arguments.expect("value_cache", value_shape, dtype, hint=hint).shape[3]
    if not (1 <= num_pages <= INT32_MAX and kv_heads):
        raise arguments.error(f"key_cache has {num_pages} pages of {kv_heads} heads, but needs at least one")
    for name, dim in (("key_cache", qk_dim), ("value_cache", v_dim)):
        check_head_and_page(f"{arguments.call}: {name}", dim, page_size, hint)
        arguments.expect_aligned(name, written=True)
    attends = q_heads is not None
    q_heads = kv_heads if q_heads is None else q_heads
    if q_heads % kv_heads or not q_heads:
        raise arguments.error(
            f"{q_heads} query heads are not a whole multiple of key_cache's {kv_heads} kv_heads{hint}"
        )
    if q_heads > MAX_HEADS:
        raise arguments.error(f"{q_heads} heads exceed the limit of {MAX_HEADS}")
    if tokens * q_heads > MAX_ROWS:
        raise arguments.error(f"{tokens} tokens of {q_heads} heads exceed the limit of 2**26 rows in a step")
    fields = (tokens, q_heads, kv_heads, qk_dim, v_dim, page_size, num_pages)
    return _layout(dtype, *fields, causal, window, max_positions, attends)
