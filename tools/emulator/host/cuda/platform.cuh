// The host's version of csrc/cuda/platform.cuh, which says what each function means.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/error.h"
#include "cuda/common/params.h"
#include "formats.h"
#include "fragments.h"
#include "machine.h"
#include "observer.h"

#define DWCONV3D_KERNEL(registers) void
#define DWCONV3D_PARAM const
#define DWCONV3D_INLINE inline

namespace dwconv3d::cuda {

// Between them, the builds check the kernels' forms for every architecture.
#ifdef __SANITIZE_ADDRESS__
constexpr int kArchitecture = 120;
#else
constexpr int kArchitecture = 90;
#endif

[[noreturn]] inline void trap() { emulator::fault("a trap", 0); }
inline int thread_index() { return emulator::running.thread; }
inline int thread_count() { return emulator::running.threads; }
inline int block_index() { return emulator::running.block; }
inline int block_count() { return emulator::running.blocks; }
inline void barrier(int site = __builtin_LINE()) { emulator::barrier(site); }

inline float as_float(uint32_t word) { return std::bit_cast<float>(word); }
inline uint32_t as_word(float value) { return std::bit_cast<uint32_t>(value); }

template <int kBytes>
struct Bits {
  uint32_t word[(kBytes + 3) / 4];
};

inline double as_double(const Bits<8>& bits) { return std::bit_cast<double>(bits); }
inline Bits<8> as_words(double value) { return std::bit_cast<Bits<8>>(value); }
inline float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
inline double multiply_add(double a, double b, double c) { return std::fma(a, b, c); }

template <typename T>
float unpack(uint32_t word, int half) {
  return emulator::widen<T>(word >> 16 * half & 0xffff);
}

template <typename T>
uint32_t keep_mask(bool keep, int half) {
  const uint32_t kept = std::is_same_v<T, BFloat16> ? 0xffffU << 16 * half : ~0U;
  return keep ? kept : 0;
}

template <typename T>
__attribute__((noinline)) float unpack_kept(uint32_t word, int half, uint32_t keep) {
  if constexpr (sizeof(T) == 2) return unpack<T>(word & keep, half);
  return as_float(word & keep);
}

template <typename T>
uint32_t pack(double value) {
  return emulator::narrow<T>(value);
}

template <typename T>
__attribute__((noinline)) uint32_t pack(float low, float high) {
  return pack<T>(double{low}) | pack<T>(double{high}) << 16;
}

namespace detail {

using emulator::Space;

// The exchange's words belong to the machine, not to the kernel.
__attribute__((no_sanitize("thread"), noinline)) inline uint32_t lane_word(
    const emulator::WarpWords& warp, int lane, int word) {
  return reinterpret_cast<const uint32_t*>(&warp)[lane * sizeof(emulator::LaneWords) / 4 + word];
}

inline void check_access(uintptr_t address, int bytes, Space space, bool wanted) {
  if (emulator::running.observed) {
    emulator::observer().observe({address, static_cast<int16_t>(bytes), space, wanted});
  }
  if (wanted && address % bytes != 0)
    emulator::fault("misaligned access of this many bytes", bytes);
}

inline char* shared_address(int offset, int bytes, bool wanted) {
  check_access(offset, bytes, Space::kShared, wanted);
  if (!wanted) return nullptr;
  if (offset < 0 || offset > emulator::running.shared_bytes - bytes) {
    emulator::fault("shared memory overrun at this offset", offset);
  }
  return emulator::running.shared + offset;
}

// Plain accesses, which every sanitizer instruments.
template <int kBytes>
struct __attribute__((may_alias)) Raw {
  uint16_t half[kBytes / 2];
};

template <int kBytes>
Bits<kBytes> read(const void* from) {
  Bits<kBytes> bits{};
  *reinterpret_cast<Raw<kBytes>*>(&bits) = *static_cast<const Raw<kBytes>*>(from);
  return bits;
}

template <int kBytes>
void write(void* to, const Bits<kBytes>& bits) {
  *static_cast<Raw<kBytes>*>(to) = *reinterpret_cast<const Raw<kBytes>*>(&bits);
}

}  // namespace detail

inline float shuffle_xor(float value, int lanes) {
  const auto& warp = emulator::exchange(emulator::Collective::kShuffle, {as_word(value)});
  return as_float(detail::lane_word(warp, thread_index() % kWarp ^ lanes, 0));
}

inline bool any_lane(bool holds) {
  const auto& warp = emulator::exchange(emulator::Collective::kShuffle, {holds ? 1U : 0U});
  uint32_t any = 0;
  for (int lane = 0; lane < kWarp; ++lane) any |= detail::lane_word(warp, lane, 0);
  // Kernels vote only to repair NaNs, which would hide a read of poisoned memory.
  if (any != 0 && emulator::settings().finite) emulator::fault("a NaN among finite data", 0);
  return any != 0;
}

inline int uniform(int value) {
  const auto word = static_cast<uint32_t>(value);
  const auto& warp = emulator::exchange(emulator::Collective::kShuffle, {word});
  if (detail::lane_word(warp, 0, 0) != word) emulator::fault("a value is not uniform", value);
  return value;
}

template <typename Word>
Word opaque(Word value) {
  return value;
}

inline void keep_branch() {}
inline float copy_here(float value) { return value; }

template <typename Byte>
Byte* displaced(Byte* base, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<Byte*>(reinterpret_cast<uintptr_t>(base) + offset);
}

template <typename Byte>
Byte* step_address(Byte* base, uint32_t index, uint32_t step) {
  return displaced(base, static_cast<int64_t>(uint64_t{index} * step));
}

template <typename Byte>
Byte* signed_step_address(Byte* base, int index, int step) {
  return displaced(base, int64_t{index} * step);
}

// The accessors stay out of line, which keeps the several hundred kernels quick to compile.

template <int kBytes>
__attribute__((noinline)) Bits<kBytes> shared_load(int offset, bool wanted = true) {
  const char* const from = detail::shared_address(offset, kBytes, wanted);
  return wanted ? detail::read<kBytes>(from) : Bits<kBytes>{};
}

// What is not wanted is NaN in every format.
template <int kBytes>
Bits<kBytes> shared_load_or_any(int offset, bool wanted) {
  Bits<kBytes> bits = shared_load<kBytes>(offset, wanted);
  if (!wanted) std::memset(&bits, 0xff, kBytes);
  return bits;
}

template <int kBytes, int kMore = 0>
Bits<kBytes> shared_load_at(int own, int common) {
  return shared_load<kBytes>(own + common + kMore);
}

template <int kBytes>
__attribute__((noinline)) void shared_store(int offset, Bits<kBytes> bits, bool wanted = true) {
  char* const to = detail::shared_address(offset, kBytes, wanted);
  if (wanted) detail::write(to, bits);
}

template <int kBytes>
void shared_store_at(int own, int common, Bits<kBytes> bits, bool wanted) {
  shared_store(own + common, bits, wanted);
}

template <int kBytes>
__attribute__((noinline)) Bits<kBytes> global_load(const void* from, bool wanted = true) {
  detail::check_access(reinterpret_cast<uintptr_t>(from), kBytes, detail::Space::kGlobalLoad,
                       wanted);
  return wanted ? detail::read<kBytes>(from) : Bits<kBytes>{};
}

template <int kBytes>
__attribute__((noinline)) void global_store(void* to, Bits<kBytes> bits, bool wanted = true) {
  detail::check_access(reinterpret_cast<uintptr_t>(to), kBytes, detail::Space::kGlobalStore,
                       wanted);
  if (wanted) detail::write(to, bits);
}

template <int kBytes>
__attribute__((noinline)) void copy_async(int offset, const void* from, bool wanted) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  detail::check_access(reinterpret_cast<uintptr_t>(from), kBytes, detail::Space::kGlobalLoad,
                       wanted);
  shared_store(offset, detail::read<kBytes>(u"\xffff\xffff\xffff\xffff\xffff\xffff\xffff\xffff"),
               wanted);
  if (wanted) emulator::begin_copy({offset, from, kBytes});
}

