"""FastDeploy's own cache messagers send the pages that our backends and ops announce in its runner."""

import messager
import pytest
from lessons import DEFAULT_FLAGS
from signalling import MODES, SWITCH, instance_fixture  # noqa: F401

LAYERS = range(2)
# A request is a slot, a length and its pages, and a step lists (request, begin, end).
REQUESTS = [(0, 63, [7]), (1, 150, [3, 12, 5]), (2, 1, [9]), (0, 128, [20, 1])]
CHUNKS = [
    [(0, 0, 63), (1, 0, 70)],
    [(1, 70, 149), (2, 0, 1)],
    [(3, 0, 100), (1, 149, 150)],
    [(3, 100, 128)],
]
WHOLE_PROMPTS = [[(0, 0, 63), (1, 0, 150)], [(3, 0, 128), (2, 0, 1)]]
# By step. per_chunk sends a page once it is full, and per_query a request's pages with its last chunk.
CASES = {
    ("qwen3", "per_chunk"): (CHUNKS, [[7, 3], [12, 9], [20, 5], [1]]),
    ("qwen3", "per_query"): (CHUNKS, [[7], [9], [3, 12, 5], [20, 1]]),
    **{("deepseek", mode): (WHOLE_PROMPTS, [[7, 3, 12, 5], [20, 1, 9]]) for mode in MODES},
}
MODE_SWITCHES = {
    "per_chunk": "FLAGS_use_pd_disaggregation_per_chunk",
    "per_query": "FLAGS_use_pd_disaggregation",
}


@pytest.fixture
def address(tree, instance):
    """A rank and an engine's port whose queue and segments are this test's own, by the tree's reader."""
    if "custom_ftok" in (tree / "custom_ops/gpu_ops/get_output_ep.cc").read_text(encoding="utf-8"):
        rank = 1
        queue_id = instance.unused(lambda number: messager.queue_key(number, rank), 1025, 8000)
    else:  # only the rank tells its queues apart, so this is one that no instance has
        rank, queue_id = instance.unused(messager.queue_key_in_2_4, 64, 256), instance.queue_id
    instance.make_words(f"{rank}.{instance.device_id}")
    return {"key": instance.keys[-1], "queue_id": queue_id, "rank": rank, "device_id": instance.device_id}


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_each_page_is_sent_once_and_after_it_is_written(host, checkpoint, address, family, mode):
    assert_sent(host, checkpoint, address, family, mode, "MLA_ATTN" if family == "deepseek" else None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backend", ["APPEND_ATTN", "FLASH_ATTN"])
def test_the_stock_backends_signal_through_our_ops(stock_host, checkpoint, address, backend, mode):
    assert_sent(stock_host, checkpoint, address, "qwen3", mode, backend, stock=True)


def assert_sent(host, checkpoint, address, family, mode, backend, stock=False):
    steps, pages = CASES[family, mode]
    variables = {SWITCH: "1", MODE_SWITCHES[mode]: "1", "CUDA_VISIBLE_DEVICES": str(address["device_id"])}
    if backend:
        variables["FD_ATTENTION_BACKEND"] = backend
    if steps is WHOLE_PROMPTS:
        variables["FD_DISABLE_CHUNKED_PREFILL"] = "1"
    flags = DEFAULT_FLAGS if steps is CHUNKS else []
    result = host.call(
        "prefill_instance.serve", variables,
        model=checkpoint(family), requests=REQUESTS, steps=steps, flags=flags, on_our_ops=stock, **address,
    )  # fmt: skip

    assert (result["backend"], result["errors"]) == ("fastdeploy" if stock else "fd_attention", [])
    assert sorted(result["finished"]) == [[str(request), "finished"] for request in range(len(REQUESTS))]
    assert sorted(result["sent"]) == sorted(
        [step, layer, page, True] for step, due in enumerate(pages) for layer in LAYERS for page in due
    )
    messages = [
        [layer, sorted([REQUESTS[request][0], begin, end - begin] for request, begin, end in step)]
        for step in steps
        for layer in LAYERS
    ]
    assert result["messages"] == (messages if mode == "per_chunk" else [])
    assert messager.receive(address["key"]) is None
