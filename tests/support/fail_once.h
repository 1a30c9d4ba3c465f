// Included before a GPU library's source, it makes each of these CUDA calls fail the first time that it is
// given a kernel or an attribute, as they may when the GPU's memory is full.
#include <cuda_runtime.h>

#include <set>
#include <utility>

template <class What>
static bool is_first_try(int call, What what) {
  static std::set<std::pair<int, long>> tried;
  return tried.emplace(call, (long)what).second;
}

#define FAIL_ONCE(what, call) (is_first_try(__COUNTER__, what) ? cudaErrorMemoryAllocation : call)
#define cudaDeviceGetAttribute(value, attribute, device) \
  FAIL_ONCE(attribute, cudaDeviceGetAttribute(value, attribute, device))
#define cudaFuncSetAttribute(kernel, ...) FAIL_ONCE(kernel, cudaFuncSetAttribute(kernel, __VA_ARGS__))
#define cudaHostAlloc(...) FAIL_ONCE(0, cudaHostAlloc(__VA_ARGS__))
#define cudaLaunchKernelEx(config, kernel, ...) \
  FAIL_ONCE(kernel, cudaLaunchKernelEx(config, kernel, __VA_ARGS__))
#define cudaOccupancyMaxActiveBlocksPerMultiprocessor(ctas, kernel, ...) \
  FAIL_ONCE(kernel, cudaOccupancyMaxActiveBlocksPerMultiprocessor(ctas, kernel, __VA_ARGS__))
