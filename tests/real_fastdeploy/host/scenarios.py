"""What the tests call in FastDeploy's process."""

from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
import sandbox
from worker import PAGE_SIZE, SLOTS, Worker, make_config

_PAGES = np.random.default_rng(1).permutation(8 * SLOTS).reshape(SLOTS, 8).tolist()


def name_of(kind):
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def selection(model):
    """As the engine's process asks, to size its caches."""
    make_config(model)
    from fastdeploy.model_executor.layers.attention import get_attention_backend

    return name_of(get_attention_backend())


def teach(model, steps, capability=9, **options):
    """Feeds the checkpoint's texts through these steps. Returns each one's worst error in a logit.

    A step has any of:
        prompts: for each, a slot, its text, the prompt's length, and the chunk's begin and end. The pages
            before `begin` are those of the slot that has the text's number.
        last: slots that end with it.
        drafts: for each, a slot, its tokens, and how many of them are right.
    """
    sandbox.set_capability(capability)
    worker = Worker(make_config(model, **options))
    if worker.config.graph_opt_config.graph_opt_level:
        worker.warm_up()
    from fd_attention.integrations.static import description

    lesson = _Lesson(worker, dict(np.load(Path(model, "expected.npz"))))
    with mock.patch.object(description, "decode", wraps=description.decode) as static_op:
        errors = [lesson.run(**step) for step in steps]
    return {"backend": name_of(type(worker.backend)), "errors": errors, "static_ops": static_op.call_count}


class _Lesson:
    def __init__(self, worker, expected):
        self.worker, self.expected = worker, expected
        self.texts, self.prompt_lengths = {}, {}  # by slot

    def run(self, prompts=(), last=(), drafts=()):
        worker, has_drafts = self.worker, self.worker.runner.speculative_decoding
        for prompt in prompts:
            self._schedule(*prompt)
        right = {slot: count for slot, _, count in drafts}
        for slot, count, _ in drafts:
            worker.set_lengths(slot, count, worker.lengths()[1][slot])
        new, cached, is_prompt = worker.lengths()
        for slot in np.flatnonzero(new * ~is_prompt).tolist():
            tokens = self.expected["tokens"][self.texts[slot], cached[slot] :][: new[slot]].copy()
            tokens[right.get(slot, new[slot]) :] ^= 1
            for i, token in enumerate(tokens.tolist()):
                worker.inputs["draft_tokens" if has_drafts else "input_ids"][slot, i] = token
        for slot in last:
            worker.stop_after_next_step(slot)

        # Verifying drafts takes compiled ops, so such a step ends with the model and is booked here.
        logits = np.split(worker.logits(worker.step(sample=not has_drafts)), np.cumsum(new)[:-1])
        errors = []
        for slot in np.flatnonzero(new).tolist():
            kept = right.get(slot, new[slot])
            total = cached[slot] + kept
            want = self.expected["logits"][self.texts[slot], cached[slot] : total]
            errors.append(np.abs(logits[slot][:kept] - want).max() / np.abs(want).max())
            if has_drafts:
                goes_on = slot not in last and total >= self.prompt_lengths[slot]
                worker.set_lengths(slot, int(goes_on), total * goes_on)
        return float(np.max(errors))

    def _schedule(self, slot, text, length, begin, end):
        self.texts[slot], self.prompt_lengths[slot] = text, length
        pages = _PAGES[text][: begin // PAGE_SIZE] + _PAGES[slot][begin // PAGE_SIZE :]
        positions = self.expected["positions"][text, :length] if "positions" in self.expected else None
        self.worker.schedule(slot, self.expected["tokens"][text, :length], begin, end, pages, positions)


def check():
    """What `python -m fd_attention check` prints about FastDeploy."""
    from fd_attention.commands import check

    return check._fastdeploy_selects()


def cache_scales(model, rank, ranks, absmax):
    """Loads an fp8 cache's scales into FastDeploy's own layer, on one rank, and stores a token of ones.

    Returns the codes in the key cache, and the output, by head.
    """
    config = make_config(model, rank=rank, ranks=ranks)
    from fastdeploy.model_executor.forward_meta import ForwardMeta
    from fastdeploy.model_executor.layers.attention import Attention, get_attention_backend
    from fastdeploy.model_executor.layers.quantization.mix_quant import MixQuantConfig

    config.quant_config = MixQuantConfig("wint8", "wint8", kv_cache_quant_type="float8_e4m3fn")
    layer = Attention(config, 0, prefix="attn")
    layer.load_state_dict({f"attn.cache{side}_matmul.activation_scale": np.float32(absmax) for side in "kv"})
    backend = get_attention_backend()(config, layer.kv_num_heads, layer.num_heads, layer.head_dim)
    caches = [paddle.zeros(shape, "uint8") for shape in backend.get_kv_cache_shape(1, "float8_e4m3fn")]
    one, zero = (paddle.to_tensor([n], "int32") for n in (1, 0))
    lengths = {"seq_lens_encoder": one, "seq_lens_this_time": one, "seq_lens_decoder": zero}
    meta = ForwardMeta(one, attn_backend=backend, block_tables=zero[None], caches=caches, **lengths)
    backend.init_attention_metadata(meta)
    out = layer(
        qkv=paddle.ones([1, (layer.num_heads + 2 * layer.kv_num_heads) * layer.head_dim]), forward_meta=meta
    )
    codes = caches[0].numpy()[0, :, 0, 0].view(ml_dtypes.float8_e4m3fn).astype(float)
    return {"codes": codes.tolist(), "out": out.numpy()[0, :: layer.head_dim].tolist()}


def start(model, capability=9, **options):
    """Up to the point where a worker would take requests."""
    sandbox.set_capability(capability)
    return name_of(type(Worker(make_config(model, **options)).backend))


def build_backend(model, **options):
    """As the engine's process does. The model itself is not loaded."""
    config = make_config(model, **options)
    from fastdeploy.model_executor.layers.attention import get_attention_backend

    return get_attention_backend()(config, 1, 4, 64).get_kv_cache_shape(3)
