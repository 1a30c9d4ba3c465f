"""The shapes and the mask of one kind of layer: all that a plan depends on, besides the step's lengths."""

import dataclasses
import functools
from typing import Annotated

from fd_attention.core.blocks import NO_PATTERN, BlockPattern
from fd_attention.core.checks import INT32_MAX, MAX_HEAD_DIM
from fd_attention.core.masks import MaskRule
from fd_attention.runtime import abi
from fd_attention.runtime.abi import Address
from fd_attention.runtime.specs import Device

DTYPES = ("float32", "float16", "bfloat16")
FP8 = "float8_e4m3fn"
FORMATS = ("plain", "int8", "int8_by_channel", "fp8", "fp8_by_token", "int4")
PAGE_STEP, MAX_PAGE_SIZE = 16, 2**16
CONTIGUOUS = 2**30  # the page size that stands for K and V without pages
MAX_ROWS_BYTES = 2**36  # that q or out spans; the GPU kernels count 16-byte chunks in 32 bits
MAX_ROWS = 2**26  # tokens times query heads, so that a dense result stays within that


@abi.record("Layout")
@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Compared by identity: shared_layout() gives one object for equal fields."""

    dtype: Annotated[str, abi.Enum("Dtype", DTYPES)]
    format: Annotated[str, abi.Enum("Format", FORMATS)]
    tokens: int
    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    page_size: int
    num_pages: int
    mask: MaskRule = MaskRule()  # noqa: RUF009
    blocks: BlockPattern = NO_PATTERN
    max_positions: int = INT32_MAX
    attends: bool = True
    allows_fewer_keys: bool = False  # than rows
    invariant: bool = False
    # Of the GPU kernel that the plan is to schedule. It is 0 for an operator that shares out its own work.
    tiling: Address = Address(0)  # noqa: RUF009
    plain_tiling: Address = Address(0)  # noqa: RUF009  of the one for sequences that are widened ahead
    may_share: bool = True  # False for work that would gain nothing from knowing the shared prefixes

    @property
    def is_recurrent(self) -> bool:
        """The layer has a state for each sequence, and no keys. Its plan checks only the lengths."""
        return self.page_size == CONTIGUOUS and not self.num_pages

    @functools.cached_property
    def packed(self) -> bytes:
        return abi.pack(self)


shared_layout = functools.lru_cache(maxsize=4096)(Layout)


def model_dtypes(device: Device) -> tuple[str, ...]:
    return DTYPES if device.kind == "cpu" else DTYPES[1:]


def check_page_size(subject: str, page_size: int, hint: str = "") -> None:
    if page_size % PAGE_STEP or not PAGE_STEP <= page_size <= MAX_PAGE_SIZE:
        raise ValueError(
            f"{subject} has a page_size of {page_size}, not a multiple of 16 up to {MAX_PAGE_SIZE}{hint}"
        )


def check_head_dim(subject: str, head_dim: int) -> None:
    if head_dim % 8 or not 8 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"{subject} has a head_dim of {head_dim}, not a multiple of 8 up to {MAX_HEAD_DIM}")


def check_head_and_page(subject: str, head_dim: int, page_size: int, hint: str = "") -> None:
    check_page_size(subject, page_size, hint)
    check_head_dim(subject, head_dim)
