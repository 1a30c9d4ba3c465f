"""What the tests call in FastDeploy's process."""

from pathlib import Path

import numpy as np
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
    lesson = _Lesson(worker, dict(np.load(Path(model, "expected.npz"))))
    return {"backend": name_of(type(worker.backend)), "errors": [lesson.run(**step) for step in steps]}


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
        logits = np.split(worker.step(sample=not has_drafts), np.cumsum(new)[:-1])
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
