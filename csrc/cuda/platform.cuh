// Everything that kernels and launchers take from CUDA. The emulator replaces this one header.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "cuda/common/params.h"
#include "cuda/platform_status.h"

// Before CUDA 12.4, a cap on registers can only be given as the threads that must fit an SM.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
#define DWCONV3D_KERNEL(registers) __global__ __maxnreg__(registers) void
#else
#define DWCONV3D_KERNEL(registers) \
  __global__ __launch_bounds__((registers) < 64 ? 1024 : 512 / (registers) * 128, 1) void
#endif
#define DWCONV3D_PARAM const __grid_constant__
#define DWCONV3D_INLINE __device__ __forceinline__

namespace dwconv3d::cuda {

// The host's pass compiles no kernel's body.
#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 90;
#endif

// Threads

DWCONV3D_INLINE int thread_index() { return static_cast<int>(threadIdx.x); }
DWCONV3D_INLINE int thread_count() { return static_cast<int>(blockDim.x); }
DWCONV3D_INLINE int block_index() { return static_cast<int>(blockIdx.x); }
DWCONV3D_INLINE int block_count() { return static_cast<int>(gridDim.x); }
DWCONV3D_INLINE void barrier() { __syncthreads(); }
[[noreturn]] DWCONV3D_INLINE void trap() {
  __trap();
  __builtin_unreachable();
}

// All 32 threads of the warp must call.
DWCONV3D_INLINE float shuffle_xor(float value, int lanes) {
  return __shfl_xor_sync(0xffffffffU, value, lanes);
}
DWCONV3D_INLINE bool any_lane(bool holds) { return __any_sync(0xffffffffU, holds) != 0; }

// A value that all 32 threads share, and must pass. Knowing that, the compiler branches on it
// without guarding against divergence.
DWCONV3D_INLINE int uniform(int value) {
  return static_cast<int>(__ballot_sync(0xffffffffU, (value & 1 << threadIdx.x % kWarp) != 0));
}

// The value itself. The compiler keeps it in a register and does not work it out again in a loop.
template <typename Word>
DWCONV3D_INLINE Word opaque(Word value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Stops the compiler from running the branch that holds it whether it is taken or not.
DWCONV3D_INLINE void keep_branch() { asm volatile(""); }

// The value itself, from an instruction that stays in its branch. Given a plain copy, the compiler
// makes it before the branch, on every path, and then more to undo that.
DWCONV3D_INLINE float copy_here(float value) {
  asm volatile("add.rn.f32 %0, %0, 0f80000000;" : "+f"(value));
  return value;
}

// An address that is never used may lie outside its tensor, or belong to none.
template <typename Byte>
DWCONV3D_INLINE Byte* displaced(Byte* base, int64_t offset) {
  return base + offset;
}

// base + index * step in one instruction; left to itself, the compiler spends up to ten.
template <typename Byte>
DWCONV3D_INLINE Byte* step_address(Byte* base, uint32_t index, uint32_t step) {
  Byte* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(step), "l"(base));
  return address;
}

template <typename Byte>
DWCONV3D_INLINE Byte* signed_step_address(Byte* base, int index, int step) {
  Byte* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(step), "l"(base));
  return address;
}

// Memory. An access of N bytes must be aligned to N. Shared memory is addressed by byte offset.

// Two bytes lie in the low half of the word.
template <int kBytes>
struct Bits {
  uint32_t word[(kBytes + 3) / 4];
};

namespace detail {

DWCONV3D_INLINE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

DWCONV3D_INLINE uint32_t shared_address(int offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory())) + offset;
}

template <int kBytes>
DWCONV3D_INLINE Bits<kBytes> read(const void* from) {
  if constexpr (kBytes == 16) {
    const uint4 value = *static_cast<const uint4*>(from);
    return {{value.x, value.y, value.z, value.w}};
  } else if constexpr (kBytes == 8) {
    const uint2 value = *static_cast<const uint2*>(from);
    return {{value.x, value.y}};
  } else {
    return {{*static_cast<const std::conditional_t<kBytes == 4, uint32_t, uint16_t>*>(from)}};
  }
}

template <int kBytes>
DWCONV3D_INLINE void write(void* to, const Bits<kBytes>& bits) {
  if constexpr (kBytes == 16) {
    *static_cast<uint4*>(to) = {bits.word[0], bits.word[1], bits.word[2], bits.word[3]};
  } else if constexpr (kBytes == 8) {
    *static_cast<uint2*>(to) = {bits.word[0], bits.word[1]};
  } else {
    *static_cast<std::conditional_t<kBytes == 4, uint32_t, uint16_t>*>(to) = bits.word[0];
  }
}

}  // namespace detail

