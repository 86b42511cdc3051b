#include "cpu/memory.h"

#include <cstdlib>
#include <memory>

#include "core/arithmetic.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace dwconv3d::cpu {

float* thread_scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local int64_t capacity = 0;
  const auto needed = ceil_div<int64_t>(floats, 16);
  if (needed > capacity) {
    lines = allocate<Line>(needed, "scratch for a CPU thread");
    capacity = needed;
  }
  return reinterpret_cast<float*>(lines.get());
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = int64_t{2} << 20;
  if (bytes < 2 * kHugePage) return;
  const auto skip = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  // Only advice: a refusal changes nothing.
  madvise(static_cast<char*>(data) + skip, (bytes - skip) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace dwconv3d::cpu
