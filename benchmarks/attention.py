"""Times paged_attention beside its peers on a Hopper GPU: python -m benchmarks.attention

Suites:
  main       workloads.json
  pages16    its bf16 rows with pages of 16, against our own pages of 64
  heads      head sizes 64, 256, and 192 with a V of 128
  heads512   Gemma 4's global layers, against torch's SDPA
  sm80       our mma.sync kernels against FlashInfer's
  sweep      lengths, batch sizes and head ratios off the grid, for cliffs
  context    a decode and a chunk at 13k to 130k tokens, to compare with the floor
  formats    each quantised cache against our bf16, and on decode against XQA with an fp8 cache
  invariant  the bf16 rows in invariant mode, against our default
  options    a soft cap, ALiBi, offsets, key ranges and trees, against our kernel without them
  cap        a soft cap, against FlashAttention-3 with one
  encoders   flash_attn_func with no mask and heads of 72 to 96, against FlashAttention-3
  masks      chunks, sink tokens and a window for each head, against full attention
  previous   the main rows against the commit that --previous holds

  shared        families that share a prefix, against no sharing, FlashInfer's cascade and any --previous
  shared_sweep  families off those shapes, many near break-even, against no sharing
  traffic       models' drafts, small batches on one KV head, short turns and a mixed step
  windows       gpt-oss's window of 128 with learned sinks, against any --previous

pages16, heads, sweep, context, invariant and sm80 also run any --previous.
Each contender is a CUDA graph of 32 calls. Ours plans once in it, FlashInfer plans outside it.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import fd_attention as fda
from benchmarks import previous, traffic, workloads
from benchmarks.cascade import CASCADES, MIXED_CASCADES, side_by_side
from benchmarks.peers import FOR_LARGE_HEADS, PEERS, Peer
from benchmarks.results import OURS, UNSHARED
from benchmarks.runner import Contender, Runner, make_parser, peer_kind
from benchmarks.step import MASKS, SOFT_CAP, Step
from benchmarks.timing import Run, without_sharing
from benchmarks.workloads import Workload
from fd_attention.core.batch import CALLER
from fd_attention.core.plan import Lengths, LengthsForm, Metadata

ALL_PEERS = PEERS | CASCADES | FOR_LARGE_HEADS
SUITES = {  # workloads and peers
    "main": (list(workloads.MAIN.values()), list(PEERS)),
    "pages16": (workloads.BF16, []),
    "heads": (workloads.HEADS, ["fa3", "fa3_varlen", "cudnn", "fi_hopper", "fi_fa2", "fi_decode", "fi_xqa"]),
    "heads512": (workloads.LARGE_HEADS, ["cudnn", *FOR_LARGE_HEADS]),
    "sm80": (workloads.BF16, ["fi_fa2", "fi_decode", "fi_persistent"]),
    "sweep": (workloads.SWEEP, list(PEERS)),
    "context": (workloads.CONTEXTS, []),
    "formats": (workloads.QUANTISED, ["fi_xqa"]),
    "invariant": (workloads.BF16, []),
    "options": (workloads.ADJUSTED, []),
    "cap": (workloads.CAPPED, ["fa3", "fa3_varlen"]),
    "encoders": (workloads.ENCODERS, ["fa3", "fa3_varlen"]),
    "masks": (workloads.MASKED, []),
    "previous": (list(workloads.MAIN.values()), []),
    "shared": (traffic.SHARED, ["fi_decode", "fi_xqa", "fi_fa2", "fi_persistent", *CASCADES]),
    "shared_sweep": (traffic.SHARED_SWEEP, []),
    "traffic": (traffic.OFF_GRID, list(PEERS)),
    "windows": (traffic.WINDOWS, []),
}
_WITH_PREVIOUS = (
    "previous",
    "shared",
    "windows",
    "pages16",
    "heads",
    "sweep",
    "context",
    "invariant",
    "sm80",
)
# By suite, for this build and the previous one alike.
_MODES: dict[str, dict[str, Any]] = {"invariant": {"invariant": True}, "sm80": {"kernels": "sm80"}}


def _batch(step: Step) -> fda.Batch:
    """A fixed one: a Batch() would plan again whenever a cache came round."""
    offsets = step.offsets if step.adjustment == "offsets" else None  # FastDeploy's, which plan once a step
    metadata = Metadata(step.table, offsets, None if step.tree is None else ~step.tree)
    return fda.Batch.of(CALLER, Lengths(LengthsForm.BATCH, step.cu_q, step.lens), metadata)


def ours(step: Step, kernels: str | None = None, invariant: bool = False) -> Run:
    with mock.patch.dict(os.environ, {"FDA_KERNELS": kernels} if kernels else {}):
        batch = _batch(step)
    out, k, v = step.new_output(), step.stored_k, step.stored_v
    soft_cap = SOFT_CAP if step.adjustment == "cap" else None
    ranges = step.offsets if step.adjustment == "key_ranges" else None
    stored: dict[str, Any] = {}
    if k.format.startswith("int"):
        stored = {"cache_format": k.format, "k_zero": k.zero, "v_zero": v.zero}
    return lambda call: fda.paged_attention(
        step.q, *step.cache(call), batch, out=out, key_ranges=ranges, chunk=step.chunk,
        window=step.window, sink_tokens=step.sink_tokens, sinks=step.sinks,
        k_scale=k.scale_of(call % step.copies), v_scale=v.scale_of(call % step.copies),
        alibi_slopes=step.slopes, soft_cap=soft_cap, invariant=invariant, **stored,
    )  # fmt: skip


def ours_contiguous(step: Step) -> Run:
    (k, v), rest = step.flat(), (step.cu_q, step.cu_kv)
    return lambda call: fda.flash_attn_func(
        step.q, k[call % step.copies], v[call % step.copies], *rest, causal=step.workload.causal
    )[0]


def unshared(step: Step) -> Contender:
    return Contender(UNSHARED, step, lambda step: without_sharing(ours(step)))


def ours_at(checkout: Path, step: Step, kernels: str | None = None, invariant: bool = False) -> Run:
    """Another commit's paged_attention, with the compile cache `kernels` in its folder."""
    package, out = previous.load(checkout), step.new_output()

    def run(call: int) -> object:
        k_scale, v_scale = (x.scale_of(call % step.copies) for x in (step.stored_k, step.stored_v))
        return package.paged_attention(
            step.q, *step.cache(call), batch, out=out, k_scale=k_scale, v_scale=v_scale,
            window=step.window, sinks=step.sinks, invariant=invariant,
        )  # fmt: skip

    family = {"FDA_KERNELS": kernels} if kernels else {}
    with mock.patch.dict(os.environ, family, FDA_CACHE_DIR=str(checkout / "kernels")):
        batch = getattr(package.Batch, "fixed", package.Batch)(step.cu_q, step.lens, step.table)
        run(0)  # loads all its libraries
    return run


