// Plans the general kernel: a greedy search for each kind of strip, and a local one from the best.
#include <algorithm>
#include <cmath>
#include <set>
#include <span>
#include <tuple>
#include <utility>

#include "cuda/plan/correlation.h"
#include "cuda/plan/general/layout.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kWarps = kMaxThreads / kWarp;
constexpr int kMaxSpacing = 1024;
constexpr int kMoves = 2 * kGeneralAxes;  // a tile of outputs or of factors, along each axis
constexpr int kRefined = 5;

// Passes through shared memory for the first warp's access to a box, given the cells between the
// neighbouring strips and ranks of each axis.
template <typename Pitches>
double bank_conflicts(const GeneralLayout& layout, Pitches pitches) {
  std::array<int, kWarp> cells{};
  int lanes = 1;
  for (const int a : layout.share_order) {
    const AxisLayout& axis = layout.axes[a];
    std::array<std::pair<int, int>, 2> loops{{{axis.strips, 0}, {axis.ranks, 0}}};
    std::tie(loops[0].second, loops[1].second) = pitches(a);
    if (layout.ranks_are_inner(a)) std::swap(loops[0], loops[1]);
    for (const auto& [count, pitch] : loops) {
      const int before = lanes;
      lanes = std::min(kWarp, lanes * count);
      for (int i = before; i < lanes; ++i) cells[i] = cells[i - before] + pitch;
    }
  }
  std::array<int, kWarp> last{}, counts{};
  for (int i = 0; i < lanes; ++i) {
    const int bank = cells[i] % kWarp;
    counts[bank] += std::exchange(last[bank], cells[i] + 1) != cells[i] + 1;
  }
  return std::ranges::max(counts);
}

// Sectors that a copy of the box asks for.
double sectors_of(const Product& product, const GeneralLayout& layout, Operand operand) {
  const BoxLayout& box = layout.boxes[operand];
  double run = product.element_bytes[operand], runs = box.cells;
  for (const int a : box.order) {
    if (box.lows[a] * box.highs[a] == 1) continue;
    const double apart =
        std::abs(static_cast<double>(product.axes[a].strides[operand])) * box.steps[a];
    if (apart >= run + 32) break;
    run += apart * (box.lows[a] - 1);
    runs /= box.lows[a];
    if (box.highs[a] > 1) break;
  }
  return runs * (run + 32 - product.element_bytes[operand]) / 32;
}

class Search {
 public:
  Search(const Task& task, const Device& device)
      : task_(task), device_(device), product_(product_of(task)) {}

  Launch plain() const { return launch_of(grow({})); }

  std::vector<Launch> run(bool every_instance) const {
    std::vector<Candidate> grown;
    grow({}, grown);
    for (int a = 0; a < kGeneralAxes; ++a) {
      const ProductAxis& axis = product_.axes[a];
      if (axis.factors_follow_outputs) continue;
      const auto outputs = ceil_div<int64_t>(axis.outputs, least_spacing(axis));
      for (int i = 1; i < kGeneralStripCount && outputs > kGeneralStrips[i - 1]; ++i) {
        for (const int spacing : {least_spacing(axis), sliding_spacing(axis)}) {
          if (spacing > kMaxSpacing) continue;
          Tiling tiling{kGeneralStrips[i], a, spacing};
          tiling.outputs[a] = tiling.strip * spacing;
          grow(tiling, grown);
          if (sliding_spacing(axis) == least_spacing(axis)) break;
        }
      }
    }
    std::ranges::stable_sort(grown, {}, &Candidate::cycles);
    const auto refined = std::span(grown).first(std::min<size_t>(grown.size(), kRefined));
    for (Candidate& candidate : refined) refine(candidate);
    std::ranges::stable_sort(refined, {}, &Candidate::cycles);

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
    Estimate estimate{.cycles = kNever};

    double cycles() const { return estimate.cycles; }
  };

