"""merge_prefill_decode_output, in the framework's own operations."""

from fd_attention.core.checks import describe, whole_number
from fd_attention.core.graphs import between_graphs
from fd_attention.integrations.fastdeploy.host_tensors import count_entries, count_of
from fd_attention.runtime import frameworks, gradients
from fd_attention.runtime.frameworks import Tensor

_CALL = "merge_prefill_decode_output"


@between_graphs
def merge_prefill_decode_output(
    encoder_res: Tensor, decoder_res: Tensor,
    seq_lens_encoder: Tensor, seq_lens_decoder: Tensor, seq_lens_this_time: Tensor, cu_seq_q: Tensor,
    head_num: int, head_dim: int, max_token: int,
) -> Tensor:  # fmt: skip
    """Copies the first `max_token` rows of each decode slot into encoder_res, in place, and returns that.

    A decode slot has no prompt tokens and some cached ones. Nothing is read on the host.
    """
    lengths = {
        "seq_lens_encoder": seq_lens_encoder, "seq_lens_decoder": seq_lens_decoder,
        "seq_lens_this_time": seq_lens_this_time, "cu_seq_q": cu_seq_q,
    }  # fmt: skip
    arguments = describe(_CALL, encoder_res=encoder_res, decoder_res=decoder_res, **lengths)
    width = whole_number(_CALL, "head_num", head_num, 1) * whole_number(_CALL, "head_dim", head_dim, 1)
    max_token, result = count_of(_CALL, "max_token", max_token), arguments["encoder_res"]
    tokens = result.shape[0] if result.shape else 1
    for name in ("encoder_res", "decoder_res"):
        arguments.expect_dense(name, tokens * width, result.dtype, hint=": tokens * head_num * head_dim")
    if width * result.item_bytes % 4:
        raise arguments.error(f"a row has {width * result.item_bytes} bytes, but needs a multiple of 4")
    slots = min(count_entries(arguments, name) for name in ("seq_lens_encoder", "seq_lens_this_time"))
    for name in lengths:
        count_entries(arguments, name, slots)
    if tokens and slots:
        prompt, cached, new, starts = (tensor.reshape([-1])[:slots] for tensor in lengths.values())
        # Every row against every slot: no search, since the tail of cu_seq_q may be stale.
        place = frameworks.arange(cu_seq_q, tokens)[:, None] - starts
        chosen = ((place >= 0) & (place < max_token) & (place < new) & ((prompt <= 0) & (cached > 0))).any(1)
        target, source = (x.detach().reshape([tokens, width]) for x in (encoder_res, decoder_res))
        frameworks.copy_rows(target, source, chosen)
    if gradients.are_due(encoder_res, (encoder_res, decoder_res)):
        gradients.refuse(_CALL, [encoder_res], (encoder_res, decoder_res))
    return encoder_res
