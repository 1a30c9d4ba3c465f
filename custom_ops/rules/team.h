// Planning code is written for a Team, so that it runs both as a CTA (cuda/common/team.cuh) and as this loop.
// Every member of a team computes the same scalars between these steps.
#pragma once

#include <algorithm>

namespace fda {

struct LoopTeam {
  // f(i) for every i below n, then a barrier.
  template <class F>
  void each(int n, F f) {
    for (int i = 0; i < n; ++i) f(i);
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
};

}  // namespace fda
