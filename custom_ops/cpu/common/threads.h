// Hands a call's tasks to OpenMP's threads.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace fda::cpu {

// A forked child inherits GNU OpenMP's record of its pool but none of the threads, and would wait on them for
// ever. So the pool is ended before a fork, and each side starts a new one when it next needs it. The
// function is looked up by name because a framework may have loaded a libgomp from before OpenMP 5.0.
inline void end_pool() {
  constexpr int kSoftPause = 1;
  if (void* pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all"))
    reinterpret_cast<int (*)(int)>(pause)(kSoftPause);
}
inline const int kForkHandler = pthread_atfork(end_pool, nullptr, nullptr);

// Calls task(index, worker) for each index below `count`, lowest first, where worker < threads names the
// thread. A task must not throw.
// Callers pass 1 or the call's full count, as OpenMP rebuilds its pool for any other.
template <class Task>
void run_tasks(int64_t count, int threads, Task task) {
  if (threads == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  std::atomic<int64_t> next_index{0};
  std::atomic<int> next_worker{0};
#pragma omp parallel num_threads(threads)
  {
    const int worker = next_worker++;
    for (int64_t index; (index = next_index++) < count;) task(index, worker);
  }
}

// For a pass over so many elements. Under some 50 us of work, waking threads does not pay.
inline int threads_for(int64_t elements, int threads) { return elements < 1 << 17 ? 1 : threads; }

// Calls f(token) for each token, which has `width` elements.
template <class F>
void run_tokens(int tokens, int64_t width, int threads, F f) {
  constexpr int kPerTask = 8;
  run_tasks((tokens + kPerTask - 1) / kPerTask, threads_for(tokens * width, threads), [&](int task, int) {
    for (int token = task * kPerTask; token < std::min((task + 1) * kPerTask, tokens); ++token) f(token);
  });
}

}  // namespace fda::cpu
