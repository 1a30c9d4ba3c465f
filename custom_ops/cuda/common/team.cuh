// The Team of rules/team.h, as a CTA.
#pragma once

#include <cstring>

namespace fda {

template <int kThreads>
class CtaTeam {
 public:
  static constexpr int kWarps = kThreads / 32;
  using Memory = uint4[kWarps][2];  // shared

  __device__ explicit CtaTeam(Memory& warp_sums) : warp_sums_(warp_sums) {}

  template <class F>
  __device__ void each(int n, F f) {
    for (int i = threadIdx.x; i < n; i += kThreads) f(i);
    __syncthreads();
  }

  template <class F>
  __device__ bool any(int n, F f) {
    bool found = false;
#pragma unroll 4
    for (int i = threadIdx.x; i < n; i += kThreads) found |= f(i);
    return __syncthreads_or(found);
  }

  template <class F>
  __device__ int first(int n, F f) {
    int found = n;
#pragma unroll 4
    for (int i = threadIdx.x; i < n; i += kThreads) found = min(found, f(i) ? i : n);
    found = __reduce_min_sync(~0u, found);
    if (threadIdx.x % 32 == 0) warp_sums_[threadIdx.x / 32][0].x = found;
    __syncthreads();
    found = __reduce_min_sync(~0u, warp_sums_[threadIdx.x % kWarps][0].x);
    __syncthreads();
    return found;
  }

  template <class Value, class Store>
  __device__ auto scan(int n, Value value, Store store) {
    using T = decltype(value(0));
    static_assert(sizeof(T) <= sizeof warp_sums_[0]);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    T total = {};
    for (int i = threadIdx.x; i - int(threadIdx.x) < n; i += kThreads) {
      const bool has_work = i - lane < n;
      const T own = i < n ? value(i) : T{};
      const T through_own = has_work ? warp_scan<32>(own) : own;
      if (lane == 31) *reinterpret_cast<T*>(warp_sums_[warp]) = through_own;
      __syncthreads();
      const T through_warp = warp_scan<kWarps>(*reinterpret_cast<T*>(warp_sums_[lane % kWarps]));
      if (has_work) {
        const T before = total + lane_value(through_warp, warp - 1) + lane_value(through_own, lane - 1);
        if (i < n) store(i, before, own);
      }
      total = total + lane_value(through_warp, kWarps - 1);
      __syncthreads();
    }
    return total;
  }

  __device__ void lower(int& target, int value) { atomicMin(&target, value); }
  __device__ void raise(int& target, int value) { atomicMax(&target, value); }
  __device__ void add(int& target, int value) { atomicAdd(&target, value); }
  __device__ int take(int& target, int value) { return atomicCAS(&target, 0, value); }

 private:
  // The value of a lane, or zero if `lane` is negative.
  template <class T>
  __device__ static T lane_value(T value, int lane) {
    int words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    for (int& word : words) word = __shfl_sync(~0u, word, lane);
    memcpy(&value, words, sizeof value);
    return lane < 0 ? T{} : value;
  }
  template <int kLanes, class T>
  __device__ static T warp_scan(T value) {
    for (int step = 1; step < kLanes; step *= 2)
      value = lane_value(value, int(threadIdx.x % 32) - step) + value;
    return value;
  }

  Memory& warp_sums_;
};

}  // namespace fda
