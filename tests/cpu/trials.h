// The problems that the driver tries, each with a pass and the planner's limits.
#pragma once

#include <algorithm>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#include "core/validate.h"
#include "cpu/gemm/plan.h"
#include "cpu/tiled/plan.h"

namespace dwconv3d::cpu::testing {

struct Trial {
  Request request;
  tiled::Pass pass;
  tiled::Limits limits;
  gemm::Limits gemm_limits{};
};

// Not std::uniform_int_distribution, whose numbers differ between standard libraries.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool one_in(int64_t n) { return between(1, n) == 1; }

  template <typename T = int64_t>
  T among(std::initializer_list<T> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

inline Request random_request(Dice& dice) {
  Request r;
  r.transposed = dice.one_in(3);
  r.layout = dice.among({Layout::kNCDHW, Layout::kNDHWC});
  r.dtype = dice.among({DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  r.parameter_dtype = dice.one_in(3) ? DType::kFloat32 : r.dtype;
  const int64_t channels = dice.among({1, 1, 2, 3, 4, 5, 8, 16, 19, 37, 48, 70});
  const int64_t m = dice.among({1, 1, 1, 1, 2, 3, 4, 5, 8});
  r.input_shape = {dice.between(1, 2), channels};
  r.weight_shape = r.transposed ? Ints{channels, m} : Ints{channels * m, 1};
  for (int a = 0; a < 3; ++a) {
    const bool identity = dice.one_in(4);
    const int64_t kernel = identity ? 1 : dice.among({1, 2, 3, 3, 3, 4, 5, 7, 11});
    r.input_shape.push_back(dice.between(1, dice.one_in(3) ? 20 + 25 * a : 7));
    r.weight_shape.push_back(kernel);
    r.stride.push_back(identity ? 1 : dice.among({1, 1, 1, 1, 2, 2, 3, 4, 5, 8, 17}));
    r.dilation.push_back(dice.among({1, 1, 1, 1, 2, 3, 4, 9}));
    const int64_t most = r.dilation.back() * (kernel - 1) + (dice.one_in(5) ? 9 : 0);
    r.padding.push_back(identity ? 0 : dice.between(0, most));
    r.padding.push_back(identity ? 0 : dice.between(r.transposed ? -3 : 0, most));
  }
  return r;
}

// Mostly with the padding of real layers, which reaches half a kernel at most.
inline void add_padding_modes(Trial& trial, Dice& dice) {
  Request& r = trial.request;
  r.transposed = false;
  r.weight_shape[0] *= std::exchange(r.weight_shape[1], 1);
  for (int64_t a = 0; a < 3; ++a) {
    r.padding_mode[a] = dice.between(0, 3);
    if (dice.one_in(8)) continue;
    const int64_t half = r.dilation[a] * (r.weight_shape[2 + a] - 1) / 2;
    for (const int64_t side : {2 * a, 2 * a + 1})
      r.padding[side] = dice.one_in(4) ? dice.between(0, half) : half;
  }
  r.has_state = !trial.pass && dice.one_in(2);
  if (!r.has_state) return;
  r.padding_mode[0] = r.padding[1] = 0;
  r.padding[0] *= 2;
}

// `budget` bounds the products that the scalar reference has to go through.
inline Trial random_trial(Dice& dice, int64_t budget, bool with_modes) {
  while (true) {
    Trial trial{random_request(dice), std::nullopt, {}};
    const int64_t mask = dice.among({0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 7});
    if (mask != 0) trial.pass = GradientMask{(mask & 1) != 0, (mask & 2) != 0, (mask & 4) != 0};
    if (with_modes) add_padding_modes(trial, dice);
    try {
      const Problem p = make_problem(trial.request);
      const int64_t volume = std::max(p.input_volume(), p.output_volume());
      if (p.batch * p.filters() * volume * (p.taps() + 4) > budget) continue;
    } catch (const std::runtime_error&) {
      continue;  // the padding left no output
    }
    trial.limits = {dice.among({tiled::Family::kRows, tiled::Family::kLanes}),
                    dice.one_in(3),
                    dice.one_in(2),
                    dice.among({1, 2, 3, 5, 256, 256, 256}),
                    dice.among({1.0, 500.0, 1e9}),
                    dice.among({0, 1 << 30}),
                    dice.among({4, 20, 1024, 1024, 1024})};
    trial.gemm_limits = {dice.one_in(2),
                         dice.among({0, 0, 1, 2, 5}),
                         !dice.one_in(3),
                         dice.among({3, 16, 256, 256}),
                         dice.among({20, 100, 2048, 2048}),
                         dice.among({3, 128, 128}),
                         dice.among({30, 400, 1 << 16}),
                         dice.among({1.0, 1e9})};
    return trial;
  }
}

// A single row. At stride 1 the result is `width` wide, and every tap meets data.
inline Trial row_trial(int64_t width, int64_t kernel, int64_t stride, DType dtype,
                       const tiled::Pass& pass, const tiled::Limits& limits) {
  const int64_t padding = pass ? kernel - 1 : 0;
  const bool lanes = limits.family == tiled::Family::kLanes;
  const int64_t channels = lanes ? 16 : 2;
  return {{.input_shape = {1, channels, 1, 1, pass ? width : width + kernel - 1},
           .weight_shape = {channels, 1, 1, 1, kernel},
           .stride = {1, 1, stride},
           .padding = {0, 0, 0, 0, padding, padding},
           .dilation = {1, 1, 1},
           .layout = lanes ? Layout::kNDHWC : Layout::kNCDHW,
           .dtype = dtype,
           .parameter_dtype = dtype},
          pass,
          limits};
}

// Each length of strip and run, and each step that has shuffles of its own.
inline std::vector<Trial> variant_trials() {
  using tiled::Family, tiled::Pass;
  const std::array passes{Pass{}, Pass{GradientMask{}}, Pass{GradientMask{.input = false}}};
  const std::array dtypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  std::vector<Trial> trials;
  for (int64_t width = 1; width <= kMaxStrip; ++width) {
    for (int64_t kernel = 1; kernel <= 5; ++kernel) {
      for (const Pass& pass : passes) {
        trials.push_back(
            row_trial(width, kernel, 1, DType::kFloat32, pass, {Family::kLanes, true, false}));
      }
      for (const DType dtype : dtypes) {
        trials.push_back(
            row_trial(width, kernel, 1, dtype, Pass{}, {Family::kLanes, false, false}));
      }
    }
  }
  for (int64_t channels = 4; channels <= 560; channels += channels < 160 ? 4 : 12) {
    for (const DType dtype : dtypes) {
      Trial trial = row_trial(5, 3, 2, dtype, Pass{}, {Family::kLanes, false, true});
      trial.request.input_shape[1] = trial.request.weight_shape[0] = channels;
      trials.push_back(trial);
    }
  }
  for (int64_t stride = 1; stride <= 8; ++stride) {
    for (const DType dtype : dtypes) {
      for (const Pass& pass : passes) {
        trials.push_back(
            row_trial(19 * stride + 1, 3, stride, dtype, pass, {Family::kRows, true, false}));
      }
    }
  }
  return trials;
}

}  // namespace dwconv3d::cpu::testing
