// Plans in words.
#include <sstream>

#include "cuda/params/specs.h"
#include "cuda/plan/plan.h"

namespace dwconv3d::cuda {
namespace {

template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

std::string outputs(const Launch& launch) {
  std::string names;
  if (launch.task.result) names += launch.task.from_input ? ",y" : ",dx";
  if (launch.weight_slots > 0) names += ",dw";
  if (launch.bias_slots > 0) names += ",db";
  return names.substr(1);
}

}  // namespace

std::string describe(const Launch& launch) {
  const std::string what = outputs(launch);
  const auto march = [&](const MarchParams& p) {
    const Spec& spec = specs::kList[launch.instance];
    const int samples = p.samples * p.depth.item_samples;
    return concat(uses_tensor_cores(launch) ? "mma " : "march ", what, " #", launch.instance, " ",
                  p.filters, "c x ", samples > 1 ? concat(samples, "n x ") : "",
                  p.depth.part_planes, "x", p.h.workers.value * spec.h.tile, "x",
                  p.w.workers.value * spec.w.tile, ", copies ", p.source.chunk_bytes, "/",
                  p.result.chunk_bytes, " B",
                  p.lookahead > 1 ? concat(" ", p.lookahead, " ahead") : "");
  };
  const auto wide = [&](const WideParams& p) {
    return concat("wide ", what, " ", p.axes[0].out_tile, "x", p.axes[1].out_tile, "x",
                  p.axes[2].out_tile);
  };
  const auto flat = [&](const FlatParams& p) {
    return concat("flat ", what, " ", p.filters, "c x ", ceil_div<int64_t>(p.map.batch, p.slots),
                  "n");
  };
  const auto pointwise = [&](const PointwiseParams& p) {
    return concat("pointwise ", what, " ", p.lanes, "c", p.vectors ? ", vectors" : "");
  };
  const auto direct = [&](const DirectParams&) { return "direct " + what; };
  return concat(std::visit(Overloaded{march, wide, flat, pointwise, direct}, launch.params), ", ",
                launch.grid.blocks, " x ", launch.grid.threads, " threads, ",
                ceil_div(launch.grid.shared_bytes, 1024), " KB");
}

std::string describe(const Plan& plan) {
  std::string text;
  for (const Launch& launch : plan.launches) text += (text.empty() ? "" : " + ") + describe(launch);
  return text.empty() ? "nothing" : text;
}

}  // namespace dwconv3d::cuda
