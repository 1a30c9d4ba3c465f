"""FlashAttentionBackend through a worker's life: the order of calls, MTP, overlap, modes and allocation."""

import ctypes
import enum
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16
from masks import random_offsets, random_trees
from runner import (
    ForwardMeta,
    Runner,
    make_config,
    random_cache,
    random_int32_input,
    random_norm,
    random_output,
    rope_table,
)
from steps import MIXED, Step

import fd_attention as fda
from fd_attention.integrations.fastdeploy import staged
from fd_attention.operators.attention.operators import write_and_attend

EMPTY = (0, 0)
ForwardMode = enum.IntEnum("ForwardMode", "EXTEND DECODE MIXED NATIVE")
SLOTS, WIDTH = 4, 3


class Worker:
    """FastDeploy's order of calls, on one backend and one set of buffers. It verifies each step."""

    def __init__(self, device, layers):
        self.device, self.layers, self.graphs = device, layers, {}
        self.buffers, self.backend = {}, fda.FlashAttentionBackend(make_config(), 2, 8, 128)

    def start(self):
        """Also what a worker does after it has slept."""
        self._allocate()
        self.step([(0, 9)] * SLOTS, dummy=True)  # the profile run, on caches that are thrown away
        self._allocate()
        self.step([(0, 9)] * SLOTS, dummy=True)
        for size in (4, 2):
            runner = self._prepare([(9, 1)] * size, size, dummy=True)
            self.graphs[size] = runner, self.device.capture(runner.forward)

    def _allocate(self):
        self.graphs = {}
        quant_type = self.layers[0].get("cache_quant_type_str")
        framework = self.device.framework
        dtype = framework.uint8 if quant_type else framework.bfloat16
        caches = self.backend.create_kv_cache(len(self.layers), SLOTS * WIDTH, dtype, quant_type)
        for (role, layer), cache in caches.items():
            self.buffers[f"{role}{layer}"] = self.device.tensor(self.device.numpy(cache))

    def _prepare(self, lengths, tokens=None, dummy=False, runner=None):
        step = Step([*lengths, *[EMPTY] * (SLOTS - len(lengths))], tokens=tokens, num_pages=SLOTS * WIDTH)
        step.pages = step.block_tables = np.arange(SLOTS * WIDTH, dtype=np.int32).reshape(WIDTH, SLOTS).T
        step.seed = int(step.kv_lens.sum())
        replays = runner is not None
        if not replays:
            runner = Runner(self.device, step, self.layers, rope=rope_table(64 * WIDTH, 64))
            runner.backend = self.backend
            for name, tensor in runner.tensors.items():
                if not name.startswith("qkv"):
                    runner.tensors[name] = self.buffers.setdefault(name, tensor)
        caches = {n: self.device.numpy(t) for n, t in self.buffers.items() if n.startswith(("key", "value"))}
        runner.load(step, **caches)

        meta = runner.new_meta(is_dummy_or_profile_run=dummy, step_use_cudagraph=tokens is not None)
        if not dummy:
            meta.seq_lens_this_time = meta.seq_lens_this_time[: len(lengths)]
        self.backend.init_attention_metadata(meta)
        meta.exist_prefill, meta.is_zero_size = bool(step.prompt.any()), not step.new.any()
        if not replays:
            runner.meta = meta
        return runner

    def step(self, lengths, dummy=False):
        count = sum(new for _, new in lengths)
        if count and not dummy and all(cached and new == 1 for cached, new in lengths if new):
            size = min(size for size in self.graphs if size >= count)
            runner, replay = self.graphs[size]
            self._prepare(lengths, size, runner=runner).verify(replay())
            return
        runner = self._prepare(lengths, dummy=dummy)
        if count:  # otherwise the model is skipped
            runner.verify(runner.forward())


