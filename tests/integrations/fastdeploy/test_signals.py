"""What a backend announces, as FastDeploy's cache messager reads it."""

import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from assertions import assert_same_bits
from runner import ForwardMeta, random_cache
from signalling import LAYERS, MODES, SWITCH, instance_fixture, prefills, shaped  # noqa: F401
from steps import DECODES, MIXED, Step

from fd_attention.operators.attention import operators

ALL = list(range(LAYERS))
modes = pytest.mark.parametrize("mode", MODES)


def layer(runner, i, meta=None, rows=slice(None)):
    qkv = runner.tensors[f"qkv{i}"][rows]
    return runner.backend.forward(None, None, None, qkv, None, None, runner.layers[i], meta or runner.meta)


@pytest.mark.parametrize("route", ["fused", "staged"])
def test_per_chunk_lists_the_prefill_slots_for_each_layer(device, instance, route, monkeypatch):
    monkeypatch.setenv("FLAGS_use_pd_disaggregation_per_chunk", "1")  # the staged route's ops would obey it
    runner = instance.runner(device, MIXED, "per_chunk", route=route)
    environment = dict(os.environ)
    runner.backend.init_attention_metadata(runner.meta)
    for i in ALL:
        layer(runner, i)
        assert instance.messages(device) == [(i, [(0, 0, 37), (2, 70, 75), (6, 0, 1)])]
    runner.verify(runner.run())
    assert instance.heard(device, "per_chunk") == ALL
    assert os.environ == environment


def test_the_phase_is_not_guessed_from_the_length(device, instance):
    step = Step([(9, 1), (30, 1), (5, 1), (20, 4), (20, 4), (0, 1)])
    step.prompt[[1, 4]] = 1, 4
    instance.runner(device, step, "per_chunk").run()
    assert instance.messages(device) == [(i, [(1, 30, 1), (4, 20, 4), (5, 0, 1)]) for i in ALL]


@pytest.mark.parametrize("route", ["fused", "staged"])
def test_per_query_counts_steps_and_names_layers(device, instance, route):
    runner = instance.runner(device, MIXED, "per_query", route=route, model_config__start_layer_index=10)
    instance.words.set(100001, 7)
    for step in (100002, 0):
        runner.backend.init_attention_metadata(runner.meta)
        assert not instance.messages(device)
        assert instance.words.get() == (step, -1)
        for i in ALL:
            layer(runner, i)
            assert not instance.messages(device)
            assert instance.words.get() == (step, 10 + i)


@modes
def test_a_layer_is_announced_after_its_write_and_not_after_a_refused_one(cpu, instance, mode, monkeypatch):
    runner, heard, write = instance.runner(cpu, MIXED, mode), [], operators.write_and_attend.output
    monkeypatch.setattr(
        operators.write_and_attend,
        "output",
        lambda *args: (write(*args), heard.append(instance.heard(cpu, mode)))[0],
    )
    runner.layers[2].sliding_window = -5
    with pytest.raises(ValueError, match="window"):
        runner.run()
    assert (heard, instance.heard(cpu, mode)) == ([[], [0]], [1])

    runner.layers[2].sliding_window, heard[:] = 0, []
    runner.run()
    assert (heard, instance.heard(cpu, mode)) == ([[], [0], [1]], [2])


@modes
@pytest.mark.parametrize("lengths", [DECODES, [(0, 0)], []])
def test_a_step_with_no_prefill_announces_nothing(device, instance, mode, lengths):
    instance.runner(device, lengths, mode).run()
    assert instance.heard(device, mode) == []
    assert instance.words.get() == (0 if mode == "per_query" else -1, -1)


