// A stack of its own for each emulated thread, switched by hand and announced to the sanitizers.
#pragma once

#include <cstddef>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

class Fiber {
 public:
  Fiber();                         // the calling thread's own stack
  explicit Fiber(void (*body)());  // `body` never returns
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Called on this fiber. To ThreadSanitizer a switch orders nothing.
  void switch_to(Fiber& next);

 private:
  static void start();
  void arrive();

  void (*body_)() = nullptr;
  char* mapping_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void* sanitizer_state_ = nullptr;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace emulator
