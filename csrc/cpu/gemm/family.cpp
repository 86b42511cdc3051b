// A request takes one product for each of its results.
#include "cpu/family.h"

#include <utility>

#include "cpu/gemm/execute.h"

namespace dwconv3d::cpu::gemm {
namespace {

// By how much this family's estimates are more hopeful than the tiled ones'.
constexpr double kHandicap = 1.3;

class Products final : public FamilyPlan {
 public:
  void add(const Plan& plan) { plans_.push_back(plan); }

  double cycles() const override {
    double cycles = 0;
    for (const Plan& plan : plans_) cycles += plan.cycles;
    return kHandicap * cycles;
  }

  void run(const ForwardArgs& args, const Threads& threads) const override {
    for (const Plan& plan : plans_) execute(plan, args, threads);
  }

  void run(const BackwardArgs& args, const Threads& threads) const override {
    for (const Plan& plan : plans_) execute(plan, args, threads);
  }

  std::vector<LaunchDescription> describe() const override {
    std::vector<LaunchDescription> launches;
    launches.reserve(plans_.size());
    for (const Plan& plan : plans_) launches.push_back(gemm::describe(plan));
    return launches;
  }

 private:
  std::vector<Plan> plans_;
};

}  // namespace

std::unique_ptr<FamilyPlan> plan(const Request& request, double most_cycles,
                                 std::map<std::string, std::string>& /*refusals*/) {
  using enum Product;
  if (!request.problem.pads_with_zeros()) return nullptr;
  const auto& mask = request.mask;
  auto products = std::make_unique<Products>();
  for (const auto& [wanted, product] : {std::pair{!mask, kOutput},
                                        {mask && mask->input, kGradInput},
                                        {mask && mask->weight, kGradWeight},
                                        {mask && mask->bias, kGradBias}}) {
    if (wanted) products->add(make_plan(request.problem, product, request.kernels));
    if (products->cycles() > most_cycles) return nullptr;
  }
  return products;
}

}  // namespace dwconv3d::cpu::gemm
