// Instructions of sm_90a: transaction barriers, TMA and wgmma.
#pragma once

#include <cuda.h>

#include "cuda/common/ptx.cuh"

namespace fda {

class alignas(8) Barrier {
 public:
  FDA_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  FDA_DEVICE void warp_arrive_if(bool wanted) {
    __syncwarp();
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %1, 0, p; @p "
        "mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(address()),
        "r"(int(wanted))
        : "memory");
  }
  // One arrival for the warp, once all its lanes are here.
  FDA_DEVICE void warp_arrive() {
    __syncwarp();
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(address())
        : "memory");
  }
  // The same, and the phase also waits for `bytes` of copies.
  FDA_DEVICE void warp_expect(int bytes) {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;}" ::
            "r"(address()),
        "r"(bytes)
        : "memory");
    __syncwarp();
  }
  // One arrival for each lane, when its cp.async copies so far have landed.
  FDA_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  FDA_DEVICE bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(ended)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return ended;
  }
  // Waits for the end of the phase with this parity. The phase before the first counts as ended.
  FDA_DEVICE void wait(uint32_t parity) {
#ifdef FDA_DEBUG  // a deadlock traps after about a second
    const uint32_t start = clock64() >> 16;
    for (uint32_t done = 0; !done;) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                   : "=r"(done)
                   : "r"(address()), "r"(parity)
                   : "memory");
      if (uint32_t(clock64() >> 16) - start > 1 << 15) __trap();
    }
#else
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
            address()),
        "r"(parity)
        : "memory");
#endif
  }
  FDA_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma.
FDA_DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
FDA_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
FDA_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

struct Box {
  int column, offset, head, page;
};

FDA_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// True in one lane. The compiler then knows that an instruction with uniform operands runs once.
FDA_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// What lies outside the tensor arrives as zeros.
FDA_DEVICE void load_box(uint32_t to, const CUtensorMap& map, Box box, Barrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(box.column), "r"(box.offset), "r"(box.head), "r"(box.page), "r"(landed.address()),
      "l"(policy)
      : "memory");
}
FDA_DEVICE void prefetch_box(const CUtensorMap& map, Box box, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(&map),
      "r"(box.column), "r"(box.offset), "r"(box.head), "r"(box.page), "l"(policy)
      : "memory");
}

// Copies a multiple of 16 bytes.
FDA_DEVICE void load_bytes(uint32_t to, const void* from, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(landed.address())
      : "memory");
}

// A wgmma operand in a swizzled tile (cuda/common/ptx.cuh) of kRows rows,
// or in tiles of 8 rows that lie kEightRowsBytes apart.
template <int kRows, int kEightRowsBytes = 1024>
class Operand {
 public:
  FDA_DEVICE explicit Operand(uint32_t address) : low_((address >> 4 & 0x3fff) | (kRows * 128 >> 4) << 16) {
    asm volatile("" : "+r"(low_));  // hoisted out of the loop, a tile's descriptors would spill
  }

  FDA_DEVICE uint64_t at(int row, int column) const {
    constexpr uint32_t kHigh = 1u << 30 | kEightRowsBytes >> 4;  // with the 128-byte swizzle
    return uint64_t(kHigh) << 32 |
           (low_ + ((column / 64 * kRows * 128 + row / 8 * kEightRowsBytes + column % 64 * 2) >> 4));
  }

 private:
  uint32_t low_;  // the start, and the bytes between blocks of 64 columns
};

// One of 16 columns, stored as [8 rows][half of the columns][row][16 bytes].
FDA_DEVICE uint64_t unswizzled_operand(uint32_t address) {
  return uint64_t(256 >> 4) << 32 | (128 >> 4) << 16 | (address >> 4 & 0x3fff);
}

FDA_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FDA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
FDA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of registers that wgmma reads or writes across this point.
template <int kCount>
FDA_DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int kCount>
FDA_DEVICE void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// clang-format off
#define FDA_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FDA_D32(i) FDA_D8(i), FDA_D8(i + 8), FDA_D8(i + 16), FDA_D8(i + 24)
#define FDA_FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                     "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FDA_FIRST_40 FDA_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FDA_FIRST_48 FDA_FIRST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FDA_FIRST_64 FDA_FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FDA_FIRST_128 FDA_FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
                      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, " \
                      "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
                      "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FDA_WGMMA_AS(type, n, flag, rest, ...) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0;" \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " " rest ";}" : __VA_ARGS__)
#define FDA_WGMMA(...) \
  if constexpr (kIsHalf<T>) FDA_WGMMA_AS("f16", __VA_ARGS__); else FDA_WGMMA_AS("bf16", __VA_ARGS__)

// d[64 x kN] = a[64 x 16] * b + (accumulate ? d : 0), with a in registers.
// b is kN rows of a tile, or with kTransposed 16 rows of kN columns.
template <class T, int kN, bool kTransposed>
FDA_DEVICE void wgmma(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
  static_assert(kN == 64 || kN == 80 || kN == 96 || kN == 128);
#define FDA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(kTransposed))
  if constexpr (kN == 64) {
    FDA_WGMMA(64, "%37", "{" FDA_FIRST_32 "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38", FDA_D32(0) : FDA_INPUTS);
  } else if constexpr (kN == 80) {
    FDA_WGMMA(80, "%45", "{" FDA_FIRST_40 "}, {%40, %41, %42, %43}, %44, p, 1, 1, %46", FDA_D32(0), FDA_D8(32) : FDA_INPUTS);
  } else if constexpr (kN == 96) {
    FDA_WGMMA(96, "%53", "{" FDA_FIRST_48 "}, {%48, %49, %50, %51}, %52, p, 1, 1, %54", FDA_D32(0), FDA_D8(32), FDA_D8(40) : FDA_INPUTS);
  } else {
    FDA_WGMMA(128, "%69", "{" FDA_FIRST_64 "}, {%64, %65, %66, %67}, %68, p, 1, 1, %70", FDA_D32(0), FDA_D32(32) : FDA_INPUTS);
  }
#undef FDA_INPUTS
}

// The same with a in shared memory too, and b not transposed.
template <class T, int kN>
FDA_DEVICE void wgmma(float* d, uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kN == 64 || kN == 128);
#define FDA_INPUTS "l"(a), "l"(b), "r"(int(accumulate))
  if constexpr (kN == 64) {
    FDA_WGMMA(64, "%34", "{" FDA_FIRST_32 "}, %32, %33, p, 1, 1, 0, 0", FDA_D32(0) : FDA_INPUTS);
  } else {
    FDA_WGMMA(128, "%66", "{" FDA_FIRST_64 "}, %64, %65, p, 1, 1, 0, 0", FDA_D32(0), FDA_D32(32) : FDA_INPUTS);
  }
#undef FDA_INPUTS
}

// d[64 x 256] += a * b, with both in shared memory, and b 16 rows of 256 columns.
template <class T>
FDA_DEVICE void wgmma_256(float* d, uint64_t a, uint64_t b) {
  FDA_WGMMA(256, "1", "{" FDA_FIRST_128 "}, %128, %129, p, 1, 1, 0, 1", FDA_D32(0), FDA_D32(32), FDA_D32(64), FDA_D32(96) : "l"(a), "l"(b));
}
// clang-format on

}  // namespace fda