@pytest.mark.parametrize(
    "layer", [{}, random_cache("block_wise_fp8", 2, 128)], ids=["plain", "block_wise_fp8"]
)
def test_a_worker_from_start_up_through_serving_and_sleep(device, layer):
    worker = Worker(device, [layer | random_norm(128), layer | {"sliding_window": 40}])
    for _ in range(2):
        worker.start()
        for lengths in [
            [(0, 63), (0, 20)],
            [(63, 1), (20, 70), (0, 5)],
            [(64, 1), (90, 1), (5, 1)],
            [(65, 1), EMPTY, (6, 1)],
            [EMPTY],
            [(66, 4), (0, 1), (7, 3), (0, 130)],
            [EMPTY, EMPTY, EMPTY, (130, 1)],
        ]:
            worker.step(lengths)
    worker.backend.init_attention_metadata(ForwardMeta())  # raises if a sequence was refused


def test_masks_and_formats_replay_with_other_contents(device):
    shapes = {"tokens": 24, "width": 40, "num_pages": 60}
    first, second = Step([(3, 4)] * 3, **shapes), Step([(2000, 3), (0, 17), (63, 4)], seed=1, **shapes)
    layer = random_cache("cache_int4_zp", 2, 128) | random_output("int8", (8, 2), 128)
    masks = {"tree": random_trees(first), "offsets": random_offsets(first)}
    runner = Runner(device, first, [layer], rope=rope_table(2048, 64, slots=3), **masks)
    runner.backend.init_attention_metadata(runner.meta)
    replay = device.capture(runner.forward)
    runner.load(second, attn_mask=random_trees(second), attn_mask_offsets=random_offsets(second).ravel())
    runner.verify(replay())
    runner.backend.init_attention_metadata(runner.new_meta())


def test_an_mtp_instance_drafts_between_the_main_model_s_steps(device):
    """It has its own caches from layer 0, all the slots, and no 3-D RoPE whatever the config says."""
    main = Runner(device, [(70, 3), (0, 20)], [{}, {}], rope=rope_table(128, 64, slots=SLOTS))
    shapes = {"tokens": 24, "width": 4, "num_pages": 8}
    draft = Runner(device, Step([EMPTY] * SLOTS, **shapes), rope=rope_table(128, 64), model_type="mtp")
    draft.config.enable_rope_3d_runtime, draft.config.model_config.start_layer_index = True, 2
    draft.config.speculative_config.method = "mtp"
    draft.backend = fda.FlashAttentionBackend(draft.config, 2, 8, 128)
    for lengths in ([(70, 2), (0, 20)], [(72, 1), (20, 1)], [(73, 1), (21, 1)]):
        main.check()
        draft.load(Step([*lengths, EMPTY, EMPTY], **shapes))
        draft.meta = draft.new_meta()
        draft.check()


def test_a_later_layer_follows_a_new_block_table(cpu):
    runner = Runner(cpu, MIXED, [{}, {}])
    meta, table = runner.meta, runner.meta.block_tables
    runner.backend.init_attention_metadata(meta)
    runner.backend.forward(None, None, None, runner.tensors["qkv0"], None, None, runner.layers[0], meta)
    meta.block_tables = table * 0 - 1
    with pytest.raises(ValueError, match="page id outside the cache"):
        runner.backend.forward(None, None, None, runner.tensors["qkv1"], None, None, runner.layers[1], meta)


def _micro_batch(runner, number, rows, lengths, slots, by_copy):
    """A ForwardMeta for some of a step's rows, whose slots are numbered from 0."""
    meta = ForwardMeta(**vars(runner.meta)) if by_copy else runner.new_meta()
    part = Step(lengths)
    meta.seq_lens_encoder, meta.seq_lens_decoder, meta.seq_lens_this_time = (
        runner.device.tensor(array) for array in (part.prompt, part.cached, part.new)
    )
    meta.block_tables, meta.tbo_microbatch_id = meta.block_tables[slots], number
    return meta, rows


def _overlap(runner, parts):
    """Runs each (meta, rows) on a thread of its own. They take turns by layer, as FastDeploy's do."""
    turns = [threading.Semaphore(1), threading.Semaphore(0)]

    def run(number):
        meta, rows = parts[number]
        for layer in runner.layers:
            assert turns[number].acquire(timeout=120)
            qkv = runner.tensors[f"qkv{layer.layer_id}"][rows]
            try:
                yield runner.backend.forward(None, None, None, qkv, None, None, layer, meta)
            finally:
                turns[1 - number].release()

    with ThreadPoolExecutor(2) as pool:
        halves = list(pool.map(lambda number: list(run(number)), (0, 1)))
    device = runner.device
    return [
        device.tensor(np.concatenate([device.numpy(x) for x in pair])) for pair in zip(*halves, strict=True)
    ]


