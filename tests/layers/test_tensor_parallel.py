"""Two ranks under paddle.distributed, each with half the heads, against one rank with all of them.

As a program, this file is one rank.
"""

import os

from ranks import run_ranks

RANKS, DIM = 2, 64
# The last has one KV head, which both ranks then hold.
MODELS = [((8, 4), "none"), ((8, 2), "cache_int8"), ((4, 2), "block_wise_fp8"), ((4, 1), "none")]


def test_two_ranks_with_half_the_heads_equal_one_rank():
    printed = run_ranks(
        RANKS, __file__, FLAGS_fmt_write_cache_completed_signal="1", INFERENCE_MSG_QUEUE_ID="77",
        FDA_ALL_INSTANCES="1", FD_DETERMINISTIC_MODE="1",
    )  # fmt: skip
    assert printed.count("equal\n") == RANKS * len(MODELS), printed


def run_rank():
    import messager
    import numpy as np
    import paddle
    import paddle.distributed as dist
    from assertions import assert_same_bits
    from devices import BF16, FP32, PaddleDevice
    from masks import random_sinks
    from runner import Runner, random_bias, random_cache
    from signalling import prefills
    from steps import MIXED

    import fd_attention as fda

    dist.init_parallel_env()
    rank, device = dist.get_rank(), PaddleDevice(paddle, "portable")

    def mine(array, heads, axis):
        return np.split(array, RANKS, axis)[rank] if heads >= RANKS else array

    for (heads, kv_heads), format in MODELS:

        def my_qkv(array, heads=heads, kv_heads=kv_heads):
            parts = np.split(array, [heads * DIM, (heads + kv_heads) * DIM], -1)
            return np.concatenate(list(map(mine, parts, (heads, kv_heads, kv_heads), [-1] * 3)), -1)

        layer = random_cache(format, kv_heads, DIM)
        my_layer = {
            name: mine(x, kv_heads, 0) if isinstance(x, np.ndarray) else x for name, x in layer.items()
        }
        layer |= {"qkv_bias": random_bias((heads, kv_heads), DIM), "sinks": random_sinks(heads, BF16)}
        my_layer |= {"qkv_bias": my_qkv(layer["qkv_bias"]), "sinks": mine(layer["sinks"], heads, 0)}
        my_heads = (heads // RANKS, max(kv_heads // RANKS, 1))
        whole = Runner(device, MIXED, [layer], (heads, kv_heads), DIM)
        part = Runner(device, MIXED, [my_layer], my_heads, DIM)
        vars(part.config.parallel_config).update(
            pd_disaggregation_mode="per_chunk", tensor_parallel_size=RANKS, tensor_parallel_rank=rank
        )
        part.backend = fda.FlashAttentionBackend(part.config, *my_heads[::-1], DIM)
        caches = [name for name in whole.arrays if name.startswith(("key", "value"))]
        my_caches = {name: mine(whole.arrays[name], kv_heads, 1) for name in caches}
        part.load(part.step, qkv0=my_qkv(whole.arrays["qkv0"]), **my_caches)

        (want,), (out,), gathered = whole.check(), part.run(), []
        dist.all_gather(gathered, out.astype("float32"))
        assert_same_bits(paddle.concat(gathered, 1).numpy(), want.astype(FP32))
        for name in caches:
            written = mine(device.numpy(whole.tensors[name]), kv_heads, 1)
            assert_same_bits(device.numpy(part.tensors[name]), np.ascontiguousarray(written), name)
        key = messager.queue_key(77, rank)
        assert (messager.receive(key), messager.receive(key)) == ((0, prefills(part.step)), None)
        os.write(1, b"equal\n")
    dist.barrier()


if __name__ == "__main__":
    run_rank()
