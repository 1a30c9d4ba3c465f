"""PagedAttention against the float64 reference. With torch, the class that holds all of its logic."""

import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from assertions import assert_same_bits
from cases import POSITIONS, LayerCase, assert_no_fault, make_layer
from devices import BF16, FP16
from masks import alibi_slopes, random_sinks
from steps import DECODES, MIXED, Step

import fd_attention as fda
from fd_attention.core.plan import Plan

NEOX = (128, True)
EVERYTHING = {
    "rope": (64, True), "norm": True, "window": 40, "soft_cap": 2.0, "scale": 0.11,
    "sinks": random_sinks(8), "alibi_slopes": alibi_slopes(8),
}  # fmt: skip
OPTIONS = {
    "none": {},
    "neox": {"rope": NEOX},
    "interleaved_16_bit_weights": {"rope": (128, False), "norm": True, "weight_dtype": BF16},
    "partial": {"rope": (48, False), "norm": True},
    "norm_alone": {"norm": True},
    "invariant": {"rope": NEOX, "invariant": True},
    "fp8_numbers": {"format": "fp8", "scales": (0.25, 0.5), "rope": NEOX},
    "float16": {"format": "fp8", "dim": 64, "dtype": FP16, "heads": (8, 1), "rope": (64, True), "norm": True},
    **{f"everything_{f}": EVERYTHING | {"format": f} for f in ("plain", "fp8", "fp8_by_token")},
}


@pytest.fixture(autouse=True)
def _no_fault_is_left_for_the_next_test():
    yield
    assert_no_fault()


@pytest.fixture
def plans(monkeypatch):
    """Those made so far. The CPU refills a plan on every call, so a stale one would not show there."""
    made, allocate = [], Plan.allocate
    monkeypatch.setattr(Plan, "allocate", lambda *args: (made.append(args[0]), allocate(*args)))
    return made


@pytest.mark.parametrize("name", OPTIONS)
def test_prompts_decodes_and_drafts_match_the_reference(device, name):
    LayerCase(Step(MIXED, 16, tokens=125), **OPTIONS[name]).check(device)


def test_the_window_has_exactly_its_keys(device):
    case = LayerCase([(0, 10)], window=4)
    case.q[:], case.v[:] = 0, np.arange(10)[:, None, None]
    t = case.upload(device)
    assert (device.numpy(case.call(case.layer(device, t), t))[-1] == 7.5).all()


def test_a_step_with_no_tokens_gives_no_rows(device):
    case = LayerCase([(5, 0)], rope=NEOX)
    case.check(device)


def test_without_slots_and_positions_a_token_goes_by_its_place(device):
    case = LayerCase(MIXED, rope=NEOX)
    case.position = case.step.new_tokens()[1]
    t = case.upload(device)
    metadata = case.metadata(t, slot_mapping=None)
    case.verify(device, t, case.call(case.layer(device, t), t, attn_metadata=metadata, position=None))


def test_slots_decide_where_tokens_go_and_a_negative_one_stores_nothing(device):
    case = LayerCase([(20, 3)], format="fp8_by_token")
    spare = max({*range(case.step.num_pages)} - {*case.step.pages[0]})
    case.slot_mapping = np.array([spare * 64 + 5, -1, spare * 64 + 2], np.int32)
    t = case.upload(device)
    case.call(case.layer(device, t), t)
    for cache, x in zip(case.caches, (case.k, case.v), strict=True):
        cache.store([spare, spare], [5, 2], x[[0, 2]])
    case.assert_untouched(device, t)


