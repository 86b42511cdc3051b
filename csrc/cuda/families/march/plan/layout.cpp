#include "cuda/families/march/plan/layout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "cuda/families/march/plan/boundary.h"
#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kBanks = 32;
constexpr int64_t kMaxTileBytes = 1 << 18;

// Geometry

// What workers use of one axis of a tensor.
struct Usage {
  int size;
  int origin;   // the element at the first worker's first cell
  int own;      // elements from one worker to the next, undilated
  int reach;    // and from a worker's first cell to its last
  int run = 1;  // cells that are kept of every `period` elements
  int period = 1;
};

Usage source_usage(const StencilAxis& axis, const AxisMap& map, bool skip_gaps) {
  Usage usage{map.sources, axis.source_origin(map), axis.own(), axis.last() - axis.first() + 1};
  if (axis.has_gaps() && skip_gaps) usage.run = axis.taps, usage.period = axis.stride;
  return usage;
}

Usage result_usage(const StencilAxis& axis, const AxisMap& map) {
  return {map.results, axis.result_origin(map), axis.tile, axis.tile};
}

TileAxis tile_axis(const Usage& usage, const AxisShape& shape, int dilation, int64_t stride) {
  const int elements = (shape.groups - 1) * usage.own + usage.reach;
  return {.origin = usage.origin,
          .step = shape.groups * usage.own * dilation,
          .cells = ceil_div(elements, usage.period) * usage.run * shape.phases,
          .size = usage.size,
          .run = SmallDivider(usage.run),
          .period = usage.period * dilation / shape.phases,
          .global_stride = stride};
}

// A tile's axes, in the order in which they lie in both memories.
std::array<TileAxis*, 3> inner_to_outer(Tile& tile, bool channels_last) {
  if (channels_last) return {&tile.channel, &tile.column, &tile.row};
  return {&tile.column, &tile.row, &tile.channel};
}

// Copies

// The largest power of two up to 16 that divides the address of both ends of every span.
int span_alignment(const Tile& tile, int alignment) {
  int64_t bits = kWidestChunk | alignment | tile.global_plane_stride | tile.global_sample_stride;
  for (const TileAxis* axis : {&tile.channel, &tile.column, &tile.row}) {
    const int64_t stride = axis->global_stride;
    if (!axis->in_span) {
      bits |= axis->size > 1 ? stride : 0;
      continue;
    }
    bits |= axis->size * stride;
    const bool whole = axis->origin <= 0 && axis->origin + axis->cells >= axis->size &&
                       axis->origin + axis->step >= axis->size;
    if (!whole) bits |= axis->origin * stride | axis->step * stride | axis->cells * stride;
  }
  return static_cast<int>(bits & -bits);
}

// The most bytes in one of a tile's spans.
int span_bytes(const Tile& tile, int element_bytes) {
  int64_t bytes = element_bytes;
  for (const TileAxis* axis : {&tile.channel, &tile.column, &tile.row}) {
    if (axis->in_span) bytes += (std::min(axis->cells, axis->size) - 1) * axis->global_stride;
  }
  return static_cast<int>(std::min(bytes, kMaxTileBytes));
}

// Rows between the gaps of a stride would each get a team so small that it asks for halves of
// sectors. A warp can take whole runs of them instead, if every row starts with a chunk.
bool takes_whole_runs(const MarchParams& p, const Tile& tile, int threads, int alignment) {
  const int chunks = ceil_div(span_bytes(tile, element_bytes(p.map.dtype)), kWidestChunk);
  return tile.row.run.value > 1 && !p.map.channels_last && p.w.tiles.value == 1 &&
         tile.column.origin <= 0 && (alignment | tile.row.global_stride) % kWidestChunk == 0 &&
         tile.row.run.value * chunks <= threads / p.samples / tile.channel.cells;
}

