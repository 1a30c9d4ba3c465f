"""No call has a gradient: a forward works with autograd on, and a backward through it raises."""

import gc
import weakref
from types import SimpleNamespace

import deepseek
import numpy as np
import pytest
from devices import FP32
from latent_runner import DenseRunner
from masks import random_sinks
from runner import Runner, random_norm
from steps import Step

import fd_attention as fda
from fd_attention.layers.blocksparse import LocalStridedBlockSparseAttnImpl
from fd_attention.layers.deepseek import forms
from fd_attention.layers.paged import PagedAttentionImpl
from fd_attention.runtime import gradients


@pytest.fixture
def t(best_cpu):
    """Makes tensors, and a step of three tokens."""

    def random(*shape, grad=False):
        x = best_cpu.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))
        x.requires_grad = grad
        return x

    def integers(*values):
        return best_cpu.tensor(np.array(values, np.int32))

    def batch():
        return fda.Batch(integers(0, 3), integers(3), integers([1]))

    caches = random(2, 2, 16, 16), random(2, 2, 16, 16)
    return SimpleNamespace(random=random, integers=integers, batch=batch, caches=caches, f=best_cpu.framework)


def assert_refused(result):
    """Paddle reports any error of a backward as an OSError."""
    __tracebackhide__ = True
    assert result.requires_grad
    with pytest.raises((NotImplementedError, OSError), match="has no gradient: fd_attention is for"):
        result.sum().backward()


@pytest.mark.parametrize("name", ["q", "key_cache", "sinks", "alibi_slopes"])
def test_any_input_of_attention_makes_both_results_refuse(t, name):
    given = {"q": t.random(3, 2, 16), "key_cache": t.caches[0], "value_cache": t.caches[1]}
    given |= {"sinks": t.random(2), "alibi_slopes": t.random(2)}
    plain = fda.paged_attention(**given, batch=t.batch(), return_lse=True)
    given[name].requires_grad = True
    for got, want in zip(fda.paged_attention(**given, batch=t.batch(), return_lse=True), plain, strict=True):
        assert not want.requires_grad and (got == want).all()
        got += 1
        assert_refused(got)


def test_under_no_grad_a_result_is_a_constant(t):
    x, batch = t.random(3, 2, 16, grad=True), t.batch()
    with t.f.no_grad():
        fda.write_cache(x, x, *t.caches, batch)
        out = fda.paged_attention(x, *t.caches, batch)
    assert not fda.paged_attention(t.random(3, 2, 16), *t.caches, batch).requires_grad
    (out + x).sum().backward()
    assert (x.grad == 1).all()


@pytest.mark.parametrize("kind", ["leaf", "product", "slice", "split", "buffer", "buffer's slice", "unbound"])
def test_a_given_out_refuses(t, kind):
    x = t.random(3, 2, 16, grad=True)
    q = {
        "product": lambda: 2 * x,
        "slice": lambda: t.f.cat([x, x], 1)[:, 2:],
        "split": lambda: t.f.cat([x, x], 1).chunk(2, 1)[0],
    }.get(kind, lambda: x)()
    buffers = {"buffer": t.random(3, 2, 16), "buffer's slice": t.random(5, 2, 16)[:3]}
    out = (buffers | {"unbound": t.random(2, 3, 2, 16).unbind()[1]}).get(kind, q)
    want = fda.paged_attention(q.detach(), *t.caches, t.batch())
    assert fda.paged_attention(q, *t.caches, t.batch(), out=out) is out
    assert (out == want).all()
    assert_refused(out)


@pytest.mark.parametrize("through", ["q", "v"])
def test_a_gradient_asked_for_one_input_is_not_that_of_its_other_paths(t, through):
    x, other, batch = t.random(3, 2, 16, grad=True), t.random(3, 2, 16), t.batch()
    fda.write_cache(other, 2 * x if through == "v" else other, *t.caches, batch)
    out = fda.paged_attention(2 * x if through == "q" else other, *t.caches, batch)
    with pytest.raises((NotImplementedError, OSError), match="paged_attention has no gradient"):
        t.f.autograd.grad([(out + x).sum()], [x])


def test_what_was_written_refuses_in_later_steps_until_the_cache_is_gone(t):
    plain, both = t.random(3, 2, 16), t.random(2, 2, 2, 16, 16)
    caches, batch = (t.random(2, 2, 16, 16), t.random(2, 2, 16, 16)), t.batch()
    fda.write_cache(t.random(3, 2, 16, grad=True), plain, *caches, t.batch())
    fda.write_cache(plain, t.random(3, 2, 16, grad=True), both[0], both[1], batch)
    assert_refused(fda.paged_attention(plain, *caches, t.batch()))
    assert_refused(fda.paged_attention(plain, both[0], both[1], batch))
    assert not fda.paged_attention(plain, *t.caches, batch).requires_grad
    assert not caches[0].requires_grad
    addresses = {caches[0].data_ptr(), both.data_ptr()}
    del caches, both, batch
    gc.collect()
    assert not addresses & set(gradients._stored)


