// A task owns one depth plane of one result channel, or one filter's gradients, and each sum runs
// in a fixed order. Nothing is copied, so no geometry costs memory.
#include "cpu/direct.h"

#include <algorithm>
#include <array>

#include "core/arithmetic.h"
#include "core/pass.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/scalar.h"

namespace dwconv3d::cpu::direct {
namespace {

using Index3 = std::array<int64_t, 3>;

// The input side or the output side of the layer.
struct Side {
  Index3 size;
  int64_t channels;
  Strides strides;
  bool fine;

  Side(const Problem& problem, bool output)
      : size(problem.size(output)),
        channels(output ? problem.filters() : problem.channels),
        strides(dense_strides(problem.layout, channels, size)),
        fine(output == problem.transposed) {}

  int64_t origin(int64_t n, int64_t c) const { return n * strides.sample + c * strides.channel; }
};

// Calls `f(tap, partner)` for each tap that joins `position` with an element of side `other`.
template <typename F>
void for_each_partner(const Axis& axis, int64_t position, const Side& other, int a, const F& f) {
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t shift = tap * axis.dilation - axis.padding;
    int64_t partner = other.fine ? position * axis.stride + shift : position - shift;
    if (!other.fine && axis.stride > 1) {
      if (partner % axis.stride != 0) continue;
      partner /= axis.stride;
    }
    if (partner >= 0 && partner < other.size[a]) f(tap, partner * other.strides.axes[a]);
  }
}

template <typename T>
double window_sum(const Problem& problem, const Side& side, const T* source, const double* weight,
                  const Index3& at) {
  const auto& axes = problem.axes;
  double sum = 0;
  for_each_partner(axes[0], at[0], side, 0, [&](int64_t td, int64_t d) {
    for_each_partner(axes[1], at[1], side, 1, [&](int64_t th, int64_t h) {
      const double* row = weight + (td * axes[1].kernel + th) * axes[2].kernel;
      for_each_partner(axes[2], at[2], side, 2,
                       [&](int64_t tw, int64_t w) { sum += row[tw] * widen(source[d + h + w]); });
    });
  });
  return sum;
}

// y from x if `to_output`, else dx from dy.
template <typename T>
void apply(const Problem& problem, bool to_output, const T* source, const void* weight,
           const void* bias, T* result, const Threads& threads) {
  const Side from(problem, !to_output), to(problem, to_output);
  const int64_t taps = problem.taps(), m = problem.multiplier;
  const auto weights = allocate<double>(problem.filters() * taps, "weights in float64");
  for (int64_t i = 0; i < problem.filters() * taps; ++i)
    weights[i] = load_parameter(problem, weight, i);
  for_each_task(threads, problem.batch * to.channels * to.size[0], [&](int64_t task) {
    const int64_t d = task % to.size[0], c = task / to.size[0] % to.channels;
    const int64_t n = task / to.size[0] / to.channels;
    const int64_t first = to_output ? c : c * m, last = first + (to_output ? 1 : m);
    const double start = bias != nullptr ? load_parameter(problem, bias, c) : 0;
    T* plane = result + to.origin(n, c) + d * to.strides.axes[0];
    for (int64_t h = 0; h < to.size[1]; ++h) {
      for (int64_t w = 0; w < to.size[2]; ++w) {
        double sum = start;
        for (int64_t f = first; f < last; ++f) {
          sum += window_sum(problem, from, source + from.origin(n, to_output ? f / m : f),
                            &weights[f * taps], {d, h, w});
        }
        narrow(sum, plane[h * to.strides.axes[1] + w * to.strides.axes[2]]);
      }
    }
  });
}

// The sum of `term(offset on side a, offset on side b)` over a box, row by row to keep chains
// short.
template <typename Term>
double box_sum(const Index3& count, const Index3& a, const Index3& b, const Term& term) {
  double sum = 0;
  for (int64_t d = 0; d < count[0]; ++d) {
    double plane = 0;
    for (int64_t h = 0; h < count[1]; ++h) {
      double row = 0;
      for (int64_t w = 0; w < count[2]; ++w) {
        row += term(d * a[0] + h * a[1] + w * a[2], d * b[0] + h * b[1] + w * b[2]);
      }
      plane += row;
    }
    sum += plane;
  }
  return sum;
}

template <typename T>
double tap_gradient(const Problem& problem, const T* x, const T* dy, int64_t filter,
                    const Index3& tap) {
  const Side input(problem, false), output(problem, true);
  const Side& fine = problem.transposed ? output : input;
  const Side& coarse = problem.transposed ? input : output;
  Index3 count{}, fine_step{};
  int64_t fine_start = 0, coarse_start = 0;
  for (int a = 0; a < 3; ++a) {
    const Axis& axis = problem.axes[a];
    const int64_t shift = tap[a] * axis.dilation - axis.padding;
    const int64_t first = std::max<int64_t>(0, ceil_div(-shift, axis.stride));
    count[a] = std::min(coarse.size[a], ceil_div(fine.size[a] - shift, axis.stride)) - first;
    if (count[a] <= 0) return 0;
    fine_step[a] = count[a] > 1 ? axis.stride * fine.strides.axes[a] : 0;
    fine_start += (first * axis.stride + shift) * fine.strides.axes[a];
    coarse_start += first * coarse.strides.axes[a];
  }
  double sum = 0;
  for (int64_t n = 0; n < problem.batch; ++n) {
    const T* xn = x + input.origin(n, filter / problem.multiplier);
    const T* dyn = dy + output.origin(n, filter);
    const T* f = (problem.transposed ? dyn : xn) + fine_start;
    const T* c = (problem.transposed ? xn : dyn) + coarse_start;
    sum += box_sum(count, fine_step, coarse.strides.axes,
                   [&](int64_t i, int64_t j) { return double{widen(f[i])} * widen(c[j]); });
  }
  return sum;
}

template <typename T>
void parameter_gradients(const Problem& problem, const BackwardArgs& args, const Threads& threads) {
  const auto* x = static_cast<const T*>(args.input);
  const auto* dy = static_cast<const T*>(args.grad_output);
  const Side output(problem, true);
  const int64_t taps = problem.taps(), kh = problem.axes[1].kernel, kw = problem.axes[2].kernel;
  for_each_task(threads, problem.filters(), [&](int64_t filter) {
    for (int64_t t = 0; args.grad_weight != nullptr && t < taps; ++t) {
      store_element(args.grad_weight, problem.parameter_dtype, filter * taps + t,
                    tap_gradient(problem, x, dy, filter, {t / kw / kh, t / kw % kh, t % kw}));
    }
    if (args.grad_bias == nullptr) return;
    double sum = 0;
    for (int64_t n = 0; n < problem.batch; ++n) {
      const T* channel = dy + output.origin(n, filter);
      sum += box_sum(output.size, output.strides.axes, {},
                     [&](int64_t i, int64_t) -> double { return widen(channel[i]); });
    }
    store_element(args.grad_bias, problem.parameter_dtype, filter, sum);
  });
}

}  // namespace

void forward(const Problem& problem, const ForwardArgs& args, const Threads& threads) {
  with_type(problem.dtype, [&]<typename T>(T) {
    apply(problem, true, static_cast<const T*>(args.input), args.weight, args.bias,
          static_cast<T*>(args.output), threads);
  });
}

void backward(const Problem& problem, const BackwardArgs& args, const Threads& threads) {
  with_type(problem.dtype, [&]<typename T>(T) {
    if (args.grad_input != nullptr) {
      apply(problem, false, static_cast<const T*>(args.grad_output), args.weight, nullptr,
            static_cast<T*>(args.grad_input), threads);
    }
    if (args.grad_weight != nullptr || args.grad_bias != nullptr) {
      parameter_gradients<T>(problem, args, threads);
    }
  });
}

}  // namespace dwconv3d::cpu::direct