// Long spans are copied along their length. Short ones have a thread for every chunk of a few rows.
bool share_copies(const MarchParams& p, int threads, int alignment, Tile& tile) {
  const int bytes = element_bytes(p.map.dtype);
  const int aligned = span_alignment(tile, alignment);
  tile.steps_rows = !tile.column.in_span || takes_whole_runs(p, tile, threads, alignment);
  tile.chunk_bytes = tile.column.in_span ? kWidestChunk : aligned;
  tile.ragged = aligned < tile.chunk_bytes;
  tile.shift_mask = tile.column.in_span ? kWidestChunk - 1 : 0;
  tile.overhangs = tile.ragged && (alignment | tile.tensor_bytes) % kWidestChunk != 0;
  const int lead = tile.ragged && !tile.steps_rows ? kWidestChunk - aligned : 0;
  const int chunks = ceil_div(span_bytes(tile, bytes) + lead, tile.chunk_bytes);

  int spans = p.samples;
  for (TileAxis* axis : {&tile.channel, &tile.column, &tile.row}) {
    if (axis->in_span || (tile.steps_rows && axis == &tile.row)) continue;
    if (axis->cells > threads / spans) return false;
    axis->threads = SmallDivider(axis->cells);
    spans *= axis->cells;
  }
  if (!tile.steps_rows) {
    // Pairs of chunks make whole sectors. A smaller team would ask for many of them twice.
    const int team = std::min(chunks, threads / spans);
    if (team < std::min(chunks, 2) && 2 * threads <= kMaxThreads) return false;
    tile.team = SmallDivider(team < chunks && team > 2 ? team / 2 * 2 : team);
    tile.steps = ceil_div(chunks, tile.team.value);
    tile.global_step = tile.shared_step = tile.team.value * kWidestChunk;
    return true;
  }
  TileAxis& row = tile.row;
  const int runs = std::min(threads / spans / chunks, row.cells) / row.run.value;
  if (runs == 0 || row.cells > SmallDivider::kMaxDividend) return false;
  tile.team = SmallDivider(chunks);
  row.threads = SmallDivider(runs * row.run.value);
  tile.steps = ceil_div(row.cells, row.threads.value);
  tile.step_rows = Divider(runs * row.period);
  // A step that leaves the tensor is never taken.
  tile.global_step =
      static_cast<uint32_t>(std::min(runs * row.period, row.size) * row.global_stride);
  return true;
}

// Shared memory

// Chunks of padding after each cell of a tile's three axes, innermost first, and after each sample.
using Padding = std::array<int, 4>;

// Sets a tile's strides, and its size.
void stack(const MarchParams& p, const Padding& padding, Tile& tile) {
  int64_t extent = element_bytes(p.map.dtype);
  // The least stride past `extent` that keeps chunks aligned, and those of different spans apart.
  bool is_span = true;
  const auto next_stride = [&](int64_t global_stride, int pad) {
    const int64_t least = extent + (is_span && tile.ragged ? kWidestChunk - 1 : 0);
    const int64_t stride =
        least + (((global_stride & tile.shift_mask) - least) & (kWidestChunk - 1));
    // Short spans of narrow chunks need no more than their own alignment.
    const int64_t tight =
        is_span && tile.steps_rows ? round_up<int64_t>(least, tile.chunk_bytes) : stride;
    return static_cast<int>(std::min(tight + int64_t{pad} * kWidestChunk, kMaxTileBytes));
  };
  // What lies past an outer axis's last span must stay clear of it too.
  const auto close_span = [&] {
    if (is_span && tile.ragged) extent += kWidestChunk - 1;
    is_span = false;
  };

  int level = 0;
  for (TileAxis* axis : inner_to_outer(tile, p.map.channels_last)) {
    const int pad = padding[level++], runs = axis->cells / axis->run.value;
    if (axis->in_span) {
      axis->run_stride = axis->stride =
          static_cast<int>(std::min(axis->global_stride, kMaxTileBytes));
    } else if (axis->run.value == 1) {
      axis->run_stride = axis->stride = next_stride(axis->period * axis->global_stride, pad);
      close_span();
    } else {
      axis->stride = next_stride(axis->global_stride, 0);
      close_span();
      extent += int64_t{axis->run.value - 1} * axis->stride;
      axis->run_stride = next_stride(axis->period * axis->global_stride, pad);
    }
    extent += int64_t{runs - 1} * axis->run_stride;
  }
  tile.sample_stride = next_stride(tile.global_sample_stride, padding[level]);
  extent += int64_t{p.samples - 1} * tile.sample_stride + tile.shift_mask;
  tile.bytes = static_cast<int>(round_up<int64_t>(std::min(extent, kMaxTileBytes), kWidestChunk));

  const auto workers = [](const TileAxis& axis, const PlaneSplit& split) {
    const int groups = split.workers.value / split.worker_phases.value;
    return WorkerAxis{axis.step / groups / axis.period * axis.run_stride,
                      split.worker_phases.value * axis.stride};
  };
  if (tile.bytes == kMaxTileBytes) return;
  tile.worker_rows = workers(tile.row, p.h);
  tile.worker_columns = workers(tile.column, p.w);
  if (tile.steps_rows) {
    tile.shared_step = tile.row.threads.value / tile.row.run.value * tile.row.run_stride;
  }
}

