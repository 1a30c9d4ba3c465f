"""Where the kernels read and write: stale contents, views, given outputs and large pools."""

import numpy as np
import pytest
from assertions import assert_same_bits, bits
from cases import Case
from devices import BF16, FP16
from harness import batch_of
from steps import MIXED, Step

import fd_attention as fda


@pytest.mark.parametrize("new", [1, 3, 32])
@pytest.mark.parametrize(("value", "byte"), [(np.nan, 0xFF), (np.inf, 0x7F)], ids=["nan", "inf"])
def test_stale_memory_never_reaches_the_result(device, new, value, byte):
    step = Step([(end - new, new) for end in (32, 48, 64, 96, 3001)], tokens=5 * new + 3)
    device.poison = (0.0, 0)
    clean = Case(step, unused=0).check(device)
    device.poison = (value, byte)
    dirty = Case(step, unused=value).check(device)

    assert_same_bits(dirty.out, clean.out, "out")
    assert_same_bits(dirty.lse, clean.lse, "lse")


def test_nan_in_one_sequence_stays_there(device):
    case = Case([(70, 1), (10, 30), (70, 1), (0, 20), (5, 2)])
    clean = case.check(device).out
    spoilt = np.zeros(len(clean), bool)
    for seq in (1, 2):
        spoilt[case.step.rows(seq)] = True
    case.q[spoilt] = case.k[spoilt] = case.v[spoilt] = np.nan
    out, _ = case.launch(case.upload(device))

    assert_same_bits(device.numpy(out)[~spoilt], clean[~spoilt])


def test_table_entries_past_a_length_are_ignored(device):
    step = Step(MIXED)
    step.block_tables[step.pages < 0] = 2**31 - 1
    Case(step).check(device)


def test_a_table_with_no_spare_entry(device):
    Case(Step([(127, 1), (0, 128), (100, 28)], width=2, num_pages=6)).check(device)


def embed(device, array, base_shape, view):
    """Returns the array as a view of a larger tensor of NaN, and a check that the rest is still NaN."""
    base = np.full(base_shape, np.nan, array.dtype)
    view(base)[...] = array
    tensor = device.tensor(base)

    def assert_margins_untouched():
        after = device.numpy(tensor)
        view(after)[...] = array
        assert_same_bits(after, base, "around the view")

    return view(tensor), assert_margins_untouched


CACHE_VIEWS = {
    "tokens_before_heads": (lambda p, h, t, d: (p, t, h, d), lambda x: x.swapaxes(1, 2)),
    "heads_before_pages": (lambda p, h, t, d: (h, p, t, d), lambda x: x.swapaxes(0, 1)),
    "interleaved_pages": (lambda p, h, t, d: (p, 2, h, t, d), lambda x: x[:, 1]),
    "some_heads": (lambda p, h, t, d: (p, h + 2, t, d), lambda x: x[:, 1:-1]),
    "some_channels": (lambda p, h, t, d: (p, h, t, d + 24), lambda x: x[:, :, :, 8:-16]),
}


@pytest.mark.parametrize("name", CACHE_VIEWS)
@pytest.mark.parametrize(("heads", "dim", "page_size"), [((8, 2), 128, 64), ((3, 1), 40, 16)], ids=str)
def test_strided_caches(device, name, heads, dim, page_size):
    base_shape, view = CACHE_VIEWS[name]
    case = Case(Step(MIXED, page_size), heads, dim)
    t, shape = case.upload(device), base_shape(*case.key_cache.shape)
    t.key_cache, check_key_margins = embed(device, case.key_cache, shape, view)
    t.value_cache, check_value_margins = embed(device, case.value_cache, shape, view)

    case.verify(device, t, case.launch(t))
    check_key_margins()
    check_value_margins()


def test_key_and_value_caches_of_unlike_strides(device):
    case = Case(MIXED)
    t = case.upload(device)
    t.value_cache = device.tensor(case.value_cache.swapaxes(1, 2)).swapaxes(1, 2)
    case.verify(device, t, case.launch(t))


