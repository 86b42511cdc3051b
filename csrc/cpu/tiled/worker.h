// One thread's work on a pass. A task is a run of tiles of one group of channels. In each tile the
// worker marches along D: it packs the source planes that have come into reach into a ring, sweeps
// one plane of results, and unpacks it.
#pragma once

#include "cpu/tiled/filters.h"
#include "cpu/tiled/lookahead.h"
#include "cpu/tiled/strips.h"
#include "cpu/tiled/tasks.h"
#include "cpu/tiled/transfers.h"

namespace dwconv3d::cpu::tiled {

// Null where the pass has no use for one.
struct Tensors {
  const void* source = nullptr;  // x, or dy
  const void* input = nullptr;   // x, for the weight gradient
  const void* weight = nullptr;
  const void* bias = nullptr;
  void* result = nullptr;  // y, or dx
  void* grad_weight = nullptr;
  void* grad_bias = nullptr;
  const void* state = nullptr;
};

class Worker {
 public:
  // `scratch` is aligned to a cache line and holds the plan's `scratch_floats()`.
  Worker(const Plan& plan, const Tensors& tensors, float* scratch);

  // Returns the task's summary if the pass has parameter gradients, else null.
  const float* run(int64_t index);

 private:
  void enter(const Tile& tile, int64_t channels);
  void march(const Tile& next);
  void look_ahead(const Tile& tile, int64_t result);
  void pack_source(int64_t cell);
  void repeat_cells(float* plane) const;
  std::span<const Run> with_state(std::span<const Run> planes);
  void add_to_bias_gradient(const float* plane);
  void clear(const std::vector<Span>& spans, int64_t origin) const;
  void compute_plane(std::span<const Run> planes, int64_t origin);
  void sweep(std::span<const Run> planes, int64_t origin);
  bool is_in_state(const Tile& tile, int64_t cell) const;
  int64_t source_origin(const Tile& tile, int64_t cell) const;
  template <typename Byte>
  Port<Byte> port(Byte* tensor, int64_t origin, float* scratch) const;
  void pack(const std::vector<Transfer>& transfers, const Side& side, const void* tensor,
            int64_t origin, float* scratch) const;

  const Plan& plan_;
  const Tensors& tensors_;
  const Mover& mover_;
  const Sweeps& sweeps_;
  const SlideSteps steps_;
  const Side state_;
  const int64_t element_bytes_;
  TileFinder finder_;

  float* const ring_;
  float* const results_;
  float* const inputs_;
  float* const filters_;
  GradientSums sums_;
  Lookahead lookahead_;
  Sweep sweep_;

  // Filters, tables and padding are kept for as long as they suit the next tile.
  int64_t group_ = -1;
  int64_t channels_ = 0;
  int64_t members_ = 0;
  Tile tile_;
  AxisPieces depth_;
  PlaneStrips strips_;
  PlaneTransfers transfers_;
  std::vector<Run> planes_;
  Footprint source_lines_, state_lines_, input_lines_, result_lines_;
};

}  // namespace dwconv3d::cpu::tiled
