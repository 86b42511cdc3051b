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
    // 1.9%. Not fitted: serial.repeated_sectors.
    {90, {
        5.56e+03,  // serial.launch
        1.17,      // serial.setup
        1.03,      // serial.setup_turns
        5.46e+03,  // serial.finish
        0.315,     // serial.finish_terms
        1.2,       // serial.repeated_sectors
        0.843,     // issue.fmas
        0.397,     // issue.fused_fmas
        0.83,      // issue.mmas
        2.22,      // issue.accesses
        1.69,      // issue.moves
        8.23,      // issue.copies
        5.65,      // issue.branches
        36.4,      // issue.barriers
        10.2,      // chain.setup
        10.6,      // chain.mmas
        1.61,      // chain.moves
        27.7,      // chain.branches
        471,       // chain.barriers
        829,       // chain.waits
        0.626,     // chain.wavefronts
        1.16,      // chain.fmas
        1.01,      // shared.wavefronts
        0.871,     // dram.cycles
        451,       // latency.waits
    }},
};
// clang-format on

}  // namespace dwconv3d::cuda
