// Finds an item's keys in the cache.
#pragma once

#include "cuda/mla/variant.cuh"

namespace fda::mla {

FDA_DEVICE const uint8_t* token_of_lane(const uint8_t* own, int lane) {
  return reinterpret_cast<const uint8_t*>(__shfl_sync(~0u, reinterpret_cast<uintptr_t>(own), lane));
}

// A sequence with fewer keys than indices ends its rows with -1, and those tiles need no visit.
FDA_DEVICE void trim_entries(const Params& p, Item& item) {
  if (!p.indices || uniform(item.first_token + item.shift + 1 >= item.entries.end)) return;
  int end = 0;
#pragma unroll 4
  for (int entry = item.entries.begin + lane_id(); entry < item.entries.end; entry += 32)
    if (p.indices.row(item.first_token)[entry] != -1) end = entry + 1;
  item.entries.end = __reduce_max_sync(~0u, end);
}

// Where a warp's kKeys keys are. Its key i is in the lanes i, i + kKeys and so on.
template <int kKeys>
struct Keys {
  int page, offset;  // the page is -1 if the key is not live

  FDA_DEVICE uint32_t live_bits() const { return __ballot_sync(~0u, page >= 0) % (1u << kKeys); }
  // Of no use for a key that is not live.
  FDA_DEVICE const uint8_t* token(const Params& p) const {
    const LatentPages& cache = p.latent_cache;
    return cache.data + uint64_t(uint32_t(page)) * uint32_t(cache.page_bytes) +
           uint64_t(uint32_t(offset)) * uint32_t(cache.token_bytes);
  }
};

// Goes through an item's entries in steps of kStep, for a warp that loads kKeys of each.
// An index is loaded two steps before its key is wanted, and its page id one.
template <int kKeys, int kStep>
class KeyFinder {
 public:
  FDA_DEVICE void start(const Params& p, const Item& item, int warp) {
    pages_ = p.table.row(uniform(item.seq)), indices_ = p.indices.row(uniform(item.first_token));
    end_ = uniform(item.entries.end), kv_len_ = uniform(item.kv_len);
    entry_ = uniform(item.entries.begin) + warp * kKeys;
    const int first_key = read_index(p);
    next_key_ = read_index(p);
    const int ahead = item.entries.begin + (warp * 32 + lane_id()) * 32;
    if (p.indices && ahead < end_) prefetch_l2(indices_ + ahead);
    read_page(p, item, first_key);
  }
  // In this order, or the new index would be copied between registers, which waits for it.
  FDA_DEVICE void advance(const Params& p, const Item& item) {
    read_page(p, item, next_key_);
    next_key_ = read_index(p);
  }

  FDA_DEVICE const Keys<kKeys>& keys() const { return keys_; }

 private:
  // With no branch, which would cost more than the load.
  FDA_DEVICE static int load_if(bool wanted, const int* from, int otherwise) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
                 : "+r"(otherwise)
                 : "l"(from), "r"(int(wanted))
                 : "memory");
    return otherwise;
  }
  FDA_DEVICE int read_index(const Params& p) {
    const int entry = entry_ + lane_id() % kKeys;
    entry_ += kStep;
    return load_if(entry < end_ && p.indices, indices_ + entry, entry < end_ ? entry : -1);
  }
  FDA_DEVICE void read_page(const Params& p, const Item& item, int key) {
    if (__any_sync(~0u, key + 1u > kv_len_)) report(p.fault, Fault::kIndex, item.seq);
    const uint32_t entry = p.shape.entry_of(key);
    keys_ = {load_if(uint32_t(key) < kv_len_, pages_ + entry, -1), int(key - entry * p.shape.page_size())};
  }

  const int *pages_, *indices_;
  int entry_, end_, next_key_;
  Keys<kKeys> keys_;
  uint32_t kv_len_;
};

}  // namespace fda::mla
