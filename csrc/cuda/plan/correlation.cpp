#include "cuda/plan/correlation.h"

#include <cstdlib>

namespace dwconv3d::cuda {
namespace {

View view_of(const Problem& problem, bool input) {
  const int64_t channels = input ? problem.channels : problem.filters();
  return {dense_strides(problem.layout, channels, problem.size(!input)),
          input ? static_cast<int>(problem.multiplier) : 1};
}

Correlation make_map(Problem problem, bool from_input) {
  // With a single filter the layouts are the same.
  if (problem.filters() == 1) problem.layout = Layout::kNCDHW;
  Correlation map{};
  map.batch = problem.batch;
  map.filters = static_cast<int>(problem.filters());
  map.source = view_of(problem, from_input);
  map.result = view_of(problem, !from_input);
  map.dtype = problem.dtype;
  map.channels_last = problem.layout == Layout::kNDHWC;
  map.float_parameters = problem.parameter_dtype != problem.dtype;
  map.order.per_filter = static_cast<int>(problem.taps());
  int pitch = 1;
  for (int a = 2; a >= 0; --a) {
    const AxisMap& axis = map.axes[a] = pass_axis<int>(problem, a, from_input);
    map.order.origin += axis.first_tap * pitch;
    map.order.stride[a] = axis.tap_step * pitch;
    pitch *= axis.taps;
  }
  return map;
}

}  // namespace

Correlation forward_map(const Problem& problem) { return make_map(problem, true); }
Correlation backward_map(const Problem& problem) { return make_map(problem, false); }

Correlation without_idle_taps(Correlation map) {
  for (int a = 0; a < 3; ++a) {
    const AxisMap axis = map.axes[a].cropped();
    map.order.origin += (axis.first_tap - map.axes[a].first_tap) * std::abs(map.order.stride[a]);
    map.axes[a] = axis;
  }
  return map;
}

bool needs(const Correlation& map, Boundary boundary) {
  return map.maps_sources() == (boundary == Boundary::kMapped) &&
         map.folds() == (boundary == Boundary::kFolded);
}

int tap_count(const Correlation& map) {
  return map.axes[0].taps * map.axes[1].taps * map.axes[2].taps;
}

double nominal_fmas(const Correlation& map) {
  double fmas = static_cast<double>(map.batch) * map.filters * tap_count(map);
  for (const AxisMap& axis : map.axes)
    fmas *= axis.input_dilation > 1 ? axis.sources : axis.results;
  return fmas;
}

}  // namespace dwconv3d::cuda
