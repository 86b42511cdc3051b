// libdwconv3d.so: the two operators on the CPU, and queries about their kernels.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "binding/operators.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/memory.h"

namespace dwconv3d::binding {
namespace {

cpu::Threads torch_threads() {
  const auto run = [](int calls, const std::function<void(int)>& work) {
    torch::stable::parallel_for(0, calls, 1, [&](int64_t begin, int64_t end) {
      for (int64_t call = begin; call < end; ++call) work(static_cast<int>(call));
    });
  };
  return {static_cast<int>(torch::stable::get_num_threads()), run};
}

void forward(const Problem& problem, const ForwardArgs& args, const Tensor& /*like*/) {
  cpu::forward(problem, args, torch_threads());
}

void backward(const Problem& problem, const BackwardArgs& args, const Tensor& /*like*/) {
  cpu::backward(problem, args, torch_threads());
}

}  // namespace

const Backend kBackend{forward, backward};

STABLE_TORCH_LIBRARY_IMPL(dwconv3d, CPU, library) { implement_operators(library); }

namespace cpu_queries {

std::string plan(const Problem& problem, const QueryMask& mask) {
  return cpu::describe(problem, gradients_of(mask)).json();
}

std::string isa() { return name(cpu::active_isa()); }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const cpu::Isa isa : cpu::available_isas()) names.emplace_back(name(isa));
  return names;
}

void advise_huge_pages(uintptr_t address, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): as Python's data_ptr() gives it
  cpu::advise_huge_pages(reinterpret_cast<void*>(address), bytes);
}

}  // namespace cpu_queries
}  // namespace dwconv3d::binding
