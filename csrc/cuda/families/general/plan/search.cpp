// Plans the general kernel: tiles grown by rule for each kind of strip, and a local search from the
// best.
#include <algorithm>
#include <cmath>
#include <set>
#include <span>
#include <utility>

#include "cuda/families/families.h"
#include "cuda/families/general/plan/cost.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kMaxSpacing = 1024;
constexpr int kMoves = 2 * kGeneralAxes;  // a tile of outputs or of factors, along each axis
constexpr int kRefined = 4, kRefinements = 5;
// Tiles whose three boxes have this many cells are worth an estimate.
constexpr double kFewestCells = 1500, kMostCells = 20000;

// How well strips of that length serve an axis: they should be long, and leave no rest.
double merit(int strip, int64_t outputs) {
  return static_cast<double>(outputs) / static_cast<double>(round_up<int64_t>(outputs, strip)) *
         strip / (strip + kGeneralRun);
}

class Tiler {
 public:
  Tiler(const Task& task, const Device& device)
      : task_(task), device_(device), product_(product_of(task)) {}

  Launch plain() const { return launch_of(grow({})); }

  std::vector<Launch> run(bool every_instance) const {
    std::vector<Candidate> grown{grow({})};
    for (int a = 0; a < kGeneralAxes; ++a) {
      const ProductAxis& axis = product_.axes[a];
      const auto outputs = ceil_div<int64_t>(axis.outputs, least_spacing(axis));
      if (axis.factors_follow_outputs || outputs == 1) continue;
      std::vector<int> strips(std::begin(kGeneralStrips) + 1, std::end(kGeneralStrips));
      std::ranges::sort(strips, {}, [&](int strip) { return -merit(strip, outputs); });
      if (!every_instance) strips.resize(axis.factors > 1 ? 3 : 1);
      for (const int strip : strips) {
        for (const int spacing : std::set{least_spacing(axis), sliding_spacing(axis)}) {
          if (spacing > kMaxSpacing) continue;
          Tiling tiling{strip, a, spacing};
          tiling.outputs[a] = strip * spacing;
          grown.push_back(grow(tiling));
        }
      }
    }
    std::ranges::stable_sort(grown, {}, &Candidate::cycles);
    const auto refined = std::span(grown).first(std::min<size_t>(grown.size(), kRefined));
    for (Candidate& candidate : refined) refine(candidate);
    std::ranges::stable_sort(refined, {}, &Candidate::cycles);
    trade(grown.front());

    std::vector<Launch> launches;
    std::set<int> strips;
    for (const Candidate& candidate : grown) {
      if (candidate.cycles() == kNever || (!every_instance && !launches.empty())) break;
      if (strips.insert(candidate.layout.tiling.strip).second)
        launches.push_back(launch_of(candidate));
    }
    return launches;
  }

 private:
  struct Candidate {
    GeneralLayout layout;
    int slots = 1;
    Estimate estimate;

    double cycles() const { return estimate.cycles; }
  };

  Launch launch_of(const Candidate& candidate) const {
    const int slots = candidate.slots;
    const auto* const strip = std::ranges::find(kGeneralStrips, candidate.layout.tiling.strip);
    return {.family = &kGeneral,
            .task = task_,
            .params = make_params(task_, product_, candidate.layout, slots),
            .instance = static_cast<int>(strip - kGeneralStrips),
            .grid = grid_of(candidate.layout, slots),
            .weight_slots = task_.weight_sums ? slots : 0,
            .bias_slots = task_.bias_sums ? slots : 0,
            .estimate = candidate.estimate};
  }

  // Cuts one range evenly into `scale` times as many tiles. False if that changes nothing.
  bool recut(Tiling& tiling, int move, double scale) const {
    const int a = move / 2;
    const bool outputs = move % 2 == 0;
    int& tile = (outputs ? tiling.outputs : tiling.factors)[a];
    const int64_t size = outputs ? product_.axes[a].outputs : product_.axes[a].factors;
    const int unit = outputs && a == tiling.strip_axis ? tiling.strip * tiling.spacing : 1;
    if (scale < 1 ? tile >= size : tile == unit) return false;
    const auto before = ceil_div<int64_t>(size, tile);
    const auto scaled = static_cast<int64_t>(std::ceil(static_cast<double>(before) * scale));
    const int64_t even = round_up<int64_t>(
        ceil_div(size, scale < 1 ? std::clamp<int64_t>(before - 1, 1, scaled) : scaled), unit);
    tile = static_cast<int>(scale < 1 ? std::max<int64_t>(even, tile + unit)
                                      : std::min<int64_t>(even, tile - unit));
    return true;
  }

  void try_tiling(const Tiling& tiling, Candidate& best) const {
    Candidate trial;
    evaluate(tiling, trial);
    if (trial.cycles() < best.cycles()) best = trial;
  }

