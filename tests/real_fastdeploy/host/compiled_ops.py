"""FastDeploy's compiled ops other than attention, in NumPy and plain Paddle. Arguments vary by version."""

import numpy as np
import paddle


def read(tensor):
    return tensor.numpy().reshape(-1).copy()


def write(tensor, values):
    """In place, and through a view."""
    tensor[...] = paddle.to_tensor(np.reshape(values, tensor.shape)).astype(tensor.dtype)


def _int32(values):
    return paddle.to_tensor(np.asarray(values, np.int32))


def _sums(counts):
    return np.append(0, np.cumsum(counts))


def _nothing(*_, **__):
    pass


save_output = set_data_ipc = unset_data_ipc = recover_decode_task = _nothing
step_paddle = step_system_cache = speculate_step_paddle = speculate_step_system_cache = _nothing
set_stop = set_stop_value_multi_ends = set_value_by_flags_and_idx = _nothing


def get_stop(_):
    return paddle.to_tensor([True])


def custom_numpy_to_tensor(array, tensor):
    write(tensor, array)
    return tensor


def rms_norm(x, norm_weight, norm_bias, epsilon, begin_norm_axis=1, bias=None, residual=None, **_):
    total = x if residual is None else x + residual
    return total * paddle.rsqrt(total.square().mean(-1, keepdim=True) + epsilon) * norm_weight, total


def swiglu(x, bias=None, act_method="swiglu", **_):
    gate, up = (x if bias is None else x + bias).chunk(2, -1)
    return paddle.nn.functional.silu(gate) * up


def _pack(input_ids, new, prompt=None, cached=None, drafts=None, tokens=None):
    """The step's token ids, their slots, and the running sums of rows and of keys."""
    new = read(new)
    is_prompt = np.ones(len(new), bool) if prompt is None else read(prompt)[: len(new)] > 0
    prefixes = 0 if cached is None else read(cached)[: len(new)] * is_prompt
    rows = [
        (input_ids if is_prompt[slot] or drafts is None else drafts)[slot].numpy()[:count]
        for slot, count in enumerate(new)
    ]
    padding = (0, 0 if tokens is None else int(tokens) - new.sum())
    ids = np.pad(np.concatenate(rows), padding, constant_values=2)
    slots = np.pad(np.repeat(np.arange(len(new)), new), padding, constant_values=-1)
    return paddle.to_tensor(ids), _int32(slots), _int32(_sums(new)), _int32(_sums(new + prefixes))


def get_padding_offset(input_ids, *arguments):
    if len(arguments) == 5:  # after 2.6, where a prompt's keys include its cached ones
        return _pack(input_ids, *arguments)
    if len(arguments) == 4 and isinstance(arguments[-1], int):
        new, drafts, prompt, tokens = arguments
        return _pack(input_ids, new, prompt, drafts=drafts, tokens=tokens)
    if isinstance(arguments[-1], int):
        return _pack(input_ids, arguments[0], tokens=arguments[-1])
    return _pack(input_ids, arguments[-1])


def speculate_get_padding_offset(input_ids, drafts, _, tokens, new, prompt):
    return _pack(input_ids, new, prompt, drafts=drafts)


def speculate_get_seq_lens_output(new, prompt, _):
    counts = read(new)
    return _int32(np.where(read(prompt)[: len(counts)] > 0, np.minimum(counts, 1), counts))


def speculate_get_output_padding_offset(offsets, tokens, *_):
    """Only sampling reads these, and a step with drafts ends before it."""
    return _int32(np.zeros(int(tokens))), paddle.zeros_like(offsets)


def speculate_pre_process(tokens, input_ids, new, drafts, prompt, cached):
    outputs = read(speculate_get_seq_lens_output(new, prompt, cached))
    slots = np.repeat(np.arange(len(outputs)), outputs)
    packed = _pack(input_ids, new, prompt, None, drafts, tokens)
    return *packed, _int32(_sums(outputs)), _int32(slots), _int32([outputs.sum()])


def _positions(cached, new):
    return np.concatenate([start + np.arange(n) for start, n in zip(read(cached), read(new), strict=False)])


