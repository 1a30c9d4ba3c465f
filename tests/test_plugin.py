"""The plugin, against a stand-in for the few parts of FastDeploy that choose a backend."""

import importlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cases import MIXED
from latent_runner import DenseRunner, SparseRunner
from runner import Runner, make_config

import fd_attention as fda
from fd_attention.fastdeploy.plugin import register

ROOT = Path(__file__).parents[1]
ATTENTION = "fastdeploy.model_executor.layers.attention"
CHOICES = {
    "FLASH_ATTN": ("FlashAttentionBackend", "flash_attn_backend"),
    "MLA_ATTN": ("MLAAttentionBackend", "mla_attention_backend"),
    "DSA_ATTN": ("DSAAttentionBackend", "dsa_attention_backend"),
}
STAND_IN = {
    "__init__": """
from .base_attention_backend import AttentionBackend
from .dsa_attention_backend import DSAAttentionBackend
from .flash_attn_backend import FlashAttentionBackend
from .mla_attention_backend import MLAAttentionBackend

class AppendAttentionBackend(AttentionBackend): ...
""",
    "base_attention_backend": """
import abc

class AttentionBackend(abc.ABC):
    @abc.abstractmethod
    def init_attention_metadata(self, forward_meta): ...

    def forward_mixed(self, *arguments):
        raise NotImplementedError

    def create_host_kv_cache(self, num_layers, num_blocks, item_bytes, quant_type=None, layer_offset=0):
        return {("key", layer_offset): ("pinned", self.get_kv_cache_shape(num_blocks, quant_type)[0])}

    def free_host_kv_cache(self, host_caches):
        self.freed = host_caches.popitem()
""",
    **{
        module: f"from .base_attention_backend import AttentionBackend\nclass {name}(AttentionBackend): ..."
        for name, module in CHOICES.values()
    },
    "attention_selecter": f"""
import functools, importlib, os

@functools.cache
def _get_attn_backend(name):
    classes = dict({CHOICES}, APPEND_ATTN=["AppendAttentionBackend"])
    return getattr(importlib.import_module("{ATTENTION}"), classes[name][0])

def get_attention_backend():
    return _get_attn_backend(os.environ.get("FD_ATTENTION_BACKEND", "APPEND_ATTN"))
""",
}


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("FDA_ENABLE", "1")
    monkeypatch.setenv("FD_ATTENTION_BACKEND", "")  # so that what the plugin sets is undone
    monkeypatch.delenv("FD_ATTENTION_BACKEND")
    log = logging.getLogger("fd_attention")
    level = log.level
    yield
    log.setLevel(level)


@pytest.fixture
def select(tmp_path, monkeypatch):
    """Installs the stand-in, and gives its get_attention_backend()."""
    folder = tmp_path
    for part in ATTENTION.split("."):
        folder /= part
        folder.mkdir()
        (folder / "__init__.py").touch()
    for name, source in STAND_IN.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(f"{ATTENTION}.attention_selecter").get_attention_backend
    for name in [name for name in sys.modules if name.split(".")[0] == "fastdeploy"]:
        del sys.modules[name]


def run_python(program, *paths):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *paths]))}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_the_entry_point_names_register():
    group = r'\[project.entry-points."fastdeploy.model_register_plugins"\]\nfd_attention = "(.*):(.*)"'
    module, name = re.search(group, (ROOT / "pyproject.toml").read_text()).groups()
    assert getattr(importlib.import_module(module), name) is register


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_changes_without_the_opt_in(select, monkeypatch, value):
    monkeypatch.setenv("FDA_ENABLE", value)
    register()
    assert select().__name__ == "AppendAttentionBackend"
    monkeypatch.setenv("FD_ATTENTION_BACKEND", "FLASH_ATTN")
    assert not issubclass(select(), fda.FlashAttentionBackend)


