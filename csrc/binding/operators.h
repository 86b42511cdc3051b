// The two operators, for any device: check the arguments, make them dense, allocate the results.
#pragma once

#include <torch/csrc/stable/library.h>

#include "binding/queries.h"
#include "binding/tensors.h"
#include "core/problem.h"

namespace dwconv3d::binding {

// A back end gets a valid problem with at least one sample. `like` lies on the call's device.
struct Backend {
  void (*forward)(const Problem& problem, const ForwardArgs& args, const Tensor& like);
  void (*backward)(const Problem& problem, const BackwardArgs& args, const Tensor& like);
};

// Each library defines its own.
extern const Backend kBackend;

// Each library calls it for its device.
void implement_operators(torch::stable::detail::StableLibrary& library);

std::optional<GradientMask> gradients_of(const QueryMask& mask);

}  // namespace dwconv3d::binding
