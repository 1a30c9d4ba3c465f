"""The disaggregated example against the single-process one: its engines on a tiny model, then the command."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fd_attention as fda

for module in ("nixl", "paddle", "huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module)

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))

from disaggregated_engines import DecodeEngine, PrefillEngine  # noqa: E402
from engine import Engine, Request  # noqa: E402
from formats import FORMATS, calibrate, use_format  # noqa: E402
from llama import Llama  # noqa: E402
from safetensors.numpy import save_file  # noqa: E402

PAGE, CHUNK, NEW_TOKENS, VOCABULARY = 16, 13, 10, 200
_tokens = np.random.default_rng(0).integers(VOCABULARY, size=(6, 70)).tolist()
PROMPTS = [_tokens[0][:1], _tokens[1][:32], _tokens[2], _tokens[3][:17], _tokens[2][:40] + _tokens[4][:9]]


@pytest.fixture(autouse=True)
def _default_network(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)


@pytest.fixture
def model(tmp_path):
    """Random weights, with SmolLM2's head size so that no other kernel need be compiled."""
    hidden, random = 256, np.random.default_rng(0)
    shapes = {"model.embed_tokens": (VOCABULARY, hidden), "lm_head": (VOCABULARY, hidden), "model.norm": None}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.self_attn.{x}_proj": (128 if x in "kv" else hidden, hidden) for x in "qkvo"}
        shapes |= {f"{layer}.mlp.{x}_proj": (hidden, hidden) for x in ("gate", "up", "down")}
        shapes |= {f"{layer}.{x}_layernorm": None for x in ("input", "post_attention")}
    weights = {name: random.normal(0, 0.1, s) if s else np.ones(hidden) for name, s in shapes.items()}
    save_file({f"{n}.weight": w.astype(np.float32) for n, w in weights.items()}, tmp_path / "a.safetensors")
    config = {
        "model_type": "llama", "hidden_size": hidden, "num_attention_heads": 4, "num_key_value_heads": 2,
        "num_hidden_layers": 2, "max_position_embeddings": 128, "rms_norm_eps": 1e-5,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(config))
    return Llama(tmp_path, PAGE)


def quantise(model, name, tokens=_tokens[5]):
    use_format(
        model, name, "bfloat16", calibrate(model, SimpleNamespace(encode=lambda _: tokens), "bfloat16")
    )


def alone(model, dtype):
    engine = Engine(model, fda.PagePool(32, PAGE, prefix_reuse=False), dtype, CHUNK, 1)
    requests = [Request(prompt, NEW_TOKENS) for prompt in PROMPTS]
    for request in requests:
        engine.submit(request)
    while engine.queue:
        engine.step()
    return [request.answer for request in requests]


@contextlib.contextmanager
def engines(model, dtype, max_batch, pages=32, prefix_reuse=False):
    prefill, decode = (
        kind(model, fda.PagePool(pages, PAGE, prefix_reuse=prefix_reuse), dtype, CHUNK, max_batch)
        for kind in (PrefillEngine, DecodeEngine)
    )
    with prefill.endpoint, decode.endpoint:
        yield prefill, decode


def apart(prefill, decode, meddle=lambda: None):
    """Runs until every prompt is answered and every page is free."""
    answers, deadline = {}, time.monotonic() + 120
    handlers = {"prefill": prefill.prefill, "first_token": decode.first_token, "answered": answers.setdefault}
    for number, prompt in enumerate(PROMPTS):
        decode.answer(number, prompt, NEW_TOKENS, ())
    while len(answers) < len(PROMPTS) or any(e.pool.num_free < e.pool.num_pages for e in (prefill, decode)):
        assert time.monotonic() < deadline
        for method, *rest in [*decode.advance(), *prefill.advance()]:
            handlers[method](*rest)
        meddle()
        time.sleep(0.0005)
    return [answers[number] for number in range(len(PROMPTS))]


@pytest.mark.parametrize("name", FORMATS)
def test_tokens_equal_one_process_in_every_format(model, name):
    """With one request a step, both run the very same matmuls."""
    quantise(model, name)
    expected = alone(model, "bfloat16")
    with engines(model, "bfloat16", max_batch=1) as (prefill, decode):
        assert apart(prefill, decode) == expected
    assert decode.stats["received"] == prefill.stats["computed"] == sum(map(len, PROMPTS))
    assert decode.stats["computed"] == len(PROMPTS) * (NEW_TOKENS - 1)


def test_tokens_equal_one_process_with_batches_shared_prefixes_and_few_pages(model):
    expected = alone(model, "float32")
    with engines(model, "float32", max_batch=4, pages=9, prefix_reuse=True) as (prefill, decode):
        assert apart(prefill, decode) == expected
    assert decode.stats["reused"] and decode.stats["received"]


def test_a_request_whose_transfer_fails_midway_is_computed_by_the_decoder(model, caplog):
    def meddle():
        for job in prefill.jobs.values():
            if job.number == 2 and job.num_cached > 2 * PAGE:
                job.transfer.cancel()

    expected = alone(model, "float32")
    with engines(model, "float32", max_batch=4) as (prefill, decode):
        assert apart(prefill, decode, meddle) == expected
    assert decode.stats["received"] == sum(map(len, PROMPTS)) - len(PROMPTS[2])
    assert "prompt 2 is computed by its decode process: the sender's rank 0 gave up" in caplog.text


def test_processes_that_calibrated_on_different_texts_are_refused(model):
    made = []
    for kind, tokens in ((PrefillEngine, _tokens[0]), (DecodeEngine, _tokens[1])):
        quantise(model, "int8", tokens)
        made.append(kind(model, fda.PagePool(32, PAGE), "bfloat16", CHUNK, 1))
    with made[0].endpoint, made[1].endpoint, pytest.raises(ValueError, match="static scales"):
        apart(*made)


def test_the_command_answers_as_serve_does_and_outlives_a_decode_process(tmp_path):
    (tmp_path / "text").write_text("Rome is the capital of Italy. What is a prime? Say why the sea is salty.")
    prompts = ["What is the capital of Italy?", "Name a prime.", "Why is the sea salty?", "Hello " * 200]
    options = ["--max-tokens=6", "--chunk-size=20", "--pages=12", "--threads=1", "--cache-format=int8"]
    environment = os.environ | {"FD_DETERMINISTIC_MODE": "1", "MKL_CBWR": "AVX2,STRICT"}

    def start(script):
        command = [sys.executable, EXAMPLES / script, *options, "--calibration", tmp_path / "text", *prompts]
        return subprocess.Popen(command, env=environment, text=True, stdout=-1, stderr=-1)

    with start("disaggregated.py") as three, start("serve.py") as one:
        lines = [three.stdout.readline() for _ in range(3)]
        assert lines[2].startswith("decode 2 is process "), three.stderr.read()
        os.kill(int(lines[2].split()[-1]), signal.SIGKILL)
        output, errors, expected = three.stdout.read(), three.stderr.read(), one.communicate()[0]

    assert "Rome" in output and output.split("3 of 4 requests")[0] == expected.split("3 of 4 requests")[0]
    assert re.search(r"decode 1: (10|15) tokens computed, [1-9]\d* received", output), output  # no prompt
    assert "decode 2 has ended" in errors and re.search("error: prompt 4: .* can never fit", errors)
    assert three.returncode == 1
