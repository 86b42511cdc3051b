// What the back end asks of a design of kernels. Each has a folder here, and a line in backend.cpp.
#pragma once

#include <memory>
#include <vector>

#include "cpu/backend.h"
#include "cpu/kernels.h"

namespace dwconv3d::cpu {

struct Request {
  Problem problem;
  std::optional<GradientMask> mask;  // none for the forward pass
  const Kernels& kernels;
};

// All the results of one request.
class FamilyPlan {
 public:
  virtual ~FamilyPlan() = default;
  virtual double cycles() const = 0;
  virtual void run(const ForwardArgs& args, const Threads& threads) const = 0;
  virtual void run(const BackwardArgs& args, const Threads& threads) const = 0;
  virtual std::vector<LaunchDescription> describe() const = 0;
};

// A plan of at most `most_cycles`, or null. It also says, for each of the design's families, what
// to tell a user if a later design is chosen.
using Planner = std::unique_ptr<FamilyPlan>(const Request& request, double most_cycles,
                                            std::map<std::string, std::string>& refusals);

namespace tiled {
Planner plan;
}
namespace gemm {
Planner plan;
}

}  // namespace dwconv3d::cpu
