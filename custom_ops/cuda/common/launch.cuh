// Host-side CUDA calls that every library makes, and the two device calls of a dependent launch.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/common/limits.h"
#include "rules/abi.h"

namespace fda {

inline void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(doing) + ": " + cudaGetErrorString(status));
}

// Runs an entry point's body, and returns its error as rules/abi.h asks.
template <class Body>
const char* guarded(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "reading the current device");
    thread_local bool has_context = false;  // a new thread's device 0 has none until it is selected
    if (!has_context || previous_ != device) check(cudaSetDevice(device), "selecting the tensors' device");
    has_context = has_context || previous_ == device;
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

inline int device_attribute(cudaDeviceAttr attribute, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, device), "reading a device attribute");
  return value;
}

// How many SMs a call may use.
inline int sms_for(const Launch& launch) {
  const int sms = device_attribute(cudaDevAttrMultiProcessorCount, launch.device);
  return launch.max_sms ? std::min(launch.max_sms, sms) : sms;
}

// From sm_90 on a kernel may start while the one before it still runs. Each of ours calls wait_for_earlier()
// before it touches what that one may, and only then allow_later(). So once a kernel has started, everything
// that the one before it waited for is complete, which is what AttendArgs::plan_settled relies on.
// A kernel that follows attention, and so the plan, may allow later ones at once, if some warp waits.
__device__ __forceinline__ void wait_for_earlier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ __forceinline__ void allow_later() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <class... Parameters, class... Args>
void launch(const char* doing, void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
            void* stream, const Args&... args) {
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  constexpr int kArchs[] = {__CUDA_ARCH_LIST__};
  const cudaLaunchConfig_t config = {grid,       block,           shared_bytes, cudaStream_t(stream),
                                     &dependent, kArchs[0] >= 900};
  check(cudaLaunchKernelEx(&config, kernel, args...), doing);
}

template <class Kernel>
int resident_ctas(Kernel kernel, int threads, size_t shared_bytes) {
  int ctas;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&ctas, kernel, threads, shared_bytes),
        "reading occupancy");
  return ctas;
}

template <class Kernel>
void allow_shared_bytes(Kernel kernel, size_t bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
}

}  // namespace fda
