#include "cuda/families/general/plan/layout.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace dwconv3d::cuda {
namespace {

constexpr int kMaxCells = 1 << 14;  // of a box

// Stable, and for so few axes much quicker than the library's.
template <typename Key>
void sort_axes(std::array<int, kGeneralAxes>& axes, Key key) {
  for (auto* next = axes.begin(); next != axes.end(); ++next) {
    for (auto* at = next; at != axes.begin() && key(at[0]) < key(at[-1]); --at)
      std::swap(at[0], at[-1]);
  }
}

// Along the lines' axis, enough of them interleave to keep a warp's accesses together.
LineSplit split_into_lines(const Product& product, Operand operand, const BoxLayout& box) {
  constexpr int kItemCost = 14;  // in cells
  const int longest = static_cast<int>(std::ranges::max_element(box.lows) - box.lows.begin());
  LineSplit best{longest, box.lows[longest], box.cells, 1};
  int least = std::numeric_limits<int>::max(), inside = 1;
  for (const int a : box.order) {
    const int lows = box.lows[a], others = box.cells / lows;
    const int lines = std::min(lows, std::max(kMaxThreads / others, ceil_div(kWarp, inside)));
    inside *= lows * box.highs[a];
    if (lows == 1 || product.axes[a].strides[operand] < 0) continue;  // Lines step forwards.
    const LineSplit split{a, lines, others * lines, ceil_div(lows, lines)};
    const int cost =
        ceil_div(split.items, kMaxThreads) * (kItemCost + round_up(split.cells, kGeneralBatch));
    if (cost <= least) {
      least = cost;
      best = split;
    }
  }
  return best;
}

// `first_axis` runs fastest in shared memory, if it is one. Rows of an odd length put the same
// column of each in another bank.
bool pack_box(const Product& product, Operand operand, int first_axis, BoxLayout& box) {
  std::iota(box.order.begin(), box.order.end(), 0);
  if (std::ranges::any_of(product.axes, [&](const auto& a) { return a.strides[operand] != 0; })) {
    sort_axes(box.order, [&](int a) { return std::abs(product.axes[a].strides[operand]); });
  }
  std::array<int, kGeneralAxes> packed = box.order;
  const auto first = std::ranges::find(packed, first_axis);
  if (first != packed.end()) std::rotate(packed.begin(), first, first + 1);
  box.cells = box.size = 1;
  for (int previous = -1; const int a : packed) {
    const int64_t cells = int64_t{box.lows[a]} * box.highs[a];
    if (cells > 1 && (box.size >= 16 || previous == first_axis)) box.size |= 1;
    if (cells > 1) previous = a;
    if (cells * box.size > kMaxCells) return false;
    box.pitches[a] = cells > 1 ? box.size : 0;
    box.cells *= static_cast<int>(cells);
    box.size *= static_cast<int>(cells);
  }
  double bytes = 0;
  for (int a = 0; a < kGeneralAxes; ++a) {
    const ProductAxis& axis = product.axes[a];
    const double span = 1.0 * (box.lows[a] - 1) * box.steps[a] +
                        1.0 * (box.highs[a] - 1) * std::max(axis.out_step, axis.factor_step);
    bytes += span * std::abs(static_cast<double>(axis.strides[operand]));
  }
  box.split = split_into_lines(product, operand, box);
  return bytes < INT32_MAX && box.split.items <= SmallDivider::kMaxDivisor;
}

// Chooses the smaller of a dense window and one with a cell for each product.
bool shape_window(const ProductAxis& axis, int outputs, int factors, int reach, int a,
                  AxisLayout& layout, BoxLayout& window) {
  const int64_t last = (round_up<int64_t>(axis.outputs, outputs) - 1) * axis.out_step +
                       (round_up<int64_t>(axis.factors, factors) - 1) * axis.factor_step;
  const int64_t extent = (axis.sources - 1) * axis.input_dilation + 1;
  const int64_t span =
      int64_t{outputs - 1} * axis.out_step + int64_t{factors - 1} * axis.factor_step;
  const int64_t margin = int64_t{reach} * axis.out_step;
  // Only the samples can be so many that the kernel needs 64 bits for their index.
  const bool is_spatial = axis.pad != 0 || axis.input_dilation > 1;
  if ((is_spatial && last + std::abs(axis.pad) + 2 * margin >= INT32_MAX) ||
      span + 2 * margin >= kGeneralReach / 2)
    return false;

  const int out_step = outputs > 1 ? axis.out_step : 0, step = factors > 1 ? axis.factor_step : 0;
  layout.unit =
      axis.input_dilation > 1 ? axis.input_dilation : std::max(std::gcd(out_step, step), 1);
  layout.margin = static_cast<int>(margin);
  layout.period = axis.input_dilation / std::gcd(axis.input_dilation, axis.factor_step);
  const int64_t dense = std::min(span, extent - 1 + 2 * margin) / layout.unit + 1;
  layout.is_expanded = axis.input_dilation == 1 && int64_t{outputs} * factors < dense;
  layout.outputs_are_low = axis.out_step < axis.factor_step;
  if (!layout.is_expanded && dense > kMaxCells) return false;
  const bool outputs_low = layout.outputs_are_low;
  window.lows[a] = !layout.is_expanded ? static_cast<int>(dense) : outputs_low ? outputs : factors;
  window.highs[a] = !layout.is_expanded ? 1 : outputs_low ? factors : outputs;
  window.steps[a] = layout.is_expanded ? std::min(axis.out_step, axis.factor_step)
                                       : layout.unit / axis.input_dilation;
  return true;
}

// Spare threads split the factors: in turns along the other axes, then in segments along the
// strips.
void choose_ranks(const Product& product, GeneralLayout& layout) {
  const Tiling& tiling = layout.tiling;
  for (const bool along_strips : {false, true}) {
    for (int a = 0; a < kGeneralAxes; ++a) {
      if ((a == tiling.strip_axis && tiling.strip > 1) != along_strips) continue;
      AxisLayout& axis = layout.axes[a];
      const int factors = tiling.factors[a];
      axis.count = ceil_div(factors, axis.period);
      const int most = std::min(kMaxThreads / layout.shares, factors / (along_strips ? 4 : 1));
      if (product.axes[a].input_dilation > 1 || most < 2) continue;
      axis.count = ceil_div(factors, most) | (along_strips ? 1 : 0);
      axis.ranks = ceil_div(factors, axis.count);
      axis.segment = along_strips ? axis.count : 0;
      layout.shares *= axis.ranks;
      layout.ranks *= axis.ranks;
    }
  }
}

}  // namespace

