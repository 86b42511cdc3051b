// Hands out numbered tasks to the caller's threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "cpu/backend.h"

namespace dwconv3d::cpu {

// One thread's view of the tasks. It starts on a range of its own, which keeps threads on separate
// memory pages, and then helps with the others' ranges, which evens out their finishing times.
class Tasks {
 public:
  struct alignas(64) Range {
    std::atomic<int64_t> next;
    int64_t end = 0;
  };

  Tasks(std::span<Range> ranges, size_t own) : ranges_(ranges), own_(own) {}

  std::optional<int64_t> next();

 private:
  std::span<Range> ranges_;
  size_t own_;
  size_t finished_ = 0;
};

// Calls `work` on up to `count` threads, which between them draw each index below `count` once.
// They have the caller's floating-point environment. An exception, which can only be a failed
// allocation, is thrown again on the calling thread.
void share_tasks(const Threads& threads, int64_t count, const std::function<void(Tasks&)>& work);

template <typename Task>
void for_each_task(const Threads& threads, int64_t count, const Task& task) {
  share_tasks(threads, count, [&](Tasks& tasks) {
    while (const auto index = tasks.next()) task(*index);
  });
}

}  // namespace dwconv3d::cpu
