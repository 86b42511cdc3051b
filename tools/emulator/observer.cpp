#include "observer.h"

#include <algorithm>

namespace emulator {
namespace {

constexpr uintptr_t kSector = 32;
constexpr int kBanks = 32;

int64_t distinct(std::vector<uintptr_t>& values) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return static_cast<int64_t>(values.size());
}

}  // namespace

Observer& observer() {
  static Observer instance;
  return instance;
}

void Observer::observe(const Access& access, bool matrix) {
  if (counting) recorded_[running.thread % kWarp].push_back({access, matrix});
  if (!checking_owners || !access.wanted || access.space == Space::kShared) return;
  for (uintptr_t at = access.address; at < access.address + access.bytes; at += 2) {
    const auto owner = access.space == Space::kGlobalStore
                           ? owners_.emplace(at, running.block).first
                           : owners_.find(at);
    if (owner != owners_.end() && owner->second != running.block) {
      fault("global memory written by another block of this launch", owner->second);
    }
  }
}

// The lanes' n-th accesses make one request, as kernels predicate accesses rather than branch round
// them. Where lanes do diverge, accesses of different kinds are separate requests.
void Observer::end_of_run() {
  std::vector<Recorded> request;
  std::vector<int> lanes;
  std::array<size_t, kWarp> next{};
  while (true) {
    request.clear();
    lanes.clear();
    for (int lane = 0; lane < kWarp; ++lane) {
      if (next[lane] == recorded_[lane].size()) continue;
      const Recorded& candidate = recorded_[lane][next[lane]];
      if (!request.empty() && (candidate.access.space != request[0].access.space ||
                               candidate.access.bytes != request[0].access.bytes)) {
        continue;
      }
      request.push_back(candidate);
      lanes.push_back(lane);
      ++next[lane];
    }
    if (request.empty()) break;
    count_request(request, lanes);
  }
  for (auto& accesses : recorded_) accesses.clear();
}

void Observer::count_request(const std::vector<Recorded>& request, const std::vector<int>& lanes) {
  static std::vector<uintptr_t> units;
  const Access& first = request[0].access;
  if (first.space != Space::kShared) {
    units.clear();
    for (const auto& [access, matrix] : request) {
      if (access.wanted) units.push_back(access.address / kSector);
    }
    counts.sectors += distinct(units);
    return;
  }

  // Shared memory serves 128 bytes' worth of lanes at a time, and one word from each bank.
  const int words = std::max(first.bytes / 4, 1), phase_lanes = kWarp / words;
  for (size_t i = 0; i < request.size();) {
    units.clear();
    for (const int phase = lanes[i] / phase_lanes;
         i < request.size() && lanes[i] / phase_lanes == phase; ++i) {
      if (request[i].access.wanted) units.push_back(request[i].access.address / 4);
    }
    if (distinct(units) == 0) continue;
    std::array<int, kBanks> depth{};
    for (const uintptr_t word : units) ++depth[word % kBanks];
    const int wavefronts = *std::max_element(depth.begin(), depth.end());
    counts.wavefronts += wavefronts;
    ++counts.ideal_wavefronts;
    if (request[0].matrix) {
      counts.matrix_wavefronts += wavefronts;
      ++counts.ideal_matrix_wavefronts;
    }
  }
}

}  // namespace emulator
