// Plans as fields and in words.
#include "cuda/params/specs.h"
#include "cuda/plan/plan.h"

namespace dwconv3d::cuda {
namespace {

void add_family(const Launch& launch, const MarchParams& p, LaunchDescription& out) {
  const Spec& spec = specs::kList[launch.instance];
  const int samples = p.samples * p.depth.item_samples;
  out.family = uses_tensor_cores(launch) ? "mma" : "march";
  out.details = concat("#", launch.instance, " ", p.filters, "c x ",
                       samples > 1 ? concat(samples, "n x ") : "", p.depth.part_planes, "x",
                       p.h.workers.value * spec.h.tile, "x", p.w.workers.value * spec.w.tile,
                       ", copies ", p.source.chunk_bytes, "/", p.result.chunk_bytes, " B",
                       p.lookahead > 1 ? concat(" ", p.lookahead, " ahead") : "");
  out.figures["items_of_a_block"] = ceil_div(p.items, p.slots);
  out.figures["narrowest_copy"] = std::min(p.source.chunk_bytes, p.result.chunk_bytes);
}

void add_family(const Launch& /*launch*/, const WideParams& p, LaunchDescription& out) {
  out.family = "wide";
  out.details = concat(p.axes[0].out_tile, "x", p.axes[1].out_tile, "x", p.axes[2].out_tile);
}

void add_family(const Launch& /*launch*/, const FlatParams& p, LaunchDescription& out) {
  out.family = "flat";
  out.details = concat(p.filters, "c x ", ceil_div<int64_t>(p.map.batch, p.slots), "n");
}

void add_family(const Launch& /*launch*/, const PointwiseParams& p, LaunchDescription& out) {
  out.family = "pointwise";
  out.details = concat(p.lanes, "c", p.vectors ? ", vectors" : "");
}

void add_family(const Launch& launch, const DirectParams& /*p*/, LaunchDescription& out) {
  out.family = "direct";
  out.details = concat("up to ", kDirectSides[launch.instance], " taps a side");
}

void add_family(const Launch& launch, const GeneralParams& p, LaunchDescription& out) {
  int outputs = 1, factors = 1;
  for (const GeneralAxis& axis : p.axes) {
    outputs *= axis.outputs.tile;
    factors *= axis.factors.tile;
  }
  out.family = "general";
  out.details = concat(outputs, " outputs in strips of ", kGeneralStrips[launch.instance], " x ",
                       factors, " factors", p.ranks > 1 ? concat(" in ", p.ranks, " ranks") : "");
}

LaunchDescription describe(const Launch& launch) {
  const Task& task = launch.task;
  const Estimate& estimate = launch.estimate;
  LaunchDescription out{
      .results = result_names(task.result && task.from_input, task.result && !task.from_input,
                              launch.weight_slots > 0, launch.bias_slots > 0),
      .figures = {{"instance", launch.instance},
                  {"blocks", launch.grid.blocks},
                  {"threads", launch.grid.threads},
                  {"shared_bytes", launch.grid.shared_bytes},
                  {"resident", estimate.resident},
                  {"cycles", estimate.cycles},
                  {"useful_share", estimate.useful_share},
                  {"bytes_in_flight", estimate.bytes_in_flight}}};
  std::visit([&](const auto& params) { add_family(launch, params, out); }, launch.params);
  out.details += concat(", ", launch.grid.blocks, " x ", launch.grid.threads, " threads, ",
                        ceil_div(launch.grid.shared_bytes, 1024), " KB");
  return out;
}

}  // namespace

PlanDescription describe(const Plan& plan) {
  PlanDescription out{.workspace_bytes = plan.workspace_bytes};
  for (const Launch& launch : plan.launches) {
    out.launches.push_back(describe(launch));
    if (!std::holds_alternative<GeneralParams>(launch.params)) continue;
    for (const auto& [family, refusal] : {std::pair{"march", &march_refusal},
                                          {"flat", &flat_refusal},
                                          {"wide", &wide_refusal},
                                          {"pointwise", &pointwise_refusal},
                                          {"direct", &direct_refusal}}) {
      const char* const reason = refusal(launch.task);
      out.refusals.emplace(family, reason != nullptr ? reason : "it has no faster tiling");
    }
  }
  return out;
}

}  // namespace dwconv3d::cuda
