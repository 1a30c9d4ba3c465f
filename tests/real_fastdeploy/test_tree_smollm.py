"""A published model's greedy tokens in FastDeploy's runner, and the replay of those steps."""

import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

TESTS = Path(__file__).parents[1]
COUNTS = [40, 12, 16, 16]  # the first outlasts the others


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """Its folder as a Qwen2 with zero biases, the prompts, and transformers' answers from the original."""
    import checkpoints
    import torch
    import transformers

    sys.path.append(str(TESTS.parent / "examples"))
    from chat import DEFAULT_MODEL, Chat, model_folder

    published = model_folder(DEFAULT_MODEL)
    chat = Chat(published)
    manual = " ".join((topics["execmodel"] + topics["specialnames"]).split())
    document = chat.tokenizer.decode(chat.tokenizer.encode(manual).ids[:2050])
    texts = ["Explain how a rainbow forms.", "Count from one to twenty, in words."]
    texts += [f"{document}\n\nSummarise this text.", f"{document}\n\nWhat is this text about?"]
    prompts = [chat.encode(text) for text in texts]
    model = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    answers = [
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
        for ids, count in zip((torch.tensor([prompt]) for prompt in prompts), COUNTS, strict=True)
    ]
    answers = [answer[0, -count:].tolist() for answer, count in zip(answers, COUNTS, strict=True)]
    return checkpoints.as_qwen2(model, tmp_path_factory.mktemp("smollm")), prompts, answers


def test_smollm2_gives_the_greedy_tokens_of_transformers_and_its_steps_replay(host, smollm, tmp_path_factory):
    (model, prompts, answers), recording = smollm, tmp_path_factory.getbasetemp() / f"{host.tree.name}.npz"
    got = host.call(
        "generation.generate", model=model, prompts=prompts, counts=COUNTS, chunk=500, recording=recording
    )
    assert got == answers

    replay = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", TESTS / "replay"]
    subprocess.run(replay, env=os.environ | {"FDA_RECORDING": str(recording)}, check=True)
