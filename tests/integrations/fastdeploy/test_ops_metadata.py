"""The ops that only rearrange lengths and rows, against plain loops that state FastDeploy's contract."""

import inspect
import itertools

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16, FP16, FP32
from steps import MIXED, Step

from fd_attention import ops

OLD = 777  # in every buffer beforehand
STEPS = {
    "mixed": MIXED,
    "prompts": [(0, 64), (0, 65), (0, 0), (0, 1)],
    "decodes": [(0, 0), (63, 1), (64, 4), (1, 2)],
    "chunks": [(63, 66), (64, 64), (65, 63), (127, 5), (128, 129)],
    "idle": [(0, 0), (0, 0)],
    "waiting": [(90, 0), (5, 1)],
    "no slots": [],
}
steps = pytest.mark.parametrize("step", [Step(lengths) for lengths in STEPS.values()], ids=STEPS)


def ceil_div(n, by):
    return (n + by - 1) // by


def slots_of(step):
    return list(zip(step.prompt.tolist(), step.cached.tolist(), step.new.tolist(), strict=True))


def lengths_of(device, step, shape=(-1,)):
    return [device.tensor(x.reshape(shape)) for x in (step.prompt, step.cached, step.new)]


def listed(counts):
    return np.array([(slot, i) for slot, count in enumerate(counts) for i in range(count)], int).reshape(
        -1, 2
    )


def split_buffers(device, room):
    names = list(inspect.signature(ops.get_block_shape_and_split_kv_block).parameters)[3:15]
    sizes = {name: room if "_ids" in name else 9 if name.startswith("max") else 1 for name in names}
    return {n: device.tensor(np.full(size, OLD, np.int32), host="cpu" in n) for n, size in sizes.items()}


@steps
@pytest.mark.parametrize("room", [100, 2, 0])
def test_blocks_are_split_as_the_contract_says_into_buffers_of_any_size(device, step, room):
    buffers, slots = split_buffers(device, room), slots_of(step)
    if device.is_gpu:
        buffers["decoder_num_blocks_cpu"] = buffers["decoder_num_blocks_cpu"].pin_memory()
    lengths = lengths_of(device, step, (len(slots), 1))
    assert ops.get_block_shape_and_split_kv_block(*lengths, *buffers.values(), 64, 12, 7, 64) is None
    got = {name: device.numpy(tensor).tolist() for name, tensor in buffers.items()}

    columns = [
        [cur for _, _, cur in slots],
        [enc for enc, _, _ in slots],
        [dec for _, dec, _ in slots],
        [dec + cur for _, dec, cur in slots if cur],
        [dec for enc, dec, cur in slots if cur and not enc],
        [dec + cur for _, dec, cur in slots if cur and dec],
    ]
    maxima = [max(column, default=0) for column in columns]
    assert got["max_len_tensor_cpu"] == maxima + [OLD] * 3
    lists = {
        "decoder": (maxima[2], [0 if enc else ceil_div(cur * 7, 12) for enc, _, cur in slots]),
        "encoder": (maxima[1], [ceil_div(enc * 7, 64) for enc, _, _ in slots]),
        "kv": (maxima[1], [ceil_div(enc + dec % 64, 64) if enc else 0 for enc, dec, _ in slots]),
    }
    for kind, (written, counts) in lists.items():
        ids, tiles = listed(counts if written else []).T.tolist()
        tail = -1 if written and kind == "decoder" else OLD
        assert got[f"{kind}_batch_ids"] == (ids + [tail] * room)[:room]
        assert got[f"{kind}_tile_ids_per_batch"] == (tiles + [OLD] * room)[:room]
        assert got[f"{kind}_num_blocks{'_x' * (kind != 'decoder')}_cpu"] == [len(ids) if written else OLD]
    assert got["decoder_num_blocks_device"] == got["decoder_num_blocks_cpu"]
    assert got["decoder_chunk_size_device"] == [OLD]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("max_len_tensor_cpu", np.zeros(5, np.int32), "max_len_tensor_cpu has 5 entries"),
        ("max_len_tensor_cpu", None, "max_len_tensor_cpu must be a tensor"),
        ("kv_num_blocks_x_cpu", np.zeros(1, np.int64), "kv_num_blocks_x_cpu has dtype int64"),
        ("kv_batch_ids", np.zeros(4, FP32), "kv_batch_ids has dtype float32"),
        ("seq_lens_decoder", np.zeros(3, np.int32), "seq_lens_decoder has 3 entries, but needs at least 7"),
        ("seq_lens_encoder", -np.arange(7, dtype=np.int32), r"seq_lens_encoder\[1\] is -1"),
        ("decoder_block_shape_q", 0, "decoder_block_shape_q is 0"),
    ],
)
def test_a_refused_split_fills_nothing(cpu, name, value, message):
    buffers, function = split_buffers(cpu, 4), ops.get_block_shape_and_split_kv_block
    call = inspect.signature(function).bind(*lengths_of(cpu, Step(MIXED)), *buffers.values(), 64, 16, 4, 64)
    with pytest.raises((TypeError, ValueError), match=message):
        function(**call.arguments | {name: cpu.tensor(value) if isinstance(value, np.ndarray) else value})
    assert all((cpu.numpy(tensor) == OLD).all() for tensor in buffers.values())


