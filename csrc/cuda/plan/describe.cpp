// Plans as fields and in words.
#include "cuda/families/families.h"
#include "cuda/plan/plan.h"

namespace dwconv3d::cuda {
namespace {

LaunchDescription describe(const Launch& launch) {
  const Task& task = launch.task;
  LaunchDescription out{
      .family = launch.family->name,
      .results = result_names(task.result && task.from_input, task.result && !task.from_input,
                              launch.weight_slots > 0, launch.bias_slots > 0),
      .figures = {{"instance", launch.instance},
                  {"blocks", launch.grid.blocks},
                  {"threads", launch.grid.threads},
                  {"shared_bytes", launch.grid.shared_bytes},
                  {"cycles", launch.estimate.cycles}}};
  for (int i = 0; i < kTermCount; ++i) {
    const char* const resource = kResourceNames[static_cast<int>(kTerms[i].resource)];
    out.counts.emplace_back(concat(resource, '.', kTerms[i].name), launch.estimate.counts[i]);
  }
  launch.family->describe(launch, out);
  out.details += concat(", ", launch.grid.blocks, " x ", launch.grid.threads, " threads, ",
                        ceil_div(launch.grid.shared_bytes, 1024), " KB");
  return out;
}

}  // namespace

PlanDescription describe(const Plan& plan) {
  PlanDescription out{.workspace_bytes = plan.workspace_bytes, .pads = plan.copy.has_value()};
  for (const Launch& launch : plan.launches) {
    out.launches.push_back(describe(launch));
    if (launch.family != &kGeneral) continue;
    const auto explain = [&](const Family* family) {
      const char* const reason = family->refusal(launch.task);
      const char* const otherwise = family->is_on_tensor_cores
                                        ? "it has no faster tiling, or tensor cores are off"
                                        : "it has no faster tiling";
      out.refusals.emplace(family->name, reason != nullptr ? reason : otherwise);
    };
    explain(&kPointwise);
    std::ranges::for_each(kTunedFamilies, explain);
  }
  return out;
}

}  // namespace dwconv3d::cuda
