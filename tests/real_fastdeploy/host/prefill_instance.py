"""A prefill instance: FastDeploy's runner and its cache messager, whose transport only records."""

import logging
import queue
import re
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import binding
import compiled_ops
import numpy as np
import paddle
from worker import Worker, make_config

from fd_attention.integrations.fastdeploy.signals import destinations

sys.path.append(str(Path(__file__).parents[2] / "support"))
import messager

_PATIENCE_SECONDS = 20
_LEAD_SECONDS = 0.05  # in which the messager would send a layer that was announced too early


def serve(model, requests, steps, key, queue_id, rank, device_id, flags, on_our_ops=False):
    """Prefills `requests`, each a slot, a length and its pages. A step lists (request, begin, end), and
    must leave some page to send.

    Returns the messages on the queue, the requests that the messager finished, and its errors. Also, for each
    page that it sent: the step, the layer, the page, and whether the copy is the finished page.
    `on_our_ops` is for a stock backend.
    """
    _name_the_version()
    if on_our_ops:
        binding.bind()
    config = make_config(model, flags, splitwise_role="prefill", engine_worker_queue_port=queue_id)
    config.parallel_config.local_data_parallel_id = rank
    _stand_in_for_shared_caches()
    worker = Worker(config)
    assert destinations._queue_key(rank) == key, "the signals would go to a queue that nothing reads"
    link = _Messager(worker, key, rank, device_id)
    tokens = np.load(Path(model, "expected.npz"))["tokens"]
    last_steps = {request: number for number, step in enumerate(steps) for request, _, _ in step}
    for link.step, step in enumerate(steps):
        for request, begin, end in step:
            slot, length, pages = requests[request]
            if not begin:
                link.register(request, slot, length, pages, last_steps[request])
            worker.schedule(slot, tokens[request, :length], begin, end, pages)
            if end == length:
                worker.stop_after_next_step(slot)
        worker.step()
        link.wait_for(len(link.caches) - 1)
        _wait_until(lambda: len(link.finished) == sum(last <= link.step for last in last_steps.values()))
    time.sleep(_LEAD_SECONDS)

    def is_whole(layer, page, copies):
        pairs = zip(copies, link.caches[layer], strict=True)
        return all(copy.any() and np.array_equal(copy, cache[page].numpy()) for copy, cache in pairs)

    return {
        "backend": type(worker.backend).__module__.partition(".")[0],
        "sent": [(step, layer, page, is_whole(layer, page, data)) for step, layer, page, data in link.sent],
        "messages": link.messages,
        "finished": link.finished,
        "errors": link.errors,
    }


def _name_the_version():
    """A build would. A source tree calls itself "Unknown"."""
    import fastdeploy

    setup = Path(fastdeploy.__file__).parents[1] / "setup.py"
    fastdeploy.__version__ = re.search(r'"FASTDEPLOY_VERSION", "(.+)"', setup.read_text(encoding="utf-8"))[1]


def _stand_in_for_shared_caches():
    """On a prefill instance the messager's process makes the caches, and the runner waits for them."""
    from fastdeploy.worker.gpu_model_runner import GPUModelRunner

    def initialize(runner, *args, **keywords):
        runner.cache_ready_signal.value[:] = 1
        return initialize_kv_cache(runner, *args, **keywords)

    initialize_kv_cache, GPUModelRunner.initialize_kv_cache = GPUModelRunner.initialize_kv_cache, initialize
    compiled_ops.share_external_data = lambda like, _, shape: paddle.zeros(shape, like.dtype)


def _wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the messager is still waiting for a signal")
        time.sleep(0.002)


class _Messager:
    """FastDeploy's class for the config's mode, in threads of this process. This is its engine's queue, its
    RDMA transport and its compiled reader."""

    def __init__(self, worker, key, rank, device_id):
        from fastdeploy.cache_manager import cache_messager as module

        self.sent, self.messages, self.finished, self.errors = [], [], [], []
        self.step, self._news, self._key, self._rank = 0, queue.SimpleQueue(), key, rank
        self._per_chunk = worker.config.parallel_config.pd_disaggregation_mode == "per_chunk"
        layers, caches = worker.config.model_config.num_hidden_layers, worker.inputs["caches"]
        each = len(caches) // layers
        self.caches = [caches[layer * each :][:each] for layer in range(layers)]
        named = {
            f"{kind}_caches_{layer}_rank0_device{device_id}": cache
            for layer in range(layers)
            for kind, cache in zip(("key", "value"), self.caches[layer], strict=False)
        }
        module.logger = logging.getLogger("messager")
        module.logger.error = self.errors.append
        module.EngineWorkerQueue = module.RDMACommManager = lambda *_, **__: self
        module.get_output_kv_signal = self.get_output_kv_signal
        kind = module.CacheMessagerV1 if self._per_chunk else module.CacheMessager
        self._real = kind("prefill", "rdma", "", 0, rank, named, 0, 1, layers, device_id)
        threading.Thread(target=self._real.prefill_layerwise_send_cache_thread, daemon=True).start()
        # The older class resets both words as it starts.
        _wait_until(lambda: self._per_chunk or hasattr(self._real, "last_step_idx"))
        self._pace(worker.runner.model)

    def wait_for(self, layer):
        """Until the messager has sent pages of this layer in this step."""
        _wait_until(lambda: any(sent[:2] == (self.step, layer) for sent in self.sent))

    def _pace(self, model):
        """A layer starts only once the last one is on its way, and late enough to expose an early signal."""

        def pause(number):
            if number:
                self.wait_for(number - 1)
            time.sleep(_LEAD_SECONDS)

        for name, layer in model.named_sublayers():
            if found := re.search(r"layers\.(\d+)\.self_attn$", name):
                layer.register_forward_pre_hook(lambda *_, number=int(found[1]): pause(number))

    def register(self, request, slot, length, pages, last_step):
        """As the prefill engine and then the decode engine describe a request."""
        name = {"request_id": str(request)}
        source = {"src_block_ids": pages, "need_prefill_tokens": length}
        source["current_id"] = slot if self._per_chunk else last_step
        target = {"dest_block_ids": pages, "transfer_protocol": "rdma", "ip": "", "rdma_ports": [0]}
        self._news.put([name | source, name | target])
        _wait_until(lambda: "status" in self._real.cache_info.get(str(request), ()))

    def get_output_kv_signal(self, buffer, rank, wait):
        assert rank == self._rank
        while not (message := messager.receive(self._key)) and wait:
            time.sleep(0.001)
        words = [-1, -1]
        if message:
            self.messages.append(message)
            counter, slots = message
            words = [len(slots), counter, *np.ravel(slots)]
        buffer[: len(words)] = paddle.to_tensor(np.array(words, np.int32))

    def write_cache(self, _, __, pages, ___, layer):
        for page in map(int, pages):
            copies = [cache[page].numpy().copy() for cache in self.caches[layer]]
            self.sent.append((self.step, layer, page, copies))
        return 0

    def connect(self, *_):
        return True

    def get_cache_info(self):
        return [] if self._news.empty() else self._news.get()

    def get_connect_rdma_task(self):
        threading.Event().wait()  # none ever comes

    def put_finished_add_cache_task_req(self, _):
        pass

    def put_finished_req(self, requests):
        self.finished += requests

    cache_info_barrier = finish_add_cache_task_barrier = SimpleNamespace(wait=lambda: None)
    begin_send_cache_barrier = finish_send_cache_barrier = cache_info_barrier
