#include "cuda/plan/general/layout.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace dwconv3d::cuda {
namespace {

constexpr int kMaxCells = 1 << 14;  // of a box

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
    std::ranges::stable_sort(box.order, {},
                             [&](int a) { return std::abs(product.axes[a].strides[operand]); });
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

// `below` counts the values of the coordinates so far.
Coordinate next_coordinate(int& below, int count) {
  below *= count;
  return {SmallDivider(below / count), SmallDivider(below), count};
}

BoxCopy make_copy(const Product& product, const GeneralLayout& layout, Operand operand, int start) {
  const BoxLayout& box = layout.boxes[operand];
  const std::array<int, kGeneralAxes> order = layout.loop_order(product);
  BoxCopy copy{};
  copy.items = box.split.items;
  copy.start = start;
  copy.axis_count = 1;
  for (int items = 1; const int a : box.order) {
    const bool has_lines = a == box.split.axis;
    if (box.lows[a] * box.highs[a] == 1 && !has_lines) continue;
    const ProductAxis& axis = product.axes[a];
    const int lows = has_lines ? box.split.lines : box.lows[a];
    const int pitch = box.pitches[a] * product.cell_bytes;
    const auto stride = static_cast<int>(pitch > 0 ? axis.strides[operand] : 0);
    const auto record = static_cast<int>(std::ranges::find(order, a) - order.begin());
    copy.has_highs |= box.highs[a] > 1;
    copy.axes[has_lines ? 0 : copy.axis_count++] = {
        .cell = next_coordinate(items, lows * box.highs[a]),
        .lows = SmallDivider(lows),
        .record = record * kRecordBytes + operand * 16,
        .step = box.steps[a],
        .high_step = std::max(axis.out_step, axis.factor_step),
        .pitch = pitch,
        .high_pitch = pitch * box.lows[a],
        .bias_stride = axis.bias_stride,
        .stride = stride};
    if (!has_lines) continue;
    const int lines = box.split.cells > 1 ? lows : 0;
    copy.line_cells = box.split.cells;
    copy.long_lines = box.lows[a] - (box.split.cells - 1) * lows;
    copy.line_step = Divider(std::max(lines * box.steps[a], 1));
    copy.line_pitch = lines * pitch;
    copy.line_bias_stride = lines * axis.bias_stride;
    copy.line_stride = lines * box.steps[a] * stride;
  }
  return copy;
}

int inverse_modulo(int value, int modulus) {
  int64_t a = value % modulus, b = modulus, x = 1, y = 0;
  while (b != 0) {
    const int64_t quotient = a / b;
    a = std::exchange(b, a - quotient * b);
    x = std::exchange(y, x - quotient * y);
  }
  return static_cast<int>(floor_mod<int64_t>(x, modulus));
}

}  // namespace

