"""select_top_k(): the scores, the exact choice and its ties."""

import numpy as np
import pytest
from cases import MIXED, Step
from devices import BF16, FP16, FP32
from latents import IndexCase, batch_for, cos_sin_table, turned

import fd_attention as fda


@pytest.mark.parametrize(("heads", "dtype"), [(1, FP32), (20, FP16), (32, BF16), (64, BF16), (128, BF16)])
@pytest.mark.parametrize("top_k", [1, 32])
def test_each_token_gets_its_best_keys(cpu, heads, dtype, top_k):
    case = IndexCase(Step(MIXED, 16, tokens=125), heads, dtype)
    case.assert_best(case.run(cpu, top_k))


def test_a_long_row_gets_the_same_keys_from_any_number_of_threads(cpu, monkeypatch):
    case = IndexCase([(9000, 1), (2047, 2)], 32)
    want = case.run(cpu, 2048)
    case.assert_best(want)
    for threads in ("1", "7"):
        monkeypatch.setenv("FDA_NUM_THREADS", threads)
        assert np.array_equal(case.run(cpu, 2048), want)


@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_turn_at_their_positions(cpu, interleaved):
    case, table = IndexCase([(150, 4), (0, 40)], 4, FP32), cos_sin_table(154)
    chosen = case.run(cpu, 16, cos_sin=cpu.tensor(table), interleaved=interleaved)
    case.assert_best(chosen, turned(case.q, case.step.new_tokens()[1], table, neox=not interleaved))


@pytest.mark.parametrize("weight", [1, -1])
def test_the_lower_position_wins_a_tie(cpu, weight):
    """Keys that the ReLU drops score 0 or -0, and the others all score the same."""
    case = IndexCase([(499, 1)], 1)
    case.q[:], case.weights[:] = 1, weight
    best = np.arange(500) % 50 == 7
    case.store(0, np.where(best, weight, -weight)[:, None] * np.ones(128))
    assert case.run(cpu, 4)[0].tolist() == [7, 57, 107, 157]
    assert case.run(cpu, 13)[0].tolist() == [0, 1, 2, *np.flatnonzero(best)]


def test_a_short_row_takes_every_key_without_scoring_any(cpu):
    case = IndexCase([(6, 2)])
    case.cache[:], case.q[:] = 0xFF, np.nan
    assert case.run(cpu, 8).tolist() == [[*range(7), -1], [*range(8)]]


def test_the_result_goes_into_out(cpu):
    case, out = IndexCase([(30, 2)]), cpu.tensor(np.zeros((4, 8), np.int32))
    want = case.run(cpu, 8)
    case.run(cpu, 8, out=out[:2])
    assert np.array_equal(cpu.numpy(out), np.concatenate([want, 0 * want]))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {"top_k": 0}, "top_k is 0"),
        (lambda t: {"weights": t["weights"][:, :8]}, "weights has shape"),
        (lambda t: {"q": t["q"][:, :, :64]}, "q has shape"),
        (lambda t: {"index_cache": t["index_cache"][:, ::2]}, "each page must be dense"),
    ],
)
def test_bad_input_is_refused_by_name(cpu, change, words):
    case = IndexCase([(5, 3)])
    given = {
        "q": cpu.tensor(case.q),
        "weights": cpu.tensor(case.weights),
        "index_cache": cpu.tensor(case.cache),
    }
    with pytest.raises(ValueError, match=words):
        fda.select_top_k(**given | {"top_k": 4} | change(given), batch=batch_for(cpu, case.step))