// The mean over a block's warps of the wavefronts that one element for each worker takes.
double wavefronts(const MarchParams& p, const Tile& tile) {
  struct WorkerLoop {
    int count;
    int stride;
  };
  const int column_phases = p.w.worker_phases.value, row_phases = p.h.worker_phases.value;
  const int filter_stride = tile.channel.stride * p.siblings / tile.share.value;
  const std::array<WorkerLoop, 8> loops{
      {{1 << p.sibling_bits, tile.share.value == 1 ? tile.channel.stride : 0},
       {p.inner_filters.value, filter_stride},
       {column_phases, tile.column.stride},
       {p.w.workers.value / column_phases, tile.worker_columns.group_stride},
       {row_phases, tile.row.stride},
       {p.h.workers.value / row_phases, tile.worker_rows.group_stride},
       {p.outer_filters.value, filter_stride},
       {p.samples, tile.sample_stride}}};
  // A few warps stand for all.
  constexpr int kSampled = 3 * kWarp;
  std::array<int, kSampled> offsets;
  offsets[0] = 0;
  int workers = 1;
  for (const WorkerLoop& loop : loops) {
    const int more = std::min(workers * loop.count, kSampled);
    for (int i = workers; i < more; ++i) offsets[i] = offsets[i - workers] + loop.stride;
    workers = more;
  }
  int total = 0;
  for (int first = 0; first < workers; first += kWarp) {
    std::array<uint8_t, kBanks> words{};
    for (int i = first; i < std::min(first + kWarp, workers); ++i) {
      if (i == first || offsets[i] / 4 != offsets[i - 1] / 4) ++words[offsets[i] / 4 % kBanks];
    }
    total += *std::max_element(words.begin(), words.end());
  }
  return static_cast<double>(total) / ceil_div(workers, kWarp);
}

// Tries each padding in turn, innermost first.
double spread(const MarchParams& p, Tile& tile) {
  const auto axes = inner_to_outer(tile, p.map.channels_last);
  Padding padding{};
  double best = wavefronts(p, tile);
  for (int level = 1; level < 4 && best > 1; ++level) {
    if (level == 3 ? p.samples == 1 : axes[level]->in_span || axes[level]->cells == 1) continue;
    // Padding every pixel is dear, so it stays small.
    const int most = p.map.channels_last && level == 1 ? 2 : kBanks * 4 / kWidestChunk - 1;
    Padding trial = padding;
    for (trial[level] = 1; trial[level] <= most && best > 1; ++trial[level]) {
      stack(p, trial, tile);
      if (const double cost = wavefronts(p, tile); cost < best - 0.1) best = cost, padding = trial;
    }
  }
  stack(p, padding, tile);
  return best;
}

Tile outline_tile(const MarchParams& p, const BlockShape& shape, const View& view,
                  const Usage& rows, const Usage& columns) {
  const Correlation& map = p.map;
  const int bytes = element_bytes(map.dtype);
  const int channels = map.filters / view.share, own = ceil_div(shape.filters, view.share);
  Tile tile{};
  tile.channel = {.step = own,
                  .cells = own,
                  .size = channels,
                  .period = 1,
                  .global_stride = view.channel * bytes};
  tile.column = tile_axis(columns, shape.w, map.axes[2].dilation, view.axes[2] * bytes);
  tile.row = tile_axis(rows, shape.h, map.axes[1].dilation, view.axes[1] * bytes);
  tile.global_sample_stride = view.sample * bytes;
  tile.global_plane_stride = static_cast<uint32_t>(view.axes[0] * bytes);
  tile.planes_apart = static_cast<int>(view.sample / view.axes[0]) * shape.samples;
  tile.tensor_bytes = map.batch * view.sample * bytes;
  tile.share = Divider(view.share);

  // A span takes in an axis if it has the whole of the one before.
  tile.channel.in_span = map.channels_last;
  tile.column.in_span = tile.column.period == 1 && (!map.channels_last || own == channels);
  tile.row.in_span = tile.column.in_span && shape.w.tiles == 1 && tile.row.period == 1;
  return tile;
}

}  // namespace

