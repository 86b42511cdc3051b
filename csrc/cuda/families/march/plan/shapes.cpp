#include "cuda/families/march/plan/shapes.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "cuda/plan/launch.h"

namespace dwconv3d::cuda {
namespace {

constexpr std::array kBlockSizes{32, 64, 96, 128, 192, 256};
constexpr int kKept = 3;  // of each size

// Shapes worth trying along an axis, with up to `most` workers.
std::vector<AxisShape> axis_shapes(const StencilAxis& axis, const AxisMap& map, int most,
                                   bool phases_in_items) {
  const int needed = workers_needed(axis, map);
  std::vector<AxisShape> shapes;
  const auto add = [&](int phases) {
    for (const int groups : tile_choices(needed, most / phases)) {
      shapes.push_back({groups, phases, ceil_div(needed, groups)});
    }
  };
  if (phases_in_items || map.dilation == 1) add(1);
  if (map.dilation > 1) add(map.dilation);
  return shapes;
}

// Channels-last blocks take whole sectors of each pixel, or an equal share of its channels. Under a
// multiplier they have whole channels, or part of one.
std::vector<int> channel_groups(const Correlation& map) {
  const int sector = 32 / element_bytes(map.dtype), share = map.source.share * map.result.share;
  const int unit = share <= kWarp ? share : 1, step = std::lcm(sector, unit);
  std::vector<int> groups;
  for (int filters = std::min(sector, map.filters);
       filters <= std::min(std::max(64, 8 * unit), map.filters); ++filters) {
    const bool sectors = filters == step || filters == 2 * step || filters == 4 * step ||
                         (filters == 8 * unit && filters >= sector);
    if (sectors ||
        (map.filters % filters == 0 && (map.filters % step != 0 || filters == map.filters))) {
      groups.push_back(filters);
    }
  }
  return groups;
}

// As many filters as fit, in groups of equal size. A block has whole channels, or part of one.
int whole_channels(const Correlation& map, int most) {
  const int share = map.source.share * map.result.share;
  if (most >= share) {
    const int channels = map.filters / share;
    return ceil_div(channels, ceil_div(channels, most / share)) * share;
  }
  while (share % most != 0) --most;
  return most;
}

// Threads for each sample's plane, with a surcharge for what their copies bring in beyond their own
// cells: the halo, and the rest of each span's last line.
double waste(const Spec& spec, const Correlation& map, const BlockShape& shape) {
  constexpr double kCopyShare = 0.2, kSpanOverhead = 16;
  double threads = 1.0 * shape.threads() * ceil_div(map.filters, shape.filters) / shape.samples;
  double copied = 1;
  const auto take = [&](const StencilAxis& axis, const AxisShape& workers, int dilation) {
    threads *= 1.0 * workers.tiles * dilation / workers.phases;
    const int halo = std::max(0, axis.window() - axis.own());
    copied *= 1 + halo * (workers.tiles - 1.0) / workers.tiles / (workers.groups * axis.own());
  };
  take(spec.h, shape.h, map.axes[1].dilation);
  take(spec.w, shape.w, map.axes[2].dilation);

  double span = element_bytes(map.dtype) * (map.channels_last ? shape.filters : 1);
  if (!map.channels_last || shape.filters == map.filters) {
    span *= shape.w.workers() * spec.w.own();
    if (shape.w.tiles == 1) span *= shape.h.workers() * spec.h.own();
  }
  return threads * (1 + kCopyShare * copied * (1 + kSpanOverhead / span));
}

class Shortlist {
 public:
  Shortlist(const Spec& spec, const Correlation& map) : spec_(spec), map_(map) {}

  // Fills blocks of each size with further filters or samples.
  void add_multiples(const BlockShape& unit) {
    int tried = 0;
    for (size_t size = 0; size < kBlockSizes.size(); ++size) {
      const int units = kBlockSizes[size] / unit.workers();
      if (units == std::exchange(tried, units)) continue;
      const auto add_samples = [&](int samples) {
        BlockShape shape = unit;
        shape.samples = samples;
        if (!map_.channels_last)
          shape.filters = whole_channels(map_, units / samples * unit.filters);
        add(lists_[size][samples > 1 && !map_.channels_last], shape);
      };
      int samples = static_cast<int>(std::min<int64_t>(units, map_.batch));
      while (map_.batch % samples != 0) --samples;
      if (!map_.channels_last) add_samples(1);
      if (map_.channels_last || (samples > 1 && (spec_.has_sums() || map_.filters < units))) {
        add_samples(samples);
      }
    }
  }

  std::vector<BlockShape> shapes() const {
    std::vector<BlockShape> shapes;
    for (const auto& lists : lists_) {
      for (const List& list : lists) {
        for (const Entry& entry : list) {
          const bool known = std::find(shapes.begin(), shapes.end(), entry.shape) != shapes.end();
          if (entry.waste < kNever && !known) shapes.push_back(entry.shape);
        }
      }
    }
    return shapes;
  }

 private:
  struct Entry {
    double waste = kNever;
    BlockShape shape;
  };
  using List = std::array<Entry, kKept>;

  void add(List& list, const BlockShape& shape) const {
    const int share = map_.source.share * map_.result.share;
    if (shape.filters % share != 0 && share % shape.filters != 0) return;
    Entry entry{waste(spec_, map_, shape), shape};
    for (Entry& other : list) {
      if (entry.waste < other.waste) std::swap(entry, other);
    }
  }

  const Spec& spec_;
  const Correlation& map_;
  // Blocks with samples side by side leave fewer partial sums, so they have a list of their own.
  std::array<std::array<List, 2>, kBlockSizes.size()> lists_;
};

}  // namespace

std::vector<BlockShape> promising_shapes(const Spec& spec, const Task& task) {
  const Correlation& map = task.map;
  const int siblings = task.result ? map.result.share : 1;
  const bool whole_rows = !map.channels_last;
  const std::vector<int> groups = map.channels_last ? channel_groups(map) : std::vector{siblings};
  const int most = kMaxThreads / groups[0];
  const auto rows = axis_shapes(spec.h, map.axes[1], std::min(most, 64), true);
  Shortlist shortlist(spec, map);
  for (const AxisShape& w : axis_shapes(spec.w, map.axes[2], most, !whole_rows)) {
    // A sliver of a plane is mostly halo.
    if (whole_rows && w.tiles > 1 && w.workers() * spec.w.tile < 32) continue;
    for (const AxisShape& h : rows) {
      for (const int filters : groups) {
        if (filters % siblings == 0) shortlist.add_multiples({filters, 1, h, w, siblings});
      }
    }
  }
  return shortlist.shapes();
}

}  // namespace dwconv3d::cuda