def test_nothing_changes_without_fastdeploy(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastdeploy", None)
    register()
    assert "FD_ATTENTION_BACKEND" not in os.environ


def test_an_unset_choice_becomes_this_backend(select):
    register()
    assert issubclass(select(), fda.FlashAttentionBackend)
    assert os.environ["FD_ATTENTION_BACKEND"] == "FLASH_ATTN"


@pytest.mark.parametrize("choice", CHOICES)
def test_a_memoised_choice_is_replaced_and_loading_twice_is_safe(select, monkeypatch, choice):
    monkeypatch.setenv("FD_ATTENTION_BACKEND", choice)
    (name, module), stock = CHOICES[choice], select()
    register()
    ours = select()
    register()

    assert select() is ours is not stock
    assert issubclass(ours, getattr(fda, name))
    assert issubclass(ours, sys.modules[ATTENTION].AttentionBackend)
    assert getattr(sys.modules[f"{ATTENTION}.{module}"], name) is ours
    assert os.environ["FD_ATTENTION_BACKEND"] == choice  # by which the runner lays out its caches


def test_a_conflict_is_an_error_even_if_the_loader_swallows_it(select, monkeypatch):
    monkeypatch.setenv("FD_ATTENTION_BACKEND", "APPEND_ATTN")
    for call in (register, select):
        with pytest.raises(ValueError, match="FDA_ENABLE=1 conflicts with FD_ATTENTION_BACKEND=APPEND_ATTN"):
            call()


def test_another_plugin_s_class_is_an_error(select):
    register()
    sys.modules[ATTENTION].FlashAttentionBackend = sys.modules[ATTENTION].AppendAttentionBackend
    with pytest.raises(RuntimeError, match=r"FastDeploy selected .*AppendAttentionBackend"):
        select()


def test_the_selected_class_runs_and_names_its_kernels_once(device, select, caplog):
    register()
    runner = Runner(device, MIXED, [{}, {}])
    runner.backend = select()(runner.config, kv_num_heads=2, num_heads=8, head_dim=128)
    with caplog.at_level(logging.INFO, "fd_attention"):
        runner.check()
        runner.check()
    assert caplog.text.count(f"FlashAttentionBackend runs the {device.kernels} kernels") == 1


@pytest.mark.parametrize(("choice", "kind"), [("MLA_ATTN", DenseRunner), ("DSA_ATTN", SparseRunner)])
def test_the_selected_classes_for_mla_run(best_cpu, select, monkeypatch, caplog, choice, kind):
    monkeypatch.setenv("FD_ATTENTION_BACKEND", choice)
    register()
    runner = kind(best_cpu, [(0, 9), (20, 1)])
    runner.backend = select()(runner.config, kv_num_heads=1, num_heads=runner.heads, head_dim=56)
    with caplog.at_level(logging.INFO, "fd_attention"):
        runner.check()
        runner.check()
    assert caplog.text.count(f"{CHOICES[choice][0]} runs the {best_cpu.kernels} kernels") == 1


@pytest.mark.usefixtures("select")
def test_the_log_reaches_a_process_that_has_set_none_up(tmp_path):
    result = run_python(
        "from fd_attention.fastdeploy.plugin import register; register(); register()", tmp_path
    )
    assert result.stderr.count("FLASH_ATTN now selects fd_attention.FlashAttentionBackend") == 1


@pytest.mark.usefixtures("select")
def test_importing_the_package_does_not_import_fastdeploy(tmp_path):
    program = "import sys, fd_attention.fastdeploy.plugin; print('fastdeploy' in sys.modules)"
    assert run_python(program, tmp_path).stdout.strip() == "False"


@pytest.mark.usefixtures("select")
def test_a_backend_built_by_hand_inherits_and_uses_the_host_s_pinned_memory():
    backend = fda.FlashAttentionBackend(make_config(), 2, 8, 128)
    assert isinstance(backend, sys.modules[ATTENTION].AttentionBackend)
    backend.free_host_kv_cache(backend.create_host_kv_cache(1, 5, 1, "int4_zp", layer_offset=3))
    assert backend.freed == (("key", 3), ("pinned", [5, 2, 64, 64]))