def test_every_form_of_the_arguments_gives_the_same_bits(device):
    case = LayerCase(MIXED, **EVERYTHING)
    t = case.upload(device)
    layer = case.layer(device, t)
    want = device.numpy(out := case.call(layer, t))
    case.verify(device, t, out)

    fused = np.concatenate([case.q, case.k, case.v], 1).reshape(len(case.q), -1)
    qkv, both = device.tensor(fused), device.tensor(np.stack([case.key_cache, case.value_cache]))
    forms = [
        {"query": None, "key": None, "value": None, "qkv": qkv},
        {"query": qkv[:, :1024], "key": qkv[:, 1024:1280], "value": qkv[:, 1280:], "qkv": qkv},
        {"query": t.q.reshape([1, -1, 1024]), "position": device.tensor(case.position.astype(np.int32))},
        {"output": device.tensor(np.full(want.shape, np.nan, BF16))},
        {"output": device.tensor(np.full(case.q.shape, np.nan, BF16))},
    ]
    for form in forms:
        fresh = case.upload(device)
        cache = SimpleNamespace(k_cache=fresh.key_cache, v_cache=fresh.value_cache)
        out = case.call(layer, t, kv_cache=cache, **form)
        assert out is form.get("output", out)
        assert_same_bits(device.numpy(out).reshape(want.shape), want, str(list(form)))
    assert_same_bits(device.numpy(qkv), fused, "qkv")

    listed = case.layer(device, t, alibi_slopes=alibi_slopes(8).tolist(), attn_type="decoder")
    assert_same_bits(device.numpy(case.call(listed, t, kv_cache=both)), want)
    assert_same_bits(device.numpy(both), np.stack([cache.data for cache in case.dense.stored(device, t)]))


@pytest.mark.parametrize("source", ["default", "cache", "layer"])
def test_per_tensor_scales_come_from_the_cache_or_else_the_layer_or_are_1(device, source):
    case = LayerCase(DECODES, format="fp8", scales=(1.0, 1.0) if source == "default" else (0.25, 0.5))
    t = case.upload(device)
    k_scale, v_scale = device.tensor(np.float32(0.25)), device.tensor(np.float32([0.5]))
    caches = t.key_cache, t.value_cache
    arguments = {
        "default": {"kv_cache": caches},
        "cache": {"kv_cache": (*caches, k_scale, v_scale), "layer": SimpleNamespace(_k_scale=9, _v_scale=9)},
        "layer": {"kv_cache": caches, "layer": SimpleNamespace(_k_scale=k_scale, _v_scale=v_scale)},
    }
    case.verify(device, t, case.call(case.layer(device, t), t, **arguments[source]))


def test_a_layers_scales_do_not_apply_to_an_unquantised_cache(device):
    case = LayerCase(DECODES)
    t = case.upload(device)
    case.verify(device, t, case.call(case.layer(device, t), t, layer=SimpleNamespace(_k_scale=9, _v_scale=9)))


@pytest.mark.parametrize(
    ("format", "target"), [("plain", 1), ("fp8", "layer_1"), ("fp8_by_token", "model.layers.1.attn")]
)
def test_a_sharing_layer_attends_to_its_targets_cache_and_writes_nothing(device, format, target):
    first = LayerCase(Step(MIXED, tokens=125), rope=NEOX, norm=True, format=format)
    second = LayerCase(first.step, rope=NEOX, norm=True, format=format, window=30)
    second.q, second.k, second.v = -second.q[:, ::-1], second.v, second.k
    t, u = first.upload(device), second.upload(device)
    sharing = second.layer(device, u, layer_num=2, kv_sharing_target_layer_name=target)
    qkv = device.tensor(np.concatenate([second.q, second.k, second.v], 1).reshape(125, -1))
    with fda.forward_context(first.metadata(t), {"layer_1": first.kv_cache(t)}):
        out = first.layer(device, t, layer_num=1)(None, t.q, t.k, t.v, position=t.position)
        shared = [
            sharing(None, u.q, u.k, u.v, position=t.position),
            sharing(None, u.q, None, None, position=t.position),
            sharing(None, None, None, None, position=t.position, qkv=qkv),
        ]
    first.verify(device, t, out)
    for out in shared:
        second.dense.verify_output(device, first.dense.stored(device, t), out)