@modes
def test_a_graph_announces_each_replays_own_slots_once(device, instance, mode):
    runner = instance.runner(device, shaped([(9, 1)] * 4), mode)
    runner.backend.init_attention_metadata(runner.new_meta(is_dummy_or_profile_run=True))
    replay = device.capture(runner.forward)
    assert instance.heard(device, mode) == []
    for lengths in ([(9, 1), (64, 40)], [(9, 1), (3, 1)], [(0, 20), (5, 1), (70, 9)]):
        runner.load(step := shaped(lengths))
        runner.backend.init_attention_metadata(runner.new_meta())
        replay()
        runner.verify(replay())
        if mode == "per_chunk":
            assert instance.messages(device) == [(i, prefills(step)) for i in ALL if prefills(step)]
        else:
            assert instance.heard(device, mode) == (ALL if prefills(step) else [])


def test_a_dummy_run_sends_no_message_even_after_an_unfinished_step(device, instance):
    runner = instance.runner(device, MIXED, "per_chunk")
    runner.backend.init_attention_metadata(runner.meta)
    layer(runner, 0)
    runner.meta.is_dummy_or_profile_run = True
    runner.run()
    assert instance.heard(device, "per_chunk") == [0]


def test_a_dummy_run_is_a_step_in_per_query(device, instance):
    runner = instance.runner(device, MIXED, "per_query")
    runner.meta.is_dummy_or_profile_run = True
    runner.run()
    assert (instance.heard(device, "per_query"), instance.words.get()) == (ALL, (0, 2))


@modes
@pytest.mark.parametrize(("name", "value"), [(SWITCH, "0"), ("FD_PD_TRANSFER_VIA_STORAGE", "1")])
def test_an_instance_that_is_switched_off_says_nothing(device, instance, mode, name, value, monkeypatch):
    runner = instance.runner(device, MIXED, mode)
    runner.backend.init_attention_metadata(runner.new_meta(is_dummy_or_profile_run=True))
    replay = device.capture(runner.forward)
    runner.backend.init_attention_metadata(runner.meta)
    assert not instance.messages(device)
    words = instance.words.get()
    monkeypatch.setenv(name, value)
    runner.run()
    replay()
    assert (instance.messages(device), instance.words.get()) == ([], words)


@modes
def test_mtps_layer_continues_the_main_models_step(device, instance, mode):
    main = instance.runner(device, MIXED, mode, speculative_config__method="mtp")
    draft = instance.runner(
        device, MIXED, mode, [{}], model_config__start_layer_index=LAYERS,
        speculative_config__method="mtp", speculative_config__model_type="mtp",
    )  # fmt: skip
    for step in range(2):
        main.run()
        assert instance.heard(device, mode) == ALL
        draft.run()
        draft.run()  # one for each draft token
        if mode == "per_chunk":
            assert instance.messages(device) == [(LAYERS, prefills(main.step))]
        else:
            assert (instance.heard(device, mode), instance.words.get()) == ([LAYERS], (step, LAYERS))
    if mode == "per_chunk":  # the draft model is not told of a dummy run
        main.meta.is_dummy_or_profile_run = True
        main.run(), draft.run()
        assert not instance.messages(device)


def test_a_layer_that_the_config_lacks_is_an_error(cpu, instance):
    runner = instance.runner(cpu, MIXED, "per_chunk", model_config__num_hidden_layers=2)
    with pytest.raises(ValueError, match="layer 2 is past the step's last, 1"):
        runner.run()
    assert instance.heard(cpu, "per_chunk") == [0, 1]


def halves(runner):
    """Two micro-batches and their rows, for (200, 1), (10, 80), (63, 1) cut inside the prompt."""
    parts = []
    for half, lengths in enumerate([[(200, 1), (10, 40)], [(50, 40), (63, 1)]]):
        step, tensor = Step(lengths), runner.device.tensor
        meta = runner.new_meta(
            seq_lens_this_time=tensor(step.new), seq_lens_encoder=tensor(step.prompt),
            seq_lens_decoder=tensor(step.cached), block_tables=tensor(runner.step.pages[half : half + 2]),
            tbo_microbatch_id=half,
        )  # fmt: skip
        parts.append((meta, slice(41 * half, 41 * half + 41)))
    return parts


