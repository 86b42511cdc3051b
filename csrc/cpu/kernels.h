// The kernels of both families, as compiled for one instruction set.
#pragma once

#include "cpu/gemm/kernels/interface.h"
#include "cpu/tiled/kernels/interface.h"

namespace dwconv3d::cpu {

struct Kernels {
  int lanes = 0;
  bool has_masks = false;                   // without which unpacked sweeps take whole vectors only
  std::array<Sweeps, 3> sweeps{};           // by Products
  std::array<Sweeps, 4> unpacked_sweeps{};  // by DType: results alone, from tensor to tensor
  std::array<Sweeps, 4> channel_sweeps{};   // the same, with strips along the channels
  std::array<Mover, 4> movers{};            // by DType; none for float64

  // Adds to the vector `sum` the vectors of `rows` rows of `length` floats.
  void (*add_rows)(const float* data, int64_t rows, int64_t pitch, int64_t length,
                   float* sum) = nullptr;
  // Within scratch. `length` is one float, or whole vectors.
  void (*copy_rows)(const float* from, float* to, int64_t rows, int64_t pitch,
                    int64_t length) = nullptr;
  std::array<GemmKernels, 4> gemms{};  // by DType

  const Sweeps& sweeps_for(Products products) const { return sweeps[static_cast<int>(products)]; }
  const Sweeps& sweeps_for(DType dtype) const { return unpacked_sweeps[static_cast<int>(dtype)]; }
  const Mover& mover_for(DType dtype) const { return movers[static_cast<int>(dtype)]; }
  const GemmKernels& gemm_for(DType dtype) const { return gemms[static_cast<int>(dtype)]; }
};

extern const Kernels kAvx512Kernels;  // x86-64 only
extern const Kernels kAvx2Kernels;    // x86-64 only
extern const Kernels kPortableKernels;

}  // namespace dwconv3d::cpu