def test_a_capture_splits_nothing_and_the_ops_that_must_read_say_so(gpu):
    lengths, buffers = lengths_of(gpu, Step(MIXED)), split_buffers(gpu, 50)
    count = buffers["kv_num_blocks_x_cpu"]

    def split():
        count[0] = OLD
        ops.get_block_shape_and_split_kv_block(*lengths, *buffers.values(), 64, 16, 4, 64)
        if int(count[0]) == OLD:
            with pytest.raises(RuntimeError, match="CUDA graph cannot capture"):
                ops.pre_cache_len_concat(*lengths)
        return lengths[0] + 1, int(count[0])

    assert gpu.capture(split)()[1] == OLD
    assert split()[1] == 4


@steps
@pytest.mark.parametrize("max_dec_len", [200, 64, 0])
def test_keys_are_laid_out_with_the_prefixes_of_prefill_slots_only(device, step, max_dec_len):
    most = device.tensor(np.array([0, 0, max_dec_len], np.int32), host=True)[2]
    results = ops.pre_cache_len_concat(*lengths_of(device, step), most, 32)
    sums, ids, tiles, count, keys = arrays = [device.numpy(result) for result in results]
    assert {array.dtype.name for array in arrays} == {"int32"}
    assert [result.is_cuda for result in results] == [device.is_gpu] * 3 + [False] * 2

    prefixes = [dec if enc else 0 for enc, dec, _ in slots_of(step)]
    assert sums.tolist() == [0, *itertools.accumulate(prefixes + step.new)]
    want, room = (
        listed([ceil_div(prefix, 32) for prefix in prefixes]),
        len(prefixes) * ceil_div(max_dec_len, 32),
    )
    assert [ids.tolist(), tiles.tolist()] == [(column + [0] * room)[:room] for column in want.T.tolist()]
    assert (count.tolist(), keys.tolist()) == ([len(want)], [sums[-1]])


@pytest.mark.parametrize("rule", ["causal", "rising", "random"])
@pytest.mark.parametrize("spare_keys", [0, 3, -70])
def test_each_key_is_bounded_by_the_first_row_that_reaches_it(device, rule, spare_keys):
    rows, keys = np.array([(37, 37), (1, 1), (0, 0), (0, 5), (9, 4), (3, 0), (75, 145)]).T
    row_sums, key_sums = (np.cumsum([0, *counts]).astype(np.int32) for counts in (rows, keys))
    rng, total = np.random.default_rng(0), int(key_sums[-1]) + spare_keys
    ends, want = [], []
    for slot, (q_len, kv_len) in enumerate(zip(rows, keys, strict=True)):
        own = (
            np.arange(kv_len - q_len, kv_len) + 1 if rule == "causal" else rng.integers(0, kv_len + 2, q_len)
        )
        ends += sorted(own) if rule == "rising" else list(own)
        mine = range(row_sums[slot], row_sums[slot + 1])
        want += [(mine.stop, next((t for t in mine if ends[t] > key), mine.stop)) for key in range(kv_len)]
    offsets = np.stack([np.zeros_like(ends), ends], 1).astype(np.int32).reshape(-1)

    stale = np.append(row_sums, [-5, 9]).astype(np.int32)
    offsets = None if rule == "causal" else device.tensor(offsets)
    got = ops.get_attn_mask_q(device.tensor(stale), device.tensor(key_sums), offsets, total)
    assert_same_bits(device.numpy(got), np.array((want + [(0, 0)] * 3)[:total], np.int32)[None, None])


