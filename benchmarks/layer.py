"""Times a step of 32 layers through FlashAttentionBackend on a Hopper GPU: python -m benchmarks.layer

Ours is the plan, then RoPE, the cache write and attention for each layer, in one CUDA graph. A peer is one of
FlashInfer's two RoPE kernels, its paged append and an attention kernel, with plans and positions made outside
the graph. A flat peer finds the new tokens in its K and V already. Times are for one layer.

The staged route is a column of its own, and no peer. To split off a prefill it reads lengths from the GPU,
which no graph can. So a step with one is timed eagerly, between two events, with the host's delays in it.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import fd_attention as fda
from benchmarks.peers import PEERS
from benchmarks.results import OURS
from benchmarks.runner import Contender, Runner, make_parser, peer_kind
from benchmarks.step import CALLS, Output, Step
from benchmarks.tables import padded, shuffled_pages
from benchmarks.timing import Run, time_calls
from benchmarks.traffic import PLANNED
from benchmarks.workloads import MAIN, MIXED_256, Workload

WORKLOADS = [MAIN["decode_8x1k"], *(workload for name, workload in MAIN.items() if name.startswith("mixed"))]
_THETA = 1e4


class LayerStep(Step):
    """A step that starts from a fused qkv. Its q and caches hold what neox RoPE and the write must give."""

    writes = True

    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        super().__init__(workload, device)
        heads, dim = (self.q_heads, self.kv_heads, self.kv_heads), self.head_dim
        self.qkv = self.random(len(self.q), sum(heads) * dim)
        self.raw_q, self.raw_k, self.raw_v = self.qkv.unflatten(1, (-1, dim)).split(heads, 1)
        frequencies = _THETA ** -(torch.arange(0, dim, 2, device=device) / dim)
        angles = torch.arange(max(self.kv_lens), device=device)[:, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()
        sequence, position = self.last_tokens(self.cu_q)
        self.sequence_ids, self.positions = sequence.int(), position.int()

        def rotated(x: Tensor) -> Tensor:
            (a, b), cos, sin = x.float().chunk(2, -1), self.cos[position, None], self.sin[position, None]
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()

        self.q, k = rotated(self.raw_q), rotated(self.raw_k)
        page, row = self.slots(sequence, position)
        for keys, values in zip(self.keys, self.values, strict=True):
            keys[page, :, row], values[page, :, row] = k, self.raw_v


class Model:
    """The step's layers on FlashAttentionBackend, under a pd_disaggregation_mode."""

    def __init__(self, step: LayerStep, mode: str = "None", **settings: Any) -> None:
        config = SimpleNamespace(
            model_config=SimpleNamespace(
                head_dim=step.head_dim, max_model_len=max(step.kv_lens), num_hidden_layers=CALLS
            ),
            cache_config=SimpleNamespace(block_size=step.page_size),
            parallel_config=SimpleNamespace(pd_disaggregation_mode=mode),
        )
        self._backend = fda.FlashAttentionBackend(
            config, step.kv_heads, step.q_heads, step.head_dim, **settings
        )
        self._layers = [SimpleNamespace(layer_id=i, use_neox_rotary_style=True) for i in range(CALLS)]
        self._qkv, new = step.qkv, step.cu_q.diff()
        self._meta = SimpleNamespace(
            seq_lens_this_time=new,
            seq_lens_encoder=new * (new > 1),
            seq_lens_decoder=step.lens - new,
            cu_seqlens_q=step.cu_q,
            batch_id_per_token=step.sequence_ids,
            block_tables=step.table,
            caches=[cache for i in range(CALLS) for cache in step.cache(i)],
            rotary_embs=torch.stack([step.cos, step.sin]).repeat(1, 1, 2)[:, None, :, None].contiguous(),
        )

    def begin(self) -> None:
        self._backend.init_attention_metadata(self._meta)

    def layer(self, call: int) -> Any:
        return self._backend.forward(None, None, None, self._qkv, None, None, self._layers[call], self._meta)


def ours(step: LayerStep, **settings: Any) -> Run:
    model = Model(step, **settings)

    def run(call: int) -> Any:
        if call == 0:
            model.begin()
        return model.layer(call)

    return run


def rope_from_table(step: LayerStep) -> Callable[[], Sequence[Tensor]]:
    from flashinfer.rope import apply_rope_with_cos_sin_cache

    table = torch.cat([step.cos, step.sin], 1)
    q, k = step.raw_q.flatten(1), step.raw_k.flatten(1)
    return lambda: [
        x.unflatten(1, (-1, step.head_dim))
        for x in apply_rope_with_cos_sin_cache(step.positions, q, k, step.head_dim, table, is_neox=True)
    ]


