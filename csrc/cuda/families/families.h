// Every family of kernels. Each has a folder here with its parameters, planner, kernel and
// instances.
#pragma once

#include <array>

#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {

// The planner asks the first before any other, and the second only where no other does well.
extern const Family kPointwise, kGeneral;
extern const Family kMma, kMarch, kDirect, kFlat, kResident, kWide;
inline constexpr std::array kTunedFamilies{&kMma, &kMarch, &kDirect, &kFlat, &kResident, &kWide};

// A general launch with single outputs for strips, which is quick to plan.
Launch plain_general_launch(const Task& task, const Device& device);

}  // namespace dwconv3d::cuda