@modes
@pytest.mark.parametrize("order", [1, -1])
def test_a_layer_waits_for_both_micro_batches(device, instance, mode, order):
    runner = instance.runner(device, [(200, 1), (10, 80), (63, 1)], mode)
    first, second = halves(runner)[::order]
    runner.backend.init_attention_metadata(runner.meta)
    for i in ALL:
        layer(runner, i, *first)
        assert instance.heard(device, mode) == []
        layer(runner, i, *second)
        assert instance.heard(device, mode) == [i]


def test_threads_of_micro_batches_announce_the_whole_steps_slots_once(cpu, instance):
    runner, barrier = instance.runner(cpu, [(200, 1), (10, 80), (63, 1)], "per_chunk"), threading.Barrier(2)

    def run(part):
        barrier.wait()
        return [layer(runner, i, *part) for i in ALL]

    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            runner.backend.init_attention_metadata(runner.meta)
            list(pool.map(run, halves(runner)))
            assert instance.messages(cpu) == [(i, [(1, 10, 80)]) for i in ALL]


@pytest.mark.parametrize("runs_empty", [False, True])
def test_an_empty_micro_batch_holds_nothing_up(device, instance, runs_empty):
    runner = instance.runner(device, [(0, 1)], "per_chunk")
    runner.backend.init_attention_metadata(runner.meta)
    empty = ForwardMeta(caches=runner.caches(), rotary_embs=runner.rotary_embs, tbo_microbatch_id=0)
    runner.meta.tbo_microbatch_id = 1
    for i in ALL:
        if runs_empty:
            layer(runner, i, empty, slice(0, 0))
        assert not instance.messages(device)
        layer(runner, i)
        assert instance.messages(device) == [(i, [(0, 0, 1)])]


def layer_names(runner, i):
    return [name for name in runner.tensors if name.startswith(("key", "value")) and name.endswith(str(i))]


def share_caches(runner, folder):
    """Moves each layer's K, V and scales into a file that another process can read."""
    files = [folder / f"layer{i}" for i in ALL]
    for i, file in enumerate(files):
        tensors = {name: runner.tensors[name] for name in layer_names(runner, i)}
        file.write_bytes(b"".join(runner.arrays[name].tobytes() for name in tensors))
        memory = np.memmap(file, np.uint8, "r+")
        for name, tensor in tensors.items():
            part, memory = np.split(memory, [runner.arrays[name].nbytes])
            shared = runner.device.framework.from_dlpack(np.asarray(part).reshape(*tensor.shape[:-1], -1))
            runner.tensors[name] = shared if shared.dtype == tensor.dtype else shared.view(tensor.dtype)
    runner.meta = runner.new_meta()
    return files


@modes
@pytest.mark.parametrize("format", ["none", "block_wise_fp8"])
def test_a_reader_in_another_process_copies_finished_pages(
    cpu, instance, mode, format, tmp_path, monkeypatch
):
    monkeypatch.setenv("FDA_ALL_INSTANCES", "1")
    runner = instance.runner(cpu, MIXED, mode, [random_cache(format, 1, 64)] * LAYERS)
    files = share_caches(runner, tmp_path)

    def digests():
        return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]

    with instance.reader(mode, *files) as next_event:
        for number, step in enumerate([runner.step, Step(MIXED, seed=1)]):
            runner.load(step)
            stale = digests()
            outs = runner.run()
            events = [next_event() for _ in ALL]
            runner.verify(outs)
            more = {"slots": list(map(list, prefills(step)))} if mode == "per_chunk" else {"step": number}
            assert events == [{"layer": i, "digest": digest} | more for i, digest in enumerate(digests())]
            assert not set(stale) & set(digests())


