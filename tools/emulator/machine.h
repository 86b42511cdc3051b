// The emulated GPU: it runs one block at a time, each thread as a fiber, and enforces CUDA's rules.
//
// Whatever CUDA leaves open, it makes as awkward as it can: shared memory starts as NaNs, an
// asynchronous copy spoils its target at once and lands only at the wait, and every other block and
// launch runs in reverse order. A broken rule throws std::runtime_error from the launch.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "cuda/common/params.h"
#include "cuda/plan/device.h"

namespace emulator {

using dwconv3d::cuda::kWarp;

// Planted in the tensor cores, for the probe to find.
enum class MmaFault : uint8_t { kNone, kSwappedColumns, kCoarseRounding };

struct Settings {
  dwconv3d::cuda::Device device = dwconv3d::cuda::nominal_device(90);
  int device_index = 0;
  MmaFault mma_fault = MmaFault::kNone;
  bool capturing = false;  // a graph
  bool finite = false;     // all operands and results, so that a NaN can only come from poison
  // The blocks of a grid that run; all of them if empty.
  std::function<std::vector<int64_t>(int64_t blocks)> choose_blocks;
};

Settings& settings();

// Kernels launched so far, in order.
std::vector<const void*>& launched_kernels();

void allow_shared_memory(const void* kernel, int bytes);
void run_grid(const void* kernel, const dwconv3d::cuda::Grid& grid,
              const std::function<void()>& body);

// What follows is for the running thread.

struct Running {
  int thread;
  int threads;
  int block;
  int blocks;
  char* shared;
  int shared_bytes;
  bool observed;  // accesses go to observe()
};
extern Running running;

[[noreturn]] void fault(const char* rule, int64_t value);

// `site` tells one barrier in the source from another.
void barrier(int site);

// Hands in this lane's words and returns the whole warp's, valid until the next exchange. All 32
// lanes must arrive, and from the same kind of instruction.
enum class Collective : uint8_t { kShuffle, kLoadMatrices, kMultiplyMatrices };
using LaneWords = std::array<uint32_t, 6>;
using WarpWords = std::array<LaneWords, kWarp>;
const WarpWords& exchange(Collective kind, const LaneWords& words);
int64_t exchanges_so_far();

// mma.m16n8k16 on this lane's fragments: four words of A, then two of B.
void multiply_fragments(float (*widen)(uint32_t), float (&c)[4], const LaneWords& operands);

struct Copy {
  int offset;
  const void* from;
  int bytes;
};
void begin_copy(const Copy& copy);
void commit_copies();
// Takes a copy from a closed group older than the latest `pending`, if there is one.
bool next_copy(int pending, Copy& copy);

}  // namespace emulator
