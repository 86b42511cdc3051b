// Watches a kernel's memory accesses: to count their cost, or to catch blocks that collide.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "machine.h"

namespace emulator {

enum class Space : uint8_t { kShared, kGlobalLoad, kGlobalStore };

struct Access {
  uintptr_t address;
  int16_t bytes;
  Space space;
  bool wanted;
};

struct Counts {
  int64_t sectors = 0;  // of 32 bytes, summed over each warp's global requests
  int64_t wavefronts = 0;
  int64_t ideal_wavefronts = 0;   // without bank conflicts
  int64_t matrix_wavefronts = 0;  // those of ldmatrix alone
  int64_t ideal_matrix_wavefronts = 0;
};

class Observer {
 public:
  bool counting = false;
  // Blocks run one after another here, so ThreadSanitizer cannot see two of them collide.
  bool checking_owners = false;
  Counts counts;

  bool active() const { return counting || checking_owners; }
  void begin_launch() { owners_.clear(); }
  void observe(const Access& access, bool matrix);
  // The running warp has stopped at a barrier, an exchange or its end.
  void end_of_run();

 private:
  struct Recorded {
    Access access;
    bool matrix;
  };
  void count_request(const std::vector<Recorded>& request, const std::vector<int>& lanes);

  std::array<std::vector<Recorded>, kWarp> recorded_;
  std::unordered_map<uintptr_t, int> owners_;
};

Observer& observer();

}  // namespace emulator
