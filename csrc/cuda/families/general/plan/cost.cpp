#include "cuda/families/general/plan/cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace dwconv3d::cuda {
namespace {

constexpr int kWarps = kMaxThreads / kWarp;
// Instructions that work out where something lies
constexpr int kBlockInstructions = 290, kRoundInstructions = 220, kShareInstructions = 52;
constexpr int kAxisInstructions = 36;  // of a line

// Where the lanes of a block's first warp go in one access. It stands for all.
class Lanes {
 public:
  // Adds an outer loop.
  void repeat(int count, int pitch) {
    const int before = size_;
    size_ = std::min(kWarp, size_ * count);
    for (int i = before; i < size_; ++i) offsets_[i] = offsets_[i - before] + pitch;
  }

  // Through shared memory, with offsets in cells.
  double passes() const {
    std::array<int, kWarp> last{};
    std::array<uint8_t, kWarp> counts{};
    for (int i = 0; i < size_; ++i) {
      const auto bank = static_cast<unsigned>(offsets_[i]) % kWarp;
      counts[bank] += std::exchange(last[bank], offsets_[i] + 1) != offsets_[i] + 1;
    }
    return std::ranges::max(counts);
  }

  // Of the L1 cache, with offsets in bytes, as a mean over alignments.
  double lines() const {
    int bytes = kLineBytes;
    for (int i = 1; i < size_; ++i)
      bytes += std::min(std::abs(offsets_[i] - offsets_[i - 1]), kLineBytes);
    return 1.0 * bytes / kLineBytes;
  }

