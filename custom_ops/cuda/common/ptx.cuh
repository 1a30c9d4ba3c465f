// Instructions of sm_80 and later. Shared memory is addressed by 32-bit offsets throughout.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#define FDA_DEVICE __device__ __forceinline__

namespace fda {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, __half>;

// Opaque, or the compiler would compute every address that derives from it once,
// and hold each in a register for the whole kernel.
FDA_DEVICE uint32_t thread_id() {
  uint32_t thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread;
}
FDA_DEVICE int lane_id() { return thread_id() % 32; }

// Tells the compiler that a value is the same across the warp, so that it can use the uniform registers.
FDA_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

FDA_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A tile of 16-bit values in shared memory is [64-column block][row][8 chunks of 16 bytes], and a chunk's
// place is XORed with its row: TMA's 128-byte swizzle, which also keeps ldmatrix free of bank conflicts.
template <int kRows>
FDA_DEVICE uint32_t tile_offset(int row, int chunk) {
  return chunk / 8 * (kRows * 128) + row * 128 + ((chunk ^ row) & 7) * 16;
}
// The same place `chunks` further on, where `chunks` has no bit in common with the chunk at `offset`.
template <int kRows>
FDA_DEVICE uint32_t tile_advance(uint32_t offset, uint32_t chunks) {
  return (offset ^ (chunks % 8 * 16)) + chunks / 8 * (kRows * 128);
}

template <class T>
FDA_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsHalf<T>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T>
FDA_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kIsHalf<T>)
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  else
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Copies 16 bytes, or writes zeros and reads nothing.
FDA_DEVICE void copy_async(uint32_t to, const void* from, bool live) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(live ? 16 : 0)
               : "memory");
}
// The same for 4 or 8 bytes.
template <int kBytes>
FDA_DEVICE void copy_few_async(uint32_t to, const void* from, bool live) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(to), "l"(from),
               "r"(live ? kBytes : 0), "n"(kBytes)
               : "memory");
}
FDA_DEVICE void prefetch_l1(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }
FDA_DEVICE void prefetch_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
FDA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
FDA_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

FDA_DEVICE void load_matrices(uint32_t* r, uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(from)
               : "memory");
}
FDA_DEVICE void load_matrices_transposed(uint32_t* r, uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(from)
               : "memory");
}
FDA_DEVICE uint32_t transpose_matrix(uint32_t r) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(r));
  return r;
}

FDA_DEVICE void store_shared(uint32_t to, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}
FDA_DEVICE void store_global(void* to, uint4 v, bool live) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int(live))
               : "memory");
}
FDA_DEVICE uint4 load_shared(uint32_t from) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

// Stores a 16 x 16 block, laid out as an mma A operand, to chunks `chunk` and `chunk` + 1 of a 16-row tile.
FDA_DEVICE void store_block(uint32_t tile, int lane, int chunk, const uint32_t (&r)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   tile + tile_advance<16>(tile_offset<16>(lane % 16, lane / 16), chunk)),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t to = tile + tile_offset<16>(lane / 4 + i % 2 * 8, chunk + i / 2) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(r[i]) : "memory");
  }
#endif
}

// c[16 x 8] += a[16 x 16] * b[16 x 8]
template <class T>
FDA_DEVICE void mma(float* c, const uint32_t* a, const uint32_t* b) {
#define FDA_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kIsHalf<T>)
    FDA_MMA("f16");
  else
    FDA_MMA("bf16");
#undef FDA_MMA
}

// Named barriers; 0 is __syncthreads().
FDA_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
FDA_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts one arrival of `total`, and is true for the last, after which the counter is 0 again. The last one
// sees everything that the others wrote before arriving.
FDA_DEVICE bool arrive_last(unsigned* counter, unsigned total) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(total - 1)
               : "memory");
  return before == total - 1;
}

// Adds to a counter and waits until it is `total`. It then sees all that the others wrote before adding.
FDA_DEVICE void add_and_await(unsigned* counter, unsigned amount, unsigned total) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
  for (unsigned now = ~total; now != total;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
}

FDA_DEVICE uint64_t l2_policy(bool evict_first) {
  uint64_t policy;
  if (evict_first)
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

}  // namespace fda