@pytest.mark.parametrize("given", ["passed", "context"])
def test_a_sharing_layer_reads_with_the_scales_on_its_owners_layer(cpu_or_gpu, given):
    device = cpu_or_gpu
    for scales in ((0.25, 0.5), (1.0, 1.0), (0.5, 0.125)):  # as loaded later
        case = LayerCase(DECODES, format="fp8", scales=scales)
        t = case.upload(device)
        owner = SimpleNamespace(_k_scale=scales[0], _v_scale=device.tensor(np.float32([scales[1]])))
        owner = None if scales == (1.0, 1.0) else owner
        caches, other = (t.key_cache, t.value_cache), case.upload(device)
        passed = {"kv_cache": caches if given == "passed" else None}
        with fda.forward_context(None, {"layer_0": caches}):
            case.call(case.layer(device, t), t, layer=owner, **passed)
            unrelated = {"layer": SimpleNamespace(_k_scale=9.0, _v_scale=9.0)}
            case.call(case.layer(device, t), t, kv_cache=(other.key_cache, other.value_cache), **unrelated)
            sharing = case.layer(device, t, layer_num=1, kv_sharing_target_layer_name=0)
            for layer in (None, owner):
                case.verify(device, t, case.call(sharing, t, layer=layer, **passed))


def test_a_sharing_layer_never_guesses_its_owners_scales(best_cpu):
    case = LayerCase(DECODES, format="fp8", scales=(0.25, 0.5))
    t = case.upload(best_cpu)
    caches, owner = (t.key_cache, t.value_cache), case.layer(best_cpu, t)
    case.call(owner, t, kv_cache=caches)
    case.call(owner, t)  # with the scales in its kv_cache
    with pytest.raises(ValueError, match="scales of layer_0 are not known"):
        case.call(case.layer(best_cpu, t, layer_num=1, kv_sharing_target_layer_name=0), t, kv_cache=caches)


@pytest.mark.parametrize("flagged", [True, False])
def test_a_dummy_run_gives_zeros_and_needs_no_cache(device, flagged):
    case = LayerCase(MIXED, **EVERYTHING)
    t = case.upload(device)
    layer, zeros = case.layer(device, t), np.zeros((len(case.q), 1024), BF16)
    output = device.tensor(zeros + BF16.type("nan"))
    with fda.forward_context(case.metadata(t, is_dummy_run=True) if flagged else None):
        assert_same_bits(device.numpy(layer(None, t.q, t.k, t.v)), zeros)
        assert case.call(layer, t, attn_metadata=None, output=output) is output
    assert_same_bits(device.numpy(output), zeros)
    case.assert_untouched(device, t)


def test_a_dummy_run_does_not_zero_its_own_query(device):
    case = LayerCase(MIXED)
    t = case.upload(device)
    with pytest.raises(ValueError, match="PagedAttention: output overlaps query"):
        case.call(case.layer(device, t), t, attn_metadata=case.metadata(t, is_dummy_run=True), output=t.q)
    assert_same_bits(device.numpy(t.q), case.q)


def padded(lengths, seed=0, **options):
    """Decodes in eight rows. The others have slot -1 and NaN inputs, and garbage wherever it is not read."""
    step = Step([*lengths, *[(0, 1)] * (8 - len(lengths))], width=20, num_pages=40, seed=seed)
    step.refused = set(range(len(lengths), 8))
    case, rest = LayerCase(step, rope=NEOX, **options), slice(len(lengths), 8)
    case.q[rest] = case.k[rest] = case.v[rest] = np.nan
    case.position[rest], step.block_tables[rest] = -7, 0
    step.kv_lens[rest] = np.resize([0, 1, 2**30 + 1], 8 - len(lengths))
    return case


@pytest.mark.parametrize("format", ["plain", "fp8_by_token"])
def test_padding_rows_are_zero_and_leave_page_0_to_its_owner(device, format):
    padded(DECODES[:3], format=format).check(device)


@pytest.mark.parametrize("given", ["passed", "context"])
def test_a_graph_replays_with_other_lengths_slots_and_positions(device, given):
    case = padded([], alibi_slopes=alibi_slopes(8))  # captured with every row as padding
    t = case.upload(device)
    layer, metadata = case.layer(device, t, alibi_slopes=alibi_slopes(8).tolist()), case.metadata(t)

    def run():
        if given == "passed":
            return case.call(layer, t, attn_metadata=metadata)
        with fda.forward_context(metadata, {"layer_0": case.kv_cache(t)}):
            return layer(None, t.q, t.k, t.v, position=t.position)

    replay = device.capture(run)
    for seed, lengths in enumerate([DECODES, [(1000, 1)], [(63, 1)] * 8]):
        case = padded(lengths, seed, alibi_slopes=alibi_slopes(8))
        case.load_into(device, t)
        case.verify(device, t, replay())


