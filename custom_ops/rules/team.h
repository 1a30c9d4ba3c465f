// Planning code is written for a Team, so that it runs both as a CTA (cuda/common/team.cuh) and as this loop.
// Every member of a team computes the same scalars between these steps.
#pragma once

#include <algorithm>
#include <utility>

namespace fda {

struct LoopTeam {
  // f(i) for every i below n, then a barrier.
  template <class F>
  void each(int n, F f) {
    for (int i = 0; i < n; ++i) f(i);
  }

  // Whether f(i) holds for some i below n. It is called for all, and then comes a barrier.
  template <class F>
  bool any(int n, F f) {
    bool found = false;
    for (int i = 0; i < n; ++i) found |= f(i);
    return found;
  }

  // The first i below n for which f(i) holds, or n. f changes nothing.
  template <class F>
  int first(int n, F f) {
    int i = 0;
    while (i < n && !f(i)) ++i;
    return i;
  }

  // The least of the ints f(i) for i below 32.
  template <class F>
  int least_of_32(F f) {
    int least = f(0);
    for (int i = 1; i < 32; ++i) least = std::min(least, f(i));
    return least;
  }

  // store(i, the sum of the values before i, value(i)), then a barrier. Returns the sum of all.
  template <class Value, class Store>
  auto scan(int n, Value value, Store store) {
    decltype(value(0)) total = {};
    for (int i = 0; i < n; ++i) {
      const auto own = value(i);
      store(i, total, own);
      total = total + own;
    }
    return total;
  }

  // Atomic within the team.
  void lower(int& target, int value) { target = std::min(target, value); }
  void raise(int& target, int value) { target = std::max(target, value); }
  void add(int& target, int value) { target += value; }
  // Sets a target that is 0, and returns what it was.
  int take(int& target, int value) { return target ? target : std::exchange(target, value); }
};

}  // namespace fda
