// Turns FastDeploy's sparse indices into positions: a prompt's name rows of the step, and a decode's name
// slots. A CTA takes up to kIndices of one token's. For a decode it hashes the pages that they name, and then
// looks each entry of the sequence's table row up among those, so its memory does not grow with the context.
// In invariant mode a token's positions are then sorted, with -1 last.
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx.cuh"
#include "rules/mla.h"

namespace fda {
namespace {

constexpr int kThreads = 512, kEach = 4, kIndices = kThreads * kEach;
constexpr int kCellsLog2 = 12, kCells = 1 << kCellsLog2;
static_assert(kCells >= 2 * kIndices);

// A hash table with linear probing, in which -1 is an empty cell and a page that no entry has.
struct EntryOfPage {
  int pages[kCells], entries[kCells];

  // The cell of `page`, or the first empty one. `read` gives what a cell holds.
  template <class Read>
  FDA_DEVICE int probe(int page, Read read) {
    for (uint32_t cell = page * 0x9e3779b1u >> (32 - kCellsLog2);; cell = (cell + 1) % kCells) {
      if (const int found = read(pages[cell]); found == page || found == -1) return cell;
    }
  }
  FDA_DEVICE int insert(int page) {
    return probe(page, [&](int& cell) { return atomicCAS(&cell, -1, page); });
  }
  FDA_DEVICE void offer(int page, int entry) {
    const int cell = probe(page, [](int cell) { return cell; });
    if (pages[cell] != -1) atomicMax(&entries[cell], entry);
  }
};

// The whole CTA calls this together. A slot that is not the sequence's gives -1.
FDA_DEVICE void find_slots(const MlaArgs& args, int seq, int kv_len, const int (&slots)[kEach],
                           int (&positions)[kEach]) {
  __shared__ EntryOfPage table;
  const Shape& shape = args.shape;
  const int entries = ceil_div(kv_len, shape.page_size());
  int pages[kEach], cells[kEach];
  const auto load_pages = [&](int first) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      pages[i] = first + i * kThreads < entries ? args.table.row(seq)[first + i * kThreads] : -1;
  };
  load_pages(threadIdx.x);
  for (int i = threadIdx.x; i < kCells; i += kThreads) table.pages[i] = table.entries[i] = -1;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) cells[i] = slots[i] < 0 ? -1 : table.insert(shape.entry_of(slots[i]));
  __syncthreads();
  for (int first = threadIdx.x; first < entries; first += kIndices) {
    if (first >= kIndices) load_pages(first);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (pages[i] >= 0) table.offer(pages[i], first + i * kThreads);
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int entry = cells[i] < 0 ? -1 : table.entries[cells[i]];
    const int position = entry * shape.page_size() + shape.offset_of(slots[i]);
    positions[i] = entry >= 0 && position < kv_len ? position : -1;
  }
}

__global__ void __launch_bounds__(kThreads) positions_kernel(const __grid_constant__ MlaArgs args) {
  wait_for_earlier();
  allow_later();
  const int token = blockIdx.x, first = blockIdx.y * kIndices + threadIdx.x;
  const int seq = plan_slots(args.plan, args.shape)[token].seq;
  int indices[kEach], positions[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    indices[i] =
        first + i * kThreads < args.indices.count ? args.indices.row(token)[first + i * kThreads] : -1;
    positions[i] = -1;
  }
  if (seq >= 0) {
    const Sequence s = plan_sequences(args.plan)[seq];
    if (args.prompt[seq] > 0) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (Range{s.q_start, s.q_start + s.q_len}.contains(indices[i]))
          positions[i] = s.first_position() + indices[i] - s.q_start;
      }
    } else {
      find_slots(args, seq, s.kv_len, indices, positions);
    }
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (seq >= 0 && indices[i] != -1 && positions[i] < 0) report(args.fault, Fault::kIndex, seq);
    if (first + i * kThreads < args.chosen.count) args.chosen.row(token)[first + i * kThreads] = positions[i];
  }
}

constexpr int kSortThreads = 1024, kMostSharedIndices = 8192;

// A bitonic network in which every exchange puts the lesser first, so that it needs no padding to a power of
// two. A CTA takes a token.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const Indices chosen) {
  __shared__ unsigned copy[kMostSharedIndices];
  wait_for_earlier();
  allow_later();
  const int count = chosen.count;
  unsigned* row = reinterpret_cast<unsigned*>(chosen.row(blockIdx.x));
  unsigned* values = count <= kMostSharedIndices ? copy : row;
  for (int i = threadIdx.x; i < count; i += kSortThreads) values[i] = row[i];
  __syncthreads();
  for (int half = 1; half < count; half *= 2) {
    for (int distance = half; distance; distance /= 2) {
      for (int pair = threadIdx.x;; pair += kSortThreads) {
        const int low = 2 * pair - (pair & (distance - 1));
        const int high = low ^ (distance == half ? 2 * half - 1 : distance);
        if (low >= count) break;
        if (high >= count) continue;
        const unsigned a = values[low], b = values[high];
        values[low] = min(a, b), values[high] = max(a, b);
      }
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < count; i += kSortThreads) row[i] = values[i];
}

}  // namespace
}  // namespace fda

using namespace fda;

FDA_EXPORT const char* fda_mla_positions(const MlaArgs* args) {
  return guarded([&] {
    DeviceGuard guard(args->launch.device);
    const dim3 grid(args->shape.tokens, ceil_div(args->indices.count, kIndices));
    launch("finding the indices' positions", positions_kernel, grid, kThreads, 0, args->launch.stream, *args);
    if (args->shape.invariant)
      launch("sorting the positions", sort_kernel, grid.x, kSortThreads, 0, args->launch.stream,
             args->chosen);
  });
}
