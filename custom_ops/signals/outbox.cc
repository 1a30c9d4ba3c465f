// Passes each step's progress on to FastDeploy's cache messager, in order. No call here waits for the reader
// or the device: what cannot go out now is left to a thread, which needs no Python lock.
#include <sys/msg.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "signals/progress.h"

namespace fda::signals {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int kRingSteps = 64;
constexpr int kStepModulus = 100003;
constexpr int kWithheld = -1;

struct Message {
  long type;
  int prefills, counter;
  Prefill list[kMaxPrefills];
};
constexpr size_t kPayloadBytes = sizeof(Message) - sizeof(long);
static_assert(kPayloadBytes == 6152);

int observe(const int* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

struct Pending {
  const Progress* step;
  int first, end;
  int queue;                    // per_chunk; -1 without one, or once it has failed
  int *layer_word, *step_word;  // per_query; step_word is null once it has been advanced
  int sent = first;
};

class Outbox {
 public:
  Outbox() {
    std::thread([this] { serve(); }).detach();
  }

  // The next step's record, in a GPU's ring or else our own. Null while the ring is full.
  Progress* reserve(Progress* ring, int first) {
    std::lock_guard lock(mutex_);
    if (pending_.size() == kRingSteps) return nullptr;
    Progress* step = (ring ? ring : ring_) + posted_ % kRingSteps;
    step->begun = step->refused = 0, step->landed = first;
    return step;
  }

  void post(const Pending& pending) {
    std::lock_guard lock(mutex_);
    pending_.push_back(pending), ++posted_;
    moved_ = Clock::now();
    posted_one_.notify_one();
  }

  // Returns the seconds for which a full queue has taken nothing, or -1 if it holds nothing up.
  double deliver() {
    std::lock_guard lock(mutex_);
    drain();
    return blocked_ ? std::chrono::duration<double>(Clock::now() - *blocked_).count() : -1;
  }

  // An errno, kWithheld, minus a number of prefills that no message can hold, or 0.
  int take_failure() {
    std::lock_guard lock(mutex_);
    const int failure = failure_;
    failure_ = 0;
    return failure;
  }

 private:
  [[noreturn]] void serve() {
    for (std::unique_lock lock(mutex_);; drain()) {
      if (pending_.empty())
        posted_one_.wait(lock);
      else  // neither a GPU nor a queue can wake us. The longer nothing moves, the less often we look
        posted_one_.wait_for(lock, std::clamp<Clock::duration>((Clock::now() - moved_) / 16, 50us, 1ms));
    }
  }

  void drain() {
    for (; !pending_.empty() && failure_ != kWithheld; pending_.pop_front()) {
      Pending& p = pending_.front();
      // In this order: once the next step has begun, this one's numbers are final.
      const bool superseded = pending_.size() > 1 && observe(&pending_[1].step->begun);
      if (!observe(&p.step->begun)) return;
      const int landed = observe(&p.step->landed);
      // The words stand for all of a step's prompts, and a later step's for this one's too. So nothing more
      // goes out until the caller has been told.
      if (p.layer_word && observe(&p.step->refused)) {
        failure_ = kWithheld;
        continue;
      }
      if (p.layer_word) write_words(p, landed);
      if (p.queue >= 0 && !send_messages(p, landed)) return;
      if (!superseded && p.step->prefills && landed < p.end) return;
    }
  }

  void write_words(Pending& p, int landed) {
    if (p.step_word) {
      publish(p.layer_word, -1);
      publish(p.step_word, int((observe(p.step_word) + 1LL) % kStepModulus));
      p.step_word = nullptr;
    }
    if (p.sent >= landed) return;
    publish(p.layer_word, landed - 1);
    p.sent = landed, moved_ = Clock::now();
  }

  // False if the queue is full.
  bool send_messages(Pending& p, int landed) {
    if (p.step->prefills > kMaxPrefills) return fail(p, -p.step->prefills);
    for (; p.sent < landed; ++p.sent) {
      Message message = {1, 0, p.sent - p.first, {}};
      for (int i = 0; i < p.step->prefills; ++i)
        if (const Prefill prefill = p.step->list[i]; prefill.prompt)
          message.list[message.prefills++] = prefill;
      if (!message.prefills) continue;
      if (msgsnd(p.queue, &message, kPayloadBytes, IPC_NOWAIT)) {
        if (errno != EAGAIN) return fail(p, errno);
        if (!blocked_) blocked_ = Clock::now();
        return false;
      }
      blocked_.reset(), moved_ = Clock::now();
    }
    return true;
  }

  bool fail(Pending& p, int failure) {
    failure_ = failure, p.queue = -1;
    blocked_.reset();
    return true;
  }

  std::mutex mutex_;
  std::condition_variable posted_one_;
  std::deque<Pending> pending_;
  uint64_t posted_ = 0;
  Clock::time_point moved_;
  std::optional<Clock::time_point> blocked_;
  int failure_ = 0;
  Progress ring_[kRingSteps];
};

Cursor cursor;  // the CPU's

}  // namespace

// An outbox lasts as long as its thread, and that as long as the process.
FDA_EXPORT Outbox* fda_new_outbox() { return new Outbox; }
FDA_EXPORT int fda_ring_bytes() { return kRingSteps * sizeof(Progress); }
FDA_EXPORT Progress* fda_reserve(Outbox* outbox, Progress* ring, int first) {
  return outbox->reserve(ring, first);
}
FDA_EXPORT void fda_post(Outbox* outbox, const Progress* step, int first, int end, int queue, int* layer_word,
                         int* step_word) {
  outbox->post({step, first, end, queue, layer_word, step_word});
}
FDA_EXPORT double fda_deliver(Outbox* outbox) { return outbox->deliver(); }
FDA_EXPORT int fda_take_failure(Outbox* outbox) { return outbox->take_failure(); }

FDA_EXPORT const char* fda_begin_step(int, void*, Progress* step, int first, int end, const int* prompt,
                                      const int* cached, int slots) {
  begin_step(cursor, step, first, end, prompt, cached, slots);
  return nullptr;
}

FDA_EXPORT const char* fda_land_layer(int, void*, int layer, const int* prompt, int slots) {
  land_layer(cursor, layer, prompt, slots);
  return nullptr;
}

}  // namespace fda::signals
