#include "cuda/families/mma/plan/layout.h"

#include <algorithm>

namespace dwconv3d::cuda {
namespace {

constexpr int kCellBytes = 2;

// Cells of the source under that many results, the first of which starts a worker's tile.
int reach(const StencilAxis& axis, int taps, int results) {
  return axis.cell(results - 1, taps - 1) + 1;
}

// For `count` tiles, of which each steps `owned` cells and copies `cells`. A single tile leaves out
// zeros.
MmaAxis tile_axis(const AxisMap& map, int origin, int size, int count, int owned, int cells) {
  MmaAxis axis{origin, owned * map.dilation, size, 0, cells, 0};
  if (count > 1 || map.dilation > 1 || map.maps_sources()) return axis;
  axis.first = std::clamp(-origin, 0, cells - 1);
  axis.end = std::clamp(size - origin, axis.first + 1, cells);
  return axis;
}

// ldmatrix reads eight lines at once, so those lie an odd number of chunks apart, also from one
// sample to the next. A line has `own` rows of `chunks`, and reads `rows`.
void stack(const MmaParams& p, const MmaShape& shape, int own, int rows, int chunks,
           MmaTile& tile) {
  const int lines = p.lines.value, last = shape.line_warps * kLines - 1;
  tile.row_pitch = chunks * kChunkBytes;
  tile.line_pitch = (own * chunks | 1) * kChunkBytes;
  const int halo = ceil_div(rows, own);
  tile.sample_pitch = skewed((lines - 1 + halo) * tile.line_pitch, lines * tile.line_pitch);
  // Idle lines read zeros, as further samples. An odd window reads a chunk beyond its row.
  const int bytes =
      std::max(last / lines * tile.sample_pitch + (last % lines + halo) * tile.line_pitch,
               p.samples.value * tile.sample_pitch) +
      kChunkBytes;
  tile.group_pitch = skewed(bytes, ceil_div(kLineBytes / kChunkBytes, shape.groups) * kChunkBytes);
  tile.bytes = shape.groups * tile.group_pitch;
}

// A thread takes up to `steps` rows, the same of each line's `own`, and as few pieces as may be.
bool share_copies(MmaParams& p, const View& view, int threads, int steps, int own, MmaTile& tile) {
  MmaAxis &h = tile.axes[1], &w = tile.axes[2];
  const int columns = ceil_div(w.end - w.first, tile.piece_cells), rows = h.end - h.first;
  threads /= p.groups.value * p.samples.value;
  const int most = threads / round_up(ceil_div(rows, steps), own);
  if (most == 0) return false;
  const int pieces = ceil_div(columns, most);
  p.pieces = std::max(p.pieces, pieces);
  tile.column_threads = SmallDivider(ceil_div(columns, pieces));
  const int row_threads =
      std::min(threads / tile.column_threads.value / own, ceil_div(rows, own)) * own;
  tile.row_threads = SmallDivider(row_threads);

  h.stride = static_cast<int>(view.axes[1] * kCellBytes);
  w.stride = static_cast<int>(view.axes[2] * kCellBytes);
  tile.channel_stride = static_cast<int>(view.channel * kCellBytes);
  tile.sample_stride = view.sample * kCellBytes;
  tile.share = Divider(view.share);
  tile.step_rows = row_threads * p.map.axes[1].dilation;
  const int cells = tile.column_threads.value * tile.piece_cells;
  tile.piece_columns = cells * p.map.axes[2].dilation;
  tile.step_pitch = row_threads / own * tile.line_pitch;
  tile.piece_pitch = cells * kCellBytes << p.group_bits;
  return true;
}

MmaPadding padding_of(const AxisMap& axis) {
  const int slope = axis.source_behind(-1) - axis.source_behind(-2);
  return {slope, axis.source_behind(-1) + slope,
          axis.source_behind(axis.sources) - slope * axis.sources};
}

// Whether the first and the last piece of a row are different threads' copies.
bool parts_edges(const MmaParams& p) {
  const MmaTile& tile = p.source;
  return p.edge_cell < 0 || tile.axes[2].size > tile.axes[2].end ||
         (tile.axes[2].size / tile.piece_cells - 1) % tile.column_threads.value != 0;
}

}  // namespace

bool place_band(const MmaSpec& spec, const Task& task, int group_bits, MmaParams& p) {
  const Correlation& map = p.map = task.map;
  const AxisMap& w = map.axes[2];
  const int group = 1 << group_bits, strip = kChunkCells / group;
  if (group > 1 && (!map.channels_last || map.filters % group != 0 || map.source.share > 1 ||
                    map.result.share > 1 || task.alignment < group * kCellBytes)) {
    return false;
  }
  p.group_bits = group_bits;
  if (map.has_state()) {
    p.channel_gap = static_cast<int>((map.state().channel - map.source.channel) * kCellBytes);
    p.sample_gap = (map.state().sample - map.source.sample) * kCellBytes;
  }
  p.tap_tiles = ceil_div(map.axes[0].taps, spec.d.taps);
  for (int a = 0; a < 3; ++a) p.phases[a] = Divider(map.axes[a].dilation);

  // A narrow band may sit anywhere in its window, which buys the alignment of wider copies.
  const bool repeats = w.mode == PaddingMode::kReplicate || w.mode == PaddingMode::kReflect;
  const bool has_pieces = !map.channels_last && w.dilation == 1 && map.source.axes[2] == 1 &&
                          (!repeats || std::max(w.sources_before(), w.sources_after()) == 1);
  for (int a = 0; a < 3; ++a) p.padding[a] = padding_of(map.axes[a]);
  p.edge_cell = has_pieces && repeats ? w.source_behind(-1) : -1;
  if (p.edge_cell >= 0) p.padding[2] = padding_of({});
  for (int cells = has_pieces ? 4 : 1; cells > 0; cells /= 2) {
    const int origin = floor_div(ceil_div(-w.pad, w.input_dilation), cells) * cells;
    const bool is_mixed = cells == 2 && w.results % 2 == 1 && spec.mixes_copies();
    p.source.piece_cells = cells;
    p.result.piece_cells = is_mixed ? 1 : cells;
    for (MmaTile* tile : {&p.source, &p.result})
      tile->piece_bytes = tile->piece_cells * group * kCellBytes;
    p.source.axes[2].origin = origin;
    p.band_shift = (origin * w.input_dilation + w.pad) / w.dilation;
    const int last = (strip * w.input_dilation - 1) * w.stride + w.taps - 1 - p.band_shift;
    if (last / w.input_dilation < spec.chunks * strip && w.sources % cells == 0 &&
        w.results % p.result.piece_cells == 0 && task.alignment >= p.source.piece_bytes) {
      return p.source.piece_bytes > kCellBytes || spec.copies_cells();
    }
  }
  return false;
}

int column_warps_needed(const MmaSpec& spec, const MmaParams& p) {
  const AxisMap& w = p.map.axes[2];
  return ceil_div(ceil_div(w.results, w.dilation), spec.strips() * kChunkCells >> p.group_bits);
}

int lines_needed(const MmaSpec& spec, const MmaParams& p) {
  const AxisMap& h = p.map.axes[1];
  return ceil_div(ceil_div(h.results - spec.h.result_origin(h), h.dilation), spec.h.tile);
}

bool fit_tiles(const MmaSpec& spec, const MmaShape& shape, MmaParams& p) {
  const Correlation& map = p.map;
  const AxisMap &h = map.axes[1], &w = map.axes[2];
  p.groups = SmallDivider(shape.groups);
  p.inner_groups = SmallDivider(map.channels_last ? shape.groups : 1);
  p.column_warps = SmallDivider(shape.column_warps);
  p.filter_tiles = ceil_div(map.filters, shape.groups << p.group_bits);

  const int needed = lines_needed(spec, p), room = shape.line_warps * kLines;
  p.tiles[1] = Divider(ceil_div(needed, room));
  p.tiles[2] = Divider(ceil_div(column_warps_needed(spec, p), shape.column_warps));
  p.lines = SmallDivider(ceil_div(needed, p.tiles[1].value));
  const int64_t rounds = ceil_div<int64_t>(map.batch, room / p.lines.value);
  p.samples = SmallDivider(static_cast<int>(ceil_div(map.batch, rounds)));

  const int rows = p.lines.value * spec.h.tile, strips = shape.column_warps * spec.strips();
  const int columns = strips * kChunkCells >> p.group_bits;
  const int last = ((columns - 1) * w.stride + w.taps - 1 - p.band_shift) / w.input_dilation;
  p.source.axes[1] = tile_axis(h, spec.h.source_origin(h), h.sources, p.tiles[1].value,
                               p.lines.value * spec.h.own(), reach(spec.h, h.taps, rows));
  p.source.axes[2] = tile_axis(w, p.source.axes[2].origin, w.sources, p.tiles[2].value,
                               columns * w.stride / w.input_dilation, last + 1);
  p.result.axes[1] = tile_axis(h, spec.h.result_origin(h), h.results, p.tiles[1].value, rows, rows);
  p.result.axes[2] = tile_axis(w, 0, w.results, p.tiles[2].value, columns, columns);
  stack(p, shape, spec.h.own(), spec.h.window(), spec.window_start(strips - 1) + spec.chunks,
        p.source);
  stack(p, shape, spec.h.tile, spec.h.tile, strips, p.result);
  p.pieces = 1;
  return share_copies(p, map.source, shape.threads(), spec.source_steps(), spec.h.own(),
                      p.source) &&
         share_copies(p, map.result, shape.threads(), spec.result_steps(), spec.h.tile, p.result) &&
         parts_edges(p);
}

void split_depth(const MmaSpec& spec, int parts, MmaParams& p) {
  const AxisMap& d = p.map.axes[0];
  const int origin = spec.d.result_origin(d), needed = ceil_div(d.results - origin, d.dilation);
  const int planes = round_up(ceil_div(needed, parts), d.input_dilation);
  const int taps = std::min(d.taps, spec.d.taps);
  p.tiles[0] = Divider(ceil_div(needed, planes));
  p.result.axes[0] = {origin,    planes * d.dilation,
                      d.results, 0,
                      planes,    static_cast<int>(p.map.result.axes[0] * kCellBytes)};
  p.source.axes[0] = {
      spec.d.source_origin(d),     planes * d.stride / d.input_dilation * d.dilation,  d.sources, 0,
      reach(spec.d, taps, planes), static_cast<int>(p.map.source.axes[0] * kCellBytes)};

  p.result.plane_step = d.dilation;
  p.source.plane_step = d.dilation * d.stride / spec.d.stride;

  // The zeros behind one item can also be those before the next.
  int ticks = (planes - 1) * spec.d.stride + taps;
  if (p.tiles[0].value * p.tap_tiles * p.source.plane_step == 1 && !d.maps_sources()) {
    const int before = d.pad - origin, after = ticks - before - (d.sources - 1) * d.input_dilation;
    ticks -= std::clamp(std::min(before, after - 1), 0, taps - 1);
  }
  ticks = round_up(ticks, spec.phases());
  p.source.planes = ticks / d.input_dilation;
  p.result.planes = ticks / spec.d.stride;
}

int map_shared_memory(const MmaSpec& spec, int threads, MmaParams& p) {
  const int filters = p.groups.value << p.group_bits;
  p.stage_bytes = round_up(p.source.bytes + spec.has_sums() * p.result.bytes, kZeroBytes);
  p.results = (spec.lookahead() + 1) * p.stage_bytes;
  p.bands = p.results + spec.has_result() * 2 * p.result.bytes;
  if (spec.has_sums()) {
    const int ranks = threads / kWarp / p.groups.value * kChunkCells >> p.group_bits;
    p.reduction = plan_reduction(filters, ranks, spec.taps() + 1, threads);
  }
  return std::max(p.bands + spec.has_result() * filters * spec.band_bytes(),
                  p.reduction.scratch_bytes);
}

bool own_source(const MmaSpec& spec, MmaParams& p) {
  const auto& [d, h, w] = p.source.axes;
  const auto covers = [&](int a, int& first) {
    const MmaAxis& axis = p.source.axes[a];
    const int dilation = p.map.axes[a].dilation, owned = axis.step / dilation;
    const int cells =
        a == 0 ? d.end : reach(spec.h, p.map.axes[1].taps, p.lines.value * spec.h.tile);
    first = std::min(floor_div(-axis.origin, dilation), cells - owned);
    return first >= 0 &&
           axis.origin + first * dilation + int64_t{p.tiles[a].value} * axis.step >= axis.size;
  };
  const AxisMap& columns = p.map.axes[2];
  const int64_t end = w.origin + int64_t{p.tiles[2].value - 1} * w.step + w.end * columns.dilation;
  const bool is_covered = p.tap_tiles == 1 && p.map.axes[0].stride == spec.d.stride &&
                          covers(0, p.own_plane) && covers(1, p.own_row) && w.origin <= 0 &&
                          end >= w.size && columns.taps >= columns.stride * columns.input_dilation;
  p.own_planes = is_covered ? d.step / p.map.axes[0].dilation : 0;
  return is_covered;
}

}  // namespace dwconv3d::cuda
