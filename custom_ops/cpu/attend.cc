// Runs a step's tasks on the two kernels, merges split tiles and stores the results.
// q and out may be the same memory: a row belongs to one tile, and is stored once all the tile's tasks have
// read it.
#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "cpu/schedule.h"
#include "cpu/threads.h"

namespace fda::cpu {
namespace {

constexpr double kMinThreadedCost = 1 << 19;  // Task::cost() times channels; some 30 us of work

struct Partial {
  RowState state;
  float out[kMaxDim];
};

template <class T>
class Attention {
 public:
  explicit Attention(const AttendArgs& args)
      : args_(args),
        schedule_(make_schedule(args)),
        partials_(new Partial[schedule_.partial_rows]),
        finished_splits_(schedule_.merges) {}

  void run() {
    const std::vector<Task>& tasks = schedule_.tasks;
    const bool small = schedule_.cost * (args_.shape.qk_dim + args_.shape.v_dim) < kMinThreadedCost;
    const int threads = small ? 1 : args_.launch.threads;
    const bool all_decode =
        std::all_of(tasks.begin(), tasks.end(), [](const Task& t) { return t.decodes(); });
    const std::unique_ptr<Prefill[]> prefills(all_decode ? nullptr : new Prefill[threads]);

    clear_padding();
    run_tasks(tasks.size(), threads, [&](int64_t index, int worker) {
      const Task& task = tasks[index];
      const auto emit = [&](int row, RowState state, float* out) {
        if (task.splits == 1) return store_row(task.tile, row, state, out);
        partial(task, task.split, row).state = state;
        std::copy_n(out, args_.shape.v_dim, partial(task, task.split, row).out);
      };
      if (task.decodes()) {
        Decode<T>(task.tile).run(task.keys, emit);
      } else {
        prefills[worker].run<T>(task.tile, task.keys, emit);
      }
      if (task.splits > 1 && ++finished_splits_[task.merge] == task.splits) merge(task);
    });
  }

 private:
  Partial& partial(const Task& task, int split, int row) const {
    return partials_[task.first_partial + split * task.tile.rows + row];
  }

  // Whichever task finishes last does this, always in the order of the splits.
  void merge(const Task& task) const {
    for (int row = 0; row < task.tile.rows; ++row) {
      RowState total = {-INFINITY, 0.f};
      float out[kMaxDim] = {};
      for (int i = 0; i < task.splits; ++i) total.max = std::max(total.max, partial(task, i, row).state.max);
      for (int i = 0; i < task.splits; ++i) {
        const Partial& part = partial(task, i, row);
        const float carry = carry_factor(part.state.max, total.max);
        total.sum += part.state.sum * carry;
        for (int c = 0; c < args_.shape.v_dim; ++c) out[c] += part.out[c] * carry;
      }
      store_row(task.tile, row, total, out);
    }
  }

  float sink(int head) const {
    if (!args_.sinks.data) return -INFINITY;
    return args_.sinks.dtype == Dtype::kFloat32 ? static_cast<const float*>(args_.sinks.data)[head]
                                                : widen_one(static_cast<const T*>(args_.sinks.data)[head]);
  }

  void store_row(const Tile& tile, int row, RowState state, float* out) const {
    const int token = tile.token(row), head = tile.head(row), dim = args_.shape.v_dim;
    const auto [factor, lse] = finish(state, sink(head));
    for (int c = 0; c < dim; ++c) out[c] *= factor;
    narrow_row(out, dim, args_.out.at<T>(token, head));
    if (args_.lse) args_.lse[token * args_.shape.q_heads + head] = lse;
  }

  void clear_padding() const {
    const Shape& shape = args_.shape;
    for (int token = 0; token < shape.tokens; ++token) {
      if (plan_slots(args_.plan, shape)[token].seq >= 0) continue;
      for (int head = 0; head < shape.q_heads; ++head)
        std::fill_n(args_.out.at<T>(token, head), shape.v_dim, T{});
      if (args_.lse) std::fill_n(args_.lse + token * shape.q_heads, shape.q_heads, -INFINITY);
    }
  }

  const AttendArgs& args_;
  const Schedule schedule_;
  const std::unique_ptr<Partial[]> partials_;
  std::vector<std::atomic<int>> finished_splits_;
};

}  // namespace

FDA_EXPORT const char* fda_attend(const AttendArgs* args) {
  if (!args->is_plain()) return "the CPU kernels lack this option";
  try {
    with_element(args->shape.dtype, [&](auto element) { Attention<decltype(element)>(*args).run(); });
    return nullptr;
  } catch (const std::bad_alloc&) {  // all memory is taken before the first task starts
    return "attention on the CPU ran out of memory for its scratch space";
  }
}

}  // namespace fda::cpu