// A load that is not wanted gives zeros.
template <int kBytes>
DWCONV3D_INLINE Bits<kBytes> shared_load(int offset, bool wanted = true) {
  return wanted ? detail::read<kBytes>(detail::shared_memory() + offset) : Bits<kBytes>{};
}

// The same, but a load that is not wanted gives anything, which saves clearing its registers.
template <int kBytes>
DWCONV3D_INLINE Bits<kBytes> shared_load_or_any(int offset, bool wanted) {
  Bits<kBytes> bits;
#pragma unroll
  for (uint32_t& word : bits.word) asm("" : "=r"(word));
  if (wanted) bits = detail::read<kBytes>(detail::shared_memory() + offset);
  return bits;
}

// A load at own + common + kMore, where `common` is the same for the whole warp. The load itself
// adds them, as long as the compiler does not regroup the sum. It also stays where it is written.
template <int kBytes, int kMore = 0>
DWCONV3D_INLINE Bits<kBytes> shared_load_at(int own, int common) {
  Bits<kBytes> bits;
  uint32_t* const out = bits.word;
  const uint32_t from = own + opaque(detail::shared_address(common));
  if constexpr (kBytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1+%2];" : "=r"(out[0]) : "r"(from), "n"(kMore) : "memory");
  } else if constexpr (kBytes == 4) {
    asm volatile("ld.shared.b32 %0, [%1+%2];" : "=r"(out[0]) : "r"(from), "n"(kMore) : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2+%3];"
                 : "=r"(out[0]), "=r"(out[1])
                 : "r"(from), "n"(kMore)
                 : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4+%5];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(from), "n"(kMore)
                 : "memory");
  }
  return bits;
}

template <int kBytes>
DWCONV3D_INLINE void shared_store(int offset, const Bits<kBytes>& bits, bool wanted = true) {
  if (wanted) detail::write(detail::shared_memory() + offset, bits);
}

template <int kBytes>
DWCONV3D_INLINE void shared_store_at(int own, int common, Bits<kBytes> bits, bool wanted) {
  static_assert(kBytes == 2 || kBytes == 4);
  const uint32_t to = own + opaque(detail::shared_address(common));
  if (!wanted) return;
  if constexpr (kBytes == 2) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(to), "r"(bits.word[0]) : "memory");
  } else {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(bits.word[0]) : "memory");
  }
}

template <int kBytes>
DWCONV3D_INLINE Bits<kBytes> global_load(const void* from, bool wanted = true) {
  if (!wanted) return {};
  __builtin_assume(__isGlobal(from));
  return detail::read<kBytes>(from);
}

template <int kBytes>
DWCONV3D_INLINE void global_store(void* to, const Bits<kBytes>& bits, bool wanted = true) {
  if (!wanted) return;
  __builtin_assume(__isGlobal(to));
  detail::write(to, bits);
}

// Starts a copy into shared memory, which the calling thread sees after wait_for_copies(), and
// other threads after a barrier behind that. L2 fetches the whole line, as a neighbouring block
// soon wants the rest. Before sm_80 it is an ordinary load and store.
template <int kBytes>
DWCONV3D_INLINE void copy_async(int offset, const void* from, bool wanted) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
#if __CUDA_ARCH__ >= 800
  const uint32_t to = detail::shared_address(offset);
  const size_t source = __cvta_generic_to_global(from);
#define DWCONV3D_COPY(cache)                                             \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async." cache \
               ".shared.global.L2::128B [%0], [%1], %2;}" ::"r"(to),     \
               "l"(source), "n"(kBytes), "r"(static_cast<int>(wanted))   \
               : "memory")
  if constexpr (kBytes == 16) {  // the only size that may bypass L1
    DWCONV3D_COPY("cg");
  } else {
    DWCONV3D_COPY("ca");
  }
#undef DWCONV3D_COPY
#else
  shared_store(offset, global_load<kBytes>(from, wanted), wanted);
#endif
}

// The same for sm_80 on, but without `exists` it brings zeros, and `from` is not read.
template <int kBytes>
DWCONV3D_INLINE void copy_async_or_zeros(int offset, const void* from, uint32_t wanted,
                                         uint32_t exists) {
  static_assert(kBytes == 4 || kBytes == 8);
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %3, 0; setp.eq.b32 q, %4, 0;"
      "@p cp.async.ca.shared.global.L2::128B [%0], [%1], %2, q;}" ::"r"(
          detail::shared_address(offset)),
      "l"(__cvta_generic_to_global(from)), "n"(kBytes), "r"(wanted), "r"(exists)
      : "memory");
#endif
}

// Copies from shared to global memory.
template <int kBytes>
DWCONV3D_INLINE void copy_out(void* to, int offset, bool wanted) {
  if (wanted) global_store(to, shared_load<kBytes>(offset));
}

