// The CUDA back end: picks a plan, remembers it, and runs it.
#pragma once

#include <optional>

#include "cuda/run.h"

namespace dwconv3d::cuda {

void forward(const Problem& problem, const ForwardArgs& args, const Context& context);
void backward(const Problem& problem, const BackwardArgs& args, const Context& context);

// What DWCONV3D_TENSOR_CORES says at this moment, if it is set.
std::optional<bool> tensor_core_switch();

// Makes every later call run make_plans()[index], for tests and benchmarks. -1 undoes it.
void force_plan(int index);

}  // namespace dwconv3d::cuda
