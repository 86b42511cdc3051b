// One call of the CUDA back end on the emulated GPU, described by a row of integers.
#pragma once

#include <cstdint>
#include <optional>

#include "cuda/backend.h"

namespace emulator {

// Input shape (5), weight shape (5), stride (3), padding (6), dilation (3), transposed,
// channels_last, padding mode (3), has_state, dtype, parameter dtype, and the gradients: bit 0 for
// dx, 1 for dw and 2 for db, or -1 for the forward pass.
constexpr int kCallFields = 31;

// For the machine's current device.
dwconv3d::cuda::PlanRequest read_request(const int64_t* fields);

// The forward pass takes x, w, bias, y and the state; the backward pass dy, x, w, dx, dw and db.
// The workspace starts as NaNs unless one is given.
void run_call(const dwconv3d::cuda::PlanRequest& request, void* const* tensors,
              void* workspace = nullptr);

// What calls have warned of.
std::vector<std::string>& warnings();

}  // namespace emulator
