// The CPU back end's entry points.
#pragma once

#include <functional>
#include <optional>

#include "core/description.h"
#include "core/problem.h"

namespace dwconv3d::cpu {

// The caller's thread pool. `run(n, work)` calls `work(0)` to `work(n - 1)`, in parallel if it can.
struct Threads {
  int count = 1;
  void (*run)(int calls, const std::function<void(int)>& work) = nullptr;
};

void forward(const Problem& problem, const ForwardArgs& args, const Threads& threads);
void backward(const Problem& problem, const BackwardArgs& args, const Threads& threads);

// The kernels that a call would run; no mask means the forward pass.
PlanDescription describe(const Problem& problem, const std::optional<GradientMask>& mask);

}  // namespace dwconv3d::cpu
