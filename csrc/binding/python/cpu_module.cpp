// dwconv3d._cpu: loads libdwconv3d.so, and gives Python its queries.
#include "binding/python/problem.h"
#include "binding/switch.h"

namespace dwconv3d::binding {
namespace {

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

PYBIND11_MODULE(_cpu, module) {
  using namespace cpu_queries;
  bind_problem(module);
  bind_switch(module);
  module.def("plan", plan, pybind11::arg("problem"), pybind11::arg("mask") = pybind11::none());
  module.def("isa", isa);
  module.def("available_isas", available_isas);
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("source_digest", source_digest);
}

}  // namespace dwconv3d::binding
