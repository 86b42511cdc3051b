// ThreadSanitizer does not instrument this file, so only a kernel's own accesses can race.
#include "machine.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <numeric>
#include <string>

#include "core/error.h"
#include "cuda/families/resident/params.h"
#include "fiber.h"
#include "observer.h"

#ifdef EMULATOR_TSAN
#include <sanitizer/tsan_interface.h>
#endif

namespace emulator {

Running running;

namespace {

using dwconv3d::require;
using dwconv3d::cuda::Grid;

constexpr int kMaxBlockThreads = 1024;
constexpr size_t kMaxCopies = 1024;

void happens_before([[maybe_unused]] void* token) {
#ifdef EMULATOR_TSAN
  __tsan_release(token);
#endif
}

void happens_after([[maybe_unused]] void* token) {
#ifdef EMULATOR_TSAN
  __tsan_acquire(token);
#endif
}

enum class State : uint8_t { kReady, kAtBarrier, kAtExchange, kDone, kFaulted };

void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  State state = State::kReady;
  int waits_at = 0;  // a barrier's site or an exchange's kind
  // A queue of copies in flight, each with its group.
  std::vector<std::pair<Copy, int64_t>> copies{kMaxCopies};
  size_t started = 0;
  size_t landed = 0;
  int64_t groups = 0;
};

struct Machine {
  std::vector<std::unique_ptr<Thread>> threads;
  std::map<std::pair<int, const void*>, int> shared_limits;
  Fiber* scheduler = nullptr;
  const std::function<void()>* body = nullptr;
  int64_t launches = 0;

  const char* broken_rule = nullptr;
  int64_t offending_value = 0;
  // Two of each, as one thread may reach the next before another has left the last.
  WarpWords words[2]{};
  int64_t exchanges = 0;
  char barrier_tokens[2]{};
  int64_t barriers = 0;
  char start_token = 0;
  char end_token = 0;
};

Machine& machine() {
  static Machine instance;
  return instance;
}

Thread& self() { return *machine().threads[running.thread]; }

void pause(State state, int at = 0) {
  Thread& thread = self();
  thread.state = state;
  thread.waits_at = at;
  thread.fiber.switch_to(*machine().scheduler);
}

void thread_main() {
  while (true) {
    happens_after(&machine().start_token);
    (*machine().body)();
    if (self().landed < self().started)
      fault("a thread ended with asynchronous copies in flight", 0);
    happens_before(&machine().end_token);
    pause(State::kDone);
  }
}

// Whether threads [first, first + count) all stopped in the same place.
bool together(int first, int count) {
  const auto begin = machine().threads.begin() + first;
  return std::all_of(begin, begin + count, [&](const auto& thread) {
    return thread->state == (*begin)->state && thread->waits_at == (*begin)->waits_at;
  });
}

// Runs a warp up to its next barrier or its end.
void run_warp(int warp, bool reverse) {
  Machine& m = machine();
  const int first = warp * kWarp, lanes = std::min(kWarp, running.threads - first);
  while (true) {
    bool exchanging = false;
    for (int i = 0; i < lanes; ++i) {
      running.thread = first + (reverse ? lanes - 1 - i : i);
      m.scheduler->switch_to(self().fiber);
      require(self().state != State::kFaulted, m.broken_rule ? m.broken_rule : "", " (",
              m.offending_value, ") in block ", running.block, ", thread ", running.thread);
      exchanging |= self().state == State::kAtExchange;
    }
    if (running.observed) observer().end_of_run();
    if (!exchanging) return;
    require(lanes == kWarp && together(first, lanes),
            "a warp-wide instruction needs all 32 lanes, in block ", running.block);
    ++m.exchanges;
  }
}

void run_block(const Grid& grid, int64_t block, bool reverse) {
  Machine& m = machine();
  std::vector<char> shared(grid.shared_bytes, '\xff');
  running.block = static_cast<int>(block);
  running.shared = shared.data();
  happens_before(&m.start_token);
  const int warps = dwconv3d::ceil_div(grid.threads, kWarp);
  do {
    for (int i = 0; i < warps; ++i) run_warp(reverse ? warps - 1 - i : i, reverse);
    require(together(0, grid.threads), "threads disagree on a barrier, in block ", block);
    ++m.barriers;
  } while (m.threads[0]->state != State::kDone);
  happens_after(&m.end_token);
}

void check_launch(const void* kernel, const Grid& grid) {
  require(grid.blocks >= 1 && grid.blocks <= std::numeric_limits<int32_t>::max(), "a grid of ",
          grid.blocks, " blocks is invalid");
  require(grid.threads >= 1 && grid.threads <= kMaxBlockThreads, "a block of ", grid.threads,
          " threads is invalid");
  // With any cap up to 255 registers, 256 threads fit in an SM's 64K. One family asserts a lower
  // cap.
  require(grid.threads <= dwconv3d::cuda::kResidentThreads, "a block of ", grid.threads,
          " threads may need more registers than an SM has");
  const auto& limits = machine().shared_limits;
  const auto raised = limits.find({settings().device_index, kernel});
  const int limit = raised != limits.end() ? raised->second : 48 * 1024;
  require(grid.shared_bytes >= 0 && grid.shared_bytes <= limit, grid.shared_bytes,
          " bytes of shared memory exceed the kernel's limit of ", limit, " on this device");
}

}  // namespace

