#include "cpu/gemm/box.h"

#include <algorithm>
#include <cstddef>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::gemm {

int64_t volume(const Extents& size) { return size[0] * size[1] * size[2] * size[3] * size[4]; }

Extents fit_tile(const Extents& size, int64_t budget, int64_t unit) {
  Extents tile = size;
  for (int a = kAxes - 1; a >= 0; --a) {
    if (size[a] > budget) tile[a] = ceil_div(size[a], ceil_div(size[a], budget));
    if (a == kAxes - 1) tile[a] = std::min({size[a], budget, round_up(tile[a], unit)});
    if (tile[a] > 1) budget /= tile[a];
  }
  return tile;
}

Tiles::Tiles(const Box& whole, const Extents& tile) : whole_(whole), tile_(tile) {
  for (int a = 0; a < kAxes; ++a) {
    counts_[a] = whole.size[a] > tile[a] ? ceil_div(whole.size[a], tile[a]) : whole.size[a] > 0;
  }
}

Box Tiles::operator[](int64_t index) const {
  Box box = whole_;
  for (int a = kAxes - 1; a >= 0; --a) {
    if (counts_[a] == 1) continue;
    const int64_t start = index % counts_[a] * tile_[a];
    index /= counts_[a];
    box.first[a] += start;
    box.size[a] = std::min(tile_[a], whole_.size[a] - start);
  }
  return box;
}

int64_t Loops::add_dense(const Extents& size, const Extents& strides) {
  int64_t pitch = 1;
  for (int a = kAxes - 1; a >= 0; --a) {
    add(size[a], strides[a], pitch);
    pitch *= size[a];
  }
  return pitch;
}

// Joins loops that continue each other. Then the first, which runs innermost, follows scratch if
// that is long enough, and the others follow the tensor.
void Loops::arrange() {
  const auto begin = loops_.begin();
  std::sort(begin, begin + count_, [](const Loop& a, const Loop& b) { return a.pitch < b.pitch; });
  int kept = std::min(count_, 1);
  for (int i = 1; i < count_; ++i) {
    Loop& last = loops_[kept - 1];
    const Loop loop = loops_[i];
    if (loop.stride == last.count * last.stride && loop.pitch == last.count * last.pitch) {
      last.count *= loop.count;
    } else {
      loops_[kept++] = loop;
    }
  }
  count_ = kept;
  if (count_ > 1) {
    const auto merit = [](const Loop& loop) { return std::min<int64_t>(loop.count, 6); };
    std::iter_swap(
        begin, std::max_element(begin, begin + count_,
                                [&](const auto& a, const auto& b) { return merit(a) < merit(b); }));
    std::sort(begin + 1, begin + count_,
              [](const Loop& a, const Loop& b) { return a.stride < b.stride; });
  }
  std::fill(begin + count_, loops_.end(), Loop{});
}

void Loops::run(Kernel kernel, void* tensor, int element_bytes, void* scratch, int cell_bytes) {
  arrange();
  const Copy copy{loops_[2], loops_[1], loops_[0]};
  std::array<int64_t, kMostLoops> index{};
  int64_t offset = 0, position = 0;
  while (true) {
    kernel(copy, static_cast<std::byte*>(tensor) + offset * element_bytes,
           static_cast<std::byte*>(scratch) + position * cell_bytes);
    int i = 3;
    for (; i < count_ && ++index[i] == loops_[i].count; ++i) {
      offset -= (index[i] - 1) * loops_[i].stride;
      position -= (index[i] - 1) * loops_[i].pitch;
      index[i] = 0;
    }
    if (i >= count_) return;
    offset += loops_[i].stride;
    position += loops_[i].pitch;
  }
}

double Loops::cycles(int lanes) {
  arrange();
  double elements = 1;
  for (const Loop& loop : loops_) elements *= static_cast<double>(loop.count);
  const Loop &inner = loops_[0], &middle = loops_[1];
  const bool vectors = inner.pitch == 1 && inner.count >= lanes;
  double each = 2.2;
  if (vectors && middle.stride == 1 && middle.count >= lanes) each = 0.8;
  if (vectors && inner.stride <= 1) each = 2.0 / lanes;
  // Where a cache line gives one element, the tensor's lines come from further away.
  if (std::min(inner.stride, middle.count > 1 ? middle.stride : inner.stride) >= 16) each = 4;
  return 100 + elements * (each + 6 / static_cast<double>(inner.count));
}

}  // namespace dwconv3d::cpu::gemm
