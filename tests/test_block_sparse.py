"""The block-sparse pattern, in paged_attention() and in LocalStridedBlockSparseAttn."""

from types import SimpleNamespace

import numpy as np
import pytest
import reference
from cases import Case, Step, alibi_slopes, assert_output, assert_same_bits, random_sinks, random_trees
from devices import BF16, FP32
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from quantisation import QUANTISED

import fd_attention as fda
from fd_attention.layers.blocksparse import LocalStridedBlockSparseAttnImpl

SMALL = fda.BlockSparse(16, 2, 5)
STEP = [(0, 150), (400, 1), (190, 70), (0, 0), (333, 4), (15, 1)]
SHARING = [{}, {"homo_head": True}, {"homo_head_group": True}]


@pytest.mark.parametrize("sharing", SHARING, ids=str)
def test_phi_3_smalls_pattern_is_right_where_it_hides_keys(cpu, sharing):
    pattern = fda.BlockSparse(64, 16, 8, **sharing)
    Case([(2500, 100), (9000, 1), (1023, 3)], dim=64, scale=1 / 128, block_sparse=pattern).check(cpu)


@pytest.mark.parametrize("format", QUANTISED)
def test_a_quantised_cache_takes_the_pattern(cpu, format):
    Case(STEP, dim=64, format=format, block_sparse=SMALL).check(cpu)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.lists(st.tuples(st.integers(0, 700), st.sampled_from([0, 1, 4, 17, 200])), max_size=3),
    page_size=st.sampled_from([16, 64, 256]),
    heads=st.sampled_from([(3, 3), (6, 2), (7, 1)]),
    pattern=st.tuples(st.sampled_from([16, 32, 64, 128]), st.integers(1, 3), st.integers(1, 15)),
    sharing=st.sampled_from(SHARING),
    extras=st.sets(st.sampled_from(["window", "sinks", "alibi_slopes", "soft_cap", "invariant", "tree"])),
)
def test_any_pattern_is_right_with_any_other_option(cpu, lengths, page_size, heads, pattern, sharing, extras):
    step = Step(lengths, page_size)
    options = {"window": 300, "sinks": random_sinks(heads[0]), "alibi_slopes": alibi_slopes(heads[0]) / 64}
    options |= {"soft_cap": 3, "invariant": True, "tree": random_trees(step)}
    options = {name: options[name] for name in extras}
    Case(step, heads, 32, dtype=FP32, block_sparse=fda.BlockSparse(*pattern, **sharing), **options).check(cpu)


@pytest.mark.parametrize("new", [1, 40])
def test_hidden_blocks_are_never_read(cpu, new):
    case = Case(Step([(600, new)], 16), block_sparse=fda.BlockSparse(16, 2, 4, homo_head=True))
    hidden = [entry for entry in range(600 // 16 - 1) if entry % 4 != 3]
    for cache in (case.key_cache, case.value_cache):
        cache[case.step.pages[0, hidden]] = np.nan
    assert np.isfinite(case.check(cpu).out.astype(FP32)).all()


@pytest.mark.parametrize("sharing", SHARING, ids=str)
def test_an_invariant_token_has_the_same_bits_as_prefill_and_decode(cpu, sharing):
    case = Case(
        [(2000, 100)], dtype=FP32, dim=32, invariant=True, block_sparse=fda.BlockSparse(32, 2, 7, **sharing)
    )
    t = case.upload(cpu)
    want = cpu.numpy(case.launch(t)[0])
    for first, count in [(0, 1), (47, 3), (48, 1), (30, 70)]:
        lengths = (cpu.tensor(np.int32(x)) for x in ([0, count], [2000 + first + count]))
        own = SimpleNamespace(**vars(t) | {"q": t.q[first : first + count]})
        got = case.attend(own, fda.Batch(*lengths, t.block_tables))[0]
        assert_same_bits(cpu.numpy(got), want[first : first + count])


@pytest.mark.parametrize("sharing", SHARING, ids=str)
def test_two_ranks_together_are_the_whole(cpu, sharing):
    case = Case(STEP, (8, 4), 32, invariant=True, block_sparse=fda.BlockSparse(16, 2, 16, **sharing))
    t = case.upload(cpu)
    want = cpu.numpy(case.launch(t)[0])
    for rank in range(2):
        pattern = fda.BlockSparse(16, 2, 16, total_heads=8, first_head=4 * rank, **sharing)
        caches = (cache[:, 2 * rank : 2 * rank + 2] for cache in (t.key_cache, t.value_cache))
        batch, own = fda.Batch(t.cu_seqlens_q, t.kv_lens, t.block_tables), slice(4 * rank, 4 * rank + 4)
        got = fda.paged_attention(t.q[:, own], *caches, batch, invariant=True, block_sparse=pattern)
        assert_same_bits(cpu.numpy(got), want[:, own])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"block_size": 48}, "block_size is 48"),
        ({"block_size": 256}, "block_size is 256"),
        ({"local_blocks": 0}, "local_blocks is 0"),
        ({"vert_stride": 0}, "vert_stride is 0"),
        ({"homo_head": True, "homo_head_group": True}, "exclude each other"),
        ({"first_head": 8}, "first_head is 8, which needs total_heads"),
        ({"total_heads": 12, "first_head": 6}, "exceed total_heads=12"),
        ({"total_heads": 16, "first_head": 2, "homo_head_group": True}, "multiples of the 4 heads"),
    ],
)
def test_a_bad_pattern_is_refused_by_name(cpu, fields, words):
    with pytest.raises(ValueError, match=words):
        pattern = fda.BlockSparse(**{"block_size": 16, "local_blocks": 2, "vert_stride": 4} | fields)
        Case([(5, 1)], block_sparse=pattern).check(cpu)


