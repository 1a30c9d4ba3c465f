"""With invariant=True a token's output and lse have the same bits in any step.

One long text is cached once. A *piece* (begin, end) is a sequence that has the text's first `begin` tokens
cached and the rest as new ones. Any way of arranging pieces in steps must agree with the text's prefill.
"""

import copy
import functools

import numpy as np
import pytest
from assertions import assert_lse, assert_output, assert_same_bits, bits
from cases import Case
from devices import FP16, FP32
from harness import batch_of
from masks import alibi_slopes, random_sinks
from steps import Step

LENGTH = 6160
SPANS = [(0, 200), (2036, 2060), (4088, 4104), (6136, LENGTH)]  # around the ends of segments
_POSITIONS = np.arange(LENGTH, dtype=np.int32)
_DOCUMENTS = np.stack([_POSITIONS // 150 * 7, _POSITIONS + 1 - _POSITIONS % 3], 1)
_ADJUSTS = {"soft_cap": 8.0, "alibi_slopes": alibi_slopes(4) / 256}
LAYERS = {
    "plain": {},
    "window": {"window": 2500, "sinks": random_sinks(3), "heads": (3, 1), "scale": 0.5},  # maxima that jump
    "adjusts": {"window": 70, "heads": (4, 2), **_ADJUSTS},
    "fp8_by_token": {"format": "fp8_by_token", "heads": (2, 1), "sinks": random_sinks(2, mean=8)},
    "int4_offsets": {"format": "int4", "offsets": _DOCUMENTS, "window": 1000, "sink_keys": 4, "dim": 96},
    "fp8_64": {"format": "fp8_by_token", "dtype": FP16, "dim": 64, **_ADJUSTS},
    "many_heads_64": {"heads": (17, 1), "dim": 24, "soft_cap": 30.0},
    "adjusts_256": {"heads": (1, 1), "dim": 256, "soft_cap": 30.0, "sinks": random_sinks(1)},
    "int8_256": {"format": "int8", "dtype": FP16, "heads": (2, 1), "dim": 208, "window": 4100},
}
CPU_LAYERS = {
    "float32": {"dtype": FP32, "heads": (3, 1), "dim": 40, "v_dim": 72},  # whose output hides no bit
    "float32_int8": {"dtype": FP32, "format": "int8_by_channel", "dim": 32, "window": 2100, **_ADJUSTS},
    "fp8": {"format": "fp8", "heads": (2, 1), "dim": 48},
}
NON_CAUSAL = {"non_causal": {"causal": False}}


def decodes(*positions):
    return [(position, position + 1) for position in positions]


ARRANGEMENTS = {  # lists of steps
    "short_decodes": [decodes(0, 1, 15, 16, 31, 32, 63, 64, 65, 69, 70, 127, 128, 129, 199)],
    "short_drafts": [[(0, 2), (5, 8), (30, 34), (62, 67), (126, 134), (190, 199)]],
    "short_chunks": [[(0, 37)], [(37, 137)], [(137, 200), (0, 64), (64, 128), (1, 131)]],
    "long_decodes": [decodes(2046, 2047, 2048, 2049, 4095, 4096, 6143, 6144, 6159)],
    "long_decodes_alone": [decodes(position) for position in (2047, 2048, 4100, 6159)],
    "long_drafts": [[(2046, 2050), (4094, 4097)], [(6140, 6148)]],
    "long_chunks": [[(2041, 2048), (2048, 2060)], [(6141, 6159)]],
    "mixed": [[(6150, 6151), (0, 0), (3, 150), (2047, 2050), (50, 50), (4090, 4100), (9, 10), (0, 1)]],
}
every_layer = pytest.mark.parametrize("layer", LAYERS)


@functools.cache
def _whole(layer, page_size):
    options = {"heads": (4, 1)} | (LAYERS | CPU_LAYERS | NON_CAUSAL)[layer]
    return Case(Step([(0, LENGTH)], page_size), invariant=True, **options)


class Text:
    def __init__(self, device, layer, page_size=64):
        self.device, self.layer, self.whole = device, layer, _whole(layer, page_size)
        self.tensors = self.whole.upload(device)
        self.whole.write(self.tensors, batch_of(self.tensors))

    def case_of(self, pieces, padding=0):
        positions, case = np.concatenate([np.arange(*piece) for piece in pieces]), copy.copy(self.whole)
        lengths, pages = [(begin, end - begin) for begin, end in pieces], self.whole.step.pages
        case.step = Step(lengths, case.step.page_size, tokens=len(positions) + padding)
        case.step.pages = case.step.block_tables = pages.repeat(len(pieces), 0)
        rows = np.pad(positions, (0, padding))
        case.q = case.q[rows]
        if "offsets" in case.options:
            case.options = case.options | {"offsets": case.options["offsets"][rows]}
        return case, positions

    def attend(self, pieces, padding=0):
        """The position, output and lse of each row."""
        (case, positions), t = self.case_of(pieces, padding), copy.copy(self.tensors)
        for name, array in case.arrays.items():
            if name in ("q", "offsets", "cu_seqlens_q", "kv_lens", "block_tables"):
                setattr(t, name, self.device.tensor(array))
        batch = batch_of(t)
        out, lse = (self.device.numpy(x)[: len(positions)] for x in case.attend(t, batch))
        batch.check()
        return positions, out, lse

    def assert_as_prefill(self, pieces, padding=0):
        __tracebackhide__ = True
        assert_agree(self.attend(pieces, padding), prefill(self.device, self.layer), pieces)


_prefills = {}


def prefill(device, layer):
    """A GPU takes the text as one prompt. The CPU has time only for the spans that the tests look at."""
    key = (device.framework, device.kernels, layer)
    if key not in _prefills:
        _prefills[key] = Text(device, layer).attend([(0, LENGTH)] if device.is_gpu else SPANS)
    return _prefills[key]


def assert_agree(got, want, pieces):
    """Each is (positions, out, lse). Those of `want` rise, and include the others."""
    __tracebackhide__ = True
    positions, rows = got[0], np.searchsorted(want[0], got[0])
    assert (want[0][rows] == positions).all()
    report = []
    for name, ours, theirs in zip(("out", "lse"), got[1:], (x[rows] for x in want[1:]), strict=True):
        differs = bits(ours) != bits(theirs)
        if differs.any():
            at = np.nonzero(differs)
            largest = abs(ours[at].astype(FP32) - theirs[at].astype(FP32)).max()
            report.append(
                f"{name}: {differs.sum()} of {differs.size} elements differ, by up to {largest:.3g}, in "
                f"{len(np.unique(at[0]))} of {len(positions)} rows: heads {np.unique(at[1])}, "
                f"positions {np.unique(positions[at[0]])[:24]}"
            )
    assert not report, "\n".join([*report, f"in a step of {len(pieces)} pieces: {pieces[:16]}"])


def check_against_the_reference(device, layer):
    text = Text(device, layer)
    case, positions = text.case_of(SPANS)
    want = case.dense.expected(device, text.whole.dense.verify_write(device, text.tensors))
    known, out, lse = prefill(device, layer)
    rows = np.searchsorted(known, positions)
    assert_lse(lse[rows], want, case.step)
    assert_output(out[rows], want, case.step)


@every_layer
def test_the_prefill_is_right(device, layer):
    check_against_the_reference(device, layer)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@every_layer
def test_any_arrangement_agrees_with_the_prefill(device, layer, arrangement):
    text = Text(device, layer)
    for pieces in ARRANGEMENTS[arrangement]:
        text.assert_as_prefill(pieces)


@pytest.mark.parametrize("layer", CPU_LAYERS)
def test_further_layers_on_the_cpu(cpu, layer):
    check_against_the_reference(cpu, layer)
    text = Text(cpu, layer)
    for steps in ARRANGEMENTS.values():
        for pieces in steps:
            text.assert_as_prefill(pieces)


@every_layer
def test_order_padding_and_workers_change_nothing(device, monkeypatch, layer):
    text, [pieces] = Text(device, layer), ARRANGEMENTS["mixed"]
    for workers, padding in [(1, 0), (7, 1), (78, 300)]:
        monkeypatch.setenv("FDA_MAX_SMS", str(workers))
        monkeypatch.setenv("FDA_NUM_THREADS", str(min(workers, 16)))
        pieces = [pieces[i] for i in np.random.default_rng(workers).permutation(len(pieces))]
        text.assert_as_prefill(pieces, padding)


@pytest.mark.parametrize("page_size", [16, 1024])
@pytest.mark.parametrize("layer", ["window", "fp8_64", "int4_offsets"])
def test_the_page_size_changes_nothing(device, layer, page_size):
    Text(device, layer, page_size).assert_as_prefill(*ARRANGEMENTS["mixed"])


@every_layer
def test_long_decodes_in_a_batch_too_large_to_split(device, layer):
    count = 1200 if device.is_gpu else 12
    Text(device, layer).assert_as_prefill(decodes(*(LENGTH - 1 - i % 24 for i in range(count))))


@every_layer
def test_long_chunks_whether_split_or_not(gpu, layer):
    text = Text(gpu, layer)
    for pieces in ([(6000, 6128)], [(1000, 5000)], [(i, i + 300) for i in range(0, 5800, 100)]):
        text.assert_as_prefill(pieces)


@pytest.mark.parametrize("layer", ["plain", "fp8_by_token"])
def test_a_decode_does_not_depend_on_its_neighbours(device, layer):
    text = Text(device, layer)
    first = text.attend(decodes(119, 499, 899, 999))
    for positions in [(899, 999, 119, 499), (899, 40, 119, 499), (*range(1000, 1060), 499, 119, 999, 899)]:
        got = text.attend(decodes(*positions))
        assert_agree([x[np.isin(positions, first[0])] for x in got], first, decodes(*positions))


def test_a_non_causal_row_depends_only_on_its_sequences_length(device):
    text = Text(device, "non_causal")
    chunk = text.attend([(LENGTH - 40, LENGTH)])
    for pieces in (decodes(LENGTH - 1), [(LENGTH - new, LENGTH) for new in (3, 1, 17)]):
        assert_agree(text.attend(pieces), chunk, pieces)


@pytest.mark.parametrize("layer", ["plain", "adjusts", "fp8_by_token", "int8_256"])
@pytest.mark.parametrize("ends", [(64, 150), (37, 137, 140, 141, 142, 150)], ids=str)
def test_a_prompt_written_in_chunks_has_the_same_bits(device, layer, ends):
    """Here what follows each chunk in the cache is NaN, not the text's later tokens."""
    case = Case(Step([(0, 150)], 16), invariant=True, **{"heads": (4, 1)} | LAYERS[layer])
    whole, t, results = case.check(device), case.upload(device), []
    for begin, end in zip((0, *ends), ends, strict=False):
        t.q, t.k, t.v = (device.tensor(x[begin:end]) for x in (case.q, case.k, case.v))
        t.cu_seqlens_q, t.kv_lens = (device.tensor(np.array(x, np.int32)) for x in ([0, end - begin], [end]))
        results.append([device.numpy(x) for x in case.launch(t)])

    case.dense.verify_write(device, t)
    for name, parts in zip(("out", "lse"), zip(*results, strict=True), strict=True):
        assert_same_bits(np.concatenate(parts), getattr(whole, name), name)
