#include "cpu/padding.h"

#include <algorithm>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/scalar.h"

namespace dwconv3d::cpu {
namespace {

constexpr int64_t kTaskElements = 1 << 15;

// Calls f(index, volume, plane, row) for each row of `length` elements.
template <typename F>
void for_rows(int64_t volumes, int planes, int rows, int64_t length, const Threads& threads,
              const F& f) {
  const int64_t count = volumes * planes * rows, share = ceil_div(kTaskElements, length);
  for_each_task(threads, ceil_div(count, share), [&](int64_t task) {
    for (int64_t i = task * share; i < std::min(count, (task + 1) * share); ++i)
      f(i, i / rows / planes, static_cast<int>(i / rows % planes), static_cast<int>(i % rows));
  });
}

template <typename F>
void for_positions(const PaddedAxis& axis, int element, const F& f) {
  for (int i = axis.next_position(element, 0); i >= 0; i = axis.next_position(element, i + 1)) f(i);
}

template <typename T>
void pad(const PaddedCopy& copy, const T* input, const T* state, T* padded,
         const Threads& threads) {
  const PaddedAxis &d = copy.axes[0], &h = copy.axes[1], &w = copy.axes[2];
  const int64_t inner = copy.inner, length = w.padded() * inner;
  for_rows(copy.outer, d.padded(), h.padded(), length, threads,
           [&](int64_t index, int64_t volume, int plane, int row) {
             const int z = d.element(plane);
             const int64_t planes = z < 0 ? volume * d.before + plane : volume * d.size + z;
             const T* const from =
                 (z < 0 ? state : input) + (planes * h.size + h.element(row)) * w.size * inner;
             T* const to = padded + index * length;
             std::copy_n(from, w.size * inner, to + w.before * inner);
             for (int i = 0; i < w.before + w.after; ++i) {
               const int x = i < w.before ? i : w.size + i;
               std::copy_n(from + w.element(x) * inner, inner, to + x * inner);
             }
           });
}

template <typename T>
void fold(const PaddedCopy& copy, const T* padded, T* result, const Threads& threads) {
  const PaddedAxis &d = copy.axes[0], &h = copy.axes[1], &w = copy.axes[2];
  const int64_t inner = copy.inner, length = w.size * inner;
  for_rows(copy.outer, d.size, h.size, length, threads,
           [&](int64_t index, int64_t volume, int plane, int row) {
             thread_local std::vector<const T*> rows;
             rows.clear();
             for_positions(d, plane, [&](int z) {
               for_positions(h, row, [&](int y) {
                 rows.push_back(padded +
                                ((volume * d.padded() + z) * h.padded() + y) * w.padded() * inner);
               });
             });
             T* const to = result + index * length;
             if (rows.size() == 1) std::copy_n(rows[0] + w.before * inner, length, to);
             // Padding repeats only the elements near the ends.
             const int rim = std::max(w.before, w.after) + 1;
             for (int column = 0; column < w.size; ++column) {
               if (rows.size() == 1 && column == rim) column = std::max(column, w.size - rim);
               for (int64_t i = 0; i < inner; ++i) {
                 double sum = 0;
                 for_positions(w, column, [&](int x) {
                   for (const T* from : rows) sum += widen(from[x * inner + i]);
                 });
                 narrow(sum, to[column * inner + i]);
               }
             }
           });
}

}  // namespace

void pad(const PaddedCopy& copy, DType dtype, const void* input, const void* state, void* padded,
         const Threads& threads) {
  with_type(dtype, [&]<typename T>(T) {
    pad(copy, static_cast<const T*>(input), static_cast<const T*>(state), static_cast<T*>(padded),
        threads);
  });
}

void fold(const PaddedCopy& copy, DType dtype, const void* padded, void* result,
          const Threads& threads) {
  with_type(dtype, [&]<typename T>(T) {
    fold(copy, static_cast<const T*>(padded), static_cast<T*>(result), threads);
  });
}

}  // namespace dwconv3d::cpu
