#include "cuda/plan/model.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "cuda/plan/coefficients.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kSchedulers = 4;

// A launch as its busiest SM sees it.
struct Load : Demand {
  double blocks;
  double waves;
  double vacancy;      // the part of its last wave that is empty, if it has several
  double turns;        // warps that its busiest scheduler runs in all
  double first_turns;  // and in the first wave
  double fma_cycles;   // of a warp's instruction
  double mma_cycles;
  double dram_cycles;
  double span_cycles;  // of one sector for each span
  double repeated_sectors;
  double finish_terms;
};

struct Definition {
  Term term;
  double (*count)(const Load&);
};

using enum Resource;
// clang-format off
#define COUNT(expression) []([[maybe_unused]] const Load& l) -> double { return expression; }
constexpr std::array<Definition, kTermCount> kDefinitions{{
    {{kSerial, "launch"}, COUNT(1)},
    {{kSerial, "setup"}, COUNT(l.setup)},
    {{kSerial, "setup_turns"}, COUNT(l.setup * l.first_turns)},
    {{kSerial, "finish"}, COUNT(l.finish_terms > 0)},
    {{kSerial, "finish_terms"}, COUNT(l.finish_terms)},
    // Too few blocks are left to hide the latency of memory.
    {{kSerial, "last_wave"}, COUNT(l.overlapped_waits * l.vacancy)},
    // Halos and partly used sectors.
    {{kSerial, "repeated_sectors"}, COUNT(l.repeated_sectors)},
    {{kIssue, "fmas"}, COUNT(l.fmas * l.turns * l.fma_cycles)},
    {{kIssue, "fused_fmas"}, COUNT(l.fused_fmas * l.turns)},
    {{kIssue, "mmas"}, COUNT(l.mmas * l.turns * l.mma_cycles)},
    {{kIssue, "accesses"}, COUNT(l.accesses * l.turns)},
    {{kIssue, "moves"}, COUNT(l.moves * l.turns)},
    {{kIssue, "copies"}, COUNT(l.copies * l.turns)},
    {{kIssue, "branches"}, COUNT(l.branches * l.turns)},
    {{kIssue, "barriers"}, COUNT(l.barriers * l.turns)},
    {{kChain, "setup"}, COUNT(l.setup * (l.waves - 1))},
    {{kChain, "mmas"}, COUNT(l.mmas * l.waves)},
    {{kChain, "moves"}, COUNT(l.moves * l.waves)},
    {{kChain, "branches"}, COUNT(l.branches * l.waves)},
    {{kChain, "barriers"}, COUNT(l.barriers * l.waves)},
    {{kChain, "waits"}, COUNT(l.waits * l.waves)},
    {{kChain, "wavefronts"}, COUNT(l.wavefronts * l.waves)},
    {{kChain, "fmas"}, COUNT(l.fmas * l.turns)},
    {{kShared, "wavefronts"}, COUNT(l.wavefronts * l.blocks)},
    {{kDram, "cycles"}, COUNT(l.dram_cycles)},
    // A span seldom fills its first and last lines.
    {{kDram, "spans"}, COUNT(l.span_cycles)},
    {{kLatency, "waits"}, COUNT(l.overlapped_waits * l.waves)},
}};
#undef COUNT
// clang-format on

const Coefficients& coefficients_for(const Device& device) {
  return *std::ranges::min_element(kCoefficients, {}, [&](const Coefficients& table) {
    return std::abs(table.capability - device.capability);
  });
}

Load load_of(const Work& work, int resident, const Device& device) {
  const auto blocks = static_cast<double>(ceil_div<int64_t>(work.grid.blocks, device.sms));
  const double waves = std::ceil(blocks / resident), warps = 1.0 * work.grid.threads / kWarp;
  const auto turns = [&](double together) { return std::ceil(together * warps / kSchedulers); };
  const Rates rates = rates_of(device.capability);
  const auto all_blocks = static_cast<double>(work.grid.blocks);
  const double sectors = work.block.sectors * all_blocks;
  return {work.block,
          blocks,
          waves,
          waves > 1 ? waves - all_blocks / (resident * device.sms) : 0,
          (waves - 1) * turns(resident) + turns(blocks - (waves - 1) * resident),
          turns(std::min<double>(blocks, resident)),
          1.0 * kWarp * kSchedulers / rates.fma,
          16.0 * 8 * 16 * kSchedulers / std::max(rates.mma, 1),
          work.bytes / device.bytes_per_cycle,
          work.block.spans * all_blocks * kSectorBytes / device.bytes_per_cycle,
          std::max(0.0, sectors - work.bytes / kSectorBytes) / device.sms,
          work.finish_terms / device.sms};
}

}  // namespace

constexpr std::array<Term, kTermCount> kTerms = [] {
  std::array<Term, kTermCount> terms{};
  std::ranges::transform(kDefinitions, terms.begin(), &Definition::term);
  return terms;
}();

void Demand::add(const Demand& step, double times) {
  for (const auto count :
       {&Demand::setup, &Demand::fmas, &Demand::fused_fmas, &Demand::mmas, &Demand::accesses,
        &Demand::moves, &Demand::copies, &Demand::branches, &Demand::barriers, &Demand::waits,
        &Demand::overlapped_waits, &Demand::wavefronts, &Demand::sectors, &Demand::spans}) {
    this->*count += step.*count * times;
  }
}

Estimate estimate(const Work& work, const Device& device) {
  const int resident = device.resident_blocks(work.grid, work.registers);
  if (resident == 0) return {};
  const Load load = load_of(work, resident, device);
  const Coefficients& table = coefficients_for(device);
  Estimate estimate;
  std::array<double, kResourceNames.size()> cycles{};
#pragma GCC unroll 64
  for (int i = 0; i < kTermCount; ++i) {
    estimate.counts[i] = kDefinitions[i].count(load);
    cycles[static_cast<int>(kDefinitions[i].term.resource)] += estimate.counts[i] * table.values[i];
  }
  // Resources overlap, but never perfectly: a 4-norm. benchmarks/refit.py has the same formula.
  double sum = 0;
  for (size_t i = 1; i < cycles.size(); ++i) sum += cycles[i] * cycles[i] * cycles[i] * cycles[i];
  estimate.cycles = cycles[0] + std::sqrt(std::sqrt(sum));
  return estimate;
}

}  // namespace dwconv3d::cuda
