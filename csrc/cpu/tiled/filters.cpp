#include "cpu/tiled/filters.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/tiled/tasks.h"
#include "cpu/tiled/transfers.h"

namespace dwconv3d::cpu::tiled {
namespace {

constexpr int64_t kTermsPerFold = 128;

// Rounds whole vectors to a 16-bit type, by storing and loading them.
void round_to(const Plan& plan, DType dtype, float* data, int64_t length) {
  const Mover& mover = plan.kernels->mover_for(dtype);
  std::array<uint16_t, 1024> rounded;
  for (int64_t done = 0; done < length; done += rounded.size()) {
    const Transfer piece{.position = done,
                         .lanes = std::min<int64_t>(length - done, rounded.size()),
                         .chunk_pitch = plan.lanes()};
    mover.unpack(piece, rounded.data(), data);
    mover.pack(piece, rounded.data(), rounded.data() + rounded.size(), data);
  }
}

}  // namespace

void load_filters(const Plan& plan, int64_t group, const void* weight, const void* bias,
                  float* filters) {
  const Problem& problem = plan.problem;
  const Interval channels = channels_of(plan, group);
  const auto load = [&](const void* tensor, int64_t first, int64_t count) {
    Transfer transfer = filter_transfer(plan, channels.size(), first, count);
    transfer.offset = channels.begin * problem.multiplier * count;
    const int64_t bytes = problem.filters() * count * element_bytes(problem.parameter_dtype);
    plan.kernels->mover_for(problem.parameter_dtype)
        .pack(transfer, tensor, static_cast<const char*>(tensor) + bytes, filters);
  };
  load(weight, 0, problem.taps());
  if (bias != nullptr) load(bias, problem.taps(), 1);
  if (problem.parameter_dtype != problem.dtype) {
    round_to(plan, problem.dtype, filters, plan.filter_floats());
  }
}

void GradientSums::reset() {
  std::fill_n(partials_, plan_.filter_floats(), 0.0F);
  terms_ = 0;
  has_totals_ = false;
}

void GradientSums::count(int64_t terms) {
  terms_ += terms;
  if (terms_ < kTermsPerFold) return;
  if (!has_totals_) std::fill_n(totals_, plan_.filter_floats(), 0.0F);
  plan_.kernels->gemm_for(DType::kFloat32).fold(partials_, totals_, plan_.filter_floats());
  terms_ = 0;
  has_totals_ = true;
}

const float* GradientSums::summarise() {
  if (has_totals_)
    plan_.kernels->gemm_for(DType::kFloat32).fold(partials_, totals_, plan_.filter_floats());
  float* const sums = has_totals_ ? totals_ : partials_;
  if (plan_.family == Family::kRows) {
    for (int64_t i = 0; i < plan_.summary_floats(); ++i) {
      const float* const vector = sums + i * plan_.lanes();
      sums[i] = std::reduce(vector, vector + plan_.lanes());
    }
  }
  return sums;
}

void store_gradients(const Plan& plan, int64_t group, const float* summary, void* grad_weight,
                     void* grad_bias) {
  const Problem& problem = plan.problem;
  const Interval channels = channels_of(plan, group);
  const auto store = [&](void* tensor, int64_t first, int64_t count) {
    Transfer transfer = summary_transfer(plan, channels.size(), first, count);
    transfer.offset = channels.begin * problem.multiplier * count;
    plan.kernels->mover_for(problem.parameter_dtype).unpack(transfer, tensor, summary);
  };
  if (grad_weight != nullptr) store(grad_weight, 0, problem.taps());
  if (grad_bias != nullptr) store(grad_bias, problem.taps(), 1);
}

}  // namespace dwconv3d::cpu::tiled
