"""A paddleformers model on paged attention, through its own generate()."""

import paddle
from huggingface_hub import snapshot_download
from paddleformers.transformers import AutoModelForCausalLM, AutoTokenizer

import fd_attention as fda

name, revision = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
folder = snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.safetensors"])
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
dtype = "float32" if paddle.get_device() == "cpu" else "bfloat16"
model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, convert_from_hf=True)
model.config.fuse_rms_norm = False  # Paddle has that kernel only for GPUs
fda.use_paged_attention(model)

chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Name a colour.")]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pd")
answers, _ = model.generate(**inputs, max_new_tokens=16)
print(*tokenizer.batch_decode(answers.tolist(), skip_special_tokens=True), sep="\n")
