"""DeepSeek's forms of the call, and the settings under which none could be right."""

import pytest
from lessons import CHUNKS_AND_PREFIX_HITS, DEFAULT_FLAGS, NGRAM, WHOLE_PROMPTS, assert_taught

MLA, DSA = ({"FD_ATTENTION_BACKEND": name} for name in ("MLA_ATTN", "DSA_ATTN"))
REMEDY = "--no-enable-prefix-caching and FD_DISABLE_CHUNKED_PREFILL=1"
BY_SLOT = {
    "USE_FLASH_MLA": {"variables": MLA | {"USE_FLASH_MLA": "1"}},
    "A100": {"variables": MLA, "capability": 8},
}


def passes_a_row_for_each_slot(host):
    return host.has("fastdeploy/model_executor/models/deepseek_v3.py", "insert_decoder_result_back")


@pytest.mark.parametrize("steps", [WHOLE_PROMPTS, CHUNKS_AND_PREFIX_HITS], ids=["whole", "chunks"])
@pytest.mark.parametrize("cause", BY_SLOT)
def test_decodes_are_right_in_either_form(host, checkpoint, cause, steps):
    assert_taught(host, checkpoint("deepseek"), steps, backend="MLAAttentionBackend", **BY_SLOT[cause])


def test_a_prompt_that_the_scheduler_cuts_with_both_flags_off_is_served(host, checkpoint):
    model = checkpoint("deepseek")
    assert_taught(host, model, CHUNKS_AND_PREFIX_HITS, MLA, "MLAAttentionBackend", flags=[])


def test_what_a_row_for_each_slot_cannot_serve_is_refused_at_start_up(host, checkpoint):
    if not passes_a_row_for_each_slot(host):
        pytest.skip("this tree's model passes a row for each token")
    model, variables = checkpoint("deepseek"), BY_SLOT["USE_FLASH_MLA"]["variables"]
    with pytest.raises(RuntimeError, match=REMEDY):
        host.call("scenarios.start", variables, model=model)
    with pytest.raises(RuntimeError, match=r"speculative decoding is not supported.*USE_FLASH_MLA"):
        host.call("scenarios.start", variables, model=model, flags=DEFAULT_FLAGS, speculative_config=NGRAM)
    variables = variables | {"FD_DISABLE_CHUNKED_PREFILL": "1"}
    assert_taught(host, model, WHOLE_PROMPTS, variables, "MLAAttentionBackend", flags=[])


@pytest.mark.parametrize("flags", [DEFAULT_FLAGS, DEFAULT_FLAGS[:1], []])
def test_dsa_is_refused_at_start_up_until_prompts_come_whole(host, checkpoint, flags):
    if not host.has("fastdeploy/model_executor/layers/attention/dsa_attention_backend.py"):
        pytest.skip("this tree has no DSA")
    model = checkpoint("deepseek")
    with pytest.raises(RuntimeError, match=REMEDY):
        host.call("scenarios.build_backend", DSA, model=model, flags=flags)
    shapes = host.call("scenarios.build_backend", DSA | {"FD_DISABLE_CHUNKED_PREFILL": "1"}, model=model)
    assert shapes == [[3, 1, 64, 656], [], [3, 64, 132]]