 private:
  std::array<int, kWarp> offsets_{};
  int size_ = 1;
};

// For the threads' shares, given the cells between the neighbouring strips and ranks of each axis.
template <typename Pitches>
double share_passes(const GeneralLayout& layout, Pitches pitches) {
  const Tiling& tiling = layout.tiling;
  Lanes lanes;
  for (const int a : layout.share_order) {
    const AxisLayout& axis = layout.axes[a];
    const auto [output_pitch, rank_pitch] = pitches(a);
    const int spacing = a == tiling.strip_axis ? tiling.spacing : 1;
    const int strip = a == tiling.strip_axis ? tiling.strip : 1;
    if (layout.ranks_are_inner(a)) lanes.repeat(axis.ranks, rank_pitch);
    lanes.repeat(spacing, output_pitch);
    lanes.repeat(axis.strips / spacing, output_pitch * spacing * strip);
    if (!layout.ranks_are_inner(a)) lanes.repeat(axis.ranks, rank_pitch);
  }
  return lanes.passes();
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

// The rounds of a tile that meet the source. The kernel skips the others.
double busy_rounds(const Product& product, const Tiling& tiling) {
  double rounds = 1;
  for (int a = 0; a < kGeneralAxes; ++a) {
    const ProductAxis& axis = product.axes[a];
    const int tile = tiling.factors[a];
    const double span = 1.0 * tile * axis.factor_step;
    const double reach = 1.0 * (tiling.outputs[a] - 1) * axis.out_step + span;
    const auto tiles = static_cast<double>(ceil_div<int64_t>(axis.factors, tile));
    const double meeting =
        (static_cast<double>(axis.sources - 1) * axis.input_dilation + reach) / span;
    rounds *= std::max(1.0, std::min(tiles, meeting) * std::min(1.0, reach / axis.input_dilation));
  }
  return rounds;
}

// A warp's factors over those of the busiest phase. It gains only along axes that it does not span.
double busy_share(const Product& product, const GeneralLayout& layout) {
  double share = 1;
  for (int below = 1; const int a : layout.share_order) {
    const AxisLayout& axis = layout.axes[a];
    const int phases = product.axes[a].input_dilation;
    if (phases > 1 && below >= kWarp) {
      const double mean = 1.0 * layout.tiling.factors[a] / phases / axis.count;
      const double mixed = 1.0 * (kWarp - std::gcd(below, kWarp)) / below;
      share *= mean + (1 - mean) * mixed;
    }
    below *= axis.strips * axis.ranks;
  }
  return share;
}

// The threads' shares of a round.
Demand share_demand(const Product& product, const GeneralLayout& layout) {
  const int strip = layout.tiling.strip;
  const std::array<int, kGeneralAxes> order = layout.loop_order(product);

  // A share has no more factors than can meet the source.
  double factors = 1, row = 1;
  for (const int a : order) {
    const ProductAxis& axis = product.axes[a];
    const int64_t reach = (axis.sources - 1) * axis.input_dilation + layout.axes[a].margin;
    const int64_t most = reach / axis.factor_step / layout.axes[a].period + 1;
    row = static_cast<double>(std::min<int64_t>(layout.axes[a].count, most));
    factors *= row;
  }
  factors *= busy_share(product, layout);
  const double runs = layout.slides ? factors / row * std::ceil(row / kGeneralRun) : factors;
  const double cells = runs * (strip - 1) + factors;
  const double sums = strip * (layout.rounds > 1 ? 4 : 1);
  const double window_passes = share_passes(layout, [&](int a) {
    const AxisLayout& axis = layout.axes[a];
    return std::pair{axis.out_pitch / product.axes[a].input_dilation,
                     axis.factor_pitch * std::max(axis.segment, 1)};
  });
  const double output_passes = share_passes(layout, [&](int a) {
    return std::pair{layout.boxes[kOutputs].pitches[a], layout.rank_pitch()};
  });

  const double warps = ceil_div(layout.shares, kWarp), turns = warps / kWarps;
  return {.fmas = turns * strip * factors,
          .accesses = turns * (cells + factors + sums),
          .moves = turns * (kShareInstructions + 4 * sums + cells),
          .branches = ceil_div(layout.shares, kMaxThreads) * runs,
          .wavefronts = warps * product.cell_bytes / 4 *
                        (cells * window_passes + factors + sums * output_passes + kGeneralAxes)};
}

Demand copy_demand(const Product& product, const GeneralLayout& layout, Operand operand) {
  const BoxLayout& box = layout.boxes[operand];
  const LineSplit& split = box.split;
  Lanes in_box, in_tensor;
  int axes = 0;
  for (const int a : box.order) {
    if (box.lows[a] * box.highs[a] == 1) continue;
    const ProductAxis& axis = product.axes[a];
    const int lows = a == split.axis ? split.lines : box.lows[a];
    const auto stride = static_cast<int>(axis.strides[operand]);
    in_box.repeat(lows, box.pitches[a]);
    in_box.repeat(box.highs[a], box.pitches[a] * box.lows[a]);
    in_tensor.repeat(lows, lows > 1 ? stride * box.steps[a] : 0);
    if (box.highs[a] > 1)
      in_tensor.repeat(box.highs[a], stride * std::max(axis.out_step, axis.factor_step));
    ++axes;
  }
  const double warps = ceil_div(split.items, kWarp), turns = ceil_div(split.items, kMaxThreads);
  const int terms = operand == kOutputs ? layout.ranks : 1;
  const int batches = ceil_div(split.cells, kGeneralBatch);
  return {.accesses = warps / kWarps * split.cells * (terms - 1),
          .moves = warps / kWarps * (1 + axes) * kAxisInstructions,
          .copies = warps / kWarps * batches * kGeneralBatch / 2,
          .branches = turns * (axes + batches + split.cells * floor_div(terms, 4)),
          .waits = operand == kOutputs ? 0 : turns * batches,
          .wavefronts = warps * (kGeneralAxes + axes +
                                 split.cells * (terms * in_box.passes() * product.cell_bytes / 4 +
                                                in_tensor.lines())),
          .sectors = sectors_of(product, layout, operand)};
}

}  // namespace

Demand general_demand(const Product& product, const GeneralLayout& layout, int slots) {
  const double rounds = std::ceil(busy_rounds(product, layout.tiling) / slots);
  // Each run of empty rounds is looked at once.
  const double empty =
      std::min(std::ceil(static_cast<double>(layout.rounds) / slots) - rounds, 2 * rounds);
  Demand block{.setup = kBlockInstructions};
  block.add({.moves = kRoundInstructions, .barriers = 2}, rounds + empty);
  block.add(share_demand(product, layout), rounds);
  block.add(copy_demand(product, layout, kWindow), rounds);
  block.add(copy_demand(product, layout, kFactors), rounds);
  block.add(copy_demand(product, layout, kOutputs), 1);
  return block;
}

}  // namespace dwconv3d::cuda
