"""The choice of flash_attn_func's version, and the call of version 4, with stand-ins for GPU and package."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from assertions import assert_same_bits
from devices import BF16
from packed import Packed
from runner import Runner
from steps import MIXED

import fd_attention as fda
from fd_attention.commands import trials
from fd_attention.commands.target import Target
from fd_attention.integrations.fastdeploy import flash, flash_mask, staged
from fd_attention.integrations.fastdeploy.flash import flash_attn_func, init_flash_attn_version
from fd_attention.runtime import frameworks

FLAG = "FLAGS_flash_attn_version"
_MODULES = ("flash_mask", "flash_mask.cute", "flash_mask.cute.interface")


@pytest.fixture
def pretend(monkeypatch):
    """pretend(arch) makes every tensor seem to be on such a GPU, as far as the choice of version goes."""

    def on(arch):
        monkeypatch.setattr(flash, "_arch", lambda like: arch)
        monkeypatch.setattr(staged, "default_version", lambda _, *rest: flash.default_version(arch, *rest))
        monkeypatch.setattr(frameworks, "current_gpu_arch", lambda: arch)

    monkeypatch.setattr(flash, "_forced", None)
    monkeypatch.delenv("FDA_KERNELS", raising=False)
    flash_mask._load.cache_clear()
    yield on
    flash_mask._load.cache_clear()


@pytest.fixture
def package(cpu, pretend, monkeypatch, tmp_path):
    """A flash_mask on a pretended Blackwell. It records its calls, and computes with the CPU kernel."""
    if cpu.framework.__name__ != "paddle":
        pytest.skip("flash-mask is for Paddle")
    state = SimpleNamespace(flags={FLAG: 2}, calls=[], scopes=[], error=None)
    paddle = cpu.framework

    def flashmask_attention(q, k, v, **keywords):
        state.calls.append((q, k, v, keywords, dict(state.flags), paddle.is_grad_enabled()))
        # The package asserts the first, and turns to Paddle's own kernels without the others.
        assert flash._arch(q) // 10 == 10 and max(q.shape[-1], v.shape[-1]) <= 128
        assert keywords["startend_row_indices"].shape[-1] == 2
        if state.error:
            raise state.error
        with monkeypatch.context() as really:
            really.setattr(flash, "_arch", lambda like: 0)
            out, lse = flash_attn_func(q[0], k[0], v[0], attn_mask_q=keywords["startend_row_indices"])
        return out[None], lse[None]

    folder = tmp_path / "flash_mask" / "cute"
    folder.mkdir(parents=True)
    (folder / "interface.py").write_text("from flash_mask_stand_in import flashmask_attention")
    monkeypatch.setitem(
        sys.modules, "flash_mask_stand_in", SimpleNamespace(flashmask_attention=flashmask_attention)
    )
    monkeypatch.syspath_prepend(tmp_path)
    # A CPU build of Paddle has no such flag, and its torch proxy would outlast the test.
    monkeypatch.setattr(paddle, "get_flags", lambda names: {name: state.flags[name] for name in names})
    monkeypatch.setattr(paddle, "set_flags", state.flags.update)
    monkeypatch.setattr(paddle, "enable_compat", lambda *, scope: state.scopes.append(scope))
    monkeypatch.setenv("FDA_KERNELS", cpu.kernels)
    pretend(100)
    yield state
    for name in _MODULES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("arch", "version"), [(0, None), (80, 2), (89, 2), (90, 3), (100, 2), (120, 2)])
def test_the_default_without_the_package(pretend, monkeypatch, arch, version):
    monkeypatch.setitem(sys.modules, "flash_mask", None)
    pretend(arch)
    assert init_flash_attn_version() == version


@pytest.mark.parametrize(
    ("arch", "version"), [(0, None), (80, 2), (90, 3), (100, 4), (103, 4), (110, 2), (120, 2)]
)
def test_the_default_with_the_package_which_only_10_x_imports(cpu, package, pretend, arch, version):
    pretend(arch)
    assert init_flash_attn_version() == version
    batch = fda.Batch(*(cpu.tensor(np.int32(x)) for x in ([0, 1], [1], [[0]])))
    assert staged.prefers_staged(batch, 128) == (version == 4)
    assert ("flash_mask" in sys.modules) == (version == 4)
    assert package.scopes == [{"flash_mask", "cutlass"}] * (version == 4)


def test_a_forced_version_holds_until_the_next_choice_and_fda_kernels_sets_the_default(pretend, monkeypatch):
    pretend(90)
    assert init_flash_attn_version(2) == 2
    with pytest.raises(ValueError, match="version 4 is not available"):
        init_flash_attn_version(4)
    assert flash.default_version(90, paddle=True) == 2
    assert init_flash_attn_version() == 3
    monkeypatch.setenv("FDA_KERNELS", "sm80,avx2")
    assert init_flash_attn_version() == 2


def families_asked(monkeypatch):
    asked, make = [], flash.Batch.of
    monkeypatch.setattr(flash.Batch, "of", lambda *given, family: asked.append(family) or make(*given))
    return asked


@pytest.mark.parametrize(("version", "family"), [(None, "sm90"), (2, "sm80"), (3, "sm90")])
def test_versions_name_their_kernel_families(cpu, pretend, monkeypatch, version, family):
    asked = families_asked(monkeypatch)
    monkeypatch.setenv("FDA_KERNELS", cpu.kernels)
    pretend(90)
    Packed([(3, 9)]).check(cpu, version=version)
    assert asked == [family]


@pytest.mark.parametrize(
    ("arch", "version", "reason"),
    [
        (75, 2, "it needs a GPU of compute capability 8.0 or later, and this one has 7.5"),
        (89, 3, "it needs a GPU of compute capability 9.0, and this one has 8.9"),
        (100, 3, "it needs a GPU of compute capability 9.0, and this one has 10.0"),
        (90, 4, "the flash-mask package needs a GPU of compute capability 10.x, and this one has 9.0"),
        (0, 4, "the flash-mask package needs a GPU .* and there is none"),
        (100, 4, "the flash-mask package (does not import: .*flash_mask|takes Paddle tensors only)"),
    ],
)
def test_an_unavailable_version_says_why(cpu, pretend, monkeypatch, arch, version, reason):
    monkeypatch.setitem(sys.modules, "flash_mask", None)
    pretend(arch)
    with pytest.raises(ValueError, match=f"flash_attn_func: version {version} is not available: {reason}"):
        Packed([(3, 9)]).check(cpu, version=version)
    with pytest.raises(
        ValueError, match=f"init_flash_attn_version: version {version} is not available: {reason}"
    ):
        init_flash_attn_version(version)


def test_version_4_gets_fastdeploys_arguments_with_the_flag_set_and_then_restored(cpu, package):
    q, k, v, *_ = Packed([(5, 7)]).tensors(cpu)
    mask = cpu.tensor(np.tile(np.array([5, 0], np.int32), (1, 1, 7, 1)))
    out, _ = flash_attn_func(q, k, v, attn_mask_q=mask, num_heads=8, kv_num_heads=2)
    ((*tensors, keywords, flags, has_grad),) = package.calls
    for got, given in zip(tensors, (q, k, v), strict=True):
        assert_same_bits(cpu.numpy(got), cpu.numpy(given)[None])
    assert keywords.pop("startend_row_indices") is mask
    assert keywords == {"causal": False, "return_softmax_lse": True, "training": True}
    assert (flags, has_grad, package.flags) == ({FLAG: 4}, False, {FLAG: 2})
    assert list(out.shape) == [5, 8, 128]


def test_the_flag_is_restored_when_the_package_raises(cpu, package):
    package.flags[FLAG], package.error = 3, RuntimeError("launch failed")
    with pytest.raises(RuntimeError, match="launch failed"):
        Packed([(5, 7)]).check(cpu, version=4)
    assert (package.calls[0][4], package.flags) == ({FLAG: 4}, {FLAG: 3})


@pytest.mark.parametrize("causal", [True, False])
def test_version_4_is_given_bounds_in_place_of_running_sums(cpu, package, causal):
    case = Packed([(70, 130), (0, 0), (9, 4), (2, 0), (1, 65)])
    out, lse = flash_attn_func(*case.tensors(cpu), causal=causal)
    case.verify(cpu, (out, lse[0]), case.want(causal))
    assert len(package.calls) == 1


@pytest.mark.parametrize(("dim", "bounds", "reason"), [(192, 2, "heads of up to 128"), (128, 4, "2 bounds")])
def test_what_the_package_does_not_take_goes_to_version_2(cpu, package, monkeypatch, dim, bounds, reason):
    asked = families_asked(monkeypatch)
    x = cpu.tensor(np.ones((3, 2, dim), BF16))
    mask = cpu.tensor(np.tile(np.int32([3, 0] if bounds == 2 else [3, 3, 0, 0]), (1, 1, 3, 1)))
    assert (cpu.numpy(flash_attn_func(x, x, x, attn_mask_q=mask)[0]) == 1).all()
    assert (asked, package.calls) == (["sm80"], [])
    with pytest.raises(
        ValueError, match=f"version 4 is not available: the flash-mask package takes {reason}"
    ):
        flash_attn_func(x, x, x, attn_mask_q=mask, version=4)


def test_a_backend_with_larger_heads_stays_fused(cpu, package):
    Runner(cpu, [(0, 9), (20, 1)], dim=256).check()
    assert not package.calls


def test_check_tries_the_route_of_a_plain_layer(cpu, package):
    assert trials.trials_for(Target(cpu.framework, False), True)["backend"]() <= trials.TOLERANCE
    assert len(package.calls) == 1


def test_version_4_refuses_deterministic_mode(cpu, package, monkeypatch):
    monkeypatch.setenv("FD_DETERMINISTIC_MODE", "1")
    with pytest.raises(ValueError, match="FD_DETERMINISTIC_MODE is not supported with version 4"):
        Packed([(5, 7)]).check(cpu)
    assert not package.calls


@pytest.mark.parametrize("causal", [True, False])
def test_the_backend_takes_the_staged_route_to_version_4_where_a_layer_allows(cpu, package, causal):
    layers = [{}, {"sinks": np.ones(8, BF16)}, {}]
    Runner(cpu, MIXED, layers, causal=causal).check()
    assert len(package.calls) == 2
    Runner(cpu, MIXED, layers, causal=causal, route="fused").check()
    assert len(package.calls) == 2
