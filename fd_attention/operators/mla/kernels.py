"""The GPU libraries of MLA."""

from typing import NamedTuple

from fd_attention.runtime import libraries
from fd_attention.runtime.libraries import Library

LATENT_FORMATS = ("plain", "fp8", "fp8_ds_mla")


class LatentVariant(NamedTuple):
    """All that MLA's attention is compiled for. Its other kernels serve every dtype and format."""

    dtype: str
    format: str = "plain"

    def libraries(self, family: str, arch: int) -> dict[str, Library]:
        macros = {
            "ELEMENT": libraries.cuda_element(self.dtype),
            "LATENT_FORMAT": LATENT_FORMATS.index(self.format),
        }
        name, args = (
            f"mla_attend_{{}}_{self.dtype}_{self.format}",
            f"--mla {self.format} --dtype {self.dtype}",
        )
        attend, select = "cuda/mla/{}/attend.cu", "cuda/mla/{}/select.cu"
        cache_kernels = libraries.sources("cuda/mla/cache/*.cu")
        any_shape = libraries.gpu_any_shape("mla", cache_kernels, family, arch, " --mla")
        return {
            "mla_attend": libraries.gpu_kernel(name, attend, family, arch, macros, args),
            "mla_select": libraries.gpu_kernel("mla_select_{}", select, family, arch, {}, "--mla"),
            **dict.fromkeys(("mla_write", "mla_gather", "mla_positions"), any_shape),
        }
