// libdwconv3d_cuda.so: the two operators on CUDA, and queries about their kernels.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/library.h>

#include <map>
#include <mutex>

#include "binding/operators.h"
#include "cuda/backend.h"
#include "cuda/platform_status.h"
#include "cuda/probe.h"
#include "cuda/runtime.h"

namespace dwconv3d::binding {
namespace {

// Makes a device current, with torch's CUDA guard: torch::stable's own is for the current
// accelerator, which a plug-in back end can take over.
//
// It also lifts the ban on "potentially unsafe" calls while a graph is captured. A first launch
// loads its kernel, which drivers may count as one, and the probe waits while another thread may be
// capturing. No graph needs either to be replayed.
class DeviceGuard {
 public:
  explicit DeviceGuard(int32_t index) {
    if (aoti_torch_create_cuda_guard(index, &handle_) != AOTI_TORCH_SUCCESS) {
      // The stable ABI drops torch's message, but our runtime meets the same error.
      cuda::check(cudaSetDevice(index), concat("opening cuda:", index).c_str());
      fail("torch could not open cuda:", index);
    }
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  ~DeviceGuard() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    aoti_torch_delete_cuda_guard(handle_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUDAGuardHandle handle_ = nullptr;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Devices

struct Gpu {
  cuda::Device device;
  int major = 0;  // of its compute capability
  cuda::TensorCoreTrust trust;
  std::atomic<bool> used = false;
};

// The device must be current.
Gpu& usable_gpu(int index) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(index); found != known.end()) return found->second;
  const std::optional<cuda::Device> device = cuda::query_current_device(index);
  if (!device) {
    fail("the kernels did not load on cuda:", index, " (",
         cudaGetErrorString(static_cast<cudaError_t>(cuda::load_status())),
         "); `python -m dwconv3d check` gives the cause and its fix");
  }
  int major = 0;
  cuda::check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index),
              "reading a CUDA device attribute");
  return known.try_emplace(index, *device, major).first->second;
}

// Warnings

void warn_through_torch(const std::string& text) {
  aoti_torch_warn("dwconv3d", __FILE__, __LINE__, text.c_str());
}

void (*warn)(const std::string&) = warn_through_torch;

// Machine code serves one major version. For any other, the driver compiles the PTX.
void warn_before_compiling(Gpu& gpu, int index) {
  if (gpu.major == gpu.device.architecture / 10 || gpu.used.exchange(true)) return;
  warn(concat(
      "dwconv3d: this build has no machine code for cuda:", index,
      ". Unless the driver has it cached, it now compiles some, which stalls the first call in "
      "each dtype for a minute or more. To avoid that, build dwconv3d on this machine."));
}

// The probe

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  // It fails on the default stream while another is being captured.
  if (cudaStreamIsCapturing(stream, &status) == cudaSuccess)
    return status != cudaStreamCaptureStatusNone;
  cudaGetLastError();
  return true;
}

void copy_and_wait(void* to, const void* from, int64_t bytes, cudaStream_t stream) {
  cudaError_t status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  cuda::check(status, "probing the tensor cores");
}

bool admits_tensor_cores(Gpu& gpu, DType dtype, const cuda::Context& context) {
  auto* const stream = static_cast<cudaStream_t>(context.stream);
  return gpu.trust.admits(dtype, context,
                          {.is_capturing = [=] { return is_capturing(stream); },
                           .copy = [=](void* to, const void* from,
                                       int64_t bytes) { copy_and_wait(to, from, bytes, stream); },
                           .warn = warn});
}

// Calls

// Calls run(context) on the tensor's device and current stream. Workspaces go back to torch's
// allocator on return, which is safe because that reuses them only later in the same stream.
template <typename Run>
void on_device_of(const Tensor& like, Run run) {
  const int32_t index = like.get_device_index();
  const DeviceGuard guard(index);
  Gpu& gpu = usable_gpu(index);
  warn_before_compiling(gpu, index);
  std::vector<Tensor> workspaces;
  cuda::Context context{
      gpu.device, nullptr, [&](int64_t bytes) {
        return workspaces.emplace_back(allocate_bytes(like, bytes)).mutable_data_ptr();
      }};
  context.index = index;
  context.admits_tensor_cores = [&](DType dtype) {
    return admits_tensor_cores(gpu, dtype, context);
  };
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index, &context.stream));
  run(context);
}

void forward(const Problem& problem, const ForwardArgs& args, const Tensor& like) {
  on_device_of(like, [&](const cuda::Context& context) { cuda::forward(problem, args, context); });
}

void backward(const Problem& problem, const BackwardArgs& args, const Tensor& like) {
  on_device_of(like, [&](const cuda::Context& context) { cuda::backward(problem, args, context); });
}

cuda::PlanRequest request_for(const Problem& problem, const QueryMask& mask, int index) {
  cuda::PlanRequest request{problem, gradients_of(mask), cuda::nominal_device(90)};
  bool refused = false;
  if (index >= 0) {
    const DeviceGuard guard(index);
    const Gpu& gpu = usable_gpu(index);
    request.device = gpu.device;
    refused = gpu.trust.is_refused();
  }
  request.tensor_cores = cuda::tensor_core_switch().value_or(!refused);
  return request;
}

}  // namespace

const Backend kBackend{forward, backward};

STABLE_TORCH_LIBRARY_IMPL(dwconv3d, CUDA, library) { implement_operators(library); }

namespace cuda_queries {

std::vector<std::string> plans(const Problem& problem, const QueryMask& mask, int index) {
  const cuda::PlanRequest request = request_for(problem, mask, index);
  if (problem.batch == 0) return {PlanDescription{}.json()};
  std::vector<std::string> texts;
  for (const cuda::Plan& plan : cuda::make_plans(request)) texts.push_back(describe(plan).json());
  return texts;
}

std::string plan(const Problem& problem, const QueryMask& mask, int index) {
  const cuda::PlanRequest request = request_for(problem, mask, index);
  return (problem.batch == 0 ? PlanDescription{} : describe(cuda::choose_plan(request))).json();
}

void force_plan(int index) { cuda::force_plan(index); }

std::optional<std::string> load_error(int index) {
  const DeviceGuard guard(index);
  const auto status = static_cast<cudaError_t>(cuda::load_status());
  if (status == cudaSuccess) return std::nullopt;
  return cudaGetErrorName(status);
}

bool has_tensor_cores(int index) {
  const DeviceGuard guard(index);
  return usable_gpu(index).device.has_tensor_cores();
}

// Any call does it.
void start_runtime() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess) cudaGetLastError();
}

std::vector<int> architectures() { return cuda::built_architectures(); }

int toolkit_version() { return cuda::toolkit_version(); }

void send_warnings_to(void (*handler)(const std::string& text)) { warn = handler; }

}  // namespace cuda_queries
}  // namespace dwconv3d::binding
