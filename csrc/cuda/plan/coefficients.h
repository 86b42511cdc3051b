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
    // Measured on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130, cuDNN 91900. The mean loss on held-out
    // layers is 2.8%.
    {90, {
        6.41e+03,  // serial.launch
        5.07,      // serial.setup
        0.229,     // serial.setup_turns
        5.78e+03,  // serial.finish
        0.204,     // serial.finish_terms
        1.28e+03,  // serial.last_wave
        0.433,     // serial.repeated_sectors
        0.987,     // issue.fmas
        0.236,     // issue.fused_fmas
        0.703,     // issue.mmas
        1.18,      // issue.accesses
        1.62,      // issue.moves
        16,        // issue.copies
        5.88,      // issue.branches
        44.8,      // issue.barriers
        8.05,      // chain.setup
        14.5,      // chain.mmas
        2.73,      // chain.moves
        22.7,      // chain.branches
        400,       // chain.barriers
        822,       // chain.waits
        0.688,     // chain.wavefronts
        1.2,       // chain.fmas
        1.11,      // shared.wavefronts
        0.948,     // dram.cycles
        0.311,     // dram.spans
        730,       // latency.waits
    }},
};
// clang-format on

}  // namespace dwconv3d::cuda