@pytest.mark.parametrize("kind", ["fresh", "buffer", "slice", "q"])
def test_a_serving_loop_with_autograd_on_keeps_one_step_s_graph(t, kind):
    contexts = []

    class Witness(t.f.autograd.PyLayer if t.f.__name__ == "paddle" else t.f.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.token = token = set()
            contexts.append(weakref.ref(token))
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient

    weight, sinks, buffer = t.random(3, 2, 16, grad=True), t.random(2, grad=True), t.random(3, 2, 16)
    for _ in range(20):
        x, batch = Witness.apply(weight), t.batch()
        fda.write_cache(x, x, *t.caches, batch)
        out = {"fresh": None, "slice": buffer[:3]}.get(kind, buffer)
        out = fda.paged_attention(buffer if kind == "q" else x, *t.caches, batch, sinks=sinks, out=out)
    gc.collect()
    assert 1 <= sum(context() is not None for context in contexts) <= 2
    assert_refused(out)


@pytest.mark.parametrize("name", ["q", "latent", "k_rope", "norm"])
def test_mla_refuses_but_the_indexer_s_choice_is_a_constant(t, name):
    shapes = {"q": (3, 2, 576), "latent": (3, 512), "k_rope": (3, 64), "norm": (512,)}
    given = {key: t.random(*shape, grad=key == name) for key, shape in shapes.items()}
    q, cache, batch = given.pop("q"), t.random(2, 16, 576), t.batch()
    index_cache, index = t.f.zeros([2, 16, 132], dtype=t.f.uint8), t.random(3, 2, 128, grad=True)
    fda.write_mla_cache(
        **given, latent_cache=cache, batch=batch, index_k=index[:, 0], index_cache=index_cache
    )
    chosen = fda.select_top_k(index, t.random(3, 2), index_cache, batch, top_k=2)
    assert not chosen.requires_grad
    assert_refused(fda.mla_attention(q, cache, batch, scale=0.1, indices=chosen))


def test_the_calls_on_contiguous_keys_refuse(t):
    x, v, starts = t.random(3, 2, 16), t.random(3, 2, 16, grad=True), t.integers(0, 3)
    for result in fda.flash_attn_func(x, x, v, starts, starts):
        assert_refused(result)
    assert_refused(LocalStridedBlockSparseAttnImpl(2, 64, 1, 2, 16).forward(x, x, v, starts))


def test_the_merge_refuses(t):
    lengths = [t.integers(0), t.integers(5), t.integers(1), t.integers(0, 1)]
    prefilled, decoded = 2 * t.random(1, 32), t.random(1, 32, grad=True)
    fda.ops.merge_prefill_decode_output(prefilled, decoded, *lengths, 2, 16, 1)
    assert (prefilled == decoded).all()
    assert_refused(prefilled)


@pytest.mark.parametrize("name", ["qkv", "k_norm_weight"])
@pytest.mark.parametrize("kind", ["fused", "staged", "full heads"])
def test_the_backend_and_its_ops_refuse(best_cpu, kind, name):
    model = {"window_size": 9, "head_wise_swa_ratio": 0.5} if kind == "full heads" else None
    route = "staged" if kind == "staged" else None
    runner = Runner(
        best_cpu, [(0, 20), (40, 1)], [random_norm(32)], (4, 2), 32, FP32, route=route, model=model
    )
    if model:
        runner.windows, runner.full_heads = {0: 9}, 2
    tensor = runner.tensors["qkv0"] if name == "qkv" else getattr(runner.layers[0], name)
    tensor.requires_grad = True
    (out,) = runner.run()
    tensor.requires_grad = False
    runner.verify([out.detach()])
    assert_refused(out)


def test_each_layer_of_a_step_refuses_for_its_own_inputs(cpu_or_gpu):
    """On a GPU the later layers take a shorter path."""
    runner = Runner(cpu_or_gpu, [(0, 20), (40, 1)], [{"sinks": random_sinks(8)}] * 3)
    runner.layers[1].sinks.requires_grad = True
    outs = runner.run()
    assert [out.requires_grad for out in outs] == [False, True, False]
    assert_refused(outs[1])


def test_the_mla_backend_refuses_for_prompts_and_decodes(best_cpu):
    runner = DenseRunner(best_cpu, [(0, 9), (20, 1)], 2, FP32)
    forward, calls = runner.backend.forward, []

    def refusing(q, *others):
        q.requires_grad = True
        calls.append(forward(q, *others))
        assert_refused(calls[-1])
        return calls[-1].detach()

    runner.backend.forward = refusing
    runner.check()
    assert {out.ndim for out in calls} == {2, 3}


def test_the_paged_layer_refuses_for_its_norm(t):
    x, norm = t.random(3, 2, 16), SimpleNamespace(weight=t.random(16, grad=True), eps=1e-6)
    metadata = SimpleNamespace(
        cu_seqlens_q=t.integers(0, 3), context_lens=t.integers(3), block_tables=t.integers([1])
    )
    layer, output = PagedAttentionImpl(2, 16, 0.25, 2, q_norm=norm, k_norm=norm), t.random(3, 32)
    layer.forward(None, x, x, x, t.caches, metadata, output=output)
    assert_refused(output)


@pytest.mark.parametrize("least", [171, 3], ids=["absorbed", "expanded"])
def test_the_deepseek_layer_refuses(best_cpu, monkeypatch, least):
    monkeypatch.setattr(forms, "least_expanded_rows", lambda _: least)
    layer = deepseek.make_layer(best_cpu, deepseek.DENSE, deepseek.random_weights(deepseek.DENSE))
    step, hidden = Step([(0, 5)], deepseek.PAGE), best_cpu.tensor(deepseek.random_inputs(5)[0])
    metadata, positions = deepseek.metadata_for(best_cpu, step)
    with fda.forward_context(metadata, {"layer_0": layer.create_kv_cache(step.num_pages, deepseek.PAGE)}):
        want = layer.forward(positions, hidden)
        hidden.requires_grad = True
        got = layer.forward(positions, hidden)
    assert (got == want).all()
    assert_refused(got)
