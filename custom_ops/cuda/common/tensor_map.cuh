// Describes a pool of pages to TMA.
#pragma once

#include <cuda.h>

#include "cuda/common/launch.cuh"

namespace fda {

// A tensor of 16-bit values, which land as the tiles of cuda/common/ptx.cuh, or else of bytes, which land as
// they are. The strides are those of the outer axes, in bytes.
inline CUtensorMap tensor_map(void* data, bool halves, const cuuint64_t (&sizes)[4],
                              const cuuint64_t (&strides)[3], const cuuint32_t (&box)[4]) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding cuTensorMapEncodeTiled");
    if (!function)
      throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled; it must support CUDA 12");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, halves ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, data, sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             halves ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("describing the cache to TMA: CUresult " + std::to_string(status));
  return map;
}

}  // namespace fda
