// dwconv3d._cuda: loads libdwconv3d_cuda.so, and gives Python its queries and its warnings.
#include "binding/python/problem.h"

namespace dwconv3d::binding {
namespace {

// A filter may turn it into an error, which has to cross the stable ABI as text.
void warn(const std::string& text) {
  const pybind11::gil_scoped_acquire interpreter;
  if (PyErr_WarnEx(PyExc_UserWarning, text.c_str(), 1) == 0) return;
  PyErr_Clear();
  throw std::runtime_error(text);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  using namespace cuda_queries;
  using pybind11::arg;
  send_warnings_to(warn);
  bind_problem(module);
  module.def("plan", plan, arg("problem"), arg("mask") = pybind11::none(), arg("device") = -1);
  module.def("plans", plans, arg("problem"), arg("mask") = pybind11::none(), arg("device") = -1);
  module.def("force_plan", force_plan, arg("index"));
  module.def("load_error", load_error, arg("device"));
  module.def("has_tensor_cores", has_tensor_cores, arg("device"));
  module.def("start_runtime", start_runtime);
  module.def("architectures", architectures);
  module.def("toolkit_version", toolkit_version);
}

}  // namespace dwconv3d::binding