def rope_computed(step: LayerStep) -> Callable[[], Sequence[Tensor]]:
    from flashinfer.rope import apply_rope_pos_ids

    return lambda: apply_rope_pos_ids(step.raw_q, step.raw_k, step.positions, rope_theta=_THETA)


ROPES = {"table": rope_from_table, "sincos": rope_computed}


def peer(rope_name: str, name: str, step: LayerStep) -> Run | None:
    from flashinfer.page import append_paged_kv_cache

    rope, attend = ROPES[rope_name](step), PEERS[name](step)
    if attend is None:
        return None

    def run(call: int) -> Output:
        q, k = rope()
        append_paged_kv_cache(
            k, step.raw_v, step.sequence_ids, step.positions, step.cache(call),
            step.page_ids, step.cu_pages, step.last_page_lens, "HND",
        )  # fmt: skip
        return attend(q, call)

    return run


def contenders(peers: Sequence[str], workload: Workload) -> dict[str, Contender]:
    step = LayerStep(workload)
    staged = Contender(
        "staged route", step, functools.partial(ours, route="staged"), eager=max(step.q_lens) > 1
    )
    return {OURS: Contender(OURS, step, ours), "ours_staged": staged} | {
        f"{name}/{rope}": Contender(peer_kind(name), step, functools.partial(peer, rope, name))
        for name in peers
        for rope in ROPES
    }


def planned_batch(workload: Workload, device: str = "cuda") -> fda.Batch:
    """After one call. A plan reads no key, so one tensor of zeros stands for K and V."""
    rows, pages = shuffled_pages(workload)
    new, total = torch.tensor([(0, 0), *workload.lengths], dtype=torch.int32, device=device).unbind(1)
    batch = fda.Batch(new.cumsum(0).int(), total[1:].clone(), padded(rows, device))
    q = torch.zeros(int(new.sum()), workload.q_heads, workload.head_dim, dtype=torch.bfloat16, device=device)
    cache = q.new_zeros(pages, workload.kv_heads, workload.page_size, workload.head_dim)
    fda.paged_attention(q, cache, cache, batch)
    return batch


def planning_us(batch: fda.Batch, seconds: float) -> dict[str, float]:
    """GPU time of one plan: in a graph of nothing else, and between two kernels that it cannot overlap."""
    (plan,) = batch._plans[1].values()  # no public call plans alone
    counter = batch.kv_lens.new_zeros(1, dtype=torch.float32)

    def fill(_: int) -> None:
        plan.fill(batch._lengths, batch._metadata)

    def other(_: int) -> Tensor:
        return counter.add_(1)

    def both(call: int) -> Tensor:
        fill(call)
        return other(call)

    us = time_calls({"plan": fill, "other": other, "both": both}, seconds)
    return {"alone": us["plan"], "between other kernels": us["both"] - us["other"]}


def scratch_mib(step: LayerStep) -> float:
    """The device memory that a step holds between its layers."""
    run = ours(step)
    before = torch.cuda.memory_allocated()
    run(0)
    return float(torch.cuda.memory_allocated() - before) / 2**20


def host_us(step: LayerStep) -> float:
    """Host time of an eager layer, with its share of the plan. The GPU's queue starts each step empty."""
    run, times = ours(step), []
    for _ in range(100):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in range(CALLS):
            run(call)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6 / CALLS


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--plans-only", action="store_true", help="time only the plans, which needs no peer")
    options = parser.parse_args()
    runner, large = Runner(options, WORKLOADS), (MAIN["decode_256_ragged"], MIXED_256)
    if not options.plans_only:
        runner.run_suite("layer", WORKLOADS, functools.partial(contenders, runner.peers))
        runner.add_figure("Host time of an eager layer, decode_8x1k (us)", host_us(LayerStep(WORKLOADS[0])))
        for workload in large:
            torch.cuda.empty_cache()
            runner.add_figure(f"Plan and scratch, {workload.name} (MiB)", scratch_mib(LayerStep(workload)))
    for workload in (*large, *PLANNED):
        torch.cuda.empty_cache()
        for how, us in planning_us(planned_batch(workload), options.seconds).items():
            runner.add_figure(f"GPU time of a plan {how}, {workload.name} (us)", us)
    runner.finish()


if __name__ == "__main__":
    main()