Settings& settings() {
  static Settings instance;
  return instance;
}

std::vector<const void*>& launched_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

void allow_shared_memory(const void* kernel, int bytes) {
  require(bytes <= settings().device.shared_per_block, "the device cannot give a block ", bytes,
          " bytes of shared memory");
  machine().shared_limits[{settings().device_index, kernel}] = bytes;
}

void run_grid(const void* kernel, const Grid& grid, const std::function<void()>& body) {
  check_launch(kernel, grid);
  launched_kernels().push_back(kernel);
  Machine& m = machine();
  while (static_cast<int>(m.threads.size()) < grid.threads) {
    m.threads.push_back(std::make_unique<Thread>());
  }

  std::vector<int64_t> blocks;
  if (settings().choose_blocks) {
    blocks = settings().choose_blocks(grid.blocks);
  } else {
    blocks.resize(grid.blocks);
    std::iota(blocks.begin(), blocks.end(), 0);
  }
  if (m.launches++ % 2 == 1) std::reverse(blocks.begin(), blocks.end());

  Fiber scheduler;
  m.scheduler = &scheduler;
  m.body = &body;
  running = {.threads = grid.threads,
             .blocks = static_cast<int>(grid.blocks),
             .shared_bytes = grid.shared_bytes,
             .observed = observer().active()};
  observer().begin_launch();
  try {
    for (const int64_t block : blocks) run_block(grid, block, (block + m.launches / 2) % 2 == 1);
  } catch (...) {
    m.threads.clear();  // they stopped half way through a kernel
    throw;
  }
}

void fault(const char* rule, int64_t value) {
  machine().broken_rule = rule;
  machine().offending_value = value;
  while (true) pause(State::kFaulted);
}

void barrier(int site) {
  char* const token = &machine().barrier_tokens[machine().barriers % 2];
  happens_before(token);
  pause(State::kAtBarrier, site);
  happens_after(token);
}

const WarpWords& exchange(Collective kind, const LaneWords& words) {
  WarpWords& warp = machine().words[machine().exchanges % 2];
  warp[running.thread % kWarp] = words;
  pause(State::kAtExchange, static_cast<int>(kind));
  return warp;
}

int64_t exchanges_so_far() { return machine().exchanges; }

void begin_copy(const Copy& copy) {
  Thread& thread = self();
  if (thread.started - thread.landed == kMaxCopies)
    fault("too many asynchronous copies in flight", kMaxCopies);
  thread.copies[thread.started++ % kMaxCopies] = {copy, thread.groups};
}

void commit_copies() { ++self().groups; }

bool next_copy(int pending, Copy& copy) {
  Thread& thread = self();
  const auto& [oldest, group] = thread.copies[thread.landed % kMaxCopies];
  if (thread.landed == thread.started || group >= thread.groups - pending) return false;
  copy = oldest;
  ++thread.landed;
  return true;
}

}  // namespace emulator
