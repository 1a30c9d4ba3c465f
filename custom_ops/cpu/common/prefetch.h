// Two ways to ask for cache rows before their use. Pages are scattered, so the hardware's own guess starts
// late on each. Both go in address order and a little at a time, since a burst stalls the arithmetic.
#pragma once

#include <cstdint>

#include "cpu/common/codes.h"

namespace fda::cpu {

constexpr int kLineBytes = 64;

FDA_HOT void prefetch(uintptr_t address, int bytes) {
  for (int i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(reinterpret_cast<const void*>(address + i));
}

// Walks a list of rows, `pace` rows at a time.
class RowPrefetcher {
 public:
  RowPrefetcher() = default;
  RowPrefetcher(const void* const* rows, int count, int row_bytes, int pace = 1)
      : rows_(rows), left_(count), row_bytes_(row_bytes), pace_(pace) {}

  FDA_HOT void advance() {
    for (int i = 0; i < pace_ && left_ > 0; ++i, --left_)
      prefetch(reinterpret_cast<uintptr_t>(*rows_++), row_bytes_);
  }

 private:
  const void* const* rows_;
  int left_, row_bytes_, pace_;
};

// Walks adjacent rows in step with an inner loop that reads other ones, at no cost in branches.
template <class T>
struct StreamPrefetcher {
  uintptr_t address;
  int64_t bytes_per_vec;  // how far to go for each vector that the loop reads

  template <int kVecs>
  FDA_HOT void advance() {
    prefetch(address, elements<T>(kVecs * kLanes) * sizeof(T));
    address += kVecs * bytes_per_vec;
  }
};

}  // namespace fda::cpu