int workers_needed(const StencilAxis& axis, const AxisMap& map) {
  return ceil_div(ceil_div(map.results - result_usage(axis, map).origin, map.dilation), axis.tile);
}

bool has_whole_vectors(const StencilAxis& axis, const Correlation& map, int alignment) {
  const AxisMap& w = map.axes[2];
  return !map.channels_last && w.dilation == 1 && w.pad == axis.lead() &&
         w.sources % axis.own() == 0 && w.results == int64_t{w.sources} / axis.own() * axis.tile &&
         alignment >= std::max(axis.own(), axis.tile) * element_bytes(map.dtype);
}

bool fit_tiles(const Spec& spec, const BlockShape& shape, int alignment, MarchParams& p) {
  const Correlation& map = p.map;
  const AxisMap &h = map.axes[1], &w = map.axes[2];
  const auto split = [](const AxisShape& axis, int dilation) {
    return PlaneSplit{SmallDivider(axis.workers()), SmallDivider(axis.phases),
                      Divider(dilation / axis.phases), Divider(axis.tiles)};
  };
  p.siblings = shape.siblings;
  p.sibling_bits = std::countr_zero<unsigned>(shape.sibling_lanes());
  p.inner_filters = SmallDivider(map.channels_last ? shape.filters / shape.siblings : 1);
  p.outer_filters = SmallDivider(map.channels_last ? 1 : shape.filters / shape.siblings);
  p.w = split(shape.w, w.dilation);
  p.h = split(shape.h, h.dilation);
  p.samples = shape.samples;
  p.filters = shape.filters;

  p.source = outline_tile(p, shape, map.source, source_usage(spec.h, h, true),
                          source_usage(spec.w, w, map.channels_last));
  p.result = outline_tile(p, shape, map.result, result_usage(spec.h, h), result_usage(spec.w, w));
  if (spec.maps()) wrap_tile(map, shape, p.source);
  for (Tile* tile : {&p.source, &p.result}) {
    if (!share_copies(p, shape.threads(), alignment, *tile)) return false;
    stack(p, {}, *tile);
    if (tile->bytes == kMaxTileBytes) return false;
  }
  if (spec.boundary != Boundary::kZeros && !fit_boundary(spec, shape, p)) return false;
  const auto unrolls = [](const Tile& tile, int steps) {
    return tile.chunk_bytes == kWidestChunk && !tile.overhangs && tile.steps <= steps;
  };
  const int bytes = element_bytes(map.dtype);
  p.unrolled_copies =
      unrolls(p.source, spec.source_steps(bytes)) && unrolls(p.result, spec.result_steps(bytes));
  return true;
}

BankConflicts spread_over_banks(MarchParams& p) {
  return {spread(p, p.source), spread(p, p.result)};
}

int map_shared_memory(const Spec& spec, int threads, bool several_rounds, MarchParams& p) {
  // Workers read padding from a row of zeros before the tile.
  const int zero_row =
      std::max(spec.maps() ? (p.source.column.cells - 1) * p.source.column.stride
                           : (spec.w.window() - 1) * p.source.worker_columns.cell_stride,
               spec.has_sums() ? (spec.w.tile - 1) * p.result.worker_columns.cell_stride : 0);
  p.source.offset = round_up(zero_row + kWidestChunk, kWidestChunk);
  p.partner_offset = p.source.offset + p.source.bytes;
  p.input_bytes = p.partner_offset + (spec.has_sums() ? p.result.bytes : 0);
  p.results = (p.lookahead + 1) * p.input_bytes;

  int end = p.results + (spec.has_result() ? 2 * p.result.bytes : 0);
  const auto take = [&](int bytes) { return std::exchange(end, end + round_up(bytes, 16)); };
  if (spec.has_sums()) {
    const int ranks = p.samples * p.h.workers.value * p.w.workers.value;
    p.reduction = plan_reduction(p.filters, ranks, spec.reduced_values(), threads);
    end = std::max(end, round_up(p.reduction.scratch_bytes, 16));
    p.reduction.totals =
        take(several_rounds * p.filters * (spec.depth_taps * spec.plane_taps() + 1) * 4);
  }
  p.weights = take(spec.has_result() ? p.filters * spec.weight_pitch() * 4 : 0);
  p.carry = take(p.map.axes[0].folds ? threads * spec.carry_bytes() : 0);
  return p.ticks = end;
}

}  // namespace dwconv3d::cuda