@pytest.mark.parametrize("scope", ["no_context", "context_per_step", "one_context"])
def test_metadata_updated_in_place_never_gives_a_stale_plan(device, plans, scope):
    cases = [padded(lengths, seed) for seed, lengths in enumerate([DECODES, [(700, 1)], DECODES[::-1]])]
    t = cases[0].upload(device)
    metadata, layers = LayerCase.metadata(t), [cases[0].layer(device, t, layer_num=n) for n in range(3)]

    def context(wanted):
        return fda.forward_context(metadata) if scope == wanted else contextlib.nullcontext()

    with context("one_context"):
        # Unless they share a context, steps may run layers whose numbers only rise, as a draft model's do.
        for case, layer in zip(cases, layers[:1] * 3 if scope == "one_context" else layers, strict=True):
            case.load_into(device, t)
            with context("context_per_step"):
                case.verify(device, t, case.call(layer, t, attn_metadata=metadata))
    assert len(plans) == 3


def test_layers_of_a_step_share_a_plan_only_if_their_kind_and_tensors_agree(device, plans):
    full, windowed, moved = (LayerCase(MIXED, rope=NEOX, window=window) for window in (None, 30, None))
    moved.position = moved.position[::-1]
    cases = [full, windowed, full, moved, windowed]
    tensors = [case.upload(device) for case in cases]
    caches = {f"layer_{n}": full.kv_cache(t) for n, t in enumerate(tensors)}
    with fda.forward_context(full.metadata(tensors[0]), caches):
        for n, (case, t) in enumerate(zip(cases, tensors, strict=True)):
            position = (t if case is moved else tensors[0]).position
            out = case.layer(device, t, layer_num=n)(None, t.q, t.k, t.v, position=position)
            case.verify(device, t, out)
    assert len(plans) == 3


def test_a_context_ends_with_its_block_even_on_an_error(cpu):
    case = LayerCase(DECODES)
    t = case.upload(cpu)
    layer = case.layer(cpu, t)
    with fda.forward_context(case.metadata(t), {"layer_0": case.kv_cache(t)}):
        with pytest.raises(KeyError), fda.forward_context(None):
            raise KeyError
        case.verify(cpu, t, layer(None, t.q, t.k, t.v))
    with pytest.raises(ValueError, match="pass attn_metadata, or call the layer within forward_context"):
        layer(None, t.q, t.k, t.v)


def test_threads_that_share_a_layer_keep_their_own_steps_and_errors(device):
    cases = [LayerCase(Step(lengths, seed=n)) for n, lengths in enumerate([MIXED, DECODES, DECODES])]
    cases[2].slot_mapping[0] = 2**20
    tensors = [case.upload(device) for case in cases]
    layer, all_inside = cases[0].layer(device, tensors[0]), threading.Barrier(3, timeout=30)
    cases[0].call(layer, cases[0].upload(device))  # compiles

    def serve(case, t):
        outs, errors = [], []
        for _ in range(10):
            try:
                with fda.forward_context(case.metadata(t), {"layer_0": case.kv_cache(t)}):
                    all_inside.wait()
                    outs.append(layer(None, t.q, t.k, t.v))
                device.synchronize()
                assert_no_fault()
            except ValueError as error:
                errors.append(str(error))
        return outs, errors

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(serve, cases, tensors))
    assert [len(errors) for _, errors in results] == [0, 0, 10]
    for case, t, (outs, _) in zip(cases[:2], tensors, results, strict=False):
        case.verify(device, t, outs[0])
        assert_same_bits(device.numpy(outs[-1]), device.numpy(outs[0]))


