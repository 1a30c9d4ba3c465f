"""Paddle's static graphs: to_static, jit.save and paddle.inference."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("paddle")

import paddle
import static_model
from assertions import assert_same_bits
from devices import FP32, PaddleDevice
from latent_runner import DenseRunner
from masks import alibi_slopes, random_offsets, random_sinks, random_trees
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle.jit.sot.utils import min_graph_size_guard
from paddle.static import InputSpec
from runner import (
    ForwardMode,
    Runner,
    make_config,
    random_bias,
    random_cache,
    random_int32_input,
    random_norm,
    random_output,
)
from static_model import CACHE_SHAPE, INPUT_SPEC, CoreModel, Meta, Model, new_backend, new_caches, serve
from steps import Step

import fd_attention as fda
from fd_attention.integrations.static import description, faults, op
from fd_attention.runtime.faults import FaultFlag

TRACED = ("sot", "full_graph")
MODES = (*TRACED, "loaded", "inference")
BACKEND, LAYER = new_backend(), SimpleNamespace(layer_id=0)
pytestmark = pytest.mark.filterwarnings("ignore:no variable in your model", "ignore:What you save is a func")


@pytest.fixture
def ops_run(monkeypatch):
    """The description of each op that runs."""
    texts, run = [], op._run
    monkeypatch.setattr(op, "_run", lambda text, tensors: texts.append(str(text)) or run(text, tensors))
    return texts


def _integers(values):
    return paddle.to_tensor(values, "int32")


def _three_ones(page=1, caches=None):
    """The arguments of a step that adds 96 to the sum of each cache."""
    step = [_integers([3]), _integers([0]), _integers([[page]])]
    return [paddle.ones([3, 128]), *step, *(caches or new_caches(2))]


def _write(qkv, new, cached, table, keys, values):
    """Its result depends on no write."""
    BACKEND.forward(None, None, None, qkv, None, None, LAYER, Meta(new, cached, table, [keys, values]))
    return qkv.sum() / 4


def _core_inputs(dim, *caches):
    return [paddle.ones([3, 2, dim]), _integers([0, 3]), _integers([3]), _integers([[1]]), *caches]


@pytest.mark.parametrize("kind", [Model, CoreModel])
@pytest.mark.parametrize("full_graph", [pytest.param(False, marks=pytest.mark.long), True], ids=TRACED)
def test_a_converted_model_gives_the_dynamic_tokens_and_caches(kind, full_graph, ops_run):
    model, expected, caches = kind(), new_caches(), new_caches()
    tokens = serve(model, expected)
    converted = paddle.jit.to_static(
        model, INPUT_SPEC if full_graph else None, full_graph=full_graph, backend=None
    )

    assert serve(converted, caches) == tokens
    for cache, dynamic in zip(caches, expected, strict=True):
        assert_same_bits(cache.numpy(), dynamic.numpy())
    ops_in_a_layer = 1 if kind is Model else 2 * full_graph  # SOT runs the core's calls between its graphs
    assert len(ops_run) == len(static_model.COUNTS) * static_model.LAYERS * ops_in_a_layer
    translations = OpcodeExecutorCache().translate_count
    assert serve(converted, new_caches()) == tokens
    assert OpcodeExecutorCache().translate_count == translations  # a new step is no new graph


@pytest.mark.parametrize("meta_type", [Meta, SimpleNamespace])
def test_sot_needs_one_graph_for_steps_that_start_outside_it(meta_type, ops_run):
    """As FastDeploy's do."""
    backend, block, caches = new_backend(), static_model.Block(0), new_caches(2)

    @paddle.jit.to_static(full_graph=False, backend=None)
    def forward(x, meta):
        return backend.forward(None, None, None, block.project(x), None, None, block, meta)

    for cached in range(3):
        lengths = {"seq_lens_this_time": _integers([1]), "seq_lens_decoder": _integers([cached])}
        meta = meta_type(**lengths, block_tables=_integers([[2]]), caches=caches)
        backend.init_attention_metadata(meta)
        forward(paddle.ones([1, 64]), meta)
    assert (len(ops_run), OpcodeExecutorCache().translate_count) == (3, 1)
    assert caches[0][2, :, :3].numpy().all()