  Launch launch_of(const Candidate& candidate) const {
    const int slots = candidate.slots;
    const auto* const strip = std::ranges::find(kGeneralStrips, candidate.layout.tiling.strip);
    return {.task = task_,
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

  // A few elements along the fastest axis gain nothing yet, so a greedy search would never get
  // there.
  Tiling with_contiguous_cells(Tiling tiling, int least) const {
    for (int a = 0, cells = 1; a < kGeneralAxes && cells < least; ++a) {
      const bool outputs =
          task_.result ? product_.axes[a].outputs > 1 : product_.axes[a].factors == 1;
      const int& tile = (outputs ? tiling.outputs : tiling.factors)[a];
      while (cells * tile < least && recut(tiling, 2 * a + (outputs ? 0 : 1), 0.5)) {
      }
      cells *= tile;
    }
    return tiling;
  }

  void grow(const Tiling& start, std::vector<Candidate>& grown) const {
    for (Tiling last{.strip = 0}; const int cells : {1, 4, 16}) {
      const Tiling seed = with_contiguous_cells(start, cells);
      if (seed != std::exchange(last, seed)) grown.push_back(grow(seed));
    }
  }

  // Doubles the tile that gains the most, for as long as any fits.
  Candidate grow(const Tiling& start) const {
    Candidate best, current;
    try_tiling(start, current);
    while (current.cycles() < 2 * best.cycles() && current.cycles() < kNever) {
      if (current.cycles() < best.cycles()) best = current;
      const Tiling from = std::exchange(current, {}).layout.tiling;
      for (int move = 0; move < kMoves; ++move) {
        if (Tiling tiling = from; recut(tiling, move, 0.5)) try_tiling(tiling, current);
      }
    }
    return best;
  }

  // Trades one tile's size against another's, while that gains.
  void refine(Candidate& best) const {
    for (double before = kNever; best.cycles() < 0.99 * before;) {
      before = best.cycles();
      const Tiling from = best.layout.tiling;
      for (const double scale : {2.0, 1.3}) {
        for (int larger = -1; larger < kMoves; ++larger) {
          Tiling grown = from;
          if (larger >= 0 && !recut(grown, larger, 1 / scale)) continue;
          if (larger >= 0) try_tiling(grown, best);
          for (int smaller = 0; smaller < kMoves; ++smaller) {
            Tiling tiling = grown;
            if (smaller != larger && recut(tiling, smaller, scale)) try_tiling(tiling, best);
          }
        }
      }
    }
  }

  static Grid grid_of(const GeneralLayout& layout, int slots) {
    return {std::min(layout.tiles, kMaxIndex) * slots, kMaxThreads, layout.shared_bytes};
  }

  void evaluate(const Tiling& tiling, Candidate& candidate) const {
    GeneralLayout& layout = candidate.layout;
    candidate.estimate.cycles = kNever;
    if (!lay_out(product_, tiling, layout)) return;
    const int resident = device_.resident_blocks(
        grid_of(layout, 1), general_registers(product_.cell_bytes, tiling.strip));
    if (resident == 0) return;
    const int64_t wave = int64_t{resident} * device_.sms;
    int64_t slots = 1;
    if (!task_.result) {
      // Few waves of blocks, of which the last is nearly full.
      slots = (layout.tiles * 4 > wave ? 4 : 1) * wave / layout.tiles;
      slots = std::clamp<int64_t>(slots, 1, std::min<int64_t>(layout.rounds, task_.max_slots));
    }
    candidate.slots = static_cast<int>(slots);
    const auto rounds = std::ceil(busy_rounds(layout) / static_cast<double>(slots));
    double products = 0;
    const Demand demand = demand_of(layout, rounds, products);
    const auto blocks = static_cast<double>(layout.tiles * slots);
    candidate.estimate = {
        .cycles = launch_cycles(demand, layout.tiles * slots, resident, device_) +
                  (task_.result ? 0 : finish_cycles(task_.map, candidate.slots, device_)),
        .useful_share = std::min(1.0, nominal_fmas(task_.map) / (blocks * rounds * products)),
        .resident = resident};
  }

  // Those of a tile that meet the source. The kernel skips the others.
  double busy_rounds(const GeneralLayout& layout) const {
    double rounds = 1;
    for (int a = 0; a < kGeneralAxes; ++a) {
      const ProductAxis& axis = product_.axes[a];
      const int tile = layout.tiling.factors[a];
      const double span = 1.0 * tile * axis.factor_step;
      const double reach = 1.0 * (layout.tiling.outputs[a] - 1) * axis.out_step + span;
      const auto tiles = static_cast<double>(ceil_div<int64_t>(axis.factors, tile));
      const double meeting =
          (static_cast<double>(axis.sources - 1) * axis.input_dilation + reach) / span;
      rounds *=
          std::max(1.0, std::min(tiles, meeting) * std::min(1.0, reach / axis.input_dilation));
    }
    return rounds;
  }

  // Of one block. `products` are those that it issues in a round.
  Demand demand_of(const GeneralLayout& layout, double rounds, double& products) const {
    const Tiling& tiling = layout.tiling;
    const int strip = tiling.strip;
    const std::array<int, kGeneralAxes> order = layout.loop_order(product_);
    const AxisLayout& inner = layout.axes[order.back()];
    const bool slides = layout.slides, neighbours = layout.slides_over_neighbours;

    // A thread's share. It has no more factors than can meet the source.
    double factors = 1, turns = 0;
    for (const int a : order) {
      const ProductAxis& axis = product_.axes[a];
      const int64_t reach = (axis.sources - 1) * axis.input_dilation + layout.axes[a].margin;
      const int64_t most = reach / axis.factor_step / layout.axes[a].period + 1;
      turns += factors;
      factors *= static_cast<double>(std::min<int64_t>(layout.axes[a].count, most));
    }
    const double runs =
        slides ? factors / inner.count * ceil_div(inner.count, kGeneralRun) : factors;
    const double cells = runs * (strip - 1) + factors;
    const auto strips_apart = [&](int a, int pitch) {
      return pitch * (a == tiling.strip_axis && tiling.spacing == 1 ? strip : 1);
    };
    const double window_passes = bank_conflicts(layout, [&](int a) {
      const AxisLayout& axis = layout.axes[a];
      return std::pair{strips_apart(a, axis.out_pitch / product_.axes[a].input_dilation),
                       axis.factor_pitch * std::max(axis.segment, 1)};
    });
    const double output_passes = bank_conflicts(layout, [&](int a) {
      return std::pair{strips_apart(a, layout.boxes[kOutputs].pitches[a]), layout.rank_pitch()};
    });
    const double sums = strip * (layout.rounds > 1 ? 4 : 1);
    const double share = kModel.general_share_instructions + 2.5 * sums + strip * factors +
                         (neighbours ? 1 : 2) * cells + 2 * factors + (neighbours ? 0 : 40) +
                         kModel.general_turn_instructions * (turns + runs);
    const double share_warps = ceil_div(layout.shares, kWarp);
    const double share_turns = ceil_div(layout.shares, kMaxThreads);
    products = share_warps * kWarp * strip * factors;

    // All the block's warps together.
    double instructions = rounds * (share_warps * share +
                                    ceil_div(layout.table_entries, kWarp) * 130.0 + kWarps * 60);
    Demand demand{.warps = kWarps, .serial_instructions = 40};
    demand.wavefronts = rounds * share_warps * product_.cell_bytes / 4 *
                        (cells * window_passes + factors + sums * output_passes + 12);
    demand.stalls = rounds * (kModel.general_round_stalls +
                              share_turns * (runs + turns) * kModel.general_turn_stalls);
    for (const Operand operand : {kWindow, kFactors, kOutputs}) {
      const LineSplit& split = layout.boxes[operand].split;
      const double times = operand == kOutputs ? 1 : rounds;
      const double warps = ceil_div(split.items, kWarp),
                   passes = ceil_div(split.items, kMaxThreads);
      const double steps = operand == kOutputs
                               ? split.cells * (layout.ranks > 1 ? 2 + layout.ranks / 4.0 : 0.8)
                               : round_up(split.cells, kGeneralBatch);
      const double sectors = sectors_of(product_, layout, operand);
      instructions += times * warps *
                      (kModel.general_line_instructions + steps * kModel.general_copy_instructions);
      demand.wavefronts += times * (warps * (8 + split.cells) + sectors / 2);
      demand.sectors += times * sectors * kModel.general_sector_weight;
      demand.stalls +=
          times * passes *
          (operand == kOutputs ? steps * 20 : steps / kGeneralBatch * kModel.general_load_stalls);
    }
    demand.instructions = instructions / kWarps;
    const Correlation& map = task_.map;
    demand.bytes = static_cast<double>(map.batch * (map.source.sample + map.result.sample)) *
                   element_bytes(map.dtype) * rounds /
                   (static_cast<double>(layout.tiles) * busy_rounds(layout));
    return demand;
  }

  const Task& task_;
  const Device& device_;
  const Product product_;
};

}  // namespace

std::vector<Launch> general_launches(const Task& task, const Device& device, bool every_instance) {
  return Search(task, device).run(every_instance);
}

Launch plain_general_launch(const Task& task, const Device& device) {
  return Search(task, device).plain();
}

}  // namespace dwconv3d::cuda
