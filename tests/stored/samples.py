"""What the samples beside this file were made from. `python samples.py FOLDER` makes a release's own.

v1/ is from 312f186, and is never made again.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle

import fd_attention as fda
from fd_attention.transfer import _ticket

HEADS, DIM, TOKENS = 2, 32, 19
BACKEND = fda.FlashAttentionBackend(
    SimpleNamespace(model_config=SimpleNamespace(), cache_config=SimpleNamespace(block_size=16)),
    1,
    HEADS,
    DIM,
)
# For each of FastDeploy's cache formats: a token's bytes, and how many scales a layer has.
FORMATS = {
    "none": (0, 0),
    "cache_int8": (DIM, 1),
    "cache_fp8": (DIM, 1),
    "cache_int4_zp": (DIM // 2, DIM),
    "block_wise_fp8": (DIM, 0),
}


def rows(*shape):
    """In eighths, so that every back end stores the same codes."""
    return paddle.to_tensor((np.arange(np.prod(shape)) * 37 % 29 - 14).reshape(shape) / 8, "float32")


def step():
    return [paddle.to_tensor(x, "int32") for x in ([0, TOKENS], [TOKENS], [[1, 0]])]


def blank(name):
    width, _ = FORMATS[name]
    caches = [paddle.zeros([2, 1, 16, width or DIM], "uint8" if width else "float32") for _ in "kv"]
    return caches + [paddle.zeros([2, 1, 16]) for _ in "kv" * (name == "block_wise_fp8")]


def backend_layer(name):
    def layer(qkv, new, cached, table, caches):
        fields, count = {"layer_id": 0, "sliding_window": 9, "cache_quant_type_str": name}, FORMATS[name][1]
        for field, value in (("scale", 4.0), ("out_scale", 0.25), ("zp", 1.0))[
            : 2 + (count > 1) if count else 0
        ]:
            fields |= {f"cache_{side}_{field}": paddle.full([count], value) for side in "kv"}
        meta = SimpleNamespace(
            seq_lens_this_time=new, seq_lens_decoder=cached, block_tables=table, caches=caches
        )
        return BACKEND.forward(None, None, None, qkv, None, None, SimpleNamespace(**fields), meta)

    return layer


def backend_inputs(name):
    _, new, table = step()
    return [rows(TOKENS, (HEADS + 2) * DIM), new, 0 * new, table, blank(name)]


def core_layer(q, k, starts, lengths, table, caches):
    batch = fda.Batch(starts, lengths, table)
    fda.write_cache(k, -k, *caches, batch)
    out, lse = fda.paged_attention(q, *caches, batch, block_sparse=fda.BlockSparse(16, 1, 2), return_lse=True)
    return out + lse.unsqueeze(-1)


MODELS = {
    "backend": (backend_layer("none"), lambda: backend_inputs("none")),
    "backend_int8": (backend_layer("cache_int8"), lambda: backend_inputs("cache_int8")),
    "core": (core_layer, lambda: [rows(TOKENS, HEADS, DIM), rows(TOKENS, 1, DIM), *step(), blank("none")]),
}


def pages():
    """Every format's caches after a write, by name."""
    found = {}
    for name in FORMATS:
        backend_layer(name)(*(inputs := backend_inputs(name)))
        found |= {f"{name}_{i}": cache.numpy() for i, cache in enumerate(inputs[-1])}
    for name, width, dtype in (
        ("plain", 576, "float32"),
        ("fp8", 576, "uint8"),
        ("fp8_ds_mla", 656, "uint8"),
    ):
        cache, index_cache = paddle.zeros([2, 16, width], dtype), paddle.zeros([2, 16, 132], "uint8")
        index = {"index_k": rows(TOKENS, 128), "index_cache": index_cache}
        fda.write_mla_cache(rows(TOKENS, 512), rows(TOKENS, 64), cache, fda.Batch(*step()), **index)
        found |= {f"mla_{name}": cache.numpy(), "mla_index": index_cache.numpy()}
    return found


def ticket():
    place = json.dumps(fda.transfer.CacheLayout("plain", page_size=16, by_head=[blank("none")])._place)
    return _ticket.Ticket("receiver", "00ff", place, 30.0, 7, 40, 1, [5, 2])


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    for name, (function, inputs) in MODELS.items():
        results[name] = function(*inputs()).numpy()
        specs = paddle.utils.map_structure(lambda x: paddle.static.InputSpec(x.shape, x.dtype), inputs())
        paddle.jit.save(
            paddle.jit.to_static(function, specs, full_graph=True, backend=None), str(folder / name)
        )
    np.savez_compressed(folder / "results.npz", **results)
    np.savez_compressed(folder / "pages.npz", **pages())
    (folder / "ticket").write_bytes(ticket().encode())
