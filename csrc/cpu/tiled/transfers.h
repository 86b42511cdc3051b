// Describes the copies between tensors and scratch, for each family and layout.
#pragma once

#include <vector>

#include "cpu/tiled/plan.h"

namespace dwconv3d::cpu::tiled {

// Neighbouring elements of a tensor.
struct Span {
  int64_t offset;
  int64_t length;
};

// A copy within a row of scratch, or from one row to another; in floats.
struct Repeat {
  int64_t from;
  int64_t to;
};

// The copies for one depth plane of a tile. Offsets count from cell 0 or result 0 of its windows.
struct PlaneTransfers {
  std::vector<Transfer> sources;
  std::vector<Transfer> state;  // the same from there
  // The padding that repeats cells of the same window. `sources` brings the rest.
  std::vector<Repeat> repeated_columns, repeated_rows;
  std::vector<Transfer> inputs;  // x, for the weight gradient
  std::vector<Transfer> results;
  std::vector<Span> plane;                // all of dx
  std::vector<Span> gaps;                 // and the part that `results` leaves out
  std::vector<int32_t> source_positions;  // which `sources` may point to

  void assign(const Plan& plan, int64_t channels, const Window& h, const Window& w);
};

// Sets all of a source plane to zero that packing does not fill.
void clear_padding(const Plan& plan, const Window& h, const Window& w, float* plane);

// Copies `count` values a filter, for a group of `channels`, to or from the vectors of each filter
// that start at `first`. Offsets count from the group's first filter.
Transfer filter_transfer(const Plan& plan, int64_t channels, int64_t first, int64_t count);

// The same from a task's summary, which for rows has one float in place of each vector.
Transfer summary_transfer(const Plan& plan, int64_t channels, int64_t first, int64_t count);

}  // namespace dwconv3d::cpu::tiled
