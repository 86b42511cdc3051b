#include "cpu/tiled/relation.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::tiled {

void split_into_lattices(Relation& relation) {
  if (relation.mode == PaddingMode::kZeros && relation.is_unstrided() &&
      relation.dilation <= relation.results) {
    relation.lattices = relation.dilation;
    relation.dilation = 1;
  }
}

int64_t Tiling::lattice_results() const { return ceil_div(relation.results, relation.lattices); }

int64_t Tiling::segments() const { return relation.lattices * ceil_div(lattice_results(), tile); }

Segment Tiling::segment(int64_t index) const {
  const Relation& r = relation;
  const int64_t tiles = ceil_div(lattice_results(), tile);
  const int64_t lattice = index / tiles, start = index % tiles * tile;
  const int64_t source_lattice = floor_mod(lattice - r.pad, r.lattices);
  const int64_t sources = ceil_div(r.sources - source_lattice, r.lattices);
  const int64_t results = std::min(tile, ceil_div(r.results - lattice, r.lattices) - start);
  const int64_t shift = floor_div(lattice - r.pad, r.lattices) + start * r.stride;

  // The last vector of a row is computed whole.
  const int64_t computed = lanes > 1 ? round_up(results, unit()) : std::max<int64_t>(results, 1);
  Interval cells{ceil_div(shift, r.input_dilation),
                 floor_div(shift + (computed - 1) * r.stride + r.span() - 1, r.input_dilation) + 1};
  Interval owned{cells.begin, cells.begin};
  if (owns_sources) {
    owned.begin = start * r.stride / r.input_dilation;
    owned.end = index % tiles + 1 < tiles ? (start + tile) * r.stride / r.input_dilation : sources;
    owned.end = std::max(owned.begin, std::min(owned.end, sources));
    cells = {std::min(cells.begin, owned.begin), std::max(cells.end, owned.end)};
  }
  // Source 0 starts a vector, so that only the end of a row needs a mask.
  const int64_t alignment = lanes > 1 ? lanes * r.stride : 1;
  const int64_t origin = floor_div(cells.begin, alignment) * alignment;
  const int64_t count = round_up(cells.end - origin, alignment);
  const auto cell = [&](int64_t source) { return std::clamp<int64_t>(source - origin, 0, count); };
  Window window{.results = results,
                .cells = count,
                .shift = shift - origin * r.input_dilation,
                .data = {cell(0), cell(sources)},
                .inner = {cell(0), cell(sources)},
                .owned = {cell(owned.begin), cell(owned.end)}};
  if (r.maps_sources())
    window.data = {cell(-r.sources_before()), cell(sources + r.sources_after())};
  const bool takes_folds =
      r.folds && (start <= r.folded_before() || start + results >= r.results - r.folded_after());
  if (takes_folds || window.data != window.inner) {
    window.is_at_edge = true;
    window.first_result = start;
    window.first_source = origin;
  }
  return {.window = window,
          .first_result = lattice + start * r.lattices,
          .first_source = source_lattice + origin * r.lattices};
}

bool Tiling::is_gap(const Window& window, int64_t result) const {
  const int64_t span = relation.span();
  return !relation.folds &&
         floor_mod(result + window.shift + span - 1, relation.input_dilation) >= span;
}

// No window is wider than both the first and the last of its lattice, and another lattice's can
// start one source earlier and end one later.
int64_t Tiling::most_cells() const {
  const int64_t last = ceil_div(lattice_results(), tile) - 1;
  return std::max(segment(0).window.cells, last > 0 ? segment(last).window.cells : 0) +
         (relation.lattices > 1 ? 2 : 0);
}

void Tiling::limit_tile(int64_t limit) {
  const int64_t results = lattice_results();
  const int64_t tiles = ceil_div(results, std::max<int64_t>(limit / unit(), 1) * unit());
  tile = std::min(results, round_up(ceil_div(results, tiles), unit()));
}

}  // namespace dwconv3d::cpu::tiled
