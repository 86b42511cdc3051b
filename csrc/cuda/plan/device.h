// What a planner may know of a GPU.
#pragma once

#include <algorithm>
#include <compare>

#include "core/error.h"
#include "cuda/common/params.h"

namespace dwconv3d::cuda {

// Products that an SM can start in a cycle, with float32 sums.
struct Rates {
  int fma;
  int mma;  // of 16-bit operands, through mma.sync
};

// By NVIDIA's programming guide and whitepapers. Some workstation cards have twice the `mma` of the
// GeForce cards that share their capability. From 9.0 on, only other instructions reach the
// advertised rate; mma.sync gets two thirds of an H100's, and a B200 is taken to do no better.
constexpr Rates rates_of(int capability) {
  if (capability < 80) return {64, 0};  // its mma has no such shape
  if (capability == 80) return {64, 1024};
  if (capability / 10 == 9 || capability / 10 == 10) return {128, 1365};
  return {128, 256};
}

struct Device {
  int architecture;  // of the code that runs, which may be older than the GPU: 90 for sm_90
  int sms;
  int shared_per_block;  // with opt-in
  int shared_per_sm;
  int threads_per_sm;
  int blocks_per_sm;
  int bytes_per_cycle;  // of the whole memory system, in one SM cycle
  int capability;       // of the GPU itself: 90 for 9.0

  auto operator<=>(const Device&) const = default;

  bool has_tensor_cores() const { return architecture >= 80; }

  // Blocks that fit on one SM together. Each of its four schedulers has 16K registers, and the
  // driver keeps 1 KB of shared memory for each block.
  int resident_blocks(const Grid& grid, int registers) const {
    if (grid.shared_bytes > shared_per_block) return 0;
    const int warps = 4 * (16384 / (round_up(registers, 8) * kWarp));
    const int reserved = shared_per_sm > shared_per_block ? 1024 : 0;
    const int shared = std::max(round_up(grid.shared_bytes, 256) + reserved, 256);
    return std::min({blocks_per_sm, threads_per_sm / grid.threads, warps * kWarp / grid.threads,
                     shared_per_sm / shared});
  }
};

// A typical card of each supported architecture, for planning without one.
inline Device nominal_device(int architecture) {
  constexpr int kKB = 1024;
  constexpr Device kDevices[] = {
      {70, 80, 96 * kKB, 96 * kKB, 2048, 32, 530, 70},        // V100
      {75, 40, 64 * kKB, 64 * kKB, 1024, 16, 180, 75},        // T4
      {80, 108, 163 * kKB, 164 * kKB, 2048, 32, 1280, 80},    // A100
      {86, 82, 99 * kKB, 100 * kKB, 1536, 16, 500, 86},       // RTX 3090
      {89, 128, 99 * kKB, 100 * kKB, 1536, 24, 360, 89},      // RTX 4090
      {90, 132, 227 * kKB, 228 * kKB, 2048, 32, 1515, 90},    // H100
      {100, 148, 227 * kKB, 228 * kKB, 2048, 32, 3600, 100},  // B200
      {120, 170, 99 * kKB, 100 * kKB, 1536, 24, 670, 120},    // RTX 5090
  };
  for (const Device& device : kDevices) {
    if (device.architecture == architecture) return device;
  }
  fail("no nominal device for sm_", architecture);
}

}  // namespace dwconv3d::cuda
