// The emulator as a C library, for library.py. Each function returns JSON, or "!" and an error.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <iomanip>
#include <memory>
#include <random>
#include <string>

#include "call.h"
#include "core/error.h"
#include "machine.h"
#include "observer.h"

namespace emulator {
namespace {

using namespace dwconv3d;

template <typename Body>
const char* answer(Body body) {
  static std::string text;
  try {
    text = body();
  } catch (const std::exception& error) {
    text = concat("!", error.what());
  }
  return text.c_str();
}

template <typename Items, typename Write>
std::string json_list(const Items& items, Write write) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + write(item);
  return "[" + text + "]";
}

std::string quoted_symbol(const void* kernel) {
  Dl_info info{};
  require(dladdr(kernel, &info) != 0 && info.dli_sname != nullptr, "a kernel has no symbol");
  return concat('"', info.dli_sname, '"');
}

// Zeros that cost nothing until they are touched.
struct SparseMemory {
  static constexpr size_t kBytes = size_t{16} << 30;
  void* data = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  SparseMemory() { require(data != MAP_FAILED, "cannot map sparse memory"); }
  SparseMemory(const SparseMemory&) = delete;
  SparseMemory& operator=(const SparseMemory&) = delete;
  ~SparseMemory() { munmap(data, kBytes); }
};

// Sectors of a sample of a launch's blocks, one from each equal part of the grid, scaled to all.
std::string count_launch(const cuda::Launch& launch, int64_t sample) {
  sample = std::min(sample, launch.grid.blocks);
  settings().choose_blocks = [sample](int64_t blocks) {
    // NOLINTNEXTLINE(bugprone-random-generator-seed): counts must repeat
    std::minstd_rand random(1);
    std::vector<int64_t> chosen;
    for (int64_t i = 0; i < sample; ++i) {
      const int64_t first = i * blocks / sample, count = (i + 1) * blocks / sample - first;
      chosen.push_back(first + static_cast<int64_t>(random() >> 8) % count);
    }
    return chosen;
  };
  const SparseMemory zeros, outputs;
  observer().sectors = 0;
  observer().counting = true;
  cuda::run_launch(launch,
                   {zeros.data, zeros.data, launch.task.result ? zeros.data : nullptr, nullptr,
                    launch.task.result ? outputs.data : nullptr,
                    launch.weight_slots > 0 ? outputs.data : nullptr,
                    launch.bias_slots > 0 ? outputs.data : nullptr},
                   {nullptr, settings().device_index, settings().device.shared_per_block});
  return concat(observer().sectors * launch.grid.blocks / sample);
}

}  // namespace

extern "C" {

// `sms` 0 keeps the nominal device's count, and `last_blocks` 0 runs whole grids.
const char* emulator_configure(int architecture, int sms, int forced_plan, int last_blocks,
                               int index, int mma_fault, int capturing, int finite) {
  return answer([&] {
    Settings& machine =
        settings() = {cuda::nominal_device(architecture), architecture + 1000 * index,
                      static_cast<MmaFault>(mma_fault), capturing != 0, finite != 0};
    if (sms > 0) {
      machine.device.bytes_per_cycle = machine.device.bytes_per_cycle * sms / machine.device.sms;
      machine.device.sms = sms;
    }
    if (last_blocks > 0) {
      machine.choose_blocks = [last_blocks](int64_t blocks) {
        std::vector<int64_t> chosen;
        for (int64_t i = std::max<int64_t>(blocks - last_blocks, 0); i < blocks; ++i) {
          chosen.push_back(i);
        }
        return chosen;
      };
    }
    observer().counting = false;
    cuda::force_plan(forced_plan);
    return concat(R"({"sms": )", machine.device.sms, R"(, "shared_per_block": )",
                  machine.device.shared_per_block, "}");
  });
}

const char* emulator_plans(const int64_t* fields, int alignment) {
  return answer([&] {
    cuda::PlanRequest request = read_request(fields);
    request.alignment = alignment;
    return json_list(cuda::make_plans(request),
                     [](const cuda::Plan& plan) { return describe(plan).json(); });
  });
}

// Returns the symbols of the kernels that ran, and any warnings. Where only some blocks run, the
// others' sums are 0.
const char* emulator_run(const int64_t* fields, void* const* tensors) {
  return answer([&] {
    launched_kernels().clear();
    warnings().clear();
    const auto zeros = settings().choose_blocks ? std::make_unique<SparseMemory>() : nullptr;
    run_call(read_request(fields), tensors, zeros ? zeros->data : nullptr);
    const auto quoted = [](const std::string& text) { return concat(std::quoted(text)); };
    return concat("[", json_list(launched_kernels(), quoted_symbol), ", ",
                  json_list(warnings(), quoted), "]");
  });
}

// For each launch of the chosen plan.
const char* emulator_count(const int64_t* fields, int sample) {
  return answer([&] {
    return json_list(cuda::choose_plan(read_request(fields)).launches,
                     [&](const auto& launch) { return count_launch(launch, sample); });
  });
}

}  // extern "C"

}  // namespace emulator
