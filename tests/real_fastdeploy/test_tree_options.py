"""What the default backend serves from a model's config, static graphs, and scales on several ranks."""

import pytest
from lessons import CHUNKS_AND_PREFIX_HITS, assert_taught


def _window(size, sinks=0):
    return lambda row, key: (key <= row) & ((row - key < size) | (key < sinks))


# The fields of config.json, and which keys a layer's head then sees.
WINDOWS = {
    "window": ({"window_size": 24}, lambda layer, head, *at: _window(24)(*at)),
    "sink tokens": ({"window_size": 24, "sink_size": 5}, lambda layer, head, *at: _window(24, 5)(*at)),
    "by head": (
        {"window_size": 24, "sink_size": 5, "head_wise_swa_ratio": 0.75},
        lambda layer, head, *at: _window(24 + 999 * (head < 1), 5)(*at),
    ),
    "by layer": (
        {"sliding_window": 24, "window_attn_skip_freq": [0, 1]},
        lambda layer, head, *at: _window(24 if layer else 999)(*at),
    ),
}
GRAPHS = {
    "without CUDA graphs": {"use_cudagraph": False, "sot_warmup_sizes": [2]},  # or real_bsz would flip
    "full": {"use_cudagraph": True, "full_cuda_graph": True},
    "split": {"use_cudagraph": True, "full_cuda_graph": False, "max_capture_shape_prefill": 160},
}


def _with_window(folder, kind):
    import checkpoints

    fields, masks = WINDOWS[kind]
    return checkpoints.make("ernie", folder, masks, **fields)


def _static(mode):
    return {"graph_optimization_config": {"graph_opt_level": 1, **GRAPHS[mode]}}


@pytest.mark.parametrize("kind", WINDOWS)
def test_the_windows_of_the_config(host, tmp_path, kind):
    assert_taught(host, _with_window(tmp_path, kind), CHUNKS_AND_PREFIX_HITS)


def test_a_rope_base_for_window_layers_is_refused_at_start_up_where_the_runner_has_no_table(host, tmp_path):
    import checkpoints

    model = checkpoints.make("ernie", tmp_path, swa_rope_theta=500, **WINDOWS["by layer"][0])
    if host.has("fastdeploy/model_executor/forward_meta.py", "swa_rotary_embs"):
        pytest.skip("this tree has the table")
    with pytest.raises(RuntimeError, match=r"swa_rope_theta needs forward_meta\.swa_rotary_embs"):
        host.call("scenarios.start", model=model)


@pytest.mark.parametrize("mode", GRAPHS)
@pytest.mark.parametrize("family", ["ernie", "qwen2"])
def test_a_static_graph(host, checkpoint, family, mode):
    result = assert_taught(host, checkpoint(family), CHUNKS_AND_PREFIX_HITS, **_static(mode))
    # From 2.5 on, FastDeploy captures its decode steps from the dynamic model.
    backend = "fastdeploy/model_executor/graph_optimization/cudagraph_piecewise_backend.py"
    assert bool(result["static_ops"]) == (mode != "full" or not host.has(backend, "else self.dy_runnable"))


def test_a_static_graph_with_a_window_for_some_heads(host, tmp_path):
    model = _with_window(tmp_path, "by head")
    assert assert_taught(host, model, CHUNKS_AND_PREFIX_HITS, **_static("without CUDA graphs"))["static_ops"]


def test_only_an_instance_that_signals_is_refused_a_static_graph(host, checkpoint):
    variables, model = {"FLAGS_use_pd_disaggregation_per_chunk": "1"}, checkpoint("ernie")
    options = _static("without CUDA graphs")
    assert assert_taught(host, model, CHUNKS_AND_PREFIX_HITS, variables, **options)["static_ops"]
    with pytest.raises(RuntimeError, match="signalling in a static graph is not supported"):
        assert_taught(host, model, [], variables | {"FLAGS_fmt_write_cache_completed_signal": "1"}, **options)


@pytest.mark.parametrize(("rank", "ranks", "head"), [(0, 2, 0), (1, 2, 1), (1, 4, 0), (2, 4, 1)])
def test_a_rank_takes_its_own_heads_scales(host, checkpoint, rank, ranks, head):
    absmax = [448 / 4, 448 / 32]
    result = host.call(
        "scenarios.cache_scales", model=checkpoint("ernie"), rank=rank, ranks=ranks, absmax=absmax
    )
    assert result == {"codes": [448 / absmax[head]], "out": [1.0] * (4 // ranks)}
