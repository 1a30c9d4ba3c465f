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
from paths import EXAMPLES

import fd_attention as fda
from fd_attention.transfer import _receiver

for module in ("nixl", "paddle", "huggingface_hub", "jinja2", "safetensors", "tokenizers", "zmq"):
    pytest.importorskip(module)

sys.path.append(str(EXAMPLES))

import disaggregated_engines  # noqa: E402
from disaggregated_engines import DecodeEngine, PrefillEngine  # noqa: E402
from engine import Engine, Request  # noqa: E402
from formats import FORMATS, calibrate, use_format  # noqa: E402
from llama import Llama  # noqa: E402
from safetensors.numpy import save_file  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

PAGE, CHUNK, NEW_TOKENS, VOCABULARY, PATIENCE = 16, 13, 10, 200, 180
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
        "num_hidden_layers": 2, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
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


def test_requests_that_need_pages_which_a_sender_never_lets_go_of_end_in_errors(model, monkeypatch):
    monkeypatch.setattr(disaggregated_engines, "TIMEOUT", 0.2)
    with engines(model, "float32", max_batch=4, pages=6) as (_, decode):
        monkeypatch.setattr(_receiver._Incoming, "holds_pages", True)
        for number, prompt in enumerate([PROMPTS[2], PROMPTS[1]]):  # five pages and two
            decode.answer(number, prompt, 2, ())
        ends, deadline = {}, time.monotonic() + 10
        while len(ends) < 2:
            assert time.monotonic() < deadline
            ends |= {number: rest[0] for method, number, *rest in decode.advance() if method != "prefill"}
            time.sleep(0.001)
        assert all("may still write" in end for end in ends.values())

        decode.answer(2, PROMPTS[2], 2, ())
        assert [message[:2] for message in decode.advance()] == [("refused", 2)]  # at once


def test_processes_that_calibrated_on_different_texts_are_refused(model):
    made = []
    for kind, tokens in ((PrefillEngine, _tokens[0]), (DecodeEngine, _tokens[1])):
        quantise(model, "int8", tokens)
        made.append(kind(model, fda.PagePool(32, PAGE), "bfloat16", CHUNK, 1))
    with made[0].endpoint, made[1].endpoint, pytest.raises(ValueError, match="static scales"):
        apart(*made)


@pytest.mark.long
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


# The command with a short timeout. The first process to make that call of that method runs the fault instead.
DRIVER = """
import itertools, os, signal, sys, time
sys.path.insert(0, {examples!r})
import disaggregated_engines as engines
engines.TIMEOUT = {timeout}
import disaggregated

method, calls = engines.{method}, itertools.count(1)

def faulty(*args):
    if next(calls) == {call}:
        try:
            os.mkdir(__file__ + ".struck")
        except FileExistsError:
            pass
        else:
            {fault}
    return method(*args)

engines.{method} = faulty
if __name__ == "__main__":
    sys.exit(disaggregated.main())
"""
STOP, HANG = "time.sleep(0.3); signal.raise_signal(signal.SIGSTOP)", "time.sleep(1000)"


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


@pytest.fixture
def command(model, tmp_path):
    """Starts the command on the tiny model, with prompts that share all but their last token."""
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY + 1)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    config = {"chat_template": template, "eos_token": f"w{VOCABULARY}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    started = []

    def start(count, length, options, method="Engine.step", call=0, fault="pass", timeout=4):
        """Returns the process, and the answers of a single engine."""
        system = np.random.default_rng(1).integers(VOCABULARY, size=length - 1).tolist()
        lasts = [number % 8 for number in range(count)]
        engine = Engine(model, fda.PagePool(1024, PAGE), "float32", 1024, 1)
        requests = [Request([*system, last], 2) for last in range(8)]
        for request in requests:
            engine.submit(request)
        while engine.queue:
            engine.step()

        driver = tmp_path / "driver.py"
        driver.write_text(
            DRIVER.format(examples=str(EXAMPLES), timeout=timeout, method=method, call=call, fault=fault)
        )
        arguments = [sys.executable, driver, "--model", tmp_path, "--system", words(system), *options.split()]
        arguments += ["--cache-dtype=float32", "--max-tokens=2", "--threads=1", "--chunk-size=256"]
        arguments += [words([last]) for last in lasts]
        started.append(subprocess.Popen(arguments, text=True, stdout=-1, stderr=-1, start_new_session=True))
        return started[-1], [words(requests[last].answer) for last in lasts]

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def assert_answers(process, expected):
    """Returns its warnings."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert re.findall(r"(.*) \[\.\.\.\]", output) == expected and process.returncode == 0, errors
    return errors


@pytest.mark.long
def test_many_long_prompts_do_not_block_the_processes_messages(command):
    errors = assert_answers(*command(256, 7500, "--max-batch=64 --pages=2048", timeout=30))
    assert "WARNING" not in errors


@pytest.mark.long
@pytest.mark.parametrize(
    ("count", "length", "max_batch", "pages", "method", "call", "fault"),
    [
        pytest.param(32, 3000, 16, 4096, "PrefillEngine.prefill", 1, STOP, id="prefill, with a long queue"),
        pytest.param(12, 600, 2, 48, "PrefillEngine.step", 2, STOP, id="prefill, holding most of a pool"),
        pytest.param(12, 600, 2, 48, "DecodeEngine.admit", 1, STOP, id="a decoder"),
        pytest.param(12, 600, 2, 48, "DecodeEngine.step", 1, HANG, id="a decoder's model"),
    ],
)
def test_a_stalled_process_costs_one_timeout(command, count, length, max_batch, pages, method, call, fault):
    options = f"--max-batch={max_batch} --pages={pages}"
    errors = assert_answers(*command(count, length, options, method, call, fault))
    assert "has stalled" in errors or "within 4 s" in errors  # the last answer may come before the kill
    assert errors.count("has stalled") <= 1
    assert len(re.findall("within 4 s|silent for 4 s", errors)) <= 2 * max_batch  # those under way by then


@pytest.mark.long
def test_a_process_that_stalls_as_it_starts_is_an_error(command):
    process, _ = command(1, 20, "", "DecodeEngine.warm_up", 1, STOP)
    errors = process.communicate(timeout=PATIENCE)[1]
    assert re.search(r"error: decode \d could not start", errors) and process.returncode == 1


@pytest.mark.long
def test_suspending_the_whole_command_is_no_stall_and_no_process_outlives_the_router(command):
    process, _ = command(1, 20, "", "Engine.extend", 1, "time.sleep(1)", timeout=3)
    pids = [int(process.stdout.readline().split()[-1]) for _ in range(3)]
    os.killpg(process.pid, signal.SIGSTOP)
    time.sleep(5)
    os.kill(process.pid, signal.SIGCONT)  # first, so that it finds the others silent
    time.sleep(0.5)
    assert all(Path(f"/proc/{pid}").exists() for pid in pids)

    process.kill()
    os.killpg(process.pid, signal.SIGCONT)
    assert "has stalled" not in process.communicate(timeout=PATIENCE)[1]  # the pipes end with the last one