@pytest.mark.parametrize("by_copy", [False, True], ids=["new_metas", "copied_metas"])
def test_two_micro_batches_share_a_backend(device, monkeypatch, by_copy):
    monkeypatch.setenv("USE_TBO", "1")
    runner = Runner(device, [(200, 1), (10, 80), (63, 1)], [{}, {"sliding_window": 30}, {}])
    runner.backend.init_attention_metadata(runner.meta)
    parts = [  # the cut falls inside the prompt
        _micro_batch(runner, 0, slice(0, 41), [(200, 1), (10, 40)], slice(0, 2), by_copy),
        _micro_batch(runner, 1, slice(41, 82), [(50, 40), (63, 1)], slice(1, 3), by_copy),
    ]
    runner.verify(_overlap(runner, parts))
    runner.backend.init_attention_metadata(runner.new_meta())


@pytest.mark.parametrize(
    "layer",
    [{}, random_int32_input((8, 2), 128), random_output("int8", (8, 2), 128)],
    ids=["plain", "int32", "int8"],
)
def test_an_empty_micro_batch_has_no_lengths(device, monkeypatch, layer):
    monkeypatch.setenv("USE_TBO", "1")
    runner = Runner(device, [(70, 1)], [layer, layer])
    runner.backend.init_attention_metadata(runner.meta)
    empty = ForwardMeta(caches=runner.caches(), rotary_embs=runner.rotary_embs, tbo_microbatch_id=0)
    runner.meta.tbo_microbatch_id = 1
    runner.verify(_overlap(runner, [(empty, slice(0, 0)), (runner.meta, slice(0, 1))]))


def test_threads_that_run_at_once_each_keep_their_own_fault(cpu):
    good, bad = Runner(cpu, MIXED), Runner(cpu, MIXED)
    bad.load(bad.step, block_tables=np.full_like(bad.step.block_tables, 999))
    bad.backend, good.meta.tbo_microbatch_id, bad.meta.tbo_microbatch_id = good.backend, 0, 1
    want = good.check()[0]

    def fail():
        for _ in range(300):
            with pytest.raises(ValueError, match="page id"):
                bad.forward()

    with ThreadPoolExecutor(1) as pool:
        failing = pool.submit(fail)
        while not failing.done():
            assert_same_bits(cpu.numpy(good.forward()[0]), want)
        failing.result()


@pytest.mark.parametrize(
    ("mode", "method"),
    [
        (ForwardMode.EXTEND, "forward_extend"),
        (ForwardMode.DECODE, "forward_decode"),
        (ForwardMode.MIXED, "forward_mixed"),
        (ForwardMode.NATIVE, "forward_native_backend"),
    ],
)
def test_each_mode_goes_through_its_method(device, monkeypatch, mode, method):
    runner, calls = Runner(device, MIXED), []
    original = getattr(runner.backend, method)
    monkeypatch.setattr(runner.backend, method, lambda *args: calls.append(len(args)) or original(*args))
    runner.meta.forward_mode = mode
    runner.check()
    assert calls == [6 if mode == ForwardMode.NATIVE else 8]


@pytest.fixture
def staged_layers(monkeypatch):
    """The windows of the layers that were handed to the staged route."""
    windows, forward = [], staged.StagedStep.forward

    def recorded(step, caller, operands, options):
        windows.append(options.window)
        return forward(step, caller, operands, options)

    monkeypatch.setattr(staged.StagedStep, "forward", recorded)
    return windows


@pytest.mark.parametrize(
    ("variable", "keyword", "is_staged"),
    [("", None, False), ("staged", None, True), ("staged", "fused", False), ("fused", "staged", True)],
)
def test_the_route_is_chosen_at_construction(
    device, monkeypatch, staged_layers, variable, keyword, is_staged
):
    monkeypatch.setenv("FDA_ROUTE", variable)
    runner = Runner(device, MIXED, [{}, {}], route=keyword)
    monkeypatch.setenv("FDA_ROUTE", "unread")
    runner.check()
    assert len(staged_layers) == 2 * is_staged


