#include "cpu/tiled/tasks.h"

#include <algorithm>

namespace dwconv3d::cpu::tiled {

Task task_at(const Plan& plan, int64_t index) {
  const bool groups_first = plan.problem.layout == Layout::kNDHWC;
  const int64_t group = groups_first ? index % plan.groups : index / plan.parts;
  const int64_t part = groups_first ? index / plan.groups : index % plan.parts;
  return {group, part, {plan.tiles * part / plan.parts, plan.tiles * (part + 1) / plan.parts}};
}

Interval channels_of(const Plan& plan, int64_t group) {
  const int64_t first = group * plan.group_channels;
  return {first, std::min(first + plan.group_channels, plan.problem.channels)};
}

TileFinder::TileFinder(const Plan& plan) : plan_(plan) {
  for (const int a : {kD, kH, kW}) axes_[a].segments = plan.axes[a].segments();
}

Tile TileFinder::find(int64_t group, int64_t index) {
  const Side &source = plan_.source, &result = plan_.result;
  const int64_t channel = channels_of(plan_, group).begin;
  Tile tile{.source_origin = channel * source.multiplier * source.strides.channel,
            .result_origin = channel * result.multiplier * result.strides.channel};
  for (const int a : {kW, kH, kD}) {
    auto& [segments, cached_index, segment] = axes_[a];
    if (index % segments != cached_index) {
      cached_index = index % segments;
      segment = plan_.axes[a].segment(cached_index);
    }
    index /= segments;
    tile.windows[a] = segment.window;
    tile.source_origin += segment.first_source * source.strides.axes[a];
    tile.result_origin += segment.first_result * result.strides.axes[a];
  }
  if (plan_.has_state()) {
    const Strides& state = plan_.state_strides;
    tile.state_origin = tile.source_origin + channel * (state.channel - source.strides.channel) +
                        index * state.sample + plan_.axes[kD].relation.pad * source.plane_stride;
  }
  tile.source_origin += index * source.strides.sample;
  tile.result_origin += index * result.strides.sample;
  return tile;
}

}  // namespace dwconv3d::cpu::tiled
