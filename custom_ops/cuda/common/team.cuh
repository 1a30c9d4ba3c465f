// The Team of rules/team.h, as a CTA.
#pragma once

#include <cstring>

namespace fda {

// For a CTA of up to kMostThreads. Such code runs once, so fetching it takes longer than running it, and
// loops are left rolled unless their loads gain from being in flight together.
class CtaTeam {
 public:
  static constexpr int kMostThreads = 512;
  using Memory = uint4[kMostThreads / 32][2];  // shared

  __device__ explicit CtaTeam(Memory& warp_sums) : warp_sums_(warp_sums) {}

  template <class F>
  __device__ void each(int n, F f) {
#pragma unroll 1
    for (int i = threadIdx.x; i < n; i += blockDim.x) f(i);
    __syncthreads();
  }

  template <class F>
  __device__ bool any(int n, F f) {
    bool found = false;
#pragma unroll 1
    for (int i = threadIdx.x; i < n; i += blockDim.x) found |= f(i);
    return __syncthreads_or(found);
  }

  template <class F>
  __device__ int first(int n, F f) {
    constexpr int kInFlight = 4;
    int found = n;
#pragma unroll 1
    for (int i = threadIdx.x; i < n; i += kInFlight * blockDim.x) {
      bool holds[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) holds[j] = f(min(i + j * int(blockDim.x), n - 1));
#pragma unroll
      for (int j = 0; j < kInFlight; ++j)
        found = holds[j] ? min(found, min(i + j * int(blockDim.x), n - 1)) : found;
    }
    found = __reduce_min_sync(~0u, found);
    if (threadIdx.x % 32 == 0) warp_sums_[threadIdx.x / 32][0].x = found;
    __syncthreads();
    found = __reduce_min_sync(~0u, warp_sums_[min(threadIdx.x % 32, blockDim.x / 32 - 1)][0].x);
    __syncthreads();
    return found;
  }

  template <class F>
  __device__ int least_of_32(F f) {
    return __reduce_min_sync(~0u, f(threadIdx.x % 32));
  }

  template <class Value, class Store>
  __device__ auto scan(int n, Value value, Store store) {
    using T = decltype(value(0));
    static_assert(sizeof(T) <= sizeof warp_sums_[0]);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const auto of_warp = [&](int index) -> T& { return *reinterpret_cast<T*>(warp_sums_[index]); };
    T total = {};
#pragma unroll 1
    for (int first = 0; first < n; first += blockDim.x) {
      const int i = first + threadIdx.x, warps = (min(n - first, int(blockDim.x)) + 31) / 32;
      T own = {}, before = {};
      if (warp < warps) {
        if (i < n) own = value(i);
        const T through_own = warp_scan(own, 32);
        if (lane == 31) of_warp(warp) = through_own;
        before = lane_value(through_own, lane - 1);
      }
      __syncthreads();
      const T through_warp = warp_scan(of_warp(min(lane, warps - 1)), warps);
      if (warp < warps) {
        before = total + lane_value(through_warp, warp - 1) + before;
        if (i < n) store(i, before, own);
      }
      total = total + shuffled(through_warp, warps - 1);
      __syncthreads();
    }
    return total;
  }

  __device__ void lower(int& target, int value) { atomicMin(&target, value); }
  __device__ void raise(int& target, int value) { atomicMax(&target, value); }
  __device__ void add(int& target, int value) { atomicAdd(&target, value); }
  __device__ int take(int& target, int value) { return atomicCAS(&target, 0, value); }

 private:
  template <class T>
  __device__ static T shuffled(T value, int lane) {
    int words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    for (int& word : words) word = __shfl_sync(~0u, word, lane);
    memcpy(&value, words, sizeof value);
    return value;
  }
  // Zero if `lane` is negative.
  template <class T>
  __device__ static T lane_value(T value, int lane) {
    value = shuffled(value, lane);
    return lane < 0 ? T{} : value;
  }
  template <class T>
  __device__ static T warp_scan(T value, int lanes) {
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      const int from = int(threadIdx.x % 32) - step;
      const T earlier = shuffled(value, from);
      if (from >= 0) value = earlier + value;
    }
    return value;
  }

  Memory& warp_sums_;
};

}  // namespace fda