def _run_of(peer: Peer, step: Step) -> Run | None:
    attend = peer(step)
    return functools.partial(attend, step.q) if attend else None


def peer_contenders(peers: Mapping[str, Peer], step: Step) -> dict[str, Contender]:
    """Each on the step in the order that it needs."""
    arranged = functools.cache(functools.partial(side_by_side, step))
    return {
        name: Contender(
            peer_kind(name),
            arranged(name in MIXED_CASCADES) if name in CASCADES | MIXED_CASCADES else step,
            functools.partial(_run_of, peer),
        )
        for name, peer in peers.items()
    }


def _ours_by_suite(suite: str, step: Step) -> dict[str, Contender]:
    workload = step.workload
    if suite == "pages16":
        return {
            OURS: Contender(OURS, Step(replace(workload, page_size=16), step.device), ours),
            "ours_pages64": Contender("pages of 64", step, ours),
        }
    if suite == "formats":
        return {"ours_bf16": Contender("bf16 cache", step, ours)} | {
            f"{OURS}+{name}": Contender(OURS, Step(replace(workload, kv_dtype=name), step.device), ours)
            for name in workloads.FORMATS[1:]
        }
    if suite == "invariant":
        return {
            OURS: Contender(OURS, step, functools.partial(ours, **_MODES[suite])),
            "ours_default": Contender("default mode", step, ours),
        }
    if suite == "options":
        drafts = 1 < step.q_lens[0] < step.kv_lens[0]
        return {"ours_plain": Contender("plain kernel", step, ours)} | {
            f"{OURS}+{name}": Contender(OURS, step.adjusted(name), ours)
            for name in (["tree"] if drafts else ["cap", "alibi", "offsets", "key_ranges"])
        }
    if suite == "encoders":
        return {OURS: Contender(OURS, step, ours_contiguous)}
    if suite == "masks":
        return {"ours_full": Contender("full attention", step, ours)} | {
            f"{OURS}+{name}": Contender(OURS, step.adjusted(name), ours) for name in MASKS
        }
    if suite in ("shared", "shared_sweep"):
        return {OURS: Contender(OURS, step, ours), "ours_unshared": unshared(step)}
    return {OURS: Contender(OURS, step, functools.partial(ours, **_MODES.get(suite, {})))}


def contenders(
    suite: str, peers: Sequence[str], checkout: Path | None, workload: Workload, device: str = "cuda"
) -> dict[str, Contender]:
    step = Step(workload, device).adjusted("cap") if suite == "cap" else Step(workload, device)
    own = _ours_by_suite(suite, step)
    if checkout and suite in _WITH_PREVIOUS:
        before = functools.partial(ours_at, checkout, **_MODES.get(suite, {}))
        own["ours_previous"] = Contender("previous build", own[OURS].step, before)
    if suite == "formats":
        step = own[f"{OURS}+fp8"].step
    return own | peer_contenders({name: ALL_PEERS[name] for name in peers if name in SUITES[suite][1]}, step)


def main() -> None:
    parser = make_parser(__doc__, ALL_PEERS)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["main"])
    parser.add_argument(
        "--previous",
        type=Path,
        metavar="FOLDER",
        help="another commit's checkout; compiles into its kernels/",
    )
    options = parser.parse_args()
    if "previous" in options.suites and not options.previous:
        parser.error("the suite previous needs --previous")
    if options.previous and not set(options.suites) & set(_WITH_PREVIOUS):
        parser.error(f"--previous is for the suites {', '.join(_WITH_PREVIOUS)}")
    if options.previous and not (options.previous / "fd_attention/__init__.py").is_file():
        parser.error(f"{options.previous} is not a checkout of fd_attention")
    chosen = [workload for suite in options.suites for workload in SUITES[suite][0]]
    runner = Runner(options, chosen, ALL_PEERS)
    for suite in options.suites:
        make = functools.partial(contenders, suite, runner.peers, options.previous)
        runner.run_suite(suite, SUITES[suite][0], make)
    runner.finish()


if __name__ == "__main__":
    main()
