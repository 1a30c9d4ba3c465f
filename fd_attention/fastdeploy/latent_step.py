"""What the backends for MLA keep of a step: its batches, and its lengths on the host."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fd_attention.core.batch import AdapterBatch, Batch
from fd_attention.core.checks import UnsupportedOptionError
from fd_attention.core.operands import Caller
from fd_attention.core.plan import Lengths, LengthsForm, Metadata, Select
from fd_attention.fastdeploy.step import SlotBatch
from fd_attention.ops._batch import Flags
from fd_attention.ops._host import Integers, read, read_lengths
from fd_attention.runtime import frameworks


class HostLengths(NamedTuple):
    new: Integers
    prompt: Integers
    cached: Integers


class LatentStep:
    def __init__(self, caller: Caller, forward_meta: Any, flags: Flags) -> None:
        self.every, self.prompts, self.decodes = (
            SlotBatch(forward_meta, flags, caller, part) for part in Select
        )
        self.last_call = (-1, False)  # its layer_id, and whether it was for decodes
        self._caller, self._flags = caller, flags
        self._key_sums = getattr(forward_meta, "cu_seqlens_k", None)
        self._packed: dict[tuple[int, int], Batch] = {}

    @property
    def is_captured(self) -> bool:
        return self.every._context() < 0

    @functools.cached_property
    def host(self) -> HostLengths:
        """Reading it waits for the device."""
        lengths, prompt = self.every._lengths, self.every._metadata.prompt
        return HostLengths(*read_lengths(self._caller.call, lengths.new, prompt, lengths.kv))

    def refuse_prefixes(self, cause: str) -> None:
        new, prompt, cached = self.host
        if (slots := np.flatnonzero((new > 0) & (prompt > 0) & (cached > 0))).size:
            raise UnsupportedOptionError(
                f"{self._caller.call}: the prompt in slot {slots[0]} follows {cached[slots[0]]} cached "
                f"tokens, but {cause}. Turn off prefix caching and chunked prefill"
            )

    def packed(self, tokens: int, keys: int) -> Batch:
        """The prompts, over the rows of a k and v that the model has expanded."""
        if self.is_captured:
            raise UnsupportedOptionError(f"{self._caller.call}: a CUDA graph cannot capture the prefill call")
        if (tokens, keys) not in self._packed:
            sums = np.append(0, np.cumsum(self.host.new))
            q, k = (
                frameworks.from_numpy(self.every._any, array.astype(np.int32))
                for array in (sums, self._key_starts(sums, tokens, keys))
            )
            lengths = Lengths(LengthsForm.PACKED, q, select=Select.PREFILL, key_starts=k, key_rows=keys)
            metadata = Metadata(prompt=self.every._metadata.prompt)
            self._packed[tokens, keys] = AdapterBatch(self._caller, lengths, metadata, self._flags)
        return self._packed[tokens, keys]

    def _key_starts(self, sums: Integers, tokens: int, keys: int) -> Integers:
        """Later models put each slot's cached keys before its new ones, as cu_seqlens_k says. Earlier ones
        expand the step's own rows, whatever it says."""
        call, (new, prompt, cached) = self._caller.call, self.host
        if self._key_sums is not None:
            starts = read(call, cu_seqlens_k=self._key_sums)[0][: len(sums)]
            whole = len(starts) == len(sums) and (np.diff(starts) == cached + new)[prompt > 0].all()
            if whole and starts[-1] == keys:
                return starts
        if keys != tokens:
            raise ValueError(
                f"{call}: k has {keys} rows, but must have q's {tokens}, or else each prompt's cached and "
                "new tokens where forward_meta.cu_seqlens_k says"
            )
        self.refuse_prefixes("k and v have only the new ones, as older versions of the model pass them")
        return sums