def test_a_layer_causes_no_graph_break_with_fastdeploy_s_int_enum_for_a_mode():
    def layer(qkv, meta):
        return BACKEND.forward(None, None, None, 2 * qkv, None, None, LAYER, meta) + 1

    new = paddle.ones([1], "int32")
    meta = Meta(new, 0 * new, paddle.zeros([1, 1], "int32"), new_caches(2), None, ForwardMode.MIXED)
    assert (paddle.jit.sot.symbolic_translate(layer, training=False)(paddle.ones([1, 128]), meta) == 3).all()
    [(generated, _)], _ = OpcodeExecutorCache().cache[layer.__code__]
    assert not [name for name in generated.code.co_names if name.startswith("$")]  # as FastDeploy demands


@pytest.mark.parametrize("mode", TRACED)
def test_the_config_s_windows_and_size_of_v_hold_in_a_graph(convert, mode):
    fields = {"window_size": 9, "sink_size": 2, "head_wise_swa_ratio": 0.5, "v_head_dim": 16}
    runner = Runner(
        PaddleDevice(paddle, "portable"), [(0, 30), (40, 1)], [{}], (4, 2), 32, FP32, model=fields
    )
    runner.windows, runner.sink_keys, runner.full_heads = {0: 9}, 2, 2

    def layer(qkv, new, cached, table, keys, values, rope):
        meta = Meta(new, cached, table, [keys, values], rope)
        return runner.backend.forward(None, None, None, qkv, None, None, LAYER, meta)

    names = ("qkv0", "seq_lens_this_time", "seq_lens_decoder", "block_tables", "key0", "value0")
    runner.verify([convert(layer, mode, None)(*map(runner.tensors.get, names), runner.rotary_embs)])


@pytest.mark.long
def test_sot_may_break_its_graph_and_run_layers_eagerly():
    def peek(layer, inputs):
        inputs[0].numpy()

    model = Model()
    tokens = serve(model, new_caches(), [1, 1])
    model.blocks[1].project.register_forward_pre_hook(peek)
    with min_graph_size_guard(10):
        assert (
            serve(paddle.jit.to_static(model, full_graph=False, backend=None), new_caches(), [1, 1]) == tokens
        )


def test_a_saved_model_gives_the_dynamic_tokens_in_a_new_process(tmp_path):
    prefixes, expected = [], []
    for kind in (Model, CoreModel):
        model, caches = kind(), new_caches()
        expected.append((serve(model, caches), [cache.numpy() for cache in caches]))
        prefixes.append(str(tmp_path / kind.__name__))
        paddle.jit.save(model, prefixes[-1], INPUT_SPEC)

    environment = os.environ | {"FDA_NO_COMPILE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output(
        [sys.executable, static_model.__file__, *prefixes], env=environment, timeout=300
    )

    served = json.loads(printed.splitlines()[-1])
    for (tokens, caches), (dynamic_tokens, dynamic_caches) in zip(served, expected, strict=True):
        assert tokens == dynamic_tokens
        np.testing.assert_allclose(caches, dynamic_caches, atol=1e-4)  # inference fuses the projections


