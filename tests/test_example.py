"""The example, on the real model, against transformers."""

import importlib.util
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import fd_attention as fda

for module in ("paddle", "huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module)

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))

import serve  # noqa: E402
from chat import DEFAULT_MODEL, Chat, model_folder  # noqa: E402
from engine import Engine, Request  # noqa: E402
from llama import Llama  # noqa: E402

PAGE, NEW_TOKENS = 16, 32
STORY = (
    "Mara kept bees on a hill above the village. One dry summer the flowers failed, so she carried the hives "
    "down to the river by night, where the willows were still in bloom. "
)
PROMPTS = [
    "Hi!",
    STORY + "Why did she move the hives?",
    "Explain how a rainbow forms.",
    "Write a Python function that returns the n-th Fibonacci number.",
    "Traduis en anglais : « Où est la bibliothèque ? » 日本語 🙂",
    "List three uses of copper, and say for each of them which property of the metal makes it a good choice.",
    STORY + "Continue the story for a few more sentences, and give it a happy ending.",
    "Count from one to twenty, in words.",
]

# Another process, so that the reference shares neither state nor an OpenMP runtime with Paddle.
ORACLE = """
import json, sys, torch, transformers
folder, prompts, new_tokens = json.load(sys.stdin)
torch.set_num_threads(2)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
model.generation_config.eos_token_id = None
results = []
for prompt in prompts:
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    results.append(model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)[0].tolist())
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def folder():
    return model_folder(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def chat(folder):
    return Chat(folder)


@pytest.fixture(scope="module")
def model(folder):
    serve.tune_cpu_matmul(threads=1)  # Paddle was loaded before serve.py could stop idle threads spinning
    return Llama(folder, PAGE)


@pytest.fixture(scope="module")
def expected(folder):
    """Each prompt's tokens followed by its answer's, from transformers' own template, tokenizer and model."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        pytest.skip("needs torch and transformers")
    job = json.dumps([str(folder), PROMPTS, NEW_TOKENS])
    output = subprocess.check_output([sys.executable, "-c", ORACLE], input=job, text=True)
    return json.loads(output.splitlines()[-1])


class WatchedEngine(Engine):
    """Notes from the metadata that the backend gets which kinds of step have happened."""

    def __init__(self, *args):
        super().__init__(*args)
        self.seen, self.writers = set(), defaultdict(set)

    def schedule(self):
        requests, counts = super().schedule()
        meta = fda.Step(requests, counts).forward_meta(self.caches)
        prompt, cached, tables = (
            t.numpy() for t in (meta.seq_lens_encoder, meta.seq_lens_decoder, meta.block_tables)
        )
        assert sum(counts) <= self.chunk_size
        for request, count, start, row in zip(requests, counts, cached, tables, strict=True):
            for page in row[start // PAGE : (start + count - 1) // PAGE + 1]:
                self.writers[page].add(request)
        held = tables[tables >= 0]
        kinds = {
            "mixed": prompt.any() and not prompt.all(),
            "chunked": any(count < r.num_pending for r, count in zip(requests, counts, strict=True)),
            "shared": len(set(held)) < len(held),
            "recycled": any(len(writers) > 1 for writers in self.writers.values()),
        }
        self.seen |= {kind for kind, happened in kinds.items() if happened}
        return requests, counts


def answer(engine, prompts):
    requests = [Request(prompt, NEW_TOKENS) for prompt in prompts]
    for request in requests:
        engine.submit(request)
    while engine.queue:
        engine.step()
    assert engine.pool.num_free == engine.pool.num_pages
    return [request.token_ids for request in requests]


@pytest.mark.parametrize("prefix_reuse", [True, False])
@pytest.mark.parametrize("chunk_size", [13, 64, 200])
def test_greedy_tokens_equal_transformers(model, chat, expected, chunk_size, prefix_reuse):
    prompts = [chat.encode(prompt) for prompt in PROMPTS]
    assert len({len(prompt) for prompt in prompts}) == 8
    pool = fda.PagePool(36, PAGE, prefix_reuse=prefix_reuse)  # too few for all eight at once
    engine = WatchedEngine(model, pool, "float32", chunk_size, 8)

    assert answer(engine, prompts) == expected
    assert [len(tokens) - NEW_TOKENS for tokens in expected] == [len(prompt) for prompt in prompts]
    assert engine.seen == {"mixed", "chunked", "recycled"} | ({"shared"} if prefix_reuse else set())
    assert bool(engine.stats["reused"]) == prefix_reuse


def test_preempted_requests_resume_with_the_same_tokens_and_one_too_long_is_refused(model, chat, expected):
    engine = Engine(model, fda.PagePool(9, PAGE), "float32", 64, 8)
    with pytest.raises(ValueError, match="can never fit: the cache holds 144 tokens"):
        engine.submit(Request(chat.encode(STORY * 3), NEW_TOKENS))

    chosen = [0, 2, 7]
    assert answer(engine, [chat.encode(PROMPTS[i]) for i in chosen]) == [expected[i] for i in chosen]
    assert engine.stats["preemptions"]


def test_a_character_of_several_tokens_is_streamed_whole(chat):
    text = "naïve 日本語 🙂!"
    pieces = list(map(chat.decoder(), chat.tokenizer.encode(text).ids))
    assert "".join(pieces) == text
    assert "" in pieces


def test_the_command_answers_what_fits_and_names_what_does_not(folder):
    prompts = ["What is the capital of France?", STORY * 4, "What is the capital of Italy?"]
    options = ["--model", str(folder), "--pages", "6", "--max-tokens", "12"]
    result = subprocess.run(
        [sys.executable, EXAMPLES / "serve.py", *options, *prompts], capture_output=True, text=True
    )

    assert re.search(r"error: prompt 2: .* can never fit", result.stderr), result.stderr
    assert re.search(r"\[1\].*Paris.*\[3\].*Rome.*2 of 3 requests.* [\d.]+ tokens/s\n$", result.stdout, re.S)
    assert result.returncode == 1
