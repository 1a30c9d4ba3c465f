"""Each model's logits in FastDeploy's runner, against transformers'."""

import pytest
from lessons import CHUNKS_AND_PREFIX_HITS, DRAFTS, NGRAM, WHOLE_PROMPTS, assert_taught

FAMILIES = ["ernie", "qwen2", "qwen3", "glm", "gpt_oss", "qwen2_5_vl", "deepseek"]
LESSONS = {
    "whole prompts": (WHOLE_PROMPTS, {}),
    "chunks and prefix hits": (CHUNKS_AND_PREFIX_HITS, {}),
    "drafts": (DRAFTS, {"speculative_config": NGRAM}),
}


@pytest.mark.parametrize("lesson", LESSONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers(host, checkpoint, family, lesson):
    steps, options = LESSONS[lesson]
    if family == "deepseek":
        options = options | {
            "variables": {"FD_ATTENTION_BACKEND": "MLA_ATTN"},
            "backend": "MLAAttentionBackend",
        }
    assert_taught(host, checkpoint(family), steps, **options)
