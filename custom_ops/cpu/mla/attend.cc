// Absorbed attention, dense or over chosen keys. A sequence's rows are numbered token * heads + head, and go
// in the panels of cpu/common/panel.h:
// with every head reading the same key, even a decode is bound by arithmetic.
//
// A row's result is the left fold of its segments, which are fixed ranges of its keys or of its indices. A
// task is one segment of a tile, so no number of threads changes a bit of it. Nor does the batch, unless the
// row shares a prefix (rules/cascade.h).
#include <memory>
#include <vector>

#include "cpu/common/fold.h"
#include "cpu/common/panel.h"
#include "cpu/common/pieces.h"
#include "cpu/common/threads.h"
#include "cpu/mla/rows.h"

namespace fda::cpu {
namespace {

constexpr int kSegment = 1024, kBlock = 64;
constexpr int kTileRows = align_up(kMaxMlaHeads, kPanelRows);
constexpr int kTasksPerThread = 8;    // between two folds; bounds the partial results
constexpr int kPitch = kMlaDim + 16;  // an odd number of cache lines
constexpr int kDepth = kMlaDim / 3;   // so much of a panel's query stays in L1

using Partial = PartialRow<kLatentDim>;

// With indices, its rows are one token's.
struct Task {
  Sequence sequence;
  const Piece* piece;   // null for a whole sequence
  const int* gathered;  // a prefix's tokens; otherwise null
  int seq, first_row, rows;
  Range entries;  // positions, or places in the token's indices
  bool first, last;

  int token(int index) const { return gathered ? gathered[index] : sequence.q_start + index; }
};

// A prefix's tiles do the work of many, so they are short, and so are its segments if it has few tasks.
constexpr int kPrefixTileRows = 48, kMinPrefixSegment = 256, kEnoughPrefixTasks = 8;
static_assert(kPrefixTileRows % kPanelRows == 0);

// The Costs of rules/cascade.h, in products of a row and a key.
struct Costs : CommonCosts {
  explicit Costs(const Shape& shape) : CommonCosts(shape, shape.q_heads), heads(shape.q_heads) {
    part_cost = 0.4f * heads, prefix_cost = 32, step_cost = 16;
  }

  // Spare lanes cost as much as rows, and widening a key as much as a few.
  int cost(int tokens) const {
    const int rows = tokens * heads;
    return align_up(rows, kLanes) + 4 * ceil_div(rows, kPrefixTileRows);
  }

  int heads;
};

// Too large for a stack.
class Worker {
 public:
  void run(const MlaArgs& args, const Task& task, Partial* results) {
    const LatentCodec codec(args);
    const int count = locate(args, task), panels = ceil_div(task.rows, kPanelRows);
    for (int p = 0; p < panels; ++p) start(args, task, p);
    for (int first = 0; first < count; first += kBlock) {
      const int size = std::min(kBlock, count - first), next = first + size;
      for (int i = 0; i < size; ++i) codec.read(tokens_[first + i], keys_[i]);
      for (int i = size; i % kStrip; ++i) std::fill_n(keys_[i], kMlaDim, 0.f);
      ahead_ = RowPrefetcher(tokens_ + next, std::min(kBlock, count - next), codec.token_bytes());
      for (int p = 0; p < panels; ++p)
        with_vecs(panels_[p].vecs,
                  [&](auto vecs) { step<vecs>(panels_[p], task.entries.begin + first, size); });
    }
    for (int row = 0; row < task.rows; ++row) {
      const Panel& panel = panels_[row / kPanelRows];
      const int v = row % kPanelRows / kLanes, lane = row % kLanes;
      results[row].state = {panel.max[v][lane], panel.sum[v][lane]};
      for (int c = 0; c < kLatentDim; ++c) results[row].out[c] = panel.out[c][v][lane];
    }
  }

 private:
  struct Panel {
    Column query[kMlaDim], out[kLatentDim];
    Column max, sum;
    Ints end[kPanelVecs];  // of each row's keys; it never falls from row to row
    int vecs;
  };

  // Fills tokens_, and returns their number.
  int locate(const MlaArgs& args, const Task& task) {
    const int token = task.token(task.first_row / args.shape.q_heads);
    int count = 0;
    for (int entry = task.entries.begin; entry < task.entries.end; ++entry) {
      const int key = args.indices ? args.indices.row(token)[entry] : entry;
      if (key >= 0) tokens_[count++] = latent_of(args, task.seq, key);
    }
    return count;
  }

