#include "cpu/parallel.h"

#include <algorithm>
#include <cfenv>
#include <exception>
#include <vector>

namespace dwconv3d::cpu {
namespace {

// Threads that were started before torch.set_flush_denormal() do not follow it, and a result must
// not depend on which thread drew its task.
class BorrowedEnvironment {
 public:
  explicit BorrowedEnvironment(const std::fenv_t& lent) {
    std::fegetenv(&own_);
    std::fesetenv(&lent);
  }
  ~BorrowedEnvironment() { std::fesetenv(&own_); }
  BorrowedEnvironment(const BorrowedEnvironment&) = delete;
  BorrowedEnvironment& operator=(const BorrowedEnvironment&) = delete;

 private:
  std::fenv_t own_{};
};

}  // namespace

std::optional<int64_t> Tasks::next() {
  for (; finished_ < ranges_.size(); ++finished_) {
    Range& range = ranges_[(own_ + finished_) % ranges_.size()];
    const int64_t index = range.next.fetch_add(1, std::memory_order_relaxed);
    if (index < range.end) return index;
  }
  return std::nullopt;
}

void share_tasks(const Threads& threads, int64_t count, const std::function<void(Tasks&)>& work) {
  const auto calls = static_cast<int>(std::min<int64_t>(threads.count, count));
  if (calls <= 1) {
    Tasks::Range all{0, count};
    Tasks tasks({&all, 1}, 0);
    return work(tasks);
  }

  std::vector<Tasks::Range> ranges(calls);
  for (int call = 0; call < calls; ++call) {
    ranges[call].next = count * call / calls;
    ranges[call].end = count * (call + 1) / calls;
  }
  std::vector<std::exception_ptr> errors(calls);
  std::fenv_t callers{};
  std::fegetenv(&callers);
  threads.run(calls, [&](int call) {
    const BorrowedEnvironment environment(callers);
    try {
      Tasks tasks(ranges, call);
      work(tasks);
    } catch (...) {
      errors[call] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace dwconv3d::cpu
