// One kernel launch, and the kernel families that offer them.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "cuda/params/direct.h"
#include "cuda/params/general.h"
#include "cuda/params/march.h"
#include "cuda/params/simple.h"
#include "cuda/plan/model.h"

namespace dwconv3d::cuda {

// Bounds a grid, and every count that a kernel keeps in an int, with room for one more step.
constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max() / 2;

// Tensor cores truncate each product against the running sum, so their chains end sooner. With the
// emulator's poor rounding, equal terms over this many planes lose about 1.7e-5 at worst.
constexpr int kMaxTensorPlanes = 24;

constexpr double kNever = std::numeric_limits<double>::infinity();

// What a launch is asked to do.
struct Task {
  Correlation map;
  bool from_input = false;  // the source is x and the partner dy; else the reverse
  bool result = false;
  bool weight_sums = false;
  bool bias_sums = false;  // a family may leave them to another launch
  int max_slots = 1;
  int alignment = 16;  // that all the activations' addresses share
};

// The planner's arithmetic on a launch. None of it is measured.
struct Estimate {
  double cycles = 0;
  double useful_share = 1;  // of the FMAs issued
  double bytes_in_flight = 0;
  int resident = 1;  // blocks on an SM
};

struct Launch {
  Task task;
  std::variant<MarchParams, GeneralParams, WideParams, FlatParams, PointwiseParams, DirectParams>
      params;
  int instance = 0;
  Grid grid{};
  int weight_slots = 0;
  int bias_slots = 0;
  bool is_final = false;  // its single slot is dw or db itself
  Estimate estimate{};
};

// For `ranks` terms of each of a filter's `values`.
Reduction plan_reduction(int filters, int ranks, int values, int threads);

void keep_cheaper(std::optional<Launch>& best, const std::optional<Launch>& other);

// Worker counts worth trying along an axis that needs `needed` of them, in tiles of up to `most`.
std::vector<int> tile_choices(int needed, int most);

// Why a family cannot take the task, or null.
const char* march_refusal(const Task& task);
const char* wide_refusal(const Task& task);
const char* flat_refusal(const Task& task);
const char* pointwise_refusal(const Task& task);
const char* direct_refusal(const Task& task);

// Each returns what its family can do for the task, which may be nothing.
std::vector<Launch> march_launches(const Task& task, const Device& device, bool tensor_cores,
                                   bool every_instance);
std::optional<Launch> wide_launch(const Task& task, const Device& device);
std::optional<Launch> flat_launch(const Task& task, const Device& device);
std::optional<Launch> pointwise_launch(const Task& task, const Device& device);
std::optional<Launch> direct_launch(const Task& task, const Device& device);
// Makes one of the result, the weight sums and the bias sums, for any task. Sums need a
// partner on the coarse side.
std::vector<Launch> general_launches(const Task& task, const Device& device, bool every_instance);
// The same with single outputs for strips, which is quick to plan.
Launch plain_general_launch(const Task& task, const Device& device);

}  // namespace dwconv3d::cuda