Product product_of(const Task& task) {
  const Correlation& map = task.map;
  const bool sums = !task.result;
  const int bytes = element_bytes(map.dtype), cell_bytes = std::max(bytes, 4);
  const int parameter_bytes = sums ? cell_bytes : map.float_parameters ? 4 : bytes;
  const int multiplier = map.source.share * map.result.share;
  const int64_t per_filter = task.bias_sums ? 1 : map.order.per_filter;

  // Strides of the source, the weight and the result, in the roles that they have for y and dx.
  const auto strides = [&](int64_t source, int64_t weight, int64_t result) {
    std::array bytes_apart{task.bias_sums ? 0 : source * bytes, weight * parameter_bytes,
                           result * bytes};
    if (sums) std::swap(bytes_apart[kFactors], bytes_apart[kOutputs]);
    return bytes_apart;
  };
  const bool wide_source = map.source.share == 1, wide_result = map.result.share == 1;
  ProductAxis channels{.outputs = map.filters / multiplier,
                       .sources = map.filters / multiplier,
                       .strides = strides(map.source.channel * (wide_source ? multiplier : 1),
                                          multiplier * per_filter,
                                          map.result.channel * (wide_result ? multiplier : 1)),
                       .bias_stride = multiplier,
                       .factors_follow_outputs = true};
  // dx sums over a channel's filters.
  const bool sums_filters = !sums && !wide_result;
  ProductAxis filters{.outputs = sums_filters ? 1 : multiplier,
                      .factors = sums_filters ? multiplier : 1,
                      .sources = wide_source ? multiplier : 1,
                      .out_step = wide_source ? 1 : 0,
                      .strides = strides(wide_source ? map.source.channel : 0, per_filter,
                                         wide_result ? map.result.channel : 0),
                      .bias_stride = 1,
                      .factors_follow_outputs = !sums_filters && (!sums || wide_result)};
  const ProductAxis samples{.outputs = sums ? 1 : map.batch,
                            .factors = sums ? map.batch : 1,
                            .sources = map.batch,
                            .strides = strides(map.source.sample, 0, map.result.sample)};
  std::array<ProductAxis, 3> space;
  for (int a = 0; a < 3; ++a) {
    const AxisMap& axis = map.axes[a];
    space[a] = {.outputs = sums ? axis.taps : axis.results,
                .factors = sums ? axis.results : axis.taps,
                .sources = axis.sources,
                .out_step = sums ? axis.dilation : axis.stride,
                .factor_step = sums ? axis.stride : axis.dilation,
                .input_dilation = axis.input_dilation,
                .pad = axis.pad,
                .strides = strides(map.source.axes[a], map.order.stride[a], map.result.axes[a])};
    if (task.bias_sums) {
      space[a] = {.factors = axis.results, .sources = axis.results, .strides = space[a].strides};
    }
  }

  const auto& [d, h, w] = space;
  const int64_t origin = task.bias_sums ? 0 : int64_t{map.order.origin} * parameter_bytes;
  return {.axes = map.channels_last ? std::array{filters, channels, w, h, d, samples}
                                    : std::array{w, h, d, filters, channels, samples},
          .channel_axis = map.channels_last ? 1 : 4,
          .element_bytes = {bytes, sums ? bytes : parameter_bytes, sums ? cell_bytes : bytes},
          .cell_bytes = cell_bytes,
          .factors_origin = sums ? 0 : origin,
          .outputs_origin = sums ? origin : 0};
}

int least_spacing(const ProductAxis& axis) { return axis.input_dilation; }

int sliding_spacing(const ProductAxis& axis) {
  if (axis.input_dilation > 1 || axis.out_step == 0 || axis.factor_step % axis.out_step != 0) {
    return least_spacing(axis);
  }
  return axis.factor_step / axis.out_step;
}

std::array<int, kGeneralAxes> GeneralLayout::loop_order(const Product& product) const {
  std::array<int, kGeneralAxes> order{};
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int a) {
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
  const int sums = layout.ranks * layout.rank_pitch() * (layout.rounds > 1 ? 2 : 1);
  layout.shared_bytes = kShareTable + layout.table_entries * kShareBytes +
                        (window.size + factors.size + sums) * product.cell_bytes;
  return chain + layout.ranks <= kMaxChain && layout.shares <= SmallDivider::kMaxDivisor;
}

