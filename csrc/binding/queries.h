// What the libraries export, for the Python modules. Operators go through torch's dispatcher.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/validate.h"

#pragma GCC visibility push(default)
namespace dwconv3d::binding {

// Of dx, dw and db. None asks for the forward pass.
using QueryMask = std::optional<std::array<bool, 3>>;

Problem checked_problem(const Request& request);

namespace cpu_queries {

// A plan is a PlanDescription's JSON.
std::string plan(const Problem& problem, const QueryMask& mask);
std::string isa();
std::vector<std::string> available_isas();
void advise_huge_pages(uintptr_t address, int64_t bytes);
const char* source_digest();  // setup.py writes it

}  // namespace cpu_queries

namespace cuda_queries {

// Index -1 stands for a nominal H100. A device's tensor cores count until they fail their probe.
std::string plan(const Problem& problem, const QueryMask& mask, int index);
std::vector<std::string> plans(const Problem& problem, const QueryMask& mask, int index);
void force_plan(int index);
// The name of the error that keeps the kernels off a device.
std::optional<std::string> load_error(int index);
bool has_tensor_cores(int index);
// It opens no context. An error comes up again when the kernels load.
void start_runtime();
std::vector<int> architectures();
int toolkit_version();
// Before any call. Otherwise warnings go to torch's C++ handler.
void send_warnings_to(void (*handler)(const std::string& text));

}  // namespace cuda_queries
}  // namespace dwconv3d::binding
#pragma GCC visibility pop
