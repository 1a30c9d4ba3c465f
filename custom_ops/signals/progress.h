// How far a step has come. The device that runs the step writes this into host memory, in stream order, and
// signals/outbox.cc passes it on.
// A step has one record however many layers it has, so the device never waits.
//
// These run the functions below. The host library has the first two, since the CPU raises for a refusal:
//   const char* fda_begin_step(device, stream, step, first, end, prompt, cached, slots)
//   const char* fda_land_layer(device, stream, layer, prompt, slots)
//   const char* fda_withhold(device, stream, plan, sequences, tokens, prompt, by_slot)
#pragma once

#include "rules/plan.h"

namespace fda::signals {

constexpr int kMaxPrefills = 512;  // in a message
constexpr int kNextLayer = -1, kNoLengths = -1;

struct Prefill {
  int slot, cached, prompt;
};

struct Progress {
  int begun;                   // once set, the list is whole and every earlier step has ended
  int landed;                  // the layers below this one are in the cache
  int prefills;                // may exceed the list
  int refused;                 // whether the planner has refused one of them
  Prefill list[kMaxPrefills];  // a prompt of 0 is withheld
};

// The step that layers now belong to. It lives on the device, so a graph's layers name no step.
struct Cursor {
  Progress* step;  // null if they have nothing to announce
  int landed, end;
};

// Whoever sees this value also sees all that was written before it.
FDA_INLINE void publish(int* word, int value) {
#ifdef __CUDA_ARCH__
  __threadfence_system();
  *static_cast<volatile int*>(word) = value;
#else
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
#endif
}

// A step of the layers from `first` up to `end`. With no record it is a silent one.
FDA_INLINE void begin_step(Cursor& cursor, Progress* step, int first, int end, const int* prompt,
                           const int* cached, int slots) {
  cursor = {};
  if (!step) return;
  int prefills = 0;
  for (int slot = 0; slot < slots; ++slot)
    if (prompt[slot] > 0 && ++prefills <= kMaxPrefills)
      step->list[prefills - 1] = {slot, cached[slot], prompt[slot]};
  if (slots == kNoLengths) prefills = 1;  // each layer will bring its own
  step->prefills = prefills;
  if (prefills) cursor = {step, first, end};
  publish(&step->begun, 1);
}

// Withholds the prompts that a plan of the step has refused, looking at every `stride`-th sequence from
// `first` on. Unless its sequences are the step's slots, as a micro-batch's are not, one stands for all.
FDA_INLINE void withhold(const Cursor& cursor, const void* plan, int sequences, int tokens, const int* prompt,
                         bool by_slot, int first = 0, int stride = 1) {
  Shape shape = {};
  shape.num_seqs = sequences, shape.tokens = tokens;
  for (int seq = first; cursor.step && seq < sequences; seq += stride) {
    if (!plan_refused(plan, shape)[seq] || (prompt && prompt[seq] <= 0)) continue;
    for (int i = 0; i < least(cursor.step->prefills, kMaxPrefills); ++i)
      if (!by_slot || cursor.step->list[i].slot == seq) publish(&cursor.step->list[i].prompt, 0);
    publish(&cursor.step->refused, 1);
  }
}

// Every write of this layer has finished. To say so again changes nothing.
FDA_INLINE void land_layer(Cursor& cursor, int layer, const int* prompt, int slots) {
  if (!cursor.step) return;
  bool prefills = slots == kNoLengths;
  for (int slot = 0; slot < slots && !prefills; ++slot) prefills = prompt[slot] > 0;
  if (layer == kNextLayer) layer = cursor.landed;
  if (!prefills || layer < cursor.landed || layer >= cursor.end) return;
  cursor.landed = layer + 1;
  publish(&cursor.step->landed, layer + 1);
}

}  // namespace fda::signals
