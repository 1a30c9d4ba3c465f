"""FastDeploy's own parser, config, loaders, model and GPUModelRunner, started in its worker's order."""

import contextlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import compiled_ops
import paddle
from compiled_ops import read, write

SLOTS, PAGE_SIZE = 4, 64


class _ForwardEnded(Exception):
    pass


def make_config(model, flags=(), rank=0, ranks=1, **options):
    """`options` are the worker's, and `flags` those of them that take no value."""
    from fastdeploy import config
    from fastdeploy.worker import worker_process

    _pretend_to_be_a_rank(rank, ranks)
    config.ParallelConfig.set_communicate_group = lambda self: setattr(self, "tp_group", None)
    vocabulary = json.loads(Path(model, "config.json").read_text())["vocab_size"]
    defaults = {
        "model": model, "dtype": "float32", "ori_vocab_size": vocabulary, "eos_tokens_lens": 1,
        "max_model_len": 512, "max_num_seqs": SLOTS, "max_num_batched_tokens": 256,
        "tensor_parallel_size": ranks, "load_choices": "default_v1",
        "graph_optimization_config": {"use_cudagraph": False}, "speculative_config": {},
    }  # fmt: skip
    sys.argv = ["worker", *(f"--{flag}" for flag in flags)]
    for name, value in (defaults | options).items():
        sys.argv += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return worker_process.initialize_fd_config(worker_process.parse_args(), ranks, rank)


def _pretend_to_be_a_rank(rank, ranks):
    from paddle.distributed import fleet
    from paddle.distributed.fleet.base import topology

    group = SimpleNamespace(
        get_model_parallel_rank=lambda: rank,
        get_model_parallel_world_size=lambda: ranks,
        get_model_parallel_group=lambda: None,
    )
    topology._HYBRID_PARALLEL_GROUP, fleet.get_hybrid_communicate_group = group, lambda: group
    fleet.fleet._user_defined_strategy = fleet.DistributedStrategy()


def _replace_gpu_code():
    """What needs Triton or a compiled op, and is not attention. Sampling becomes greedy."""
    from fastdeploy.model_executor import utils
    from fastdeploy.model_executor.layers import normalization
    from fastdeploy.model_executor.layers.attention import mla_attention_backend as mla
    from fastdeploy.model_executor.layers.sample import sampler
    from fastdeploy.model_executor.models import gpt_oss
    from fastdeploy.worker import gpu_model_runner

    utils.is_paddle_support_new_h2d = lambda: True  # it would start a Python to find out
    normalization._TRITON_AVAILABLE = False
    gpu_model_runner.IPCSignal = lambda array, **_: SimpleNamespace(value=array)
    sampler.top_k_top_p_sampling = lambda chances, *_, **__: (None, chances.argmax(-1, keepdim=True))
    sampler.seeded_gumbel_noise = lambda chances, *_: paddle.ones_like(chances)
    gpt_oss.GptOssMoe.forward = lambda self, x, *_, **__: paddle.zeros_like(x)  # as the checkpoint's experts
    for name in ("extract_decoder_token_from_q", "insert_decoder_result_back"):
        if hasattr(mla, name):
            setattr(mla, name, getattr(compiled_ops, name))
    if hasattr(mla, "fused_read_cache_and_interleave_naive"):
        mla.fused_read_cache_and_interleave_triton = mla.fused_read_cache_and_interleave_naive


