"""The ops that list tiles for FastDeploy's own kernels. They run on the host."""

import numpy as np

from fd_attention.core.checks import INT32_MAX, describe, whole_number
from fd_attention.core.graphs import between_graphs
from fd_attention.integrations.fastdeploy.host_tensors import (
    Integers,
    count_entries,
    count_of,
    host_view,
    max_lengths,
    read_lengths,
)
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor
from fd_attention.runtime.kernels import is_capturing


@between_graphs
def get_block_shape_and_split_kv_block(
    seq_lens_encoder: Tensor, seq_lens_decoder: Tensor, seq_lens_this_time: Tensor,
    decoder_batch_ids: Tensor, decoder_tile_ids_per_batch: Tensor, decoder_num_blocks_cpu: Tensor,
    decoder_num_blocks_device: Tensor, decoder_chunk_size_device: Tensor, max_len_tensor_cpu: Tensor,
    encoder_batch_ids: Tensor, encoder_tile_ids_per_batch: Tensor, encoder_num_blocks_x_cpu: Tensor,
    kv_batch_ids: Tensor, kv_tile_ids_per_batch: Tensor, kv_num_blocks_x_cpu: Tensor,
    encoder_block_shape_q: int, decoder_block_shape_q: int, group_size: int, block_size: int,
) -> None:  # fmt: skip
    """Fills max_len_tensor_cpu, and the decoder, encoder and kv lists of (slot, tile) with their counts.

    A list is cut to its buffer, but its count is the full one. A buffer or count may be None. This waits for
    the device, so during a graph capture it fills nothing.
    """
    call = "get_block_shape_and_split_kv_block"
    encoder_rows = whole_number(call, "encoder_block_shape_q", encoder_block_shape_q, 1)
    decoder_rows = whole_number(call, "decoder_block_shape_q", decoder_block_shape_q, 1)
    group = whole_number(call, "group_size", group_size, 1)
    page = whole_number(call, "block_size", block_size, 1)
    maxima = host_view(call, "max_len_tensor_cpu", max_len_tensor_cpu, 6)
    decoder_count, encoder_count, kv_count = (
        np.zeros(1, np.int32) if tensor is None else host_view(call, name, tensor, 1)
        for name, tensor in (
            ("decoder_num_blocks_cpu", decoder_num_blocks_cpu),
            ("encoder_num_blocks_x_cpu", encoder_num_blocks_x_cpu),
            ("kv_num_blocks_x_cpu", kv_num_blocks_x_cpu),
        )
    )
    buffers = {
        "decoder_batch_ids": decoder_batch_ids, "decoder_tile_ids_per_batch": decoder_tile_ids_per_batch,
        "encoder_batch_ids": encoder_batch_ids, "encoder_tile_ids_per_batch": encoder_tile_ids_per_batch,
        "kv_batch_ids": kv_batch_ids, "kv_tile_ids_per_batch": kv_tile_ids_per_batch,
        "decoder_num_blocks_device": decoder_num_blocks_device,
    }  # fmt: skip
    arguments = describe(call, seq_lens_this_time=seq_lens_this_time, **buffers)
    room = {name: count_entries(arguments, name) if name in arguments else 0 for name in buffers}
    if is_capturing(arguments.device, seq_lens_this_time):
        return

    def fill(name: str, values: Integers) -> None:
        if size := min(room[name], len(values)):
            target = buffers[name].reshape([-1])
            target[:size] = frameworks.from_numpy(target, values[:size].astype(np.int32))

    def fill_list(kind: str, counts: Integers) -> int:
        names = (f"{kind}_batch_ids", f"{kind}_tile_ids_per_batch")
        for name, values in zip(names, _tiles(counts, max(room[name] for name in names)), strict=True):
            fill(name, values)
        return min(int(counts.sum()), INT32_MAX)

    new, prompt, cached = read_lengths(call, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder)
    maxima[:], prefill = max_lengths(new, prompt, cached), prompt > 0
    if cached.any():
        if room["decoder_batch_ids"]:
            decoder_batch_ids[:] = -1  # FastDeploy's decode kernels stop at this
        decoder_count[0] = fill_list("decoder", _ceil_div(new * group, decoder_rows) * ~prefill)
        fill("decoder_num_blocks_device", decoder_count.astype(np.int64))
    if prefill.any():
        encoder_count[0] = fill_list("encoder", _ceil_div(prompt * group, encoder_rows))
        kv_count[0] = fill_list("kv", _ceil_div(prompt + cached % page, page) * prefill)


@between_graphs
def pre_cache_len_concat(
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_this_time: Tensor,
    max_dec_len: int | Tensor = 0,
    block_size: int = 64,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Lays out contiguous K and V: a prefill slot's cached and new tokens, and any other slot's new ones.

    Returns:
        cu_seqlens_k [slots + 1]; the slot and the tile of each page of those prefixes, both cut or padded
        with 0 to slots * ceil(max_dec_len / block_size) entries; and on the host, the number of those pages
        and cu_seqlens_k's last entry.
    """
    call = "pre_cache_len_concat"
    page = whole_number(call, "block_size", block_size, 1)
    pages_each = -(-count_of(call, "max_dec_len", max_dec_len) // page)
    new, prompt, cached = read_lengths(call, seq_lens_this_time, seq_lens_encoder, seq_lens_decoder)
    prefix, room = cached * (prompt > 0), len(new) * pages_each
    sums, counts = np.append(0, np.cumsum(prefix + new)), _ceil_div(prefix, page)
    if sums[-1] > INT32_MAX:
        raise ValueError(f"{call}: the slots have {sums[-1]} keys in all, more than int32 can count")
    slots, tiles = (np.pad(values, (0, room - len(values))) for values in _tiles(counts, room))

    def tensor(values: Integers, host: bool = False) -> Tensor:
        return frameworks.from_numpy(seq_lens_this_time, values.astype(np.int32), host)

    return (
        tensor(sums),
        tensor(slots),
        tensor(tiles),
        tensor(counts.sum(keepdims=True), True),
        tensor(sums[-1:], True),
    )


def _ceil_div(counts: Integers, by: int) -> Integers:
    return -(-counts // by)


def _tiles(counts: Integers, most: int) -> tuple[Integers, Integers]:
    """The slot of each of the first tiles, and its number within that slot."""
    ends, index = np.cumsum(counts), np.arange(min(counts.sum(), most))
    slots = np.searchsorted(ends, index, "right")
    return slots, index - (ends - counts)[slots]
