"""The example against transformers, on small random Qwen2.5, Qwen3, ERNIE-4.5 and Llama with scaled RoPE."""

import json
import shutil
import sys

import numpy as np
import pytest
from paths import EXAMPLES

import fd_attention as fda

for module in ("paddle", "huggingface_hub", "jinja2", "safetensors", "tokenizers"):
    pytest.importorskip(module)
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

sys.path.append(str(EXAMPLES))

import serve  # noqa: E402
from chat import Chat  # noqa: E402
from engine import Engine, Request  # noqa: E402
from llama import Llama  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

PAGE, VOCABULARY, NEW_TOKENS = 16, 97, 12
PROMPTS = [np.random.default_rng(n).integers(0, VOCABULARY, n).tolist() for n in (45, 1, 30)]
# As in the published models, only Qwen2.5's head_dim follows from its hidden size.
FAMILIES = {
    "qwen2": {"hidden_size": 256, "tie_word_embeddings": False},
    "qwen3": {"hidden_size": 96, "head_dim": 64, "tie_word_embeddings": True},
    "ernie4_5": {"hidden_size": 96, "head_dim": 64, "tie_word_embeddings": False},
}
SCALINGS = {
    "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "yarn": {"original_max_position_embeddings": 32},
    "linear": {},
}
for kind, fields in SCALINGS.items():
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4, **fields}
    FAMILIES[f"llama-{kind}"] = {"hidden_size": 256, "tie_word_embeddings": True, "rope_parameters": rope}
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
TOLERANCE = 2e-5  # of a row's norm, as in test_models.py


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each family's folder, and transformers' model of it. The weights are bfloat16, in several files."""
    threads, made = torch.get_num_threads(), {}
    torch.set_num_threads(1)  # its idle threads would spin while the kernels' run
    torch.manual_seed(0)
    for family, options in FAMILIES.items():
        config = transformers.AutoConfig.for_model(
            family.partition("-")[0], vocab_size=VOCABULARY, intermediate_size=48, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=128, rope_theta=1e6,
            **options,
        )  # fmt: skip
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for weight in model.requires_grad_(False).parameters():  # the default biases are 0, and norms 1
            weight.normal_(0, 1.5 * weight.shape[1] ** -0.5 if weight.ndim == 2 else 1)
        model.save_pretrained(folder := tmp_path_factory.mktemp(family), max_shard_size="300KB")
        made[family] = folder, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    yield made
    torch.set_num_threads(threads)


def greedy(reference, tokens):
    for _ in range(NEW_TOKENS):
        tokens = [*tokens, int(reference(torch.tensor([tokens])).logits[0, -1].argmax())]
    return tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_tokens_equal_transformers(checkpoints, family):
    folder, reference = checkpoints[family]
    model = Llama(folder, PAGE)
    engine = Engine(model, fda.PagePool(16, PAGE), "float32", 13, 8)
    requests = [Request(prompt, NEW_TOKENS) for prompt in PROMPTS]
    for request in requests:
        engine.submit(request)
    while engine.queue:
        engine.step()
    assert [request.token_ids for request in requests] == [greedy(reference, prompt) for prompt in PROMPTS]

    fda.PagePool(16, PAGE).reserve(sequence := fda.PagedSequence(PROMPTS[0]))
    got = model(fda.Step([sequence]), engine.caches, np.arange(len(sequence))).numpy()
    want = reference(torch.tensor(PROMPTS[:1])).logits[0].detach().numpy()
    assert (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max() < TOLERANCE


@pytest.mark.parametrize("pages", [4, 6, 32])
@pytest.mark.parametrize("swaps", [False, True])
def test_greedy_samples_with_drafts_equal_transformers_however_few_the_pages(checkpoints, pages, swaps):
    folder, reference = checkpoints["qwen3"]
    engine = Engine(Llama(folder, PAGE), fda.PagePool(pages, PAGE), "float32", 40, 8)
    engine.max_drafts, engine.swaps = 3, swaps
    requests = [Request(prompt, NEW_TOKENS, samples=3) for prompt in PROMPTS]
    for request in requests:
        engine.submit(request)
    while engine.queue:
        engine.step()
    for request, prompt in zip(requests, PROMPTS, strict=True):
        assert [r.token_ids for r in (request, *request.forks)] == [greedy(reference, prompt)] * 3
    assert engine.stats["accepted"] and bool(engine.stats["preemptions"]) == (pages < 32)
    assert (engine.stats["generated"], engine.pool.num_free) == (9 * NEW_TOKENS, pages)


def test_the_command_answers_from_a_folder_up_to_its_stop_token(checkpoints, tmp_path, monkeypatch, capsys):
    source, reference = checkpoints["qwen2"]
    folder = shutil.copytree(source, tmp_path / "model")
    answer = greedy(reference, PROMPTS[2])[len(PROMPTS[2]) :]
    answer = answer[: answer.index(answer[5]) + 1]
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY + 1)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "97", "chat_template": TEMPLATE}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [97, answer[-1]]}))
    assert Chat(folder).stop_tokens == {97, answer[-1]}

    options = ["--model", str(folder), "--system", "", "--cache-dtype", "float32", "--threads", "1"]
    monkeypatch.setattr(sys, "argv", ["serve.py", *options, " ".join(map(str, PROMPTS[2]))])
    assert serve.main() == 0
    assert " ".join(map(str, answer)) in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "ernie4_5_moe"}, "but the model_type is 'ernie4_5_moe'"),
        ({"use_bias": True}, "needs use_bias=False"),
        ({"use_sliding_window": True}, "needs use_sliding_window=False"),
        ({"quantization_config": {"quant_method": "fp8"}}, "needs quantization_config=None"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic"}}, "linear, llama3 or plain yarn"),
        ({"model_type": "qwen3"}, "has no model.layers.0.self_attn.q_norm.weight"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(checkpoints, tmp_path, changes, message):
    folder = shutil.copytree(checkpoints["ernie4_5"][0], tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        Llama(folder, PAGE)