LAYERS = {
    "prologue": random_norm(32) | {"qkv_bias": random_bias((4, 2), 32), "use_neox_rotary_style": True},
    "scores": {
        "sliding_window": np.int64(9),
        "sinks": random_sinks(4),
        "alibi_slopes": alibi_slopes(4),
        "logits_soft_cap": 5.0,
    },
    "int32_to_int8": random_int32_input((4, 2), 32) | random_output("int8", (4, 2), 32),
    "fp8_output": random_output("fp8", (4, 2), 32),
    **{
        name: random_cache(name, 2, 32)
        for name in ("cache_int8", "cache_fp8", "block_wise_fp8", "cache_int4_zp")
    },
    "tree": {},
    "offsets": {},
}


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "full_graph") for name in LAYERS), ("block_wise_fp8", "sot")]
)
def test_every_option_of_the_backend_reaches_the_op(name, mode, convert, ops_run):
    step = Step([(0, 20), (70, 1), (0, 0), (33, 4)], tokens=28)
    masks = {"tree": random_trees(step), "offsets": random_offsets(step)}
    keywords = {name: masks[name]} if name in masks else {}
    runner = Runner(PaddleDevice(paddle, "portable"), step, [LAYERS[name]], (4, 2), 32, **keywords)
    backend, layer, meta = runner.backend, runner.layers[0], runner.meta

    def forward(qkv):
        return backend.forward(None, None, None, qkv, None, None, layer, meta)

    runner.verify([convert(forward, mode, None)(runner.tensors["qkv0"])])
    assert len(ops_run) == 1


def test_fp8_scales_by_token_are_written_and_read_in_the_core(convert):
    def attend(k, starts, lengths, table, keys, values, k_scale, v_scale):
        batch = fda.Batch(starts, lengths, table)
        fda.write_cache(k, 2 * k, keys, values, batch, k_scale=k_scale, v_scale=v_scale)
        return fda.paged_attention(k, keys, values, batch, k_scale=k_scale, v_scale=v_scale)

    caches = [paddle.zeros(CACHE_SHAPE).astype("float8_e4m3fn") for _ in "kv"]
    inputs = _core_inputs(16, *caches, *(paddle.zeros(CACHE_SHAPE[:3]) for _ in "kv"))
    np.testing.assert_allclose(convert(attend, "inference", inputs)(*inputs).numpy(), 2, rtol=1e-6)
    np.testing.assert_allclose(inputs[-1][1, :, :3].numpy(), 2 / 448, rtol=1e-6)


def test_a_step_may_have_no_tokens():
    model = paddle.jit.to_static(Model(), INPUT_SPEC, full_graph=True, backend=None)
    logits = model(paddle.zeros([0], "int64"), _integers([0]), _integers([0]), _integers([[0]]), new_caches())
    assert logits.shape == [0, static_model.VOCABULARY]


@pytest.mark.parametrize("mode", MODES)
def test_an_error_in_the_op_is_raised_and_the_next_step_runs(mode, convert):
    bad, good = _three_ones(page=99), _three_ones()
    write = convert(_write, mode, bad)
    with pytest.raises(ValueError, match=r"Backend: sequence 0 has bad metadata.*page id outside"):
        write(*bad)
    assert not bad[-1].numpy().any()
    write(*good)
    assert good[-1].numpy().sum() == 96


def test_a_thread_s_bad_page_is_raised_to_that_thread(convert, tmp_path, monkeypatch):
    bad, good = _three_ones(page=99), _three_ones()
    first, second = convert(_write, "loaded", bad), static_model.predictor_of(tmp_path / "model")
    flagged, served, raise_if_set = threading.Event(), threading.Event(), FaultFlag.raise_if_set

    def wait_and_raise(flag, call):
        if flag.is_set and not flagged.is_set():  # the other thread runs between the plan and its check
            flagged.set()
            served.wait(20)
        raise_if_set(flag, call)

    monkeypatch.setattr(FaultFlag, "raise_if_set", wait_and_raise)
    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(first, *bad)
        assert flagged.wait(20)
        try:
            second.run(good)
        finally:
            served.set()
        with pytest.raises(ValueError, match="page id outside"):
            failing.result()
    assert (good[-1].numpy().sum(), bad[-1].numpy().sum()) == (96, 0)


@pytest.fixture
def late_faults(monkeypatch):
    """As on a GPU, an op keeps its flags by its cache and does not raise for its own step."""
    state, raise_if_set = SimpleNamespace(is_captured=False), FaultFlag.raise_if_set
    monkeypatch.setattr(faults, "_recent", type(faults._recent)())
    monkeypatch.setattr(faults, "_captured", {})
    monkeypatch.setattr(op, "_faults_for", lambda *tensors: faults.faults_for(*tensors, state.is_captured))
    monkeypatch.setattr(
        FaultFlag, "raise_if_set", lambda flag, call: "earlier" in call and raise_if_set(flag, call)
    )
    monkeypatch.setattr("fd_attention.operators.attention.operators._run", lambda *_, **__: None)
    return state


