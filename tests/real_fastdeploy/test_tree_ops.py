"""FastDeploy's own tests and stock backends, on our ops. The contributors' coverage.md has the rest."""

import re
from fnmatch import fnmatch

import pytest
from lessons import CHUNKS_AND_PREFIX_HITS, DEFAULT_FLAGS, TOLERANCE

import fd_attention as fda

# Under tests/, each with the sizes that a CPU gets in place of the file's own.
FILES = {
    "deterministic/test_c16_warp1_4_determinism.py": {},
    "deterministic/test_flash_attn_determinism.py": {},
    "layers/test_append_attention.py": {},
    "layers/test_append_attention_with_output.py": {},
    "layers/test_flash_attn_func.py": {},
    "operators/attention/test_decode_unified_attention_c16.py": {"seq_len": 1024},
    "operators/attention/test_decode_unified_attention_c8.py": {"max_model_len": 2048},
    "operators/test_flash_mask_attn.py": {},
    "operators/test_pre_cache_len_concat.py": {},
    "operators/test_tree_mask.py": {"bsz": 2, "num_q_head": 5, "num_kv_head": 1, "warm_up": 0, "run_time": 1},
}
# These name one of our ops, and never call it.
NOT_OF_OUR_OPS = {
    "deterministic/test_build_triton_indices.py": "tests a Triton kernel against its own reference",
    "layers/test_kv_cache_int8_dynamic_quant_backend.py": "replaces the ops with mocks",
}
_UNIFIED = ("failed", "FastDeploy called its compiled op config_for_attention")
_BLACKWELL = ("skipped", "requires SM100+")
# Tests that must end so, with this in their message. Every other must pass.
EXCEPTIONS = {
    "*/test_decode_unified_attention_c16.py::*::test_append_vs_decode_unified_attention": _UNIFIED,
    **{
        f"*::TestDecodeUnifiedAttentionC16{kind}::test_naive_vs_decode_unified_attention": _UNIFIED
        for kind in ("", "MultiBatch", "MultiHead", "FP16", "NoCausal")
    },
    "*/test_decode_unified_attention_c8.py::*::test_all": _UNIFIED,
    "*::TestFlashMaskAttention::test_flash_mask_attention": (
        "failed",
        "FastDeploy called its compiled op flash_mask_attention",
    ),
    "*::TestFlashMaskAttention::test_flash_encoder_attn_fwd": _BLACKWELL,
    "*::TestFlashMaskAttention::test_fa4": _BLACKWELL,
    "*::TestFlashAttnFunc::test_fa4": _BLACKWELL,
}
NAMES = re.compile(rf"\b({'|'.join(fda.ops.__all__)}|flash_attn_func)\b")


def names_an_op(path):
    return path.exists() and NAMES.search(path.read_text(encoding="utf-8"))


def test_every_file_that_names_an_op_is_listed(tree):
    tests = tree / "tests"
    found = {str(path.relative_to(tests)) for path in tests.rglob("*.py") if names_an_op(path)}
    assert found
    assert found <= FILES.keys() | NOT_OF_OUR_OPS.keys()


@pytest.mark.parametrize("file", FILES)
def test_its_own_tests_pass(stock_host, tree, file):
    path = tree / "tests" / file
    if not names_an_op(path):
        pytest.skip("this version has no such test of our ops")
    results = stock_host.call("op_tests.run", path=path, sizes=FILES[file])
    assert any(result["ops"] for result in results.values())
    for name, result in results.items():
        endings = (ending for pattern, ending in EXCEPTIONS.items() if fnmatch(f"{file}::{name}", pattern))
        outcome, message = next(endings, ("passed", ""))
        assert result["outcome"] == outcome, (name, result)
        assert message in result["message"], name


def test_our_parameters_start_with_its_own(stock_host):
    signatures = stock_host.call("binding.signatures")
    assert len(signatures) >= 8
    for name, (theirs, ours) in signatures.items():
        assert ours[: len(theirs)] == theirs, name


@pytest.mark.parametrize(
    ("backend", "kind", "ops"),
    [
        ("APPEND_ATTN", "AppendAttentionBackend", {"append_attention"}),
        ("FLASH_ATTN", "FlashAttentionBackend", {"gqa_rope_write_cache", "merge_prefill_decode_output"}),
    ],
)
def test_a_stock_backend_gives_transformers_logits_on_our_ops(stock_host, checkpoint, backend, kind, ops):
    result = stock_host.call(
        "binding.teach", {"FD_ATTENTION_BACKEND": backend},
        model=checkpoint("qwen3"), steps=CHUNKS_AND_PREFIX_HITS, flags=DEFAULT_FLAGS,
    )  # fmt: skip
    assert result["backend"] == f"fastdeploy.{kind}"
    assert ops <= set(result["ops"])
    assert all(error < TOLERANCE for error in result["errors"]), result["errors"]
