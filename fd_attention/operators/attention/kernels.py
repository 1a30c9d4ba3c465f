"""The GPU libraries of attention. The write's kernels serve every shape, and are among the common ones."""

from typing import NamedTuple

from fd_attention.core.layout import FORMATS
from fd_attention.runtime import libraries
from fd_attention.runtime.libraries import Library


class Variant(NamedTuple):
    """All that a GPU's attention kernel is compiled for."""

    dtype: str
    qk_dim: int
    v_dim: int
    format: str = "plain"
    invariant: bool = False
    adjusts: bool = False  # has a soft cap, ALiBi, or a mask beyond the causal one, a window and a chunk
    blocks: bool = False  # has a block-sparse pattern, or sink tokens

    def libraries(self, family: str, arch: int) -> dict[str, Library]:
        """Head sizes share the kernel of the next multiple of 64."""
        qk_dim, v_dim = (-(-dim // 64) * 64 for dim in (self.qk_dim, self.v_dim))
        switches = {"invariant": self.invariant, "adjusts": self.adjusts, "blocks": self.blocks}
        macros: dict[str, object] = {"ELEMENT": libraries.cuda_element(self.dtype), "QK_DIM": qk_dim}
        macros |= {"V_DIM": v_dim, "FORMAT": FORMATS.index(self.format)}
        macros |= {name.upper(): int(is_on) for name, is_on in switches.items()}
        name, args = (
            f"attend_{{}}_{self.dtype}_{qk_dim}_{v_dim}",
            f"--dtype {self.dtype} --head-dim {qk_dim}/{v_dim}",
        )
        if self.format != "plain":
            name, args = f"{name}_{self.format}", f"{args} --cache-format {self.format}"
        for switch in filter(switches.get, switches):
            name, args = f"{name}_{switch}", f"{args} --{switch}"
        source = "cuda/attention/{}/attend.cu"
        return {"attend": libraries.gpu_kernel(name, source, family, arch, macros, args)}
