// Scratch memory, and advice to the system about results.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

#include "core/error.h"

namespace dwconv3d::cpu {

// Uninitialised. `what` goes into the error if there is no such memory.
template <typename T>
std::unique_ptr<T[]> allocate(int64_t count, const char* what) {
  std::unique_ptr<T[]> memory(new (std::nothrow) T[count]);
  require(memory != nullptr, "out of memory: could not allocate ", count * sizeof(T), " bytes of ",
          what);
  return memory;
}

// Aligned to a cache line and full of earlier calls' data. Each thread keeps its largest request,
// since fresh pages would cost a small call more than its arithmetic.
float* thread_scratch(int64_t floats);

// Asks for huge pages for a result that is about to be written in full. Large allocations come
// straight from the system, and faulting them in 4 KiB at a time takes longer than the convolution.
void advise_huge_pages(void* data, int64_t bytes);

}  // namespace dwconv3d::cpu
