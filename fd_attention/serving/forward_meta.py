"""A step in the form that FastDeploy hands its backends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_attention.core.plan import Lengths, LengthsForm, Metadata
from fd_attention.runtime import frameworks
from fd_attention.runtime.frameworks import Tensor
from fd_attention.serving.bounds import Bounds

TakeMask = Callable[[Any], NDArray[np.int32]]  # is told of a caller's attn_mask, and gives seq_lens_encoder


@dataclass
class ForwardMeta:
    """The fields of FastDeploy's ForwardMeta that describe a step, under the same names.

    Set `attn_mask` to verify draft trees. Its Step then follows: see Step.forward_meta().
    """

    ids_remove_padding: Tensor
    seq_lens_encoder: Tensor
    seq_lens_decoder: Tensor
    seq_lens_this_time: Tensor
    cu_seqlens_q: Tensor
    batch_id_per_token: Tensor
    block_tables: Tensor
    caches: Sequence[Tensor]
    rotary_embs: Tensor | None
    forward_mode: int = 3  # MIXED

    @classmethod
    def _of(cls, fields: Mapping[str, Any], bounds: Bounds, take_mask: TakeMask | None) -> "ForwardMeta":
        """`fields` may have an attn_mask."""
        meta = cls.__new__(cls)
        vars(meta).update(fields, fd_attention_guard=bounds, _take_mask=take_mask)
        return meta

    def __setattr__(self, name: str, value: Any) -> None:
        bounds: Bounds | None = vars(self).get("fd_attention_guard")
        if bounds is not None and name == "attn_mask":
            if (take_mask := vars(self)["_take_mask"]) is None:
                raise ValueError(
                    "ForwardMeta: a step with drafts or buffers makes its own attn_mask; give it every tree "
                    "as Step(drafts=...)"
                )
            self.seq_lens_encoder = frameworks.from_numpy(self.block_tables, take_mask(value))
            if isinstance(value, np.ndarray):
                value = frameworks.from_numpy(self.block_tables, value)
        elif bounds is not None:
            bounds.check_field("ForwardMeta", name, value)
        super().__setattr__(name, value)

    def _describe(self) -> tuple[Lengths, Metadata]:
        """For a layer that takes this in place of a Batch."""
        offsets, tree = (getattr(self, name, None) for name in ("attn_mask_offsets", "attn_mask"))
        lengths = Lengths(LengthsForm.SLOTS, self.seq_lens_this_time, self.seq_lens_decoder)
        return lengths, Metadata(self.block_tables, offsets, tree, self.seq_lens_encoder)