@pytest.mark.parametrize(
    ("options", "windows"), [({}, [None]), ({"route": "fused"}, []), ({"invariant": True}, [])], ids=str
)
def test_with_flash_mask_the_layers_that_allow_it_are_staged(
    cpu, monkeypatch, staged_layers, options, windows
):
    monkeypatch.setattr(staged, "prefers_staged", lambda batch, head_dim: True)
    runner = Runner(cpu, MIXED, [{"sliding_window": 30}, {}, {"sliding_window": 50}], **options)
    runner.meta.max_len_tensor_cpu = cpu.tensor(np.zeros(9, np.int32))
    runner.check()
    assert staged_layers == windows
    assert cpu.numpy(runner.meta.max_len_tensor_cpu)[:6].tolist() == [75, 75, 200, 201, 200, 201]


def _backend():
    return fda.FlashAttentionBackend(make_config(page_size=32), 2, 8, 128)


@pytest.mark.parametrize(
    ("quant_type", "width"),
    [(None, 128), ("int8", 128), ("float8_e4m3fn", 128), ("block_wise_fp8", 128), ("int4_zp", 64)],
)
def test_caches_are_allocated_by_role_and_layer(cpu, quant_type, width):
    framework, shape = cpu.framework, [5, 2, 32, width]
    caches = _backend().create_kv_cache(
        2, 5, framework.uint8 if quant_type else framework.bfloat16, quant_type, 7
    )

    roles = ["key", "value", "key_scale", "value_scale"][: 4 if quant_type == "block_wise_fp8" else 2]
    assert _backend().get_kv_cache_shape(5, quant_type) == (shape, shape)
    assert list(caches) == [(role, layer) for layer in (7, 8) for role in roles]
    assert len({cache.data_ptr() for cache in caches.values()}) == len(caches)
    for (role, _), cache in caches.items():
        want = (
            np.zeros(shape[:3], np.float32)
            if "scale" in role
            else np.zeros(shape, "u1" if quant_type else BF16)
        )
        assert_same_bits(cpu.numpy(cache), want, role)


def test_a_dtype_by_name_gives_paddle_caches():
    paddle = pytest.importorskip("paddle")
    assert _backend().create_kv_cache(1, 2, "bfloat16")["key", 0].dtype == paddle.bfloat16


def test_host_caches_are_allocated_and_freed():
    backend = _backend()
    buffers = backend.create_host_kv_cache(2, 5, 1, "block_wise_fp8", layer_offset=3)
    assert set(buffers) == {
        (role + end, i) for role in ("key", "value") for end in ("", "_scale") for i in (3, 4)
    }
    sizes = {key: 5 * 2 * 32 * (4 if "scale" in key[0] else 128) for key in buffers}
    for mark, key in enumerate(buffers):
        ctypes.memset(buffers[key], mark, sizes[key])
    for mark, key in enumerate(buffers):
        assert ctypes.string_at(buffers[key], sizes[key]) == bytes([mark]) * sizes[key]

    again = dict(buffers)
    buffers["indexer", 3] = None
    backend.free_host_kv_cache(buffers)
    assert buffers == {}
    with pytest.raises(ValueError, match="not a live one"):
        backend.free_host_kv_cache(again)


def test_later_layers_repeat_a_call_only_while_their_attributes_allow(device, monkeypatch):
    """A GPU's batch keeps its plans, and so repeats calls. Here the CPU's does too."""
    bias, sinks = np.linspace(-1, 1, 12 * 128).astype(BF16), np.linspace(0, 3, 8).astype(BF16)
    kinds = [
        {},
        {"qkv_bias": bias},
        {},
        {"sinks": sinks},
        {"sliding_window": 30},
        {"use_neox_rotary_style": True},
    ]
    launches, launch = [], write_and_attend.launch
    monkeypatch.setattr(write_and_attend, "launch", lambda *args: (launches.append(1), launch(*args)))
    monkeypatch.setattr(fda.Batch, "_keeps_plans", property(lambda _: True, lambda *_: None), raising=False)
    Runner(device, MIXED, [kind for kind in kinds for _ in range(2)], route="fused").check()
    assert len(launches) == len(kinds)
