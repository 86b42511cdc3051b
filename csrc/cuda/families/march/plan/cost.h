// What a tiling of the march kernel asks of an SM.
#pragma once

#include "cuda/families/march/plan/layout.h"
#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {

// The part of the model that does not depend on how depth and samples are split.
class MarchCost {
 public:
  MarchCost(const Spec& spec, const Task& task, const MarchParams& p,
            const BankConflicts& conflicts, int threads, const Device& device);

  int most_lookahead() const { return synchronous_ ? 1 : spec_.lookahead(); }
  Demand block_demand(const MarchParams& p) const;

 private:
  const Spec& spec_;
  Demand source_;   // for each source plane
  Demand tap_;      // for each depth tap that it meets
  Demand partner_;  // for each partner plane
  Demand result_;   // for each result plane
  Demand tick_;     // for every tick
  Demand item_;     // set-up and epilogue
  bool synchronous_;
};

}  // namespace dwconv3d::cuda