std::array<int, kGeneralAxes> GeneralLayout::loop_order(const Product& product) const {
  std::array<int, kGeneralAxes> order{};
  std::iota(order.begin(), order.end(), 0);
  sort_axes(order, [&](int a) {
    if (a == product.channel_axis) return 0;
    return a == tiling.strip_axis && tiling.strip > 1 ? kMaxCells + 1 : axes[a].count;
  });
  return order;
}

bool lay_out(const Product& product, const Tiling& tiling, GeneralLayout& layout) {
  layout = {.tiling = tiling};
  auto& [window, factors, outputs] = layout.boxes;
  for (int a = 0; a < kGeneralAxes; ++a) {
    const ProductAxis& axis = product.axes[a];
    const int strip = a == tiling.strip_axis ? tiling.strip : 1;
    if (!shape_window(axis, tiling.outputs[a], tiling.factors[a], (strip - 1) * tiling.spacing, a,
                      layout.axes[a], window)) {
      return false;
    }
    factors.lows[a] = axis.factors_follow_outputs ? tiling.outputs[a] : tiling.factors[a];
    outputs.lows[a] = tiling.outputs[a];
    factors.highs[a] = outputs.highs[a] = factors.steps[a] = outputs.steps[a] = 1;
    layout.axes[a].strips = tiling.outputs[a] / strip;
  }
  const ProductAxis& along_strips = product.axes[tiling.strip_axis];
  const bool can_slide = tiling.strip > 1 && tiling.factors[tiling.strip_axis] > 1 &&
                         tiling.spacing == along_strips.input_dilation &&
                         along_strips.factor_step == along_strips.out_step;
  for (const Operand operand : {kWindow, kFactors, kOutputs}) {
    const int first_axis = operand == kWindow && can_slide ? tiling.strip_axis : kGeneralAxes;
    if (!pack_box(product, operand, first_axis, layout.boxes[operand])) return false;
  }
  layout.shares = outputs.cells / tiling.strip;
  choose_ranks(product, layout);

  int chain = 1;
  for (int a = 0; a < kGeneralAxes; ++a) {
    const ProductAxis& axis = product.axes[a];
    AxisLayout& along = layout.axes[a];
    const int pitch = window.pitches[a], high_pitch = pitch * window.lows[a];
    if (along.is_expanded) {
      along.out_pitch = along.outputs_are_low ? pitch : high_pitch;
      along.factor_pitch = along.outputs_are_low ? high_pitch : pitch;
    } else {
      // A step that leaves the window is never taken.
      const auto cells = [&](int64_t positions) {
        return static_cast<int>(std::min<int64_t>(positions / along.unit, window.lows[a])) * pitch;
      };
      along.out_pitch = cells(int64_t{axis.out_step} * axis.input_dilation);
      along.factor_pitch = cells(int64_t{axis.factor_step} * along.period);
    }
    layout.tiles *= ceil_div<int64_t>(axis.outputs, tiling.outputs[a]);
    layout.rounds *= ceil_div<int64_t>(axis.factors, tiling.factors[a]);
    layout.table_entries += along.strips * along.ranks;
    chain *= along.count;
  }
  const AxisLayout& inner = layout.axes[layout.loop_order(product).back()];
  const int strip_pitch = tiling.spacing / along_strips.input_dilation * inner.out_pitch;
  // A single output slides with any step.
  layout.slides = tiling.strip == 1 || strip_pitch == inner.factor_pitch;
  layout.slides_over_neighbours = tiling.strip > 1 && layout.slides && strip_pitch == 1;
  // Strips that lie end to end would meet in the same banks, so a warp goes across them.
  std::iota(layout.share_order.begin(), layout.share_order.end(), 0);
  if (tiling.strip > 1 && strip_pitch == 1) {
    const auto last = layout.share_order.begin() + tiling.strip_axis;
    std::rotate(last, last + 1, layout.share_order.end());
  }
  // Under a stride with a dilation some phases have no taps. A warp should hold no others.
  sort_axes(layout.share_order,
            [&](int a) { return layout.axes[a].period < product.axes[a].input_dilation; });
  const int sums = layout.ranks * layout.rank_pitch() * (layout.rounds > 1 ? 2 : 1);
  layout.shared_bytes = kShareTable + layout.table_entries * kShareBytes +
                        (window.size + factors.size + sums) * product.cell_bytes;
  return chain + layout.ranks <= kMaxChain && layout.shares <= SmallDivider::kMaxDivisor;
}

}  // namespace dwconv3d::cuda