def test_a_pattern_needs_the_causal_mask(cpu):
    with pytest.raises(ValueError, match="needs causal=True"):
        Case([(5, 1)], causal=False, block_sparse=SMALL).check(cpu)


def test_a_gpu_is_refused(gpu):
    with pytest.raises(NotImplementedError, match="no GPU kernels"):
        Case([(5, 1)], block_sparse=SMALL).check(gpu)


def make_layer(device, /, **changes):
    layer = (
        fda.LocalStridedBlockSparseAttn
        if device.framework.__name__ == "paddle"
        else LocalStridedBlockSparseAttnImpl
    )
    return layer(
        **{"n_heads": 6, "max_seqlen": 420, "local_blocks": 2, "vert_stride": 12, "block_size": 16} | changes
    )


class Ragged:
    def __init__(self, lengths):
        self.step, rng = Step(lengths), np.random.default_rng(0)
        self.starts = np.cumsum([0, *self.step.kv_lens]).astype(np.int32)
        self.q = self.step.random_rows(rng, (6, 32), BF16)
        self.k, self.v = rng.standard_normal((2, self.starts[-1], 2, 32)).astype(BF16)

    def run(self, device, method, heads=slice(6), kv_heads=slice(2), offsets=True, **options):
        arrays = [self.q[:, heads], self.k[:, kv_heads], self.v[:, kv_heads], self.starts]
        return device.numpy(
            method(*map(device.tensor, arrays + [self.step.cu_seqlens_q] * offsets), **options)
        )

    def verify(self, out, pattern, scale=None):
        step, want = self.step, reference.empty(*self.q.shape)
        for seq in step.live():
            keys, own = np.arange(step.kv_lens[seq]), slice(*self.starts[seq : seq + 2])
            positions = keys[step.cached[seq] :]
            hidden = reference.hidden_keys(positions, keys)[:, None] | reference.hidden_blocks(
                positions, keys, 6, 2, pattern
            )
            part = reference.attend(self.q[step.rows(seq)], self.k[own], self.v[own], hidden, scale=scale)
            for whole, piece in zip(want, part, strict=True):
                whole[step.rows(seq)] = piece
        assert_output(out, want, step)


@pytest.mark.parametrize("homo_head", [False, True])
@pytest.mark.parametrize("method", ["forward", "varlen_attn", "spda"])
def test_the_layer_takes_any_number_of_new_tokens(cpu, method, homo_head):
    case, layer = (
        Ragged(STEP),
        make_layer(cpu, homo_head=homo_head, q_block_size=64, device="cpu", dtype="bfloat16"),
    )
    out = case.run(cpu, getattr(layer, method), sm_scale=0.3)
    case.verify(out, fda.BlockSparse(16, 2, 12, homo_head=homo_head), 0.3)


@pytest.mark.parametrize(
    "lengths", [[(0, 420), (0, 1), (0, 90)], [(419, 1), (0, 1), (90, 1)], [(0, 2), (0, 0)]]
)
def test_the_layer_tells_prefill_from_decode_without_offsets(cpu, lengths):
    case = Ragged(lengths)
    case.verify(case.run(cpu, make_layer(cpu).forward, offsets=False, sm_scale=0), fda.BlockSparse(16, 2, 12))


def test_two_ranks_of_the_layer_together_are_the_whole(cpu):
    case = Ragged(STEP)
    halves = [
        case.run(
            cpu,
            make_layer(cpu, active_head_range=(3 * r, 3 * r + 3)).forward,
            slice(3 * r, 3 * r + 3),
            slice(r, r + 1),
        )
        for r in range(2)
    ]
    case.verify(np.concatenate(halves, 1), fda.BlockSparse(16, 2, 12))


def test_the_layout_lists_each_rows_blocks(cpu):
    pointers, columns = make_layer(cpu, n_heads=2, max_seqlen=120, vert_stride=4).sparse_layout
    rows = [
        ["".join(map(str, row)) for row in np.split(own, ends[1:])[:-1]]
        for own, ends in zip(columns, pointers, strict=True)
    ]
    assert rows == [
        ["0", "01", "12", "23", "34", "345", "356", "367"],
        ["0", "01", "12", "123", "134", "145", "156", "1567"],
    ]
    assert columns[0, -3:].tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"q_block_size": 8}, "q_block_size is 8"),
        ({"q_block_size": 24}, "q_block_size is 24"),
        ({"active_head_range": (3, 7)}, r"active_head_range\[1\] is 7"),
        ({"active_head_range": 3}, "active_head_range is 3"),
        ({"active_head_range": (0, 3)}, "by n_heads and active_head_range"),
        ({"max_seqlen": 400}, "sequence 1 .* max_seqlen"),
        ({"block_size": 20}, "block_size is 20"),
        ({"dtype": "int8"}, "dtype is int8"),
        ({"device": "gpu:0"}, "the layer's device is cuda:0"),
        ({"device": "tpu"}, "device is 'tpu'"),
    ],
)
def test_the_layer_names_a_bad_parameter(cpu, changes, words):
    with pytest.raises(ValueError, match=words):
        Ragged(STEP).run(cpu, make_layer(cpu, **changes).forward)


def test_the_layer_needs_offsets_for_a_chunk(cpu):
    with pytest.raises(ValueError, match="needs cu_seqlens_q"):
        Ragged([(30, 5)]).run(cpu, make_layer(cpu).forward, offsets=False)
