// The planner: a pure function from a problem and a device to the launches that compute it.
#pragma once

#include <optional>
#include <vector>

#include "core/description.h"
#include "core/padding.h"
#include "cuda/finish/params.h"
#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {

struct PlanRequest {
  Problem problem;
  std::optional<GradientMask> gradients;  // none for the forward pass
  Device device{};
  int alignment = 16;  // that all the activations' addresses share, up to 16
  bool tensor_cores = false;

  auto operator<=>(const PlanRequest&) const = default;
};

// The workspace holds the slots of weight sums, then those of bias sums.
struct Plan {
  std::vector<Launch> launches;
  // If set, the launches work on such a copy of x and of dx, in memory of its own.
  std::optional<PaddedCopy> copy;
  FinishParams finish{};
  Grid finish_grid{};  // no blocks without sums
  int64_t bias_sums_offset = 0;
  int64_t workspace_bytes = 0;
};

Plan choose_plan(const PlanRequest& request);

// The chosen plan, then others that between them use every kernel that suits the problem. Unless it
// is the chosen one, the last runs on the general kernel alone.
std::vector<Plan> make_plans(const PlanRequest& request);

PlanDescription describe(const Plan& plan);

}  // namespace dwconv3d::cuda
