// signals/progress.h on a GPU: one thread behind the stream's earlier work, writing to mapped host memory.
#include "cuda/common/launch.cuh"
#include "signals/progress.h"

namespace fda::signals {
namespace {

__device__ Cursor cursor;

__global__ void begin_kernel(Progress* step, int first, int end, const int* prompt, const int* cached,
                             int slots) {
  wait_for_earlier();
  allow_later();
  begin_step(cursor, step, first, end, prompt, cached, slots);
}

__global__ void land_kernel(int layer, const int* prompt, int slots) {
  wait_for_earlier();
  allow_later();
  land_layer(cursor, layer, prompt, slots);
}

__global__ void withhold_kernel(const void* plan, int sequences, int tokens, const int* prompt,
                                bool by_slot) {
  wait_for_earlier();
  allow_later();
  withhold(cursor, plan, sequences, tokens, prompt, by_slot, threadIdx.x, blockDim.x);
}

}  // namespace

FDA_EXPORT const char* fda_begin_step(int device, void* stream, Progress* step, int first, int end,
                                      const int* prompt, const int* cached, int slots) {
  return guarded([&] {
    DeviceGuard guard(device);
    launch("signalling a step", begin_kernel, 1, 1, 0, stream, step, first, end, prompt, cached, slots);
  });
}

FDA_EXPORT const char* fda_land_layer(int device, void* stream, int layer, const int* prompt, int slots) {
  return guarded([&] {
    DeviceGuard guard(device);
    launch("signalling a layer", land_kernel, 1, 1, 0, stream, layer, prompt, slots);
  });
}

FDA_EXPORT const char* fda_withhold(int device, void* stream, const void* plan, int sequences, int tokens,
                                    const int* prompt, int by_slot) {
  return guarded([&] {
    DeviceGuard guard(device);
    launch("withholding refused prompts", withhold_kernel, 1, 256, 0, stream, plan, sequences, tokens, prompt,
           by_slot != 0);
  });
}

// A CaptureIdFunction that sees no capture, with which the binding's context() is always the stream.
FDA_EXPORT const char* fda_ignore_capture(void*, uint64_t* id) {
  *id = 0;
  return nullptr;
}

}  // namespace fda::signals