def _write_twice(qkv, new, cached, table, k0, v0, k1, v1):
    return _write(qkv, new, cached, table, k0, v0) + _write(qkv, new, cached, table, k1, v1)


def test_a_late_fault_is_raised_once_by_the_next_op_on_its_cache(convert, late_faults):
    mine, others = new_caches(), new_caches()
    write = convert(_write_twice, "inference", _three_ones(caches=mine))
    write(*_three_ones(99, mine))
    write(*_three_ones(1, others))
    with pytest.raises(ValueError, match=r"an earlier op of a static graph: sequence 0 .* page id outside"):
        write(*_three_ones(1, mine))
    write(*_three_ones(1, mine))


def test_a_step_s_start_raises_for_a_replay_however_many_caches_came_since(convert, late_faults, monkeypatch):
    monkeypatch.setattr(faults, "MAX_CACHES", 2)
    mine, others = new_caches(), [new_caches() for _ in range(3)]
    write = convert(_write_twice, "inference", _three_ones(caches=mine))
    late_faults.is_captured = True
    write(*_three_ones(99, mine))
    late_faults.is_captured = False
    for caches in others:
        write(*_three_ones(1, caches))
    assert len(faults._recent) == 2
    BACKEND.init_attention_metadata(SimpleNamespace(caches=others[-1]))
    with pytest.raises(ValueError, match="Backend, in an earlier step of a static graph: sequence 0"):
        BACKEND.init_attention_metadata(SimpleNamespace(caches=mine))
    BACKEND.init_attention_metadata(SimpleNamespace(caches=mine))


@pytest.mark.parametrize("mode", MODES)
def test_a_cache_on_another_device_than_the_graph_is_refused(mode, convert, monkeypatch):
    """The cache only says that it is elsewhere, since Paddle's CPU build has one device."""
    inputs = _three_ones()
    write, place, elsewhere = convert(_write, mode, inputs), paddle.Tensor.place, paddle.base.core.Place()
    write(*_three_ones())
    monkeypatch.setattr(
        paddle.Tensor, "place", property(lambda x: elsewhere if x is inputs[-1] else place.__get__(x))
    )
    with pytest.raises(ValueError, match=r"a cache is on .* but the static graph runs on Place\(cpu\)"):
        write(*inputs)
    assert not inputs[-2].numpy().any()


@pytest.mark.parametrize("writer", ["backend", "core", "mla"])
def test_a_slice_that_crosses_a_graph_break_is_refused_as_a_cache(writer, convert):
    def write(x, starts, lengths, table, both, writer):  # SOT would run a closure eagerly
        x, keys, values = 2 * x, both[0], both[1]
        paddle.jit.sot.psdb.breakgraph()
        if writer == "backend":
            return _write(x, lengths, 0 * lengths, table, keys, values)
        if writer == "core":
            return fda.write_cache(x, x, keys, values, fda.Batch(starts, lengths, table))
        return fda.write_mla_cache(x[:, :512], x[:, 512:], keys, fda.Batch(starts, lengths, table))

    rows, shape = {"backend": ([3, 128], CACHE_SHAPE), "core": ([3, 2, 16], CACHE_SHAPE)}.get(
        writer, ([3, 576], [2, 16, 576])
    )
    inputs = [paddle.ones(rows), *_core_inputs(16)[1:], paddle.zeros([2, *shape])]
    with pytest.raises(ValueError, match=r"a cache comes from pd_op\.slice, which copies"):
        convert(write, "sot", None)(*inputs, writer)


