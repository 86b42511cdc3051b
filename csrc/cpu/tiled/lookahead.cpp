#include "cpu/tiled/lookahead.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::tiled {
namespace {

constexpr int64_t kLineBytes = 64;

}  // namespace

void Footprint::assign(std::span<const Transfer> transfers, int64_t element_bytes) {
  lines_.clear();
  for (const Transfer& t : transfers) {
    const bool contiguous = t.step == t.phases;
    int64_t length =
        (contiguous ? (t.lanes - 1) * t.step + t.last_phases : t.phases) * element_bytes;
    std::array loops{t.inner, t.outer, Loop{contiguous ? 1 : t.lanes, t.step}};

    // Spans with less than a line between them are one.
    int64_t alignment = t.offset * element_bytes;
    for (Loop& loop : loops) {
      loop.stride *= element_bytes;
      if (loop.stride < length + kLineBytes)
        length += (std::exchange(loop.count, 1) - 1) * loop.stride;
      if (loop.count > 1) alignment |= loop.stride;
    }
    // The origin's alignment varies, so a span's last byte may lie on a further line.
    const int64_t last = length - ((alignment | length) % kLineBytes == 0 ? kLineBytes : 1);

    const auto& [inner, outer, lanes] = loops;
    for (int64_t i = 0; i < lanes.count * outer.count; ++i) {
      const int64_t first = t.offset * element_bytes + i / outer.count * lanes.stride +
                            i % outer.count * outer.stride;
      if (last > kLineBytes || inner.count == 1) {
        for (int64_t b = 0; b < inner.count; ++b) {
          add_evenly(first + b * inner.stride, first + b * inner.stride + last, kLineBytes);
        }
        continue;
      }
      const int64_t reach = (inner.count - 1) * inner.stride;
      add_evenly(first, first + reach, inner.stride);
      if (last > 0) add_evenly(first + last, first + last + reach, inner.stride);
    }
  }
}

void Footprint::add_evenly(int64_t first, int64_t last, int64_t step) {
  const auto add = [&](int64_t from, int64_t by) {
    lines_.push_back({static_cast<uintptr_t>(from), static_cast<uintptr_t>(by)});
  };
  for (; first + 3 * step < last; first += 4 * step) add(first, step);
  first = std::min(first, last);
  add(first, last - first == 2 * step ? step : (last - first) / 3);
}

void Lookahead::add(const Footprint& footprint, const void* tensor, int64_t origin_bytes) {
  const std::span<const Prefetch> lines = footprint.lines();
  if (lines_.size() < size_ + lines.size()) lines_.resize(size_ + lines.size());
  const uintptr_t origin = reinterpret_cast<uintptr_t>(tensor) + origin_bytes;
  for (size_t i = 0; i < lines.size(); ++i) {
    lines_[size_ + i] = {lines[i].first + origin, lines[i].step};
  }
  size_ += lines.size();
}

void Lookahead::hand_to(Sweep& sweep, int64_t strips) {
  const size_t per_strip = ceil_div<size_t>(size_, std::max<int64_t>(strips, 1));
  // The last strip may take more than are left.
  if (lines_.size() < size_ + per_strip) lines_.resize(size_ + per_strip);
  if (size_ > 0) std::fill_n(&lines_[size_], per_strip, lines_[size_ - 1]);
  sweep.prefetches = lines_.data();
  sweep.prefetches_end = lines_.data() + size_;
  sweep.prefetches_per_strip = static_cast<ptrdiff_t>(per_strip);
}

}  // namespace dwconv3d::cpu::tiled
