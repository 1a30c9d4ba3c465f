"""flash_attn_func over ragged contiguous K and V, and under FlashMask's bounds."""

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16, FP16, FP32
from packed import Packed

from fd_attention import ops
from fd_attention.integrations.fastdeploy.flash import flash_attn_func

# Each sequence's rows and keys.
RAGGED = {
    "around tiles": [(n, n) for n in (63, 64, 65, 127, 128, 129)],
    "prefixes": [(1, 64), (65, 128), (64, 129), (130, 193), (37, 37)],
    "empty": [(0, 0), (5, 5), (0, 70), (3, 0), (0, 0), (66, 70), (130, 0)],
    "more rows than keys": [(70, 1), (129, 64), (2, 1), (200, 65)],
    "decodes": [(1, 1), (1, 63), (1, 64), (4, 65), (1, 128), (2, 129), (1, 300)],
    "long keys": [(1, 5000), (1, 3), (3, 2049), (40, 2500)],
    "no keys": [(3, 0), (70, 0)],
    "no rows": [(0, 9)],
    "no sequences": [],
}


@pytest.mark.parametrize("lengths", RAGGED.values(), ids=RAGGED)
@pytest.mark.parametrize("causal", [True, False])
def test_each_sequence_sees_its_own_keys_aligned_bottom_right(device, lengths, causal):
    Packed(lengths).check(device, causal)
    Packed(lengths, heads=(2, 2), spare=3).check(device, causal)


@pytest.mark.parametrize(
    ("heads", "dim", "v_dim", "dtype"),
    [((7, 1), 64, 64, FP16), ((3, 3), 192, 128, BF16), ((4, 2), 256, 256, BF16), ((12, 4), 72, 72, BF16)],
)
def test_shapes_and_dtypes(device, heads, dim, v_dim, dtype):
    case = Packed([(70, 130), (1, 200), (5, 3)], heads, dim, v_dim, dtype)
    case.check(
        device, num_heads=heads[0], kv_num_heads=heads[1], head_dim=dim, max_seqlen_q=70, max_seqlen_k=200
    )


def test_float32_on_the_cpu_with_either_version(cpu):
    for version in (2, 3):
        Packed([(70, 130), (1, 200)], dim=64, dtype=FP32).check(cpu, version=version)


def test_versions_2_and_3_on_a_gpu(gpu):
    Packed([(70, 130), (1, 200)]).check(gpu, version={"sm80": 2, "sm90": 3}[gpu.kernels])


@pytest.mark.parametrize("causal", [True, False])
def test_nan_in_a_neighbouring_sequence_changes_no_bit(device, causal):
    case = Packed([(9, 9), (70, 100), (3, 50), (1, 33), (40, 40)])
    clean = device.numpy(flash_attn_func(*case.tensors(device), causal=causal)[0])
    for seq in (0, 2, 4):
        keys = slice(*case.key_sums[seq : seq + 2])
        case.q[case.step.rows(seq)] = case.k[keys] = case.v[keys] = np.nan
    dirty = device.numpy(flash_attn_func(*case.tensors(device), causal=causal)[0])
    for seq in (1, 3):
        assert_same_bits(dirty[case.step.rows(seq)], clean[case.step.rows(seq)])


def test_q_k_and_v_may_be_slices_of_one_tensor(device):
    case = Packed([(70, 70), (1, 1), (65, 65)])
    fused = device.tensor(np.concatenate([case.q, case.k, case.v], 1))
    results = flash_attn_func(fused[:, :8], fused[:, 8:10], fused[:, 10:], *case.tensors(device)[3:])
    case.verify(device, results, case.want())


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize(("rows", "keys"), [(1, 1), (2, 2500), (64, 128), (150, 129), (200, 70), (5, 0)])
def test_arbitrary_bounds(device, width, rows, keys):
    bounds = np.random.default_rng(1).integers(-2, rows + 3, (keys, width))
    Packed([(rows, keys)]).check_bounds(device, bounds)


