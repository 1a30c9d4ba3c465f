"""The GPU kernels that the tests may use.

Each variant is a kernel to compile, so tests that run on a GPU keep to these, whose head sizes also serve
the smaller ones down to the next multiple of 64.
"""

from devices import BF16, FP16
from quantisation import QUANTISED

from fd_attention.operators.attention.kernels import Variant

GPU_KERNELS = [  # with a plain cache and no further option
    *((BF16, *dims) for dims in [(64, 64), (128, 128), (192, 128), (192, 192), (256, 256), (64, 128)]),
    *((dtype, dim, dim) for dtype in (BF16, FP16) for dim in (80, 96)),
    *((FP16, dim, dim) for dim in (64, 128, 256)),
]
GPU_VARIANTS = [
    *(Variant(dtype.name, *dims) for dtype, *dims in GPU_KERNELS),
    Variant("bfloat16", 128, 128, adjusts=True),
    Variant("bfloat16", 256, 256, adjusts=True),
    Variant("float16", 64, 64, adjusts=True),
    *(Variant("bfloat16", 128, 128, format, adjusts=on) for format in QUANTISED for on in (False, True)),
    Variant("bfloat16", 128, 128, invariant=True),
    Variant("bfloat16", 128, 128, invariant=True, adjusts=True),
    Variant("bfloat16", 128, 128, "fp8_by_token", invariant=True),
    Variant("bfloat16", 128, 128, "int4", invariant=True, adjusts=True),
    Variant("float16", 64, 64, "int8_by_channel", adjusts=True),
    Variant("float16", 64, 64, "fp8"),
    Variant("float16", 64, 64, "int4"),
    Variant("float16", 64, 64, "fp8_by_token", invariant=True, adjusts=True),
    Variant("bfloat16", 64, 64, invariant=True, adjusts=True),
    Variant("bfloat16", 256, 256, "fp8"),
    Variant("bfloat16", 256, 256, "fp8_by_token"),  # on Hopper, the one with a single buffer for V
    Variant("bfloat16", 192, 192, "int4"),
    Variant("bfloat16", 256, 256, invariant=True, adjusts=True),
    Variant("bfloat16", 192, 128, "fp8_by_token", adjusts=True),
    Variant("float16", 256, 256, "int8", invariant=True),
    *(Variant("bfloat16", *dims, "fp8") for dims in [(128, 64), (192, 128), (192, 192)]),
]
GPU_LARGE_VARIANTS = [
    Variant("bfloat16", 512, 512),
    Variant("bfloat16", 512, 512, adjusts=True),
    Variant("float16", 512, 512),
]
GPU_SPARSE_VARIANTS = [
    Variant(*fields, blocks=True)
    for fields in [
        ("bfloat16", 128, 128),
        ("bfloat16", 128, 128, "plain", True),
        ("float16", 64, 64, "plain", False, True),
        ("bfloat16", 128, 128, "plain", False, True),
        ("bfloat16", 128, 128, "fp8"),
        ("bfloat16", 128, 128, "fp8_by_token"),
        ("float16", 64, 64, "int8", True, True),
        ("bfloat16", 256, 256, "int8_by_channel"),
        ("float16", 64, 64, "int4"),
    ]
]
GPU_LISTED_VARIANTS = [
    Variant(*fields, lists=True)
    for fields in [
        ("bfloat16", 128, 128),
        ("bfloat16", 128, 128, "plain", True),
        ("bfloat16", 128, 128, "plain", False, True),
        ("bfloat16", 128, 128, "fp8"),
        ("bfloat16", 128, 128, "fp8_by_token"),
        ("float16", 64, 64, "int8", True, True),
        ("bfloat16", 256, 256, "int8_by_channel"),
        ("bfloat16", 128, 128, "int4"),
    ]
]


def variant_for(dtype, dims, format, options):
    """The kernel that a Case with these options needs."""
    given, window = options.get, options.get("window")
    windows = set(window) if isinstance(window, list) else {window}
    has_sinks = bool((given("sink_tokens") or given("sink_keys")) and any(windows))
    two_sided = bool(not given("causal", True) and (any(windows) or given("chunk")))
    named = {"soft_cap", "alibi_slopes", "offsets", "tree", "sees", "key_ranges"} & options.keys()
    adjusts = bool(named) or has_sinks or len(windows) > 1 or two_sided
    blocks = "block_sparse" in options or (has_sinks and all(windows) and "offsets" not in options)
    lists = "block_list" in options
    dims = (512, 512) if max(dims) > 256 else (-(-dim // 64) * 64 for dim in dims)
    return Variant(dtype.name, *dims, format, given("invariant", False), adjusts, blocks and not lists, lists)
