// What the Python runtime needs of CUDA besides kernels.
#include <cstring>

#include "cuda/common/launch.cuh"

using namespace fda;

FDA_EXPORT const char* fda_capture_id(void* stream, uint64_t* id) {
  return guarded([&] {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    // The legacy default stream is never captured, and asking about it would start a context on device 0.
    if (stream)
      check(cudaStreamGetCaptureInfo(cudaStream_t(stream), &status, &capture), "asking about capture");
    *id = status == cudaStreamCaptureStatusNone ? 0 : capture + 1;
  });
}

// Zeroed host words that every device can write at the same address. They are never freed.
FDA_EXPORT const char* fda_mapped_words(int device, int count, uint64_t** words) {
  return guarded([&] {
    DeviceGuard guard(device);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // a Batch may be made during a capture
    check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
    const cudaError_t status =
        cudaHostAlloc(words, count * sizeof **words, cudaHostAllocMapped | cudaHostAllocPortable);
    check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
    check(status, "allocating mapped host memory");
    std::memset(*words, 0, count * sizeof **words);
  });
}