class Worker:
    def __init__(self, config, pages=32):
        from fastdeploy.worker.gpu_model_runner import GPUModelRunner

        paddle.set_grad_enabled(False)
        _replace_gpu_code()
        self.config, self.runner = config, GPUModelRunner(config, "cpu", 0, 0, 0)
        self.backend, self.inputs = self.runner.attn_backends[0], self.runner.share_inputs
        if self.runner.speculative_decoding:  # verifying drafts takes compiled ops
            self.runner._dummy_sampler_run = lambda *_, **__: self._decode_once()
        self.runner.load_model()
        self.runner.profile_run()
        self.runner.update_share_input_block_num(pages)
        self.running = 0

    def _decode_once(self):
        """Takes a dummy run from its prompts to a decode, and from that to its end."""
        prompts = read(self.inputs["seq_lens_encoder"])
        for slot in range(self.inputs["seq_lens_this_time"].shape[0]):
            self.set_lengths(slot, int(prompts[slot] > 0), prompts[slot])

    def warm_up(self):
        """The worker's own method, with CUDA graphs that run what they would capture."""
        from fastdeploy.model_executor.graph_optimization import cudagraph_piecewise_backend as graphs
        from fastdeploy.worker.gpu_worker import GpuWorker

        graphs.ConcreteSizeEntry.use_cudagraph = property(lambda _: False, lambda *_: None)
        worker = SimpleNamespace(fd_config=self.config, model_runner=self.runner)
        # SOT traces again when a flag of the ForwardMeta flips, and FastDeploy then gives up. From 2.5 on,
        # this one flips in a warm-up without CUDA graphs, with any backend.
        exist_prefill = self.runner.exist_prefill if self.runner.use_cudagraph else lambda: True
        with mock.patch.object(self.runner, "exist_prefill", exist_prefill):
            GpuWorker.graph_optimize_and_warm_up_model(worker)

    def lengths(self):
        """For each running slot: its new tokens, its cached ones, and whether it is a prompt."""
        new, cached, prompt = (
            read(self.inputs[f"seq_lens_{name}"])[: self.running]
            for name in ("this_time", "decoder", "encoder")
        )
        return new, cached, prompt > 0

    def schedule(self, slot, tokens, begin, end, pages, positions=None):
        """A chunk of a prompt, as the scheduler sends it."""
        from fastdeploy.engine import request as requests

        fields = {"prompt_token_ids": [int(token) for token in tokens], "prompt_token_ids_len": len(tokens)}
        fields |= {"request_id": str(slot), "eos_token_ids": [2], "max_tokens": 200, "min_tokens": 1}
        fields |= dict.fromkeys(("temperature", "top_p", "repetition_penalty"), 1.0)
        request = requests.Request.from_dict(fields | {"frequency_penalty": 0.0, "presence_penalty": 0.0})
        request.idx, request.task_type, request.block_tables = slot, requests.RequestType.PREFILL, pages
        request.prefill_start_index, request.prefill_end_index = begin, end
        if positions is not None:
            request.multimodal_inputs, request.with_image = {"position_ids": positions}, False
        batch = [request]
        if hasattr(requests, "BatchRequest"):
            batch = requests.BatchRequest()
            batch.add_request(request)
        self.running = max(self.running, slot + 1)
        self.runner.insert_tasks_v1(batch, self.running)

    def stop_after_next_step(self, slot):
        self.inputs["max_dec_len"][slot] = 0

    def set_lengths(self, slot, new, cached):
        """Makes it a decode slot, or with no new token an idle one."""
        for name, value in (("this_time", new), ("decoder", cached), ("encoder", 0)):
            lengths = read(self.inputs[f"seq_lens_{name}"])
            lengths[slot] = value
            write(self.inputs[f"seq_lens_{name}"], lengths)

    def step(self, sample=True):
        """execute_model(), to its end or to the model's. Returns the model's output."""
        hidden, rows = [], int(self.lengths()[0].sum())

        def keep(layer, inputs, output):
            hidden.append(output)
            if not sample:
                raise _ForwardEnded

        model = self.runner.model
        hook = model.register_forward_post_hook(keep)
        with contextlib.suppress(_ForwardEnded):
            self.runner.execute_model([], self.running)
        hook.remove()
        return hidden[0][:rows]

    def logits(self, hidden):
        compute = self.runner.model.compute_logits
        return compute(hidden, *[self.runner.forward_meta][: compute.__code__.co_argcount - 2]).numpy()
