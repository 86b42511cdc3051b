// One tiled plan makes all the results of a request.
#include "cpu/family.h"

#include "cpu/tiled/cost.h"
#include "cpu/tiled/execute.h"

namespace dwconv3d::cpu::tiled {
namespace {

class TiledPlan final : public FamilyPlan {
 public:
  explicit TiledPlan(const Plan& plan) : plan_(plan) {}

  double cycles() const override { return estimate(plan_).total; }

  void run(const ForwardArgs& args, const Threads& threads) const override {
    execute(plan_,
            {.source = args.input,
             .weight = args.weight,
             .bias = args.bias,
             .result = args.output,
             .state = args.state},
            threads);
  }

  void run(const BackwardArgs& args, const Threads& threads) const override {
    execute(plan_,
            {.source = args.grad_output,
             .input = args.input,
             .weight = args.weight,
             .result = args.grad_input,
             .grad_weight = args.grad_weight,
             .grad_bias = args.grad_bias},
            threads);
  }

  std::vector<LaunchDescription> describe() const override { return {tiled::describe(plan_)}; }

 private:
  Plan plan_;
};

}  // namespace

std::unique_ptr<FamilyPlan> plan(const Request& request, double most_cycles,
                                 std::map<std::string, std::string>& refusals) {
  const std::optional<Plan> found = make_plan(request.problem, request.mask, request.kernels);
  refusals["rows"] = refusals["lanes"] =
      found ? "it has no faster tiling" : refusal(request.problem, request.mask);
  if (!found || estimate(*found).total > most_cycles) return nullptr;
  return std::make_unique<TiledPlan>(*found);
}

}  // namespace dwconv3d::cpu::tiled
