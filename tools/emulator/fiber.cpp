#include "fiber.h"

#include <sys/mman.h>

#include <new>

#ifdef EMULATOR_ASAN
#include <sanitizer/asan_interface.h>
#endif
#ifdef EMULATOR_TSAN
#include <sanitizer/tsan_interface.h>
#endif

#ifdef __x86_64__
// swapcontext makes a system call, and is over ten times slower than this.
extern "C" void emulator_switch_stacks(void** save, void* load);
asm(R"(
  .text
  .hidden emulator_switch_stacks
  .globl emulator_switch_stacks
emulator_switch_stacks:
  .irp name, rbx, rbp, r12, r13, r14, r15
  pushq %\name
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  popq %\name
  .endr
  ret
)");
#endif

namespace emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;

Fiber* leaving = nullptr;
Fiber* arriving = nullptr;

}  // namespace

Fiber::Fiber() {  // NOLINT(modernize-use-equals-default)
#ifdef EMULATOR_TSAN
  sanitizer_state_ = __tsan_get_current_fiber();
#endif
}

Fiber::Fiber(void (*body)()) : body_(body), stack_bytes_(kStackBytes) {
  void* const mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<char*>(mapping);
  mprotect(mapping_, kGuardBytes, PROT_NONE);
  stack_ = mapping_ + kGuardBytes;
#ifdef __x86_64__
  // Six saved registers, then start() as if it had been called. Fibers begin at different offsets,
  // or the tops of all their stacks would compete for a few cache sets.
  static size_t count = 0;
  const size_t stagger = count++ % 61 * 320;
  auto** const top = reinterpret_cast<void**>(mapping_ + kGuardBytes + kStackBytes - stagger);
  top[-2] = reinterpret_cast<void*>(start);
  stack_pointer_ = static_cast<void*>(top - 8);
#else
  getcontext(&context_);
  context_.uc_stack.ss_sp = mapping_ + kGuardBytes;
  context_.uc_stack.ss_size = kStackBytes;
  makecontext(&context_, start, 0);
#endif
#ifdef EMULATOR_TSAN
  sanitizer_state_ = __tsan_create_fiber(0);
#endif
}

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
#ifdef EMULATOR_TSAN
  __tsan_destroy_fiber(sanitizer_state_);
#endif
#ifdef EMULATOR_ASAN
  __asan_unpoison_memory_region(stack_, stack_bytes_);
#endif
  munmap(mapping_, kGuardBytes + kStackBytes);
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  arriving = &next;
#ifdef EMULATOR_ASAN
  __sanitizer_start_switch_fiber(&sanitizer_state_, next.stack_, next.stack_bytes_);
#endif
#ifdef EMULATOR_TSAN
  __tsan_switch_to_fiber(next.sanitizer_state_, __tsan_switch_to_fiber_no_sync);
#endif
#ifdef __x86_64__
  emulator_switch_stacks(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
  arrive();
}

void Fiber::arrive() {
#ifdef EMULATOR_ASAN
  __sanitizer_finish_switch_fiber(sanitizer_state_, &leaving->stack_, &leaving->stack_bytes_);
#endif
}

void Fiber::start() {
  Fiber* const self = arriving;
  self->arrive();
  self->body_();
}

}  // namespace emulator