def test_bounds_need_running_sums_and_an_offset_for_every_row(cpu):
    good, falling = (cpu.tensor(np.array(sums, np.int32)) for sums in ([0, 2, 5], [0, 5, 2]))
    with pytest.raises(ValueError, match="cu_seqlens_k must start at 0 and never decrease"):
        ops.get_attn_mask_q(good, falling, None, 5)
    with pytest.raises(ValueError, match="attn_mask_kv has offsets for 4 rows"):
        ops.get_attn_mask_q(good, good, cpu.tensor(np.zeros(8, np.int32)), 5)
    assert list(ops.get_attn_mask_q(good, good).shape) == [1, 1, 0, 2]


def merged(step, prefilled, decoded, max_token):
    result = prefilled.copy()
    for slot, (enc, dec, cur) in enumerate(slots_of(step)):
        for token in range(min(cur, max_token) if dec and not enc else 0):
            result[step.cu_seqlens_q[slot] + token] = decoded[step.cu_seqlens_q[slot] + token]
    return result


@steps
@pytest.mark.parametrize(
    ("dtype", "shape", "max_token"), [(BF16, (3, 128), 4), (FP16, (72,), 2), (FP32, (24,), 1)]
)
def test_only_the_rows_of_decode_slots_are_merged(device, step, dtype, shape, max_token):
    prefilled, decoded = np.random.default_rng(0).standard_normal((2, step.tokens + 2, *shape)).astype(dtype)
    prefilled[::2] = decoded[1::3] = np.nan
    target, sums = device.tensor(prefilled), device.tensor(step.cu_seqlens_q)
    result = ops.merge_prefill_decode_output(
        target, device.tensor(decoded), *lengths_of(device, step), sums, 3, prefilled[0].size // 3, max_token
    )
    assert result is target
    assert_same_bits(device.numpy(target), merged(step, prefilled, decoded, max_token))


def test_a_captured_merge_follows_new_lengths_and_ignores_stale_sums(device):
    first, second = Step([(9, 2)] * 4), Step([(0, 3), (7, 4), (0, 0), (0, 0)])
    prefilled, decoded = np.random.default_rng(0).standard_normal((2, 8, 16)).astype(BF16)
    tensors = [
        *map(device.tensor, (prefilled, decoded)),
        *lengths_of(device, first),
        device.tensor(first.cu_seqlens_q),
    ]
    replay = device.capture(lambda: ops.merge_prefill_decode_output(*tensors, 2, 8, 4))
    arrays = (
        prefilled,
        decoded,
        second.prompt,
        second.cached,
        second.new,
        np.array([0, 3, 1, -9, 99], np.int32),
    )
    for tensor, array in zip(tensors, arrays, strict=True):
        device.assign(tensor, array)
    assert_same_bits(device.numpy(replay()), merged(second, prefilled, decoded, 4))


def test_a_merge_of_unlike_results_is_refused(cpu):
    step = Step([(9, 2)])
    metadata, result = (
        [*lengths_of(cpu, step), cpu.tensor(step.cu_seqlens_q)],
        cpu.tensor(np.zeros((2, 16), BF16)),
    )
    with pytest.raises(TypeError, match="decoder_res has dtype float16"):
        ops.merge_prefill_decode_output(result, cpu.tensor(np.zeros((2, 16), FP16)), *metadata, 2, 8, 1)
    with pytest.raises(ValueError, match=r"encoder_res has shape \[2, 16\], but must have 48 entries"):
        ops.merge_prefill_decode_output(result, result, *metadata, 3, 8, 1)