def test_a_predictor_reads_a_buffer_that_it_writes_anew_in_each_step(tmp_path):
    class Holder(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            for name, cache in zip(("keys", "values"), new_caches(2), strict=True):
                self.register_buffer(name, cache)

        def forward(self, qkv, new, cached, table):
            return self.keys.sum() + _write(qkv, new, cached, table, self.keys, self.values)

    inputs = _three_ones()[:4]
    paddle.jit.save(Holder(), str(tmp_path / "model"), [InputSpec(x.shape, x.dtype) for x in inputs])
    predictor = static_model.predictor_of(tmp_path / "model")
    assert [float(predictor.run(inputs)[0]) for _ in range(2)] == [96, 2 * 96]


@pytest.mark.parametrize("mode", [*TRACED, "loaded"])
@pytest.mark.filterwarnings("ignore:Tensor do not have")
def test_a_backward_through_the_op_raises_and_one_beside_it_works(mode, convert):
    def model(qkv, new, cached, table, keys, values):
        meta = Meta(new, cached, table, [keys, values])
        out = BACKEND.forward(None, None, None, 2 * qkv, None, None, LAYER, meta)
        return out + qkv[:, :64], 3 * qkv

    qkv, *others = _three_ones()
    converted = convert(model, mode, [qkv, *others])
    assert converted(qkv, *others)[0].stop_gradient or mode == "loaded"  # which keeps what was saved
    qkv.stop_gradient = False
    through, beside = converted(qkv, *others)
    assert (through == 3).all()
    with pytest.raises(OSError, match="a static graph's attention has no gradient"):
        through.sum().backward()
    if mode in TRACED:
        beside.sum().backward()
        assert (qkv.grad == 3).all()


_LOADERS = {
    "jit": "run = load(sys.argv[1])",
    "inference": "predictor = create_predictor(Config(sys.argv[1] + '.json', sys.argv[1] + '.pdiparams'))\n"
    "run = lambda *inputs: predictor.run(list(inputs))",
}
_IMPORTS = [
    "import fd_attention",
    "from paddle.jit import load; from paddle.inference import Config, create_predictor",
]
_CALL_SAVED = f"""
import paddle
paddle.set_device("cpu")
caches = [paddle.zeros({CACHE_SHAPE}) for _ in "kv"]
run(paddle.ones([3, 128]), *(paddle.to_tensor(x, "int32") for x in ([3], [0], [[1]])), *caches)
print(float(caches[0].sum()))
"""


@pytest.mark.long
@pytest.mark.parametrize("order", [1, -1], ids=["ours first", "paddle first"])
@pytest.mark.parametrize("loader", _LOADERS)
def test_importing_the_package_is_enough_to_run_a_saved_model(loader, order, convert, tmp_path):
    convert(_write, "loaded", _three_ones())
    program = "\n".join(["import sys", *_IMPORTS[::order], _LOADERS[loader], _CALL_SAVED])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", program, tmp_path / "model"]
    assert subprocess.check_output(command, env=environment, timeout=300).split()[-1] == b"96.0"


def test_the_checks_of_shapes_run_in_the_op(convert):
    inputs = _three_ones(caches=[paddle.zeros([4, 16, 2, 16]) for _ in "kv"])
    with pytest.raises(ValueError, match=r"Backend: key_cache has shape \[4, 16, 2, 16\]"):
        convert(_write, "full_graph", inputs)(*inputs)


@pytest.mark.parametrize("mode", MODES)
def test_a_write_to_a_strided_cache_lands_or_is_refused(mode, convert):
    both = paddle.zeros([CACHE_SHAPE[0], 2, *CACHE_SHAPE[1:]])
    strided = _three_ones(caches=[both[:, 0], both[:, 1]])
    write = convert(_write, mode, strided)
    write(*_three_ones())  # the check is made on every call, not while tracing
    if mode == "inference":
        write(*strided)
        assert both[1, :, :, :3].numpy().all()
    else:
        with pytest.raises(ValueError, match="would write to a dense copy"):
            write(*strided)


@pytest.mark.parametrize("mode", TRACED)
def test_a_cache_that_the_graph_slices_is_refused(mode, convert):
    def write(qkv, new, cached, table, both):
        return _write(qkv, new, cached, table, both[0], both[1])

    with pytest.raises(Exception, match=r"key_cache comes from pd_op\.slice, which copies"):
        convert(write, mode, None)(*_three_ones(caches=[paddle.zeros([2, *CACHE_SHAPE])]))


@pytest.mark.parametrize("mode", MODES)
def test_a_write_that_no_result_needs_is_kept(mode, convert):
    def write_after_reading(qkv, new, cached, table, keys, values):
        before = keys.sum() + values.sum() + (new.sum() + cached.sum() + table.sum()).astype("float32")
        return before + _write(qkv, new, cached, table, keys, values)

    inputs = _three_ones()
    write = convert(write_after_reading, mode, inputs)
    assert [float(write(*inputs)) for _ in range(2)] == [100, 100 + 2 * 96]


@pytest.mark.parametrize("mode", MODES)
def test_a_later_op_of_paddles_sees_a_write_made_in_a_branch(mode, convert):
    def write_and_read(qkv, new, cached, table, keys, values):
        total = qkv.sum()
        if new.sum() > 0:
            total = _write(qkv, new, cached, table, keys, values)
        return total + keys.sum()

    inputs = _three_ones()
    assert float(convert(write_and_read, mode, inputs)(*inputs)) == 2 * 96


def test_a_saved_model_may_hold_its_caches(tmp_path):
    class Holder(Model):
        def __init__(self):
            super().__init__()
            for i, cache in enumerate(new_caches()):
                self.register_buffer(f"cache{i}", cache)

        def forward(self, ids, new, cached, table):
            return Model.forward(
                self, ids, new, cached, table, [self.cache0, self.cache1, self.cache2, self.cache3]
            )

    paddle.jit.save(Holder(), str(tmp_path / "model"), INPUT_SPEC[:-1])
    predictor = static_model.predictor_of(tmp_path / "model")
    assert serve(lambda *inputs: predictor.run(list(inputs[:-1]))[0], new_caches()) == serve(
        Model(), new_caches()
    )


def test_a_decode_instance_is_not_refused_for_signalling_until_it_should_signal(convert, monkeypatch):
    config = make_config(16, 16)
    config.parallel_config.pd_disaggregation_mode = "per_chunk"
    backend = fda.FlashAttentionBackend(config, 2, 4, 16)
    new, table, caches = paddle.ones([1], "int32"), paddle.zeros([1, 1], "int32"), new_caches(2)

    def layer(qkv, new, table, keys, values):
        return backend.forward(
            None, None, None, qkv, None, None, LAYER, Meta(new, 0 * new, table, [keys, values])
        )

    assert (convert(layer, "full_graph", None)(paddle.ones([1, 128]), new, table, *caches).numpy() == 1).all()
    monkeypatch.setenv("FLAGS_fmt_write_cache_completed_signal", "1")
    with pytest.raises(NotImplementedError, match="signalling in a static graph"):
        backend.init_attention_metadata(Meta(new, new, table, caches))


def test_what_a_graph_cannot_hold_is_refused_while_tracing(convert, monkeypatch):
    monkeypatch.setenv("FLAGS_fmt_write_cache_completed_signal", "1")
    staged, layer = new_backend(route="staged"), LAYER
    config = make_config()
    config.parallel_config.pd_disaggregation_mode = "per_chunk"
    prefiller = fda.FlashAttentionBackend(config, 2, 4, 128)

    def into_out(q, starts, lengths, table, keys, values):
        return fda.paged_attention(q, keys, values, fda.Batch(starts, lengths, table), out=q)

    def numpy_sinks(q, starts, lengths, table, keys, values):
        return fda.paged_attention(q, keys, values, fda.Batch(starts, lengths, table), sinks=np.ones(2))

    def staged_route(q, starts, lengths, table, keys, values):
        meta = Meta(lengths, lengths, table, [keys, values])
        return staged.forward(None, None, None, q, None, None, layer, meta)

    def signalling(q, starts, lengths, table, keys, values):
        return prefiller.forward(
            None, None, None, q, None, None, layer, Meta(lengths, lengths, table, [keys])
        )

    for function, message in (
        (into_out, "out in a static graph"),
        (numpy_sinks, "sinks must be a Paddle tensor"),
        (staged_route, "the staged route in a static graph"),
        (signalling, "signalling in a static graph"),
    ):
        with pytest.raises(Exception, match=message):
            convert(function, "full_graph", None)(*_core_inputs(16, *new_caches(2)))


def test_sot_runs_mla_between_its_graphs(convert):
    def attend(q, starts, lengths, table, cache):
        batch = fda.Batch(starts, lengths, table)
        fda.write_mla_cache(2 * q[:, 0, :512], q[:, 0, 512:], cache, batch)
        return fda.mla_attention(q, cache, batch, scale=0.1) + 1

    inputs = _core_inputs(576, paddle.zeros([2, 16, 576]))
    np.testing.assert_allclose(convert(attend, "sot", None)(*inputs).numpy(), 3, rtol=1e-6)


def _flash():
    return lambda x, starts: fda.flash_attn_func(x, x, x, starts, starts)[0]


def _mask_op():
    return lambda x, starts: x + fda.ops.get_attn_mask_q(starts, starts, kv_token_num=3).sum().astype(x.dtype)


@pytest.mark.parametrize("make", [_flash, _mask_op])
def test_a_call_with_no_op_runs_between_sots_graphs_and_refuses_a_full_one(make, convert):
    call, starts = make(), _integers([0, 3])

    def model(x, starts):
        return call(2 * x, starts) + 1

    converted = convert(model, "sot", None)
    for x in (paddle.randn([3, 2, 16]), paddle.randn([3, 2, 16])):
        assert_same_bits(converted(x, starts).numpy(), model(x, starts).numpy())
    with pytest.raises(Exception, match="not in a full static graph"):
        convert(model, "full_graph", None)(x, starts)


def test_the_backends_for_mla_run_between_sots_graphs_and_refuse_a_full_one(convert):
    runner = DenseRunner(PaddleDevice(paddle, "portable"), [(0, 9), (20, 1)], 2, np.dtype("float32"))
    backend, layers, meta = runner.backend, runner.layers, runner.meta

    def model(q, k, v, latent, k_pe, i):
        return backend.forward(q * 1, k, v, None, latent, k_pe, layers[i], meta) * 1

    def under(mode):
        converted = convert(model, mode, None)
        runner.backend = SimpleNamespace(
            init_attention_metadata=backend.init_attention_metadata,
            forward=lambda q, k, v, _, latent, k_pe, layer, __: converted(
                q, k, v, latent, k_pe, layer.layer_id
            ),
        )
        runner.check()

    under("sot")
    with pytest.raises(Exception, match="not in a full static graph"):
        under("full_graph")


def test_the_stored_description_keeps_its_format(ops_run):
    """Saved models hold this text. A change to it, such as a renamed field, needs a new version."""
    model = paddle.jit.to_static(Model(), INPUT_SPEC, full_graph=True, backend=None)
    model(paddle.zeros([1], "int64"), _integers([1]), _integers([0]), _integers([[0]]), new_caches())
    stored = json.loads(ops_run[-1])
    assert stored | {"caller": None} == {
        "version": 2,
        "work": "write_and_attend",
        "caller": None,
        "options": {
            "sizes": [4, 2, 16],
            "page_size": 16,
            "compute_dtype": "bfloat16",
            "cache_format": "plain",
            "window": 9,
            "follows_host": True,
        },
        "form": 1,
        "tensors": ["q", "rope", "sinks", "new", "kv", "table", "key_cache", "value_cache"],
        "lse": False,
        "claims_slots": False,
    }
    with pytest.raises(ValueError, match="has format 3, but this release reads up to 2"):
        description.decode(json.dumps(stored | {"version": 3}))