  // Spare lanes repeat the last row.
  void start(const MlaArgs& args, const Task& task, int index) {
    Panel& panel = panels_[index];
    const int heads = args.shape.q_heads, first = index * kPanelRows;
    const float factor = args.scale * kLog2E;
    panel.vecs = ceil_div(std::min(kPanelRows, task.rows - first), kLanes);
    for (int i = 0; i < panel.vecs * kLanes; ++i) {
      const int row = task.first_row + std::min(first + i, task.rows - 1), v = i / kLanes, lane = i % kLanes;
      float query[kMlaDim];
      load_row(args, args.q, task.token(row / heads), row % heads, kMlaDim, query);
      for (int c = 0; c < kMlaDim; ++c) panel.query[c][v][lane] = query[c] * factor;
      panel.end[v][lane] = args.indices ? INT32_MAX : task.sequence.first_position() + row / heads + 1;
    }
    std::memset(panel.out, 0, sizeof panel.out);
    std::fill_n(panel.max, kPanelVecs, splat(-INFINITY));
    std::fill_n(panel.sum, kPanelVecs, Vec{});
  }

  template <int kVecs>
  void step(Panel& panel, int first_key, int size) {
    const Range slots = {0, std::min(size, panel.end[kVecs - 1][kLanes - 1] - first_key)};
    if (slots.end <= 0) return;
    std::memset(scores_, 0, sizeof scores_);
    for (int c = 0; c < kMlaDim; c += kDepth) add_scores<kVecs>(panel, c, slots.end);
    for (int i = std::max(panel.end[0][0] - first_key, 0); i < slots.end; ++i) {
      FDA_UNROLL for (int v = 0; v < kVecs; ++v) scores_[i][v] =
          first_key + i < panel.end[v] ? scores_[i][v] : splat(-INFINITY);
    }
    Column carry;
    weigh<kVecs>(scores_, slots, panel.max, panel.sum, carry);
    add_values<kVecs, kPitch>(&keys_[0][0], scores_, slots, carry, kLatentDim, panel.out, ahead_);
  }

  template <int kVecs>
  __attribute__((noinline)) void add_scores(const Panel& panel, int channel, int count) {
    for (int i = 0; i < count; i += kStrip) {
      Vec sums[kStrip][kVecs] = {};
      multiply<kPitch, 1>(&keys_[0][0] + i * kPitch + channel, panel.query + channel, kDepth, sums);
      FDA_UNROLL for (int s = 0; s < kStrip; ++s) {
        FDA_UNROLL for (int v = 0; v < kVecs; ++v) scores_[i + s][v] += sums[s][v];
      }
    }
  }

  alignas(64) float keys_[kBlock][kPitch];
  Column scores_[kBlock];
  Panel panels_[kTileRows / kPanelRows];
  const void* tokens_[kSegment];
  RowPrefetcher ahead_;
};

class Attention {
 public:
  explicit Attention(const MlaArgs& args)
      : args_(args),
        pieces_(args.shape, args.plan),
        height_(args.indices ? args.shape.q_heads
                             : std::min<int64_t>(kTileRows, args.shape.tokens * args.shape.q_heads)),
        capacity_(kTasksPerThread * args.launch.threads),
        workers_(new Worker[args.launch.threads]),
        partials_(new Partial[(capacity_ + 1) * height_]) {
    tasks_.reserve(capacity_);
    if (!args.indices && pieces_.may_share()) pieces_.share(Mask{true}, Costs(args.shape));
  }

  void run() {
    const int heads = args_.shape.q_heads;
    const Partial nothing = {{-INFINITY, 0}};
    for (int token = 0; token < args_.shape.tokens; ++token) {
      if (plan_slots(args_.plan, args_.shape)[token].seq >= 0) continue;
      for (int head = 0; head < heads; ++head) store(nothing, token, head);
    }
    for (int index = args_.shape.num_seqs; index < pieces_.size(); ++index) add_tasks(index);  // the prefixes
    for (int index = 0; index < args_.shape.num_seqs; ++index) add_tasks(index);
    flush();
    pieces_.join<kLatentDim>(args_.launch.threads,
                             [&](int token, int head, const Partial& total) { store(total, token, head); });
  }

