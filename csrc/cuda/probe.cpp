// Backward passes run both kinds of tensor-core warp, in one launch and in two. The general kernel
// gives the answers for integers, and a formula those for equal terms.
#include "cuda/probe.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <random>
#include <vector>

#include "core/error.h"

namespace dwconv3d::cuda {
namespace {

constexpr double kErrorBound = 2e-5;  // that of float32, as dw is here
constexpr int kPlanes = 8, kSide = 32;

// 0, 1, 2 and 3, then 0.7 and 0.1, in float16 and in bfloat16.
constexpr uint16_t kNumbers[2][6] = {{0, 0x3c00, 0x4000, 0x4200, 0x399a, 0x2e66},
                                     {0, 0x3f80, 0x4000, 0x4040, 0x3f33, 0x3dcd}};
constexpr double kProducts[2] = {0x59ap-11 * 0x666p-14, 0xb3p-8 * 0xcdp-11};  // of the last two
constexpr uint16_t kSign = 0x8000, kNaN = 0xffff;

struct Operands {
  std::vector<uint16_t> x;
  std::vector<uint16_t> dy;
  std::vector<float> weight;
};

struct Gradients {
  std::vector<uint16_t> dx;
  std::vector<float> dw;
  std::vector<float> db;
};

// One channel, for a device that holds a single block. Tensor cores only ever add up one tick's
// products for dw, so a few planes show their rounding.
PlanRequest probe_request(DType dtype, int kernel, Device device) {
  const auto axis = [&](int size) { return Axis{size, size, kernel, 1, 1, kernel / 2}; };
  device.sms = device.blocks_per_sm = 1;
  return {.problem = {.axes = {axis(kPlanes), axis(kSide), axis(kSide)}, .dtype = dtype},
          .gradients = GradientMask{},
          .device = device,
          .tensor_cores = true};
}

Operands small_integers(const Problem& problem) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a verdict must repeat
  std::minstd_rand random(1);
  const auto& numbers = kNumbers[problem.dtype == DType::kBFloat16];
  const auto draw = [&] {
    const auto bits = random() >> 8;
    return static_cast<uint16_t>(numbers[bits % 4] | (bits / 4 % 2 * kSign));
  };
  Operands operands;
  std::generate_n(std::back_inserter(operands.x), problem.input_volume(), draw);
  std::generate_n(std::back_inserter(operands.dy), problem.output_volume(), draw);
  std::generate_n(std::back_inserter(operands.weight), problem.taps(),
                  [&] { return static_cast<float>(random() % 7) - 3; });
  return operands;
}

// Equal terms all round the same way.
Operands equal_terms(const Problem& problem) {
  const auto& numbers = kNumbers[problem.dtype == DType::kBFloat16];
  return {std::vector(problem.input_volume(), numbers[4]),
          std::vector(problem.output_volume(), numbers[5]), std::vector(problem.taps(), 1.0F)};
}

// What the plan does not write stays NaN.
Gradients run(const Plan& plan, const Operands& operands, const Context& context,
              const ProbeServices& services) {
  const auto bytes = [](const auto& values) {
    return static_cast<int64_t>(values.size() * sizeof values[0]);
  };
  const auto upload = [&](const auto& values) {
    void* const memory = context.allocate(bytes(values));
    services.copy(memory, values.data(), bytes(values));
    return memory;
  };
  Gradients gradients{
      std::vector(operands.x.size(), kNaN), std::vector(operands.weight.size(), NAN), {NAN}};
  const BackwardArgs args{upload(operands.dy),  upload(operands.x),   upload(operands.weight),
                          upload(gradients.dx), upload(gradients.dw), upload(gradients.db)};
  run_plan(plan, args, context);
  services.copy(gradients.dx.data(), args.grad_input, bytes(gradients.dx));
  services.copy(gradients.dw.data(), args.grad_weight, bytes(gradients.dw));
  services.copy(gradients.db.data(), args.grad_bias, bytes(gradients.db));
  return gradients;
}

bool are_equal(const Gradients& actual, const Gradients& expected) {
  const auto same = [](uint16_t a, uint16_t b) {
    return a != kNaN && (a == b || (a | b) == kSign);
  };
  return std::ranges::equal(actual.dx, expected.dx, same) && actual.dw == expected.dw &&
         actual.db == expected.db;
}

// Of dw from equal terms, of which each tap has one for every position that it keeps off the
// padding.
double relative_error(const Problem& problem, const std::vector<float>& dw) {
  double difference = 0, size = 0;
  for (int64_t tap = 0; tap < problem.taps(); ++tap) {
    double expected = kProducts[problem.dtype == DType::kBFloat16];
    for (int64_t a = 2, rest = tap; a >= 0; rest /= problem.axes[a--].kernel) {
      const Axis& axis = problem.axes[a];
      expected *= static_cast<double>(axis.input - std::abs(rest % axis.kernel - axis.padding));
    }
    difference = std::hypot(difference, dw[tap] - expected);
    size = std::hypot(size, expected);
  }
  return difference / size;
}

std::optional<std::string> find_fault(DType dtype, const Context& context,
                                      const ProbeServices& services) {
  for (const int kernel : {3, 7}) {
    const PlanRequest request = probe_request(dtype, kernel, context.device);
    const std::vector<Plan> plans = make_plans(request);
    const auto tried = std::ranges::find_if(plans, [](const Plan& plan) {
      return std::ranges::all_of(plan.launches, &Launch::on_tensor_cores);
    });
    if (tried == plans.end()) return "the probe does not fit this device";

    const Operands integers = small_integers(request.problem);
    if (!are_equal(run(*tried, integers, context, services),
                   run(plans.back(), integers, context, services))) {
      return "sums of small integers came out wrong";
    }
    const Gradients long_sums = run(*tried, equal_terms(request.problem), context, services);
    const double error = relative_error(request.problem, long_sums.dw);
    if (std::isnan(error) || error > kErrorBound)
      return concat("a long sum had a relative error of ", error);
  }
  return std::nullopt;
}

}  // namespace

bool TensorCoreTrust::admits(DType dtype, const Context& context, const ProbeServices& services) {
  if (refused_) return false;
  std::atomic<bool>& passed = passed_[dtype == DType::kBFloat16];
  if (passed) return true;
  if (services.is_capturing()) return false;

  // Threads that arrive together each probe, which needs no lock and gives the same verdict.
  const std::optional<std::string> fault = find_fault(dtype, context, services);
  if (!fault) return passed = true;
  if (!refused_.exchange(true)) {
    services.warn(concat(
        "dwconv3d: this GPU's tensor cores failed their probe in ", name(dtype), " (", *fault,
        "), so the slower FMA kernels run instead. Please report it, with the output of "
        "`python -m dwconv3d check`."));
  }
  return false;
}

}  // namespace dwconv3d::cuda
