// The cost model's coefficients, in cycles for each count. `make refit` writes these tables.
#pragma once

#include "cuda/plan/model.h"

namespace dwconv3d::cuda {

// A GPU takes the table whose capability is nearest its own.
struct Coefficients {
  int capability;
  std::array<double, kTermCount> values;
};

// clang-format off
constexpr Coefficients kCoefficients[] = {
    // Fitted to simulated times of an H100, not to a GPU's. The mean loss on held-out layers is
    // 1.7%. Not fitted: serial.repeated_sectors.
    {90, {
        4.42e+03,  // serial.launch
        1.74,      // serial.setup
        1.17,      // serial.setup_turns
        5.65e+03,  // serial.finish
        0.0702,    // serial.finish_terms
        0.6,       // serial.repeated_sectors
        1.02,      // issue.fmas
        0.326,     // issue.fused_fmas
        0.852,     // issue.mmas
        1.81,      // issue.accesses
        1.58,      // issue.moves
        9.28,      // issue.copies
        7.16,      // issue.branches
        32.6,      // issue.barriers
        10.7,      // chain.setup
        9.76,      // chain.mmas
        1.8,       // chain.moves
        25.2,      // chain.branches
        452,       // chain.barriers
        858,       // chain.waits
        0.724,     // chain.wavefronts
        1.09,      // chain.fmas
        0.972,     // shared.wavefronts
        0.868,     // dram.cycles
        647,       // latency.waits
    }},
};
// clang-format on

}  // namespace dwconv3d::cuda