  // The cells of a tiling's boxes, and the same with a surcharge for each product and for short
  // runs in memory.
  std::pair<double, double> cells_and_cost(const Tiling& tiling) const {
    constexpr double kRunCost = 12;
    std::array<double, 3> cells{1, 1, 1}, run{1, 1, 1};
    std::array<bool, 3> is_whole{true, true, true};
    double products = 1;
    for (int a = 0; a < kGeneralAxes; ++a) {
      const ProductAxis& axis = product_.axes[a];
      const double outputs = tiling.outputs[a], factors = tiling.factors[a];
      const double span = (outputs - 1) * axis.out_step + (factors - 1) * axis.factor_step;
      const std::array sides{std::min(outputs * factors, span / axis.input_dilation + 1),
                             axis.factors_follow_outputs ? outputs : factors, outputs};
      const std::array sizes{
          axis.sources, axis.factors_follow_outputs ? axis.outputs : axis.factors, axis.outputs};
      for (const Operand operand : {kWindow, kFactors, kOutputs}) {
        cells[operand] *= sides[operand];
        if (is_whole[operand]) run[operand] *= sides[operand];
        is_whole[operand] &= sides[operand] >= static_cast<double>(sizes[operand]);
      }
      products *= outputs * factors;
    }
    const auto copy = [&](Operand operand) {
      return cells[operand] * (1 + kRunCost / run[operand]);
    };
    // Outputs are stored once, but every round reads and writes their sums.
    const double sums = task_.result ? copy(kOutputs) : 0;
    return {cells[kWindow] + cells[kFactors] + cells[kOutputs],
            (copy(kWindow) + copy(kFactors) + sums + 2 * cells[kOutputs] + kMaxThreads) / products};
  }

  // Doubles, again and again, the tile that saves the most copying.
  Candidate grow(Tiling tiling) const {
    Candidate best;
    for (std::vector<Tiling> small;;) {
      Tiling next = tiling;
      double least = kNever, cells = 0;
      for (int move = 0; move < kMoves; ++move) {
        Tiling trial = tiling;
        if (!recut(trial, move, 0.5)) continue;
        const auto [size, cost] = cells_and_cost(trial);
        if (cost < least) least = cost, cells = size, next = trial;
      }
      if (cells >= kFewestCells) {
        try_tiling(tiling, best);
      } else {
        small.push_back(tiling);
      }
      if (least == kNever || cells > kMostCells) {
        for (; best.cycles() == kNever && !small.empty(); small.pop_back())
          try_tiling(small.back(), best);
        return best;
      }
      tiling = next;
    }
  }

  // Halves or doubles one tile at a time, while that gains.
  void refine(Candidate& best) const {
    double before = kNever;
    for (int round = 0; round < kRefinements && best.cycles() < 0.99 * before; ++round) {
      before = best.cycles();
      for (int move = 0; move < 2 * kMoves; ++move) {
        Tiling tiling = best.layout.tiling;
        if (recut(tiling, move / 2, move % 2 == 0 ? 2 : 0.5)) try_tiling(tiling, best);
      }
    }
  }

  // Doubles one tile at the cost of another, for a block that has no room to grow.
  void trade(Candidate& best) const {
    const double before = best.cycles();
    for (int move = 0; move < kMoves * kMoves; ++move) {
      const int larger = move / kMoves, smaller = move % kMoves;
      Tiling tiling = best.layout.tiling;
      if (larger != smaller && recut(tiling, larger, 0.5) && recut(tiling, smaller, 2))
        try_tiling(tiling, best);
    }
    if (best.cycles() < before) refine(best);
  }

  static Grid grid_of(const GeneralLayout& layout, int slots) {
    return {std::min(layout.tiles, kMaxIndex) * slots, kMaxThreads, layout.shared_bytes};
  }

  void evaluate(const Tiling& tiling, Candidate& candidate) const {
    GeneralLayout& layout = candidate.layout;
    candidate.estimate.cycles = kNever;
    if (!lay_out(product_, tiling, layout)) return;
    const int registers = general_registers(product_.cell_bytes, tiling.strip);
    const int resident = device_.resident_blocks(grid_of(layout, 1), registers);
    if (resident == 0) return;
    const int64_t wave = int64_t{resident} * device_.sms;
    int64_t slots = 1;
    if (!task_.result) {
      // Few waves of blocks, of which the last is nearly full.
      slots = (layout.tiles * 4 > wave ? 4 : 1) * wave / layout.tiles;
      slots = std::clamp<int64_t>(slots, 1, std::min<int64_t>(layout.rounds, task_.max_slots));
    }
    candidate.slots = static_cast<int>(slots);
    candidate.estimate = estimate(
        {general_demand(product_, layout, candidate.slots), grid_of(layout, candidate.slots),
         registers, task_.bytes(), task_.result ? 0 : task_.finish_terms(candidate.slots)},
        device_);
  }

  const Task& task_;
  const Device& device_;
  const Product product_;
};

// It makes one of the result, the weight sums and the bias sums. Sums need a partner on the coarse
// side.
const char* refusal(const Task& task) {
  return task.result && (task.weight_sums || task.bias_sums) ? "it makes one result at a time"
                                                             : nullptr;
}

void plan(const Task& task, const Search& search, std::vector<Launch>& found) {
  if (refusal(task) != nullptr) return;
  Task alone = cropped(task);
  alone.bias_sums = false;
  std::ranges::move(Tiler(alone, search.device).run(search.is_thorough), std::back_inserter(found));
}

void describe(const Launch& launch, LaunchDescription& out) {
  const auto& p = launch.as<GeneralParams>();
  int outputs = 1, factors = 1;
  for (const GeneralAxis& axis : p.axes) {
    outputs *= axis.outputs.tile;
    factors *= axis.factors.tile;
  }
  out.details = concat(outputs, " outputs in strips of ", kGeneralStrips[launch.instance], " x ",
                       factors, " factors", p.ranks > 1 ? concat(" in ", p.ranks, " ranks") : "");
}

void run(const Launch& launch, const Call& call) {
  with_type(launch.task.map.dtype, [&]<typename T>(T) {
    launch_general<T>(launch.instance, launch.as<GeneralParams>(), call);
  });
}

}  // namespace

const Family kGeneral{"general", refusal, plan, describe, run};

Launch plain_general_launch(const Task& task, const Device& device) {
  return Tiler(task, device).plain();
}

}  // namespace dwconv3d::cuda
