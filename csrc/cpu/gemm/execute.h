// Runs a plan of the gemm family.
#pragma once

#include "cpu/backend.h"
#include "cpu/gemm/plan.h"

namespace dwconv3d::cpu::gemm {

void execute(const Plan& plan, const ForwardArgs& args, const Threads& threads);
void execute(const Plan& plan, const BackwardArgs& args, const Threads& threads);

}  // namespace dwconv3d::cpu::gemm
