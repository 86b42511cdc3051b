// The planner: a pure function from a problem and a device to the launches that compute it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/problem.h"
#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {

struct Question {
  Problem problem;
  std::optional<GradientMask> gradients;  // none for the forward pass
  Device device{};
  int alignment = 16;  // that all the activations' addresses share, up to 16
  bool tensor_cores = false;

  auto operator<=>(const Question&) const = default;
};

// The workspace holds the slots of weight sums, then those of bias sums.
struct Plan {
  std::vector<Launch> launches;
  FinishParams finish{};
  Grid finish_grid{};  // no blocks without sums
  int64_t bias_sums_offset = 0;
  int64_t workspace_bytes = 0;
};

Plan choose_plan(const Question& question);

// The chosen plan, then others that between them use every kernel that suits the problem. The last
// always runs on the direct kernels.
std::vector<Plan> make_plans(const Question& question);

bool uses_tensor_cores(const Launch& launch);

std::string describe(const Launch& launch);
std::string describe(const Plan& plan);

}  // namespace dwconv3d::cuda
