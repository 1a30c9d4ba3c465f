"""Steps for host/scenarios.py's teach(). A prompt is (slot, text, length, begin, end)."""

TOLERANCE = 1e-4  # of the largest logit, in float32

WHOLE_PROMPTS = [
    {"prompts": [(0, 0, 63, 0, 63), (1, 1, 150, 0, 150)]},
    {"last": [0]},
    # As many tokens as slots: an idle one, a decode and a prompt of two.
    {"prompts": [(2, 2, 2, 0, 2)]},
    {"prompts": [(3, 3, 1, 0, 1)]},
    {},
    {"prompts": [(0, 0, 130, 0, 130)]},
    {},
]
CHUNKS_AND_PREFIX_HITS = [
    {"prompts": [(0, 0, 63, 0, 63), (1, 1, 150, 0, 70)]},
    {"prompts": [(1, 1, 150, 70, 149)]},
    {"prompts": [(1, 1, 150, 149, 150), (2, 2, 40, 0, 40)], "last": [0]},
    {"prompts": [(3, 1, 170, 128, 170)]},
    {},
]
# Drafts are (slot, tokens, right ones). Five is the most that FastDeploy allows.
DRAFTS = [
    {"prompts": [(0, 0, 62, 0, 62), (1, 1, 150, 0, 150)]},
    {"drafts": [(0, 4, 2), (1, 6, 6)]},
    {"drafts": [(0, 3, 3), (1, 2, 1)], "prompts": [(2, 2, 40, 0, 40)]},
    {"drafts": [(0, 6, 6), (2, 5, 5)], "prompts": [(3, 3, 20, 0, 20)]},
    {},
]
NGRAM = {"method": "ngram", "num_speculative_tokens": 5}
DEFAULT_FLAGS = ["enable_prefix_caching", "enable_chunked_prefill"]  # as the engine starts a worker


def assert_taught(host, model, steps, variables=None, backend="FlashAttentionBackend", **options):
    __tracebackhide__ = True
    options.setdefault("flags", DEFAULT_FLAGS)
    result = host.call("scenarios.teach", variables, model=model, steps=steps, **options)
    print(result)
    assert result["backend"] == f"fd_attention.{backend}"
    assert all(error < TOLERANCE for error in result["errors"]), result["errors"]
    return result
