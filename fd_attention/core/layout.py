"""The shapes and the mask of one kind of layer: all that a plan depends on, besides the step's lengths."""

import dataclasses
import functools
import numbers
import struct
from typing import Any, NamedTuple

from fd_attention.core.checks import INT32_MAX
from fd_attention.runtime.libraries import FORMATS, Variant
from fd_attention.runtime.specs import Device

DTYPES = ("float32", "float16", "bfloat16")  # in the order of Dtype in custom_ops/rules/abi.h
PAGE_SIZES = tuple(2**n for n in range(4, 11))
CONTIGUOUS = 2**30  # the page size that stands for K and V without pages
MAX_HEADS, MAX_HEAD_DIM = 4096, 256
MAX_ROWS_BYTES = 2**36  # that q or out spans; the GPU kernels count 16-byte chunks in 32 bits
MAX_ROWS = 2**26  # tokens times query heads, so that a dense result stays within that


class BlockPattern(NamedTuple):
    """As in custom_ops/rules/abi.h. All are 0 without a pattern."""

    size_log2: int = 0
    local: int = 0
    stride: int = 0
    step: int = 0
    first_head: int = 0
    heads_alike: int = 0
    phases: int = 0
    reciprocal: int = 0
    reciprocal_log2: int = 0


NO_PATTERN = BlockPattern()


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Compared by identity: shared_layout() gives one object for equal fields."""

    dtype: str
    format: str  # one of FORMATS
    tokens: int
    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    page_size: int
    num_pages: int
    causal: bool = True
    window: int = 0  # 0 for none
    sink_keys: int = 0
    max_positions: int = INT32_MAX
    attends: bool = True
    invariant: bool = False
    adjusts: bool = False  # has a soft cap, ALiBi, or a mask beyond the causal one and a window
    blocks: BlockPattern = NO_PATTERN

    @property
    def variant(self) -> Variant:
        options = (self.invariant, self.adjusts, self.blocks != NO_PATTERN)
        return Variant(self.dtype, self.qk_dim, self.v_dim, self.format, *options)

    @property
    def is_latent(self) -> bool:
        """MLA's kernels make their own schedule."""
        return self.qk_dim > MAX_HEAD_DIM

    @functools.cached_property
    def packed(self) -> bytes:
        """As Layout in custom_ops/binding/arguments.h."""
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)[2:-1]]
        return struct.pack("25i", DTYPES.index(self.dtype), FORMATS.index(self.format), *fields, *self.blocks)


shared_layout = functools.lru_cache(maxsize=4096)(Layout)


def model_dtypes(device: Device) -> tuple[str, ...]:
    return DTYPES if device.kind == "cpu" else DTYPES[1:]


def check_head_and_page(subject: str, head_dim: int, page_size: int, hint: str = "") -> None:
    if page_size not in PAGE_SIZES:
        raise ValueError(
            f"{subject} has a page_size of {page_size}, not a power of two from 16 to 1024{hint}"
        )
    if head_dim % 8 or not 8 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"{subject} has a head_dim of {head_dim}, not a multiple of 8 up to {MAX_HEAD_DIM}")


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
