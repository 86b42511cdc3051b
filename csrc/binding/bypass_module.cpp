// Lets convolutions that cannot be depthwise 3D ones go round the Python kernels of `enable`.
//
// The stable ABI cannot call a kernel that has been overridden, so this module alone is tied to one
// release of torch, whose version ends its name. Without it, `enable` adds more to each call.
#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/pybind11.h>

#include <atomic>
#include <optional>
#include <string>

namespace dwconv3d::binding {
namespace {

using Kernel = c10::SafeKernelFunction;

std::atomic<int64_t*> counter = nullptr;  // of the calls that went round

class Junction : public c10::OperatorKernel {
 public:
  Junction(const c10::FunctionSchema& schema, Kernel stock, Kernel ours)
      : stock_(std::move(stock)),
        ours_(std::move(ours)),
        input_(from_end(schema, "input")),
        groups_(from_end(schema, "groups")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const c10::IValue &input = *(stack->end() - input_), &groups = *(stack->end() - groups_);
    const at::Tensor& x = input.toTensor();
    if (x.defined() && x.dim() == 5 && (!groups.isInt() || x.sym_size(1) == groups.toInt())) {
      const size_t arguments = stack->size();
      try {
        return ours_.callBoxed(op, keys, stack);
      } catch (const c10::Error&) {
        // A kernel that another thread's `disable` has just removed refuses, and takes no argument.
        if (stack->size() != arguments) throw;
      }
    }
    if (int64_t* const count = counter) ++std::atomic_ref(*count);
    stock_.callBoxed(op, keys, stack);
  }

 private:
  static ptrdiff_t from_end(const c10::FunctionSchema& schema, const char* argument) {
    const std::optional<int> index = schema.argumentIndexWithName(argument);
    if (!index) throw std::runtime_error(schema.name() + " has no argument " + argument);
    return std::ssize(schema.arguments()) - *index;
  }

  Kernel stock_, ours_;
  ptrdiff_t input_, groups_;
};

struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// Made before the Python kernel is registered, and opened afterwards.
class Bypass {
 public:
  Bypass(const std::string& name, const std::string& key)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")),
        key_(c10::parseDispatchKey(key)),
        stock_(current()) {}

  void open() {
    Silence silence;  // of the warning that a kernel is overridden
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    auto kernel = c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(
        std::make_unique<Junction>(op_.schema(), stock_, current())));
    registration_.emplace(c10::Dispatcher::singleton().registerImpl(
        op_.operator_name(), key_, std::move(kernel), std::nullopt, nullptr, "dwconv3d"));
  }

  void close() { registration_.reset(); }

 private:
  Kernel current() const { return op_.getComputedKernelForDispatchKey(key_); }

  c10::OperatorHandle op_;
  c10::DispatchKey key_;
  Kernel stock_;
  std::optional<c10::RegistrationHandleRAII> registration_;
};

// The buffer is never released, as another thread may be counting in it.
void count_in(pybind11::buffer counts, int64_t index) {
  counter = static_cast<int64_t*>(counts.request(true).ptr) + index;
  counts.release();
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  pybind11::class_<Bypass>(module, "Bypass", pybind11::module_local())
      .def(pybind11::init<const std::string&, const std::string&>())
      .def("open", &Bypass::open)
      .def("close", &Bypass::close);
  module.def("count_in", count_in);
}

}  // namespace dwconv3d::binding