@pytest.mark.parametrize("lengths", [[(70, 1)], MIXED], ids=["one_token", "mixed"])
def test_q_k_and_v_sliced_from_one_tensor(device, lengths):
    case = Case(lengths)
    t, fused = case.upload(device), device.tensor(np.concatenate([case.q, case.k, case.v], axis=1))
    t.q, t.k, t.v = fused[:, :8], fused[:, 8:10], fused[:, 10:]
    case.verify(device, t, case.launch(t))


def test_q_k_and_v_with_heads_before_tokens(device):
    case = Case(MIXED)
    t = case.upload(device)
    t.q, t.k, t.v = (device.tensor(x.swapaxes(0, 1)).swapaxes(0, 1) for x in (case.q, case.k, case.v))
    case.verify(device, t, case.launch(t))


def test_metadata_sliced_from_larger_buffers(device):
    case = Case(MIXED)
    t, step = case.upload(device), case.step
    t.cu_seqlens_q, t.kv_lens = (
        device.tensor(np.pad(x, 1, constant_values=-7))[1:-1] for x in (step.cu_seqlens_q, step.kv_lens)
    )
    t.block_tables = device.tensor(np.pad(step.block_tables, 1, constant_values=10**6))[1:-1, 1:-1]
    case.verify(device, t, case.launch(t))


@pytest.mark.parametrize("dim", [72, 128])
def test_out_may_be_a_view(device, dim):
    case = Case(Step([*MIXED, (3000, 1), (2000, 9)], tokens=140), dim=dim)
    t = case.upload(device)
    out, check_margins = embed(
        device, np.full(case.q.shape, np.nan, BF16), (142, 10, dim + 16), lambda x: x[1:-1, 1:-1, 8:-8]
    )
    results = case.launch(t, out=out)

    assert results[0] is out
    case.verify(device, t, results)
    check_margins()


@pytest.mark.parametrize(
    "lengths", [MIXED, [(9000, 1)], [(6000, 70), (3000, 2)]], ids=["mixed", "split_decode", "split_chunk"]
)
def test_out_may_be_q(device, lengths):
    case = Case(Step(lengths, tokens=125), heads=(4, 1))
    t = case.upload(device)
    _, lse = case.launch(t, out=t.q)
    case.verify(device, t, (t.q, lse))


def test_write_cache_copies_every_bit_pattern(device):
    case = Case([(3, 256)], heads=(2, 2))
    bits(case.k)[...] = np.arange(2**16).reshape(case.k.shape)
    case.v = case.k[::-1]
    t = case.upload(device)
    fda.write_cache(t.k, t.v, t.key_cache, t.value_cache, batch_of(t))

    for got, want in zip((t.key_cache, t.value_cache), case.caches_after(), strict=True):
        assert_same_bits(device.numpy(got), want)


def test_pages_beyond_32_bit_offsets(device, tmp_path):
    page_shape = (2, 64, 128)  # 2**14 elements
    pages = np.array([[2**16, 2**17, 2**18], [2**18 + 2, 2**17 + 2, 2**16 + 2]], np.int32)
    shape = (2**18 + 4, *page_shape)
    if device.is_gpu:
        pool = device.uninitialised(shape)
    else:  # a sparse file: only the pages that are touched take memory
        pool = device.framework.from_dlpack(np.memmap(tmp_path / "pool", FP16, "w+", shape=shape))
        (tmp_path / "pool").unlink()
    case = Case(Step([(0, 150), (0, 192)], width=3), dtype=FP16)
    low, high = case.upload(device), case.upload(device)
    high.key_cache, high.value_cache, high.block_tables = pool[:-1], pool[1:], device.tensor(pages)

    def prompts_then_decodes(t):
        prompts, _ = case.launch(t)
        batch = fda.Batch(device.tensor(np.arange(3, dtype=np.int32)), t.kv_lens, t.block_tables)
        return prompts, fda.paged_attention(t.q[:2], t.key_cache, t.value_cache, batch)

    for got, want in zip(prompts_then_decodes(high), prompts_then_decodes(low), strict=True):
        assert_same_bits(device.numpy(got), device.numpy(want))
    for page, low_page in zip(pages[1].tolist(), case.step.pages[1], strict=True):
        for role, cache in enumerate(case.caches_after()):
            assert_same_bits(device.numpy(pool[page + role]), cache[low_page], f"page {page + role}")
    del pool, high
    if device.is_gpu:
        device.release_memory()
