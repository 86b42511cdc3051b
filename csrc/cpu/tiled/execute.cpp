#include "cpu/tiled/execute.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace dwconv3d::cpu::tiled {
namespace {

// Collects the summaries of each group's tasks. The task that finishes a group adds them up, in the
// order of the parts and in float64, so the result does not depend on who ran what.
class Reduction {
 public:
  Reduction(const Plan& plan, const Tensors& tensors)
      : plan_(plan), tensors_(tensors), length_(plan.summary_floats()) {
    if (!plan.has_gradients() || plan.parts == 1) return;
    summaries_ = allocate<float>(plan.groups * plan.parts * length_, "partial sums of dw and db");
    arrived_ = std::vector<std::atomic<int64_t>>(plan.groups);
  }

  void add(const Task& task, const float* summary) {
    const int64_t group = task.group;
    if (plan_.parts == 1) return store(group, summary);
    float* const first = &summaries_[group * plan_.parts * length_];
    std::copy_n(summary, length_, first + task.part * length_);
    if (++arrived_[group] < plan_.parts) return;

    const auto sums = allocate<double>(length_, "totals of dw and db");
    std::fill_n(sums.get(), length_, 0.0);
    for (const float* next = first; next != first + plan_.parts * length_; next += length_) {
      for (int64_t i = 0; i < length_; ++i) sums[i] += next[i];
    }
    const auto rounded = allocate<float>(length_ + plan_.lanes(), "totals of dw and db");
    std::fill_n(std::copy_n(sums.get(), length_, rounded.get()), plan_.lanes(), 0.0F);
    store(group, rounded.get());
  }

 private:
  void store(int64_t group, const float* summary) const {
    store_gradients(plan_, group, summary, tensors_.grad_weight, tensors_.grad_bias);
  }

  const Plan& plan_;
  const Tensors& tensors_;
  const int64_t length_;
  std::unique_ptr<float[]> summaries_;
  std::vector<std::atomic<int64_t>> arrived_;
};

}  // namespace

void execute(const Plan& plan, const Tensors& tensors, const Threads& threads) {
  Reduction reduction(plan, tensors);
  share_tasks(threads, plan.groups * plan.parts, [&](Tasks& tasks) {
    Worker worker(plan, tensors, thread_scratch(plan.scratch_floats()));
    while (const auto index = tasks.next()) {
      if (const float* summary = worker.run(*index)) reduction.add(task_at(plan, *index), summary);
    }
  });
}

}  // namespace dwconv3d::cpu::tiled