 private:
  void add_tasks(int index) {
    const Piece* piece = pieces_.piece(index);
    Task task = {pieces_.sequence(index), piece, pieces_.gathered(piece), piece ? piece->seq : index};
    const int heads = args_.shape.q_heads, rows = task.sequence.q_len * heads;
    const int height = task.gathered ? std::min(height_, kPrefixTileRows) : height_;
    const int segment = task.gathered ? prefix_segment(piece->keys.size(), ceil_div(rows, height)) : kSegment;
    for (task.first_row = 0; task.first_row < rows; task.first_row += height) {
      task.rows = std::min(height, rows - task.first_row);
      Range all = {0, args_.indices
                          ? args_.indices.count
                          : task.sequence.first_position() + ceil_div(task.first_row + task.rows, heads)};
      if (piece) all = {piece->keys.begin, std::min(all.end, piece->keys.end)};
      for (int begin = all.begin; begin < all.end; begin += segment) {
        task.entries = {begin, std::min(all.end, begin + segment)};
        task.first = begin == all.begin, task.last = task.entries.end == all.end;
        tasks_.push_back(task);
        if (int(tasks_.size()) == capacity_) flush();
      }
    }
  }

  // Segments of about one length.
  static int prefix_segment(int keys, int tiles) {
    const int wanted = std::min(ceil_div(kEnoughPrefixTasks, tiles), keys / kMinPrefixSegment);
    return align_up(ceil_div(keys, std::max(wanted, ceil_div(keys, kSegment))), kBlock);
  }

  // The totals of a tile whose last segment is still to come stay behind the partial results.
  void flush() {
    const int count = tasks_.size(), threads = count > 1 ? args_.launch.threads : 1,
              heads = args_.shape.q_heads;
    run_tasks(count, threads,
              [&](int i, int worker) { workers_[worker].run(args_, tasks_[i], &partials_[i * height_]); });
    run_tasks(height_, threads, [&](int row, int) {
      Partial& total = partials_[capacity_ * height_ + row];
      for (int i = 0; i < count; ++i) {
        const Task& task = tasks_[i];
        if (row >= task.rows) continue;
        const Partial& partial = partials_[i * height_ + row];
        task.first ? void(total = partial) : fold(total, partial.state, partial.out, kLatentDim);
        if (!task.last) continue;
        const int index = (task.first_row + row) / heads, head = (task.first_row + row) % heads;
        task.piece ? pieces_.keep(*task.piece, index, head, total.state, total.out)
                   : store(total, task.token(index), head);
      }
    });
    tasks_.clear();
  }

  void store(const Partial& total, int token, int head) const {
    const auto [factor, lse] = finish(total.state, -INFINITY);
    float out[kLatentDim];
    for (int c = 0; c < kLatentDim; ++c) out[c] = (total.out[c] + 0.f) * factor;  // no hidden key leaves a -0
    store_row(args_, out, kLatentDim, token, head);
    if (args_.lse) args_.lse[token * args_.shape.q_heads + head] = lse;
  }

  const MlaArgs& args_;
  Pieces pieces_;
  const int height_, capacity_;
  const std::unique_ptr<Worker[]> workers_;
  const std::unique_ptr<Partial[]> partials_;
  std::vector<Task> tasks_;
};

// Reports the first sequence that has an index outside its keys.
bool indices_are_sound(const MlaArgs& args) {
  for (int token = 0; args.indices && token < args.shape.tokens; ++token) {
    const int seq = plan_slots(args.plan, args.shape)[token].seq;
    if (seq < 0) continue;
    const int *row = args.indices.row(token), kv_len = plan_sequences(args.plan)[seq].kv_len;
    if (std::any_of(row, row + args.indices.count, [&](int key) { return key < -1 || key >= kv_len; }))
      return report(args.fault, Fault::kIndex, seq), false;
  }
  return true;
}

}  // namespace

FDA_EXPORT const char* fda_mla_attend(const MlaArgs* args) {
  return with_scratch([&] {
    if (indices_are_sound(*args)) Attention(*args).run();
  });
}

}  // namespace fda::cpu