@pytest.mark.parametrize("pattern", ["band", "falling", "holes", "nothing", "extremes"])
def test_bounds_that_leave_whole_tiles_and_rows_without_keys(device, pattern):
    key, most = np.arange(400), 2**31 - 1
    columns = {
        "band": (key // 2 + 9, key // 2),
        "falling": (140 - key // 3, 120 - key // 3),
        "holes": (key * 0 + 30, key * 0 + 100, key * 0, np.where(key // 130 == 1, 200, key % 7)),
        "nothing": (key * 0, key * 0),
        "extremes": (np.where(key % 3, most, -most), np.where(key % 5, -most, most)),
    }[pattern]
    Packed([(200, 400)], heads=(4, 2)).check_bounds(device, np.stack(columns, 1))


@pytest.mark.parametrize("name", ["around tiles", "prefixes", "more rows than keys", "decodes"])
@pytest.mark.parametrize("width", [2, 4])
def test_the_bounds_of_get_attn_mask_q_give_causal_attention(device, name, width):
    case = Packed(RAGGED[name], heads=(4, 2))
    q, k, v, *sums = case.tensors(device)
    mask = ops.get_attn_mask_q(*sums, kv_token_num=len(case.k))
    if width == 4:  # as older versions of that op give them
        end, first = device.numpy(mask)[0, 0].T
        mask = device.tensor(np.stack([end, end * 0 + len(case.q), end * 0, first], 1)[None, None])
    case.verify(device, flash_attn_func(q, k, v, *sums, attn_mask_q=mask, causal=False), case.want())


def test_a_graph_follows_new_running_sums(device):
    first, second = Packed([(40, 100)] * 3), Packed([(1, 230), (119, 70), (0, 0)])
    tensors = first.tensors(device)
    replay = device.capture(lambda: flash_attn_func(*tensors))
    for tensor, source in zip(tensors, second.tensors(device), strict=True):
        device.assign(tensor, device.numpy(source))
    second.verify(device, replay(), second.want())


def test_deterministic_mode_gives_a_row_the_same_bits_in_any_batch(device, monkeypatch):
    monkeypatch.setenv("FD_DETERMINISTIC_MODE", "1")
    case = Packed([(5, 77), (70, 2600), (1, 900)])
    results = flash_attn_func(*case.tensors(device))
    case.verify(device, results, case.want())
    alone = (case.q[74:75], case.k[77:2677], case.v[77:2677], *np.array([[0, 1], [0, 2600]], np.int32))
    out, _ = flash_attn_func(*map(device.tensor, alone))
    assert_same_bits(device.numpy(out), device.numpy(results[0])[74:75])
    with pytest.raises(ValueError, match="FD_DETERMINISTIC_MODE is not supported with attn_mask_q"):
        case.check_bounds(device, np.zeros((len(case.k), 2)))


def test_keys_past_the_end_are_refused_at_once_on_the_cpu_and_at_the_next_call_on_a_gpu(device):
    good, bad = Packed([(5, 70), (9, 9)]), Packed([(5, 70), (9, 9)])
    bad.key_sums[2] += 1
    if device.is_gpu:
        want = good.want()
        want.out[5:], want.lse[5:] = 0, -np.inf
        bad.verify(device, flash_attn_func(*bad.tensors(device)), want)
    with pytest.raises(ValueError, match="sequence 1 has bad metadata: its keys lie outside"):
        flash_attn_func(*(good if device.is_gpu else bad).tensors(device))
    good.check(device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_heads": 4}, r"q has shape \[5, 8, 128\], but must be \[tokens, 4, head_dim\] by num_heads"),
        ({"kv_num_heads": 1}, "k has shape .* by kv_num_heads"),
        ({"head_dim": 64}, "q has shape .* and head_dim"),
        ({"v": np.zeros((6, 2, 128), BF16)}, "v has shape"),
        ({"k": np.zeros((7, 2, 128), FP16)}, "k has dtype float16"),
        ({"q": np.zeros((5, 3, 128), BF16)}, "3 query heads are not a whole multiple of k's 2"),
        ({"cu_seqlens_q": None}, "cu_seqlens_q must be a tensor"),
        ({"cu_seqlens_k": None}, "cu_seqlens_k must be a tensor"),
        ({"cu_seqlens_k": np.array([0, 7], np.int64)}, "cu_seqlens_k has dtype int64"),
        ({"cu_seqlens_q": np.array([0, 6], np.int32)}, "sequence 0 has bad metadata"),
        ({"attn_mask_q": np.zeros((1, 1, 7, 3), np.int32)}, "attn_mask_q has 3 bounds"),
        ({"attn_mask_q": np.zeros((1, 2, 7, 2), np.int32)}, "attn_mask_q has shape"),
        ({"version": 5}, "version is 5, but must be from 2 to 4"),
        ({"version": 4}, "version 4 is not available: the flash-mask package needs a GPU"),
    ],
)
def test_bad_arguments_are_named(cpu, change, message):
    given = dict(
        zip(("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"), Packed([(5, 7)]).tensors(cpu), strict=True)
    )
    given |= {name: cpu.tensor(x) if isinstance(x, np.ndarray) else x for name, x in change.items()}
    with pytest.raises((TypeError, ValueError), match=f"flash_attn_func: {message}"):
        flash_attn_func(**given)


def test_with_bounds_and_head_counts_the_rows_may_be_flat_as_in_fastdeploy(cpu_or_gpu):
    q, k, v, *_ = Packed([(5, 7)]).tensors(cpu_or_gpu)
    options = {"attn_mask_q": cpu_or_gpu.tensor(np.tile(np.int32([5, 1]), (1, 1, 7, 1)))}
    want = cpu_or_gpu.numpy(flash_attn_func(q, k, v, **options)[0])
    options |= {"num_heads": 8, "kv_num_heads": 2}
    for shaped in (lambda x: x.reshape([len(x), -1]), lambda x: x[None]):
        got = flash_attn_func(*map(shaped, (q, k, v)), **options)[0]
        np.testing.assert_array_equal(cpu_or_gpu.numpy(got), want)
    with pytest.raises(ValueError, match=r"k has shape \[7, 256\], not \[tokens, 512\]"):
        flash_attn_func(q, k.reshape([7, -1]), v, **options | {"kv_num_heads": 4})
