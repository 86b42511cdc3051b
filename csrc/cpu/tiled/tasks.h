// Where a plan's tasks and tiles lie in the tensors.
#pragma once

#include "cpu/tiled/plan.h"

namespace dwconv3d::cpu::tiled {

struct Task {
  int64_t group;
  int64_t part;
  Interval tiles;
};

// Consecutive tasks lie close together in memory.
Task task_at(const Plan& plan, int64_t index);

// The input channels of a group.
Interval channels_of(const Plan& plan, int64_t group);

struct Tile {
  std::array<Window, 3> windows{};
  int64_t source_origin = 0;  // the element of cell 0 on all axes, which may be padding
  int64_t result_origin = 0;
  int64_t state_origin = 0;
};

// Remembers the last segment of each axis, since finding one takes a dozen divisions.
class TileFinder {
 public:
  explicit TileFinder(const Plan& plan);

  Tile find(int64_t group, int64_t index);

 private:
  struct Cached {
    int64_t segments = 1;
    int64_t index = -1;
    Segment segment;
  };

  const Plan& plan_;
  std::array<Cached, 3> axes_;
};

}  // namespace dwconv3d::cpu::tiled