// Closes the thread's current group of copies, which may be empty.
DWCONV3D_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of the thread's closed groups but the latest kPending.
template <int kPending>
DWCONV3D_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Numbers

DWCONV3D_INLINE float as_float(uint32_t word) { return __uint_as_float(word); }
// Given a plain cast, the compiler may carry a sum round its loop twice, once in each type.
DWCONV3D_INLINE uint32_t as_word(float value) {
  uint32_t word;
  asm("mov.b32 %0, %1;" : "=r"(word) : "f"(value));
  return word;
}
DWCONV3D_INLINE double as_double(const Bits<8>& bits) {
  return __hiloint2double(static_cast<int>(bits.word[1]), static_cast<int>(bits.word[0]));
}
DWCONV3D_INLINE Bits<8> as_words(double value) {
  return {
      {static_cast<uint32_t>(__double2loint(value)), static_cast<uint32_t>(__double2hiint(value))}};
}
DWCONV3D_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DWCONV3D_INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// The low (0) or high (1) half of a word.
template <typename T>
DWCONV3D_INLINE float unpack(uint32_t word, int half) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // Volatile, or the compiler repeats the conversion in every branch that uses it.
    uint32_t wide;
    if (half == 0) asm volatile("prmt.b32 %0, %1, 0, 0x1044;" : "=r"(wide) : "r"(word));
    if (half != 0) asm volatile("prmt.b32 %0, %1, 0, 0x3244;" : "=r"(wide) : "r"(word));
    return as_float(wide);
  } else {
    __half2 pair;
    memcpy(&pair, &word, sizeof word);
    return half == 0 ? __low2float(pair) : __high2float(pair);
  }
}

// The element in a half of a word, or zero if `keep` came from keep_mask<T>(false, half). For
// bfloat16 the mask selects bytes, so it costs nothing beyond the conversion.
template <typename T>
DWCONV3D_INLINE uint32_t keep_mask(bool keep, int half) {
  const uint32_t kept = !std::is_same_v<T, BFloat16> ? ~0U : half == 0 ? 0x5400 : 0x7600;
  return opaque(keep ? kept : 0);
}

template <typename T>
DWCONV3D_INLINE float unpack_kept(uint32_t word, int half, uint32_t keep) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    uint32_t wide;
    asm volatile("prmt.b32 %0, 0, %1, %2;" : "=r"(wide) : "r"(word), "r"(keep));
    return as_float(wide);
  } else if constexpr (std::is_same_v<T, Half>) {
    return unpack<T>(word & keep, half);
  } else {
    return as_float(word & keep);
  }
}

// Rounds to nearest even.
template <typename T>
DWCONV3D_INLINE uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

// Rounds once, not by way of float32.
template <typename T>
DWCONV3D_INLINE uint32_t pack(double value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return static_cast<__nv_bfloat16_raw>(__double2bfloat16(value)).x;
  } else {
    return __half_as_ushort(__double2half(value));
  }
}

// Tensor cores, from sm_80. All 32 threads of the warp must call.

// ldmatrix: four 8x8 matrices of 16-bit elements. Thread 8 * m + r names row r of matrix m.
template <bool kTransposed>
DWCONV3D_INLINE Bits<16> load_matrices(int offset) {
  Bits<16> out{};
#if __CUDA_ARCH__ >= 800
  const uint32_t from = detail::shared_address(offset);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out.word[0]), "=r"(out.word[1]), "=r"(out.word[2]), "=r"(out.word[3])
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out.word[0]), "=r"(out.word[1]), "=r"(out.word[2]), "=r"(out.word[3])
                 : "r"(from)
                 : "memory");
  }
#endif
  return out;
}

// mma.m16n8k16: c (16x8, float32) += a (16x16) * b (16x8).
template <typename T>
DWCONV3D_INLINE void multiply_matrices(float (&c)[4], const Bits<16>& a, const Bits<8>& b) {
#if __CUDA_ARCH__ >= 800
#define DWCONV3D_MMA(type)                                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), \
                 "r"(b.word[1]))
  if constexpr (std::is_same_v<T, BFloat16>) {
    DWCONV3D_MMA("bf16");
  } else {
    DWCONV3D_MMA("f16");
  }
#undef DWCONV3D_MMA
#endif
}

// Host side

// For the current device only.
template <typename... Params>
void allow_shared_memory(void (*kernel)(Params...), int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising a kernel's shared memory limit");
}

template <typename... Params>
void start_kernel(void (*kernel)(Params...), const Grid& grid, void* stream, Params... params) {
  void* arguments[] = {&params...};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel),
                         dim3(static_cast<unsigned>(grid.blocks)), dim3(grid.threads), arguments,
                         grid.shared_bytes, static_cast<cudaStream_t>(stream)),
        "a CUDA kernel launch");
}

}  // namespace dwconv3d::cuda