@modes
@pytest.mark.parametrize("graphed", [False, True])
@pytest.mark.parametrize("format", ["none", "block_wise_fp8"])
def test_no_stale_page_is_copied_behind_50_ms_of_queued_work(
    gpu, instance, mode, graphed, format, monkeypatch
):
    cuda = gpu.framework.cuda
    monkeypatch.setenv("FDA_ALL_INSTANCES", "1")
    runner = instance.runner(gpu, shaped([(9, 1)]), mode, [random_cache(format, 1, 128)] * LAYERS, dim=128)

    def model():
        return [(gpu.delay(), layer(runner, i))[1] for i in ALL]

    def copy(i):
        return [gpu.numpy(runner.tensors[name]) for name in layer_names(runner, i)]

    def copy_at_each_signal(next_event):
        with cuda.stream(cuda.Stream()):
            return [copy(next_event()["layer"]) for _ in ALL]

    runner.backend.init_attention_metadata(runner.new_meta(is_dummy_or_profile_run=True))
    model()  # so that nothing compiles while the reader waits
    run = gpu.capture(model) if graphed else model
    runner.load(shaped([(9, 1), (64, 40)]))
    with instance.reader(mode) as next_event, ThreadPoolExecutor(1) as pool:
        copying = pool.submit(copy_at_each_signal, next_event)
        with gpu.busy_side_stream():
            runner.backend.init_attention_metadata(runner.new_meta())
            outs = run()
        copies = copying.result()
    runner.verify(outs)
    for i in ALL:
        for early, final in zip(copies[i], copy(i), strict=True):
            assert_same_bits(early, final)


def test_a_full_queue_does_not_stall_the_stream(gpu, instance):
    runner = instance.runner(gpu, MIXED, "per_chunk")
    for _ in range(8):
        outs = runner.run()
    runner.verify(outs)  # which waits for the stream, though nobody has read
    assert instance.heard(gpu, "per_chunk") == ALL * 8


@modes
def test_signalling_reads_nothing_from_the_gpu(gpu, instance, mode):
    if gpu.framework.__name__ != "torch":
        pytest.skip("torch can forbid a wait")
    runner = instance.runner(gpu, MIXED, mode)
    runner.run()
    assert instance.heard(gpu, mode) == ALL
    gpu.framework.cuda.set_sync_debug_mode("error")
    try:
        runner.run()
    finally:
        gpu.framework.cuda.set_sync_debug_mode("default")
    assert instance.heard(gpu, mode) == ALL


def test_a_step_cannot_start_inside_a_capture(gpu, instance):
    with pytest.raises(RuntimeError, match="cannot be started in a CUDA graph"):
        gpu.capture(instance.runner(gpu, DECODES, "per_chunk").run)


def _with_a_refused_prompt(gpu, instance, mode, route=None):
    runner = instance.runner(gpu, MIXED, mode, route=route)
    table = runner.step.block_tables.copy()
    table[2, 0] = runner.step.num_pages
    return runner, lambda: gpu.assign(runner.tensors["block_tables"], table)


@pytest.mark.parametrize(("route", "replayed"), [("fused", False), ("fused", True), ("staged", False)])
def test_per_chunk_withholds_a_prompt_that_the_gpu_refused(gpu, instance, route, replayed):
    runner, spoil = _with_a_refused_prompt(gpu, instance, "per_chunk", route)
    runner.backend.init_attention_metadata(runner.meta)
    run = gpu.capture(runner.forward) if replayed else runner.forward
    instance.messages(gpu)
    spoil()
    runner.backend.init_attention_metadata(runner.meta)
    run()
    assert instance.messages(gpu) == [(i, [(0, 0, 37), (6, 0, 1)]) for i in ALL]
    with pytest.raises(ValueError, match="sequence 2 has bad metadata"):
        runner.backend.init_attention_metadata(runner.meta)


def test_per_query_withholds_the_whole_step(gpu, instance):
    runner, spoil = _with_a_refused_prompt(gpu, instance, "per_query")
    spoil()
    runner.run()
    gpu.synchronize()
    for error in ("sequence 2 has bad metadata", "was not announced"):
        with pytest.raises(ValueError, match=error):
            runner.backend.init_attention_metadata(runner.meta)
    assert not instance.heard(gpu, "per_query")
    runner.load(runner.step)
    runner.run()
    assert instance.heard(gpu, "per_query")[-1] == ALL[-1]