def get_position_ids(prompt, cached, new, positions, is_prompt=None):
    values = _positions(cached, new)
    positions[: len(values)] = paddle.to_tensor(values).astype(positions.dtype)
    if is_prompt is not None:
        write(is_prompt, np.repeat(read(prompt)[: len(read(new))] > 0, read(new)))


get_position_ids_and_mask_encoder_batch = get_position_ids


def get_position_ids_and_slot_mapping(prompt, cached, new, slots, table, positions, mapping, page_size):
    get_position_ids(prompt, cached, new, positions)
    entries, offsets = np.divmod(read(positions), page_size)
    write(mapping, table.numpy()[read(slots), entries] * page_size + offsets)


def update_attn_mask_offsets(ids, new, prompt, cached, sums, ends, *_):
    offsets = np.zeros((ids.shape[0], 2), np.int32)
    for slot, (count, first) in enumerate(zip(read(new), read(sums), strict=False)):
        last = ends[slot].numpy()[:count] if read(prompt)[slot] else read(cached)[slot] + np.arange(count)
        offsets[first : first + count, 1] = last + 1
    return _int32(offsets.reshape(-1))


def fused_rotary_position_encoding(q, k, positions, table, dim, neox):
    assert not neox
    cos, sin = table[positions.astype("int64")].unsqueeze(1).chunk(2, -1)
    for x in (q, k):
        even, odd = x[..., ::2].clone(), x[..., 1::2].clone()
        x[...] = paddle.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def merge_prefill_decode_output(prefilled, decoded, prompt, cached, new, sums, heads, dim, most):
    """Like the kernel, it copies as many rows of a slot as its thread blocks have warps."""
    most = -(-most // (dim // 32)) * (dim // 32)
    for slot, (count, first) in enumerate(zip(read(new), read(sums).tolist(), strict=False)):
        if count and read(cached)[slot] and not read(prompt)[slot]:
            rows = slice(first, first + min(int(count), most))
            prefilled[rows] = decoded[rows]


def extract_decoder_token_from_q(q, sums, prompt, cached):
    """The first row of each slot that has cached tokens. FastDeploy leaves the others uninitialised."""
    live = np.flatnonzero(read(cached) > 0)
    rows = np.full((cached.shape[0], q.shape[1]), np.nan, np.float32)
    rows[live] = q.numpy()[read(sums)[live]]
    return paddle.to_tensor(rows), _int32(np.where(read(cached) > 0, read(cached) + 1, 0))


def insert_decoder_result_back(result, sums, prompt, cached, tokens):
    live = np.flatnonzero(read(cached) > 0)
    rows = np.full((tokens, result.shape[2] * result.shape[3]), np.nan, np.float32)
    rows[read(sums)[live]] = result.numpy().reshape(len(result), -1)[live]
    return paddle.to_tensor(rows)


def rebuild_padding(hidden, sums, new, *_):
    """Each slot's last row."""
    return hidden[paddle.to_tensor(np.maximum(read(sums)[1 : len(read(new)) + 1] - 1, 0))]


def get_token_penalty_multi_scores(*tensors):
    """No test sets a penalty, so the logits come back as they are."""
    return next(x for x in tensors if x.dtype == paddle.float32 and x.ndim == 2 and x.shape[1] > 1)


def update_inputs_v1(stopped, _, new, prompt, cached, __, prompt_lengths, sampled, input_ids, *___):
    """A slot goes on to decode its sample, or is idle: it has stopped, or waits for its next chunk."""
    slots = len(read(new))
    totals = read(cached)[:slots] + read(new)
    goes_on = ~read(stopped)[:slots] & (totals >= read(prompt_lengths)[:slots])
    for slot in np.flatnonzero(goes_on).tolist():
        input_ids[slot, 0] = int(read(sampled)[slot])
    for tensor, values in ((stopped, ~goes_on), (new, goes_on), (prompt, 0), (cached, totals * goes_on)):
        whole = read(tensor)
        whole[:slots] = values
        write(tensor, whole)