GeneralParams make_params(const Task& task, const Product& product, const GeneralLayout& layout,
                          int slots) {
  const Tiling& tiling = layout.tiling;
  const int cell = product.cell_bytes, rank_pitch = layout.rank_pitch() * cell;
  const std::array<int, kGeneralAxes> order = layout.loop_order(product);
  GeneralParams p{};

  // Tiles and rounds count through the axes in the activations' order.
  int64_t tiles = 1, rounds = 1;
  int shares = 1, ranks = 1;
  for (int a = 0; a < kGeneralAxes; ++a) {
    const ProductAxis& axis = product.axes[a];
    const AxisLayout& along = layout.axes[a];
    GeneralAxis& out = p.axes[std::ranges::find(order, a) - order.begin()];
    const bool has_strips = a == tiling.strip_axis && tiling.strip > 1;
    const auto tiled = [](int64_t size, int tile, int step, int64_t& below) {
      const auto count = ceil_div<int64_t>(size, tile);
      return TiledRange{size, count, std::exchange(below, below * count), tile, Divider(step)};
    };
    out.outputs = tiled(axis.outputs, tiling.outputs[a], 1, tiles);
    out.factors = tiled(axis.factors, tiling.factors[a], axis.factor_step, rounds);
    out.extent = (axis.sources - 1) * axis.input_dilation + 1;
    out.out_step = axis.out_step;
    out.pad = axis.pad;
    out.bias_stride = axis.bias_stride;
    out.factors_follow_outputs = axis.factors_follow_outputs;
    out.unit = Divider(along.unit);
    out.is_expanded = along.is_expanded;
    out.margin = along.margin;
    out.input_dilation = axis.input_dilation;
    out.common = axis.input_dilation / along.period;
    out.period = Divider(along.period);
    out.inverse = inverse_modulo(axis.factor_step / out.common, along.period);

    out.ranks_are_inner = layout.ranks_are_inner(a);
    out.inner_count = Divider(out.ranks_are_inner ? along.ranks : along.strips);
    out.strip = has_strips ? tiling.strip : 1;
    out.spacing = Divider(has_strips ? tiling.spacing : 1);
    out.segment = along.segment;
    const int turns = along.segment > 0 ? 1 : along.ranks;
    out.stride = Divider(turns * along.period);

    for (const Operand operand : {kWindow, kFactors, kOutputs}) {
      out.strides[operand] = axis.strides[operand];
      out.pitches[operand] = layout.boxes[operand].pitches[a] * cell;
    }
    if (along.is_expanded) out.pitches[kWindow] = along.out_pitch * cell;
    out.expanded_pitch = along.factor_pitch * cell;
    out.rank_pitch = std::exchange(ranks, ranks * along.ranks) * rank_pitch;
    out.window_step = turns * along.factor_pitch * cell;
    out.factor_step = std::min(out.stride.value, tiling.factors[a]) * out.pitches[kFactors];
    if (has_strips) {
      p.strip_window_step = tiling.spacing / axis.input_dilation * along.out_pitch * cell;
      p.strip_output_step = tiling.spacing * out.pitches[kOutputs];
    }
  }
  for (const int a : layout.share_order) {
    GeneralAxis& out = p.axes[std::ranges::find(order, a) - order.begin()];
    out.shares = next_coordinate(shares, layout.axes[a].strips * layout.axes[a].ranks);
  }
  p.slides = layout.slides;
  p.slides_over_neighbours = layout.slides_over_neighbours;
  if (tiling.strip == 1) p.strip_window_step = p.axes[kGeneralAxes - 1].window_step;
  for (int i = kGeneralAxes - 1; i >= 0; --i) {
    if (layout.axes[order[i]].count > 1) p.loops = kGeneralAxes - i;
  }
  for (GeneralAxis& axis : p.axes) {
    axis.first_share = std::exchange(p.table_entries, p.table_entries + axis.shares.count);
  }

  int start = kShareTable + p.table_entries * kShareBytes;
  for (const Operand operand : {kWindow, kFactors, kOutputs}) {
    p.boxes[operand] = make_copy(product, layout, operand, start);
    start += layout.boxes[operand].size * cell;
  }
  p.tiles = tiles;
  p.rounds = rounds;
  p.factors_origin = product.factors_origin;
  p.outputs_origin = product.outputs_origin;
  p.slot_bytes =
      int64_t{task.map.filters} * (task.bias_sums ? 1 : task.map.order.per_filter) * cell;
  p.slots = slots;
  p.shares = shares;
  p.ranks = ranks;
  p.rank_pitch = rank_pitch;
  p.compensation = rounds > 1 ? ranks * rank_pitch : 0;
  p.float_parameters = task.map.float_parameters;
  return p;
}

}  // namespace dwconv3d::cuda
