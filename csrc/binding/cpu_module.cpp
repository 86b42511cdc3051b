// dwconv3d._cpu: the two operators on the CPU, and queries about their kernels.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "binding/operators.h"
#include "binding/query.h"
#include "binding/switch.h"
#include "cpu/backend.h"
#include "cpu/isa.h"
#include "cpu/memory.h"

// Of the sources, which setup.py works out.
extern "C" const char* dwconv3d_source_digest();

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

std::string plan(const Problem& problem, const QueryMask& mask) {
  return cpu::describe(problem, mask ? std::optional(gradient_mask(*mask)) : std::nullopt).json();
}

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const cpu::Isa isa : cpu::available_isas()) names.emplace_back(name(isa));
  return names;
}

// Python is not told a node's thread.
void bind_switch(pybind11::module_& module) {
  pybind11::class_<Switch>(module, "Switch", pybind11::module_local())
      .def(pybind11::init())
      .def("set", [](Switch& self, bool on, uint64_t next) { self.set(on, {0, next}); })
      .def_static("hold", &Switch::hold)
      .def("applies", [](Switch& self, uint64_t next, std::optional<uint64_t> running,
                         const std::string& name) {
        return self.applies({0, next}, running ? std::optional(NodeId{0, *running}) : std::nullopt,
                            name);
      });
}

}  // namespace

const Backend kBackend{forward, backward};

STABLE_TORCH_LIBRARY_IMPL(dwconv3d, CPU, library) { implement_operators(library); }

PYBIND11_MODULE(_cpu, module) {
  bind_problem(module);
  module.def("plan", plan, pybind11::arg("problem"), pybind11::arg("mask") = pybind11::none());
  module.def("isa", [] { return name(cpu::active_isa()); });
  module.def("available_isas", available_isas);
  module.def("advise_huge_pages", [](uintptr_t address, int64_t bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): as Python's data_ptr() gives it
    cpu::advise_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
  bind_switch(module);
  module.def("source_digest", dwconv3d_source_digest);
}

}  // namespace dwconv3d::binding
