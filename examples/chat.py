"""Text to tokens and back, with a model's own tokenizer and chat template."""

import json
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # the tests expect its tokens


def model_folder(name: str) -> Path:
    """A local folder as it is; otherwise that model from the Hugging Face Hub, downloaded once."""
    if Path(name).is_dir():
        return Path(name)
    revision = DEFAULT_REVISION if name == DEFAULT_MODEL else None
    patterns = ["*.json", "*.jinja", "*.safetensors"]
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


class Chat:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        self.config = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
        source = self.config.get("chat_template") or (folder / "chat_template.jinja").read_text("utf-8")
        self.template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(
            source
        )
        self.stop_tokens = set(self.tokenizer.encode(self.config["eos_token"], add_special_tokens=False).ids)
        if (generation := folder / "generation_config.json").exists():  # Qwen names a second one there
            ids = json.loads(generation.read_text("utf-8")).get("eos_token_id")
            self.stop_tokens.update([ids] if isinstance(ids, int) else ids or [])

    def encode(self, prompt: str, system: str | None = None) -> list[int]:
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": prompt})
        text = self.template.render(self.config, messages=messages, add_generation_prompt=True)
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decoder(self) -> Callable[[int], str]:
        """Takes an answer's tokens one by one. A character that spans several comes out with the last."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self.tokenizer, token) or ""