def test_a_thread_that_is_handed_the_context_can_run_its_step(device):
    case = LayerCase(DECODES)
    t = case.upload(device)
    with fda.forward_context(case.metadata(t), {"layer_0": case.kv_cache(t)}), ThreadPoolExecutor(1) as pool:
        out = pool.submit(contextvars.copy_context().run, case.layer(device, t), None, t.q, t.k, t.v).result()
    case.verify(device, t, out)


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("slot_mapping", 20 * 64, "a slot outside the cache"),
        ("slot_mapping", 2**40 + 3, "a slot outside the cache"),
        ("position", POSITIONS, "a position outside that table"),
        ("position", -1, "a position outside that table"),
        ("position", 2**32 + 3, "a position outside that table"),
    ],
)
def test_a_bad_slot_or_position_is_refused_and_harms_no_neighbour(device, field, value, reason):
    case = LayerCase(Step(MIXED, num_pages=20), rope=NEOX)
    getattr(case, field)[case.step.rows(2).stop - 2] = value
    t = case.upload(device)
    layer, refusal = case.layer(device, t), f"sequence 2 has bad metadata: .*{reason}"
    if device.is_gpu:
        case.step.refused = {2}
        case.verify(device, t, case.call(layer, t))
    with pytest.raises(ValueError, match=refusal):
        case.call(layer, t)  # on a GPU, this one reports the step before
    if not device.is_gpu:
        case.assert_untouched(device, t)


def test_too_few_slots_are_refused(cpu):
    case = LayerCase(DECODES)
    case.slot_mapping = case.slot_mapping[:3]
    t = case.upload(cpu)
    with pytest.raises(ValueError, match=r"sequence 3 .* rows past the end"):
        case.call(case.layer(cpu, t), t)
    case.assert_untouched(cpu, t)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_kv_heads": 3}, ValueError, "no multiple of num_kv_heads=3"),
        ({"num_heads": 8.0}, TypeError, "num_heads must be a whole number"),
        ({"head_dim": 100}, ValueError, "head_dim of 100"),
        ({"scale": 0}, ValueError, "scale is 0"),
        ({"alibi_slopes": [1.0]}, ValueError, "alibi_slopes must be 8 finite numbers"),
        ({"alibi_slopes": [np.nan] * 8}, ValueError, "alibi_slopes must be 8 finite numbers"),
        ({"sliding_window": 0}, ValueError, "window is 0"),
        ({"kv_cache_dtype": "fp8_e5m2"}, ValueError, "kv_cache_dtype is 'fp8_e5m2'"),
        ({"logits_soft_cap": -1}, ValueError, "logits_soft_cap is -1"),
        ({"attn_type": "encoder"}, NotImplementedError, "attn_type is 'encoder'"),
        ({"mla_modules": object()}, NotImplementedError, "mla_modules is not supported"),
        ({"dual_chunk": {}}, NotImplementedError, "dual_chunk is not supported"),
        ({"kv_sharing_target_layer_name": 2, "layer_num": 2}, ValueError, "not before layer_num=2"),
        ({"kv_sharing_target_layer_name": "attn", "layer_num": 2}, ValueError, "must hold one layer_num"),
        ({"rotary_emb": SimpleNamespace(cos_sin_cache=1)}, TypeError, "has no is_neox_style"),
        ({"q_norm": SimpleNamespace(weight=1)}, TypeError, "q_norm, .* has no eps"),
        ({"k_norm": SimpleNamespace(weight=1, eps=1, bias=1)}, NotImplementedError, "k_norm.bias"),
    ],
)
def test_the_constructor_refuses(cpu, changes, error, message):
    with pytest.raises(error, match=f"PagedAttention: .*{message}"):
        make_layer(cpu, **{"num_heads": 8, "head_dim": 128, "scale": 0.1, "num_kv_heads": 2} | changes)


