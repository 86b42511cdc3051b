// One kernel launch, and what a family of kernels does to offer them.
#pragma once

#include <any>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "core/description.h"
#include "cuda/plan/model.h"

namespace dwconv3d::cuda {

// Bounds a grid, and every count that a kernel keeps in an int, with room for one more step.
constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max() / 2;

// What a launch is asked to do.
struct Task {
  Correlation map;
  bool from_input = false;  // the source is x and the partner dy; else the reverse
  bool result = false;
  bool weight_sums = false;
  bool bias_sums = false;  // a family may leave them to another launch
  int max_slots = 1;
  int alignment = 16;  // that all the activations' addresses share

  // Of its tensors, but for the source elements that a stride skips.
  double bytes() const;
  // That the finishing kernel adds up, for this many slots.
  double finish_terms(int slots) const;
};

// The least pitch of `size` bytes or more that lies `skew` further round the banks.
constexpr int skewed(int size, int skew) { return size + floor_mod(skew - size, kLineBytes); }

struct Family;

struct Launch {
  const Family* family = nullptr;
  Task task;
  std::any params;  // the family's own
  int instance = 0;
  Grid grid{};
  int weight_slots = 0;
  int bias_slots = 0;
  bool is_final = false;  // its single slot is dw or db itself
  Estimate estimate{};

  bool on_tensor_cores() const;

  template <typename Params>
  const Params& as() const {
    return std::any_cast<const Params&>(params);
  }
};

struct Search {
  const Device& device;
  bool tensor_cores = false;
  bool is_thorough = false;  // Or it leaves out what has little hope of being the best.
  // The family has offered a fused launch, which its fused instances cannot beat on dw alone.
  bool has_fused = false;
};

struct Family {
  const char* name;
  // Why it cannot take the task, or null.
  const char* (*refusal)(const Task& task);
  // Adds what it can do for the task, with estimates, to what the families before it have found.
  void (*plan)(const Task& task, const Search& search, std::vector<Launch>& found);
  void (*describe)(const Launch& launch, LaunchDescription& out);
  void (*run)(const Launch& launch, const Call& call);
  bool is_on_tensor_cores = false;
  bool has_padding_modes = false;  // or it is asked only about zeros
};

inline bool Launch::on_tensor_cores() const { return family->is_on_tensor_cores; }

// Without the outer taps that only ever meet padding.
Task cropped(Task task);

// Calls body(T{}) for the dtype of a launch whose family has no float64 kernels.
template <typename Body>
void with_narrow_type(const Launch& launch, Body body) {
  with_type(launch.task.map.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) <= 4) body(T{});
  });
}

// Of its `groups` of filters, how many a launch takes before the next tile. See block_order.h.
int inner_groups(const Task& task, const Device& device, int groups);

// For `ranks` terms of each of a filter's `values`.
Reduction plan_reduction(int filters, int ranks, int values, int threads);

// Gives the launch its estimate, and keeps it if it beats the best so far.
void consider(Launch launch, const Demand& block, int registers, const Device& device,
              std::optional<Launch>& best);

// Worker counts worth trying along an axis that needs `needed` of them, in tiles of up to `most`.
std::vector<int> tile_choices(int needed, int most);

}  // namespace dwconv3d::cuda
