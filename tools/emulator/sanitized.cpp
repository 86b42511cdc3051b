// Runs calls under the sanitizers. Each line of standard input holds an architecture, a count of
// SMs, an offset in elements and a call's fields. Every plan of the call runs on small integers, in
// tensors of exactly their size, and must give the same bits as the general kernel. With the
// argument "plan", calls are only planned, so they may be of any size.
#include <cstring>
#include <iostream>
#include <random>
#include <string_view>
#include <vector>

#include "call.h"
#include "formats.h"
#include "machine.h"
#include "observer.h"

namespace {

using namespace dwconv3d;
using Bytes = std::vector<char>;

struct Tensor {
  Bytes bytes;
  int64_t offset;

  Tensor(int64_t elements, DType dtype, int64_t skip)
      : bytes((elements + skip) * element_bytes(dtype), '\xff'),
        offset(skip * element_bytes(dtype)) {}
  void* data() { return bytes.data() + offset; }
};

Tensor integers(int64_t elements, DType dtype, int64_t skip) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): failures must repeat
  static std::minstd_rand random(1);
  Tensor tensor(elements, dtype, skip);
  for (int64_t i = 0; i < elements; ++i) {
    const auto value = static_cast<double>(1 + random() % 3);
    const auto single = static_cast<float>(value);
    const uint32_t half = dtype == DType::kFloat16 ? emulator::narrow<Half>(value)
                                                   : emulator::narrow<BFloat16>(value);
    const void* bits = &half;
    if (dtype == DType::kFloat32) bits = &single;
    if (dtype == DType::kFloat64) bits = &value;
    std::memcpy(static_cast<char*>(tensor.data()) + i * element_bytes(dtype), bits,
                element_bytes(dtype));
  }
  return tensor;
}

bool check_plans(cuda::PlanRequest request, int64_t skip) {
  const Problem& p = request.problem;
  const int64_t inputs = p.batch * p.channels * p.input_volume();
  const int64_t outputs = p.batch * p.filters() * p.output_volume();
  const int64_t weights = p.filters() * p.taps();
  Tensor x = integers(inputs, p.dtype, skip), dy = integers(outputs, p.dtype, skip);
  Tensor w = integers(weights, p.parameter_dtype, skip);
  Tensor b = integers(p.filters(), p.parameter_dtype, skip);

  const Axis& depth = p.axes[0];
  Tensor state = integers(
      depth.mode == PaddingMode::kState ? inputs / depth.input * depth.padding : 0, p.dtype, skip);

  const auto run = [&](int plan) {
    cuda::force_plan(plan);
    Tensor result(request.gradients ? inputs : outputs, p.dtype, 0);
    Tensor dw(weights, p.parameter_dtype, 0), db(p.filters(), p.parameter_dtype, 0);
    std::vector<void*> tensors{x.data(), w.data(), b.data(), result.data(), state.data()};
    if (const auto mask = request.gradients) {
      tensors = {dy.data(),
                 mask->weight ? x.data() : nullptr,
                 mask->input ? w.data() : nullptr,
                 mask->input ? result.data() : nullptr,
                 mask->weight ? dw.data() : nullptr,
                 mask->bias ? db.data() : nullptr};
    }
    emulator::run_call(request, tensors.data());
    return std::vector<Bytes>{result.bytes, dw.bytes, db.bytes};
  };

  request.alignment = static_cast<int>((x.offset | 16) & -(x.offset | 16));
  const std::vector<cuda::Plan> plans = cuda::make_plans(request);
  const int last = static_cast<int>(plans.size()) - 1;
  const std::vector<Bytes> expected = run(last);
  std::cout << describe(plans[last]).json() << '\n';
  for (int plan = 0; plan < last; ++plan) {
    std::cout << describe(plans[plan]).json() << '\n' << std::flush;
    if (run(plan) != expected) return false;
  }
  return true;
}

}  // namespace

int main(int count, char** arguments) try {
  const bool plan_only = count > 1 && std::string_view(arguments[1]) == "plan";
#ifndef EMULATOR_TSAN
  emulator::observer().checking_owners = true;
#endif
  int architecture = 0, sms = 0;
  int64_t skip = 0, fields[emulator::kCallFields];
  while (std::cin >> architecture >> sms >> skip) {
    for (int64_t& field : fields) std::cin >> field;
    emulator::settings() = {cuda::nominal_device(architecture), architecture};
    emulator::settings().device.sms = sms;
    emulator::settings().finite = true;
    if (plan_only) {
      std::cout << describe(cuda::make_plans(emulator::read_request(fields)).front()).json()
                << '\n';
      continue;
    }
    require(check_plans(emulator::read_request(fields), skip),
            "the last plan printed differs from the general kernel");
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
