// The cost model: a launch's time as a function of named counts. It ranks the plans of one problem.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "cuda/plan/device.h"

namespace dwconv3d::cuda {

constexpr double kNever = std::numeric_limits<double>::infinity();

// What a block asks of its SM.
struct Demand {
  // Of each warp
  double setup = 0;  // instructions before and after its main loop
  double fmas = 0;
  double fused_fmas = 0;  // those of them that share their operands between a result and a sum
  double mmas = 0;
  double accesses = 0;  // to shared memory, outside copies
  double moves = 0;     // conversions, masks, addresses and other single instructions
  double copies = 0;    // of a chunk, between global and shared memory
  double branches = 0;
  double barriers = 0;
  double waits = 0;             // for global memory, with nothing else to do
  double overlapped_waits = 0;  // and those, one after another, that its work can hide
  // Of the whole block
  double wavefronts = 0;  // through shared memory and L1
  double sectors = 0;     // from or to L2
  double spans = 0;       // of neighbouring bytes in global memory, that it copies

  void add(const Demand& step, double times);
};

// Each term is a count times a coefficient, in cycles. A resource's terms add up. Resources work
// side by side, but for the first, during which nothing else happens. `kIssue` is the busiest
// scheduler, and `kChain` the stalls of one warp in each wave.
enum class Resource : uint8_t { kSerial, kIssue, kChain, kShared, kDram, kLatency };
inline constexpr std::array kResourceNames{"serial", "issue", "chain", "shared", "dram", "latency"};

struct Term {
  Resource resource;
  const char* name;
};

constexpr int kTermCount = 27;
extern const std::array<Term, kTermCount> kTerms;

struct Estimate {
  double cycles = kNever;
  std::array<double, kTermCount> counts{};
};

struct Work {
  Demand block;
  Grid grid;
  int registers;
  double bytes;         // that must pass through DRAM
  double finish_terms;  // partial sums that a further launch adds up
};

// Never, if a block does not fit an SM.
Estimate estimate(const Work& work, const Device& device);

}  // namespace dwconv3d::cuda