NO_INPUTS = {"query": None, "key": None, "value": None}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda t: {"q_scale": t.position}, NotImplementedError, "q_scale is not supported"),
        (lambda t: {"output_scale": 2.0}, NotImplementedError, "output_scale is not supported"),
        (lambda t: {"query": t.k}, ValueError, r"query has shape \[4, 2, 128\]"),
        (lambda t: {"key": None}, TypeError, "key must be a Paddle or torch tensor, not NoneType"),
        (lambda t: {"key": None, "value": None}, TypeError, "key must be"),
        (lambda t: {"value": t.v[:3]}, ValueError, r"value has shape \[3, 2, 128\]"),
        (lambda t: NO_INPUTS | {"qkv": t.q}, ValueError, r"qkv has shape .* \[tokens, 1536\]"),
        (lambda t: {"output": t.q}, ValueError, "output overlaps query"),
        (lambda t: {"output": t.q.clone()[:3]}, ValueError, "output has shape"),
        (lambda t: {"position": t.position.reshape([2, 2, 1])}, ValueError, "position has shape"),
        (
            lambda t: {"position": t.position.tile([3, 1])},
            ValueError,
            "3 axes, so rotary_emb.mrope_section must",
        ),
        (lambda t: {"position": t.position.float()}, TypeError, "position has dtype float32"),
        (lambda t: {"kv_cache": None}, ValueError, "a cache named 'layer_0'"),
        (lambda t: {"kv_cache": [t.key_cache]}, ValueError, "kv_cache has 1 items"),
        (lambda t: {"kv_cache": t.key_cache}, ValueError, r"kv_cache has shape .* \[2, pages"),
        (lambda t: {"kv_cache": (t.key_cache, t.value_cache, 2.0, 2.0)}, ValueError, "k_scale is not supp"),
        (lambda t: {"attn_metadata": LayerCase.metadata(t, block_tables=None)}, TypeError, "block_tables"),
        (lambda t: {"attn_metadata": LayerCase.metadata(t, dropout_p=0.1)}, NotImplementedError, "dropout_p"),
        (lambda t: {"attn_metadata": SimpleNamespace()}, TypeError, "context_lens must be a tensor"),
    ],
)
def test_forward_refuses_and_writes_nothing(cpu, changes, error, message):
    case = LayerCase(DECODES, rope=NEOX)
    t = case.upload(cpu)
    with pytest.raises(error, match=f"PagedAttention: .*{message}"):
        case.call(case.layer(cpu, t), t, **changes(t))
    case.assert_untouched(cpu, t)


@pytest.mark.parametrize(("format", "claimed"), [("plain", "fp8"), ("fp8", "bf16")])
def test_the_cache_must_have_the_layers_kv_cache_dtype(cpu, format, claimed):
    case = LayerCase(DECODES, format=format)
    t = case.upload(cpu)
    with pytest.raises(TypeError, match="k_cache has dtype"):
        case.call(case.layer(cpu, t, kv_cache_dtype=claimed), t)


@pytest.mark.parametrize("side", [0, 1])
def test_scales_by_token_on_one_side_only_are_refused(cpu, side):
    case = LayerCase(DECODES, format="fp8_by_token")
    t = case.upload(cpu)
    scales = (t.k_scale, 0.5) if side else (0.5, t.v_scale)
    with pytest.raises(ValueError, match="k_scale and v_scale must both be"):
        case.call(case.layer(cpu, t), t, kv_cache=(t.key_cache, t.value_cache, *scales))
    case.assert_untouched(cpu, t)


def test_a_sharing_layer_refuses_scales_of_its_own(cpu):
    case = LayerCase(DECODES, format="fp8")
    t = case.upload(cpu)
    layer = case.layer(cpu, t, layer_num=1, kv_sharing_target_layer_name=0)
    with pytest.raises(ValueError, match="those of layer_0 apply"):
        case.call(layer, t, kv_cache=(t.key_cache, t.value_cache), layer=SimpleNamespace(_k_scale=2.0))


def test_a_context_refuses_caches_without_names():
    with pytest.raises(TypeError, match="kv_caches must map names"), fda.forward_context(None, [()]):
        pass


def test_the_paddle_layer_owns_its_weights_and_uses_those_loaded_later(cpu):
    paddle = cpu.framework
    if paddle.__name__ != "paddle":
        pytest.skip("the layer is Paddle's")
    case = LayerCase(MIXED, norm=True, sinks=random_sinks(8))
    t = case.upload(cpu)
    norms = {name: paddle.nn.Layer() for name in ("q_norm", "k_norm")}
    for norm, eps in zip(norms.values(), (0.05, 0.2), strict=True):
        norm.weight, norm.eps = norm.create_parameter([128]), eps
    layer = case.layer(cpu, t, sinks=paddle.create_parameter([8], "float32"), **norms)
    state = {"sinks": t.sinks, "q_norm.weight": t.q_norm, "k_norm.weight": t.k_norm}

    assert isinstance(layer, paddle.nn.Layer)
    assert layer.set_state_dict(state) == ([], [])
    case.verify(cpu, t, case.call(layer, t))
