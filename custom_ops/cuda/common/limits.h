// The shared memory that a CTA may have, which every kernel's budget starts from.
#pragma once

namespace fda {

constexpr int kKiB = 1024;
constexpr int kSm90SharedBytes = 227 * kKiB;
constexpr int kSm86SharedBytes = 99 * kKiB;     // the least of any GPU that runs the sm80 family
constexpr int kDefaultSharedBytes = 48 * kKiB;  // more than this takes allow_shared_bytes()
constexpr int kReservedSharedBytes = kKiB;      // what CUDA takes from the SM for each CTA, besides its own

}  // namespace fda