template <int kBytes>
__attribute__((noinline)) void copy_async_or_zeros(int offset, const void* from, uint32_t wanted,
                                                   uint32_t exists) {
  alignas(kBytes) static constexpr char kZeros[kBytes] = {};
  copy_async<kBytes>(offset, from, wanted != 0 && exists != 0);
  if (wanted == 0 || exists != 0) return;
  shared_store(offset, detail::read<kBytes>(u"\xffff\xffff\xffff\xffff"));
  emulator::begin_copy({offset, kZeros, kBytes});
}

template <int kBytes>
void copy_out(void* to, int offset, bool wanted) {
  global_store(to, shared_load<kBytes>(offset, wanted), wanted);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
__attribute__((noinline)) void wait_for_copies() {
  for (emulator::Copy copy{}; emulator::next_copy(kPending, copy);) {
    char* const to = emulator::running.shared + copy.offset;
    if (copy.bytes == 16) detail::write(to, detail::read<16>(copy.from));
    if (copy.bytes == 8) detail::write(to, detail::read<8>(copy.from));
    if (copy.bytes == 4) detail::write(to, detail::read<4>(copy.from));
  }
}

template <bool kTransposed>
__attribute__((noinline)) Bits<16> load_matrices(int offset) {
  const Bits<16> row = detail::read<16>(detail::shared_address(offset, 16, true));
  const auto& warp = emulator::exchange(emulator::Collective::kLoadMatrices,
                                        {row.word[0], row.word[1], row.word[2], row.word[3]});
  Bits<16> out{};
  for (int i = 0; i < 8; ++i) {
    const auto from = emulator::loaded_element(thread_index() % kWarp, i, kTransposed);
    const uint32_t word = detail::lane_word(warp, from.row, from.column / 2);
    out.word[i / 2] |= (word >> 16 * (from.column % 2) & 0xffff) << 16 * (i % 2);
  }
  return out;
}

template <typename T>
__attribute__((noinline)) void multiply_matrices(float (&c)[4], const Bits<16>& a,
                                                 const Bits<8>& b) {
  emulator::multiply_fragments(emulator::widen<T>, c,
                               {a.word[0], a.word[1], a.word[2], a.word[3], b.word[0], b.word[1]});
}

template <typename... Params>
void allow_shared_memory(void (*kernel)(Params...), int bytes) {
  emulator::allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

template <typename... Params>
void start_kernel(void (*kernel)(Params...), const Grid& grid, void* /*stream*/, Params... params) {
  static_assert((sizeof(Params) + ... + 0) <= 4096, "a kernel takes up to 4 KB of parameters");
  emulator::run_grid(reinterpret_cast<const void*>(kernel), grid, [&] { kernel(params...); });
}

}  // namespace dwconv3d::cuda
