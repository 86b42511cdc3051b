// A stream of sources whose padding is not zeros: it is copied from what it stands for.
//
// A piece of several columns cannot be turned round or repeated on its way. So under replicate and
// reflect, the thread that copied the first or last piece of a row fills the column beside it.
#pragma once

#include "cuda/families/mma/kernel/stream.cuh"

namespace dwconv3d::cuda {

template <int kSteps, int kRows>
class PaddedStream : TileStream<kSteps, kRows> {
  using Base = TileStream<kSteps, kRows>;
  using Base::base_, Base::cell_, Base::cells_, Base::channel_, Base::end_, Base::first_row_,
      Base::inside_, Base::item_, Base::moved, Base::offset_, Base::own_, Base::p_, Base::plane_,
      Base::sample_, Base::shared_, Base::tile_, Base::x_;

 public:
  using Base::cell;

  DWCONV3D_INLINE PaddedStream(const MmaParams& p, const MmaBlock& block, const Buffers& buffers)
      : Base(p, block, p.source, buffers.source, 0, 0) {
    to_state_ = static_cast<int64_t>(reinterpret_cast<uintptr_t>(buffers.state) -
                                     reinterpret_cast<uintptr_t>(buffers.source)) +
                int64_t{channel_} * p.channel_gap + sample_ * p.sample_gap +
                int64_t{p.map.axes[0].pad} * tile_.axes[0].stride;
    first_column_ = column(0);
    find_edge(block.corner(tile_, 2, block.column_tile));
    enter_item(0);
  }

  DWCONV3D_INLINE bool has_plane() const { return has_plane_; }

  // These instances never copy single cells.
  template <int kBytes>
  DWCONV3D_INLINE void fetch(int piece, int stage) const {
    int x = first_column_;
    if (piece > 0) {
      keep_branch();
      x = column(piece);
    }
    const uint32_t own = opaque(has_plane_ && x >= 0 ? own_ : 0), inside = opaque(inside_);
    char* const first = moved(plane_address_, x, tile_.axes[2].stride);
    int to = shared_ + stage + piece * tile_.piece_pitch;
#pragma unroll
    for (int i = 0; i < kSteps; ++i, to += tile_.step_pitch) {
      copy_async_or_zeros<larger(kBytes, 4)>(to, moved(first, rows_[i], tile_.axes[1].stride),
                                             own & 1 << i, inside & 1 << i);
    }
  }

  // Once the thread's copies into the stage have landed.
  DWCONV3D_INLINE void fill_edge(int stage) const {
    if (p_.edge_cell < 0) return;
    const uint32_t steps = opaque(edge_steps_);
    Bits<2> cells[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      cells[i] =
          shared_load_or_any<2>(edge_from_ + (stage + i * tile_.step_pitch), (steps & 1 << i) != 0);
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      shared_store_at(edge_to_, stage + i * tile_.step_pitch, cells[i], (steps & 1 << i) != 0);
  }

  DWCONV3D_INLINE bool next_plane() {
    const bool ends = Base::next_plane();
    locate();
    return ends;
  }

  DWCONV3D_INLINE void next_item() {
    const int last_sample = MmaItem(p_, item_).sample;
    Base::next_item();
    enter_item(last_sample);
  }

 private:
  DWCONV3D_INLINE int element(int a, int index) const {
    const MmaPadding& padding = p_.padding[a];
    return within(index, tile_.axes[a].size)
               ? index
               : padding.slope * index + (index < 0 ? padding.before : padding.after);
  }

  // Or -1.
  DWCONV3D_INLINE int column(int piece) const {
    const int index = x_ + piece * tile_.piece_columns, x = element(2, index);
    return index < end_ && within(x, tile_.axes[2].size) ? x : -1;
  }

  // The planner gives no thread both ends of a row.
  DWCONV3D_INLINE void find_edge(int left) {
    const int width = tile_.axes[2].size, last = tile_.piece_cells - 1;
#pragma unroll 1
    for (int piece = 0; p_.edge_cell >= 0 && piece < p_.pieces; ++piece) {
      const int x = x_ + piece * tile_.piece_columns, at = shared_ + piece * tile_.piece_pitch;
      const bool is_first = x == 0 && left < 0, is_last = x + last + 1 == width && width < end_;
      if (x >= end_ || !(is_first || is_last)) continue;
      edge_from_ = at + 2 * (is_first ? p_.edge_cell : last - p_.edge_cell);
      edge_to_ = at + 2 * (is_first ? -1 : last + 1);
      edge_steps_ = own_;
    }
  }

  DWCONV3D_INLINE void enter_item(int last_sample) {
    const MmaItem item(p_, item_);
    const MmaAxis& rows = tile_.axes[1];
    const int row = first_row_ + item.row_tile * rows.step;
    const int height = item.sample + sample_ < static_cast<int>(p_.map.batch) ? rows.size : 0;
    inside_ = 0;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int y = element(1, row + i * tile_.step_rows);
      rows_[i] = y - row;
      if (within(y, height)) inside_ |= 1 << i;
    }
    to_state_ += (item.sample - last_sample) * p_.sample_gap;
    locate();
  }

  DWCONV3D_INLINE void locate() {
    const MmaAxis& planes = tile_.axes[0];
    const int z = element(0, plane_);
    const bool in_state = z < 0 && p_.map.has_state();
    has_plane_ = within(cell_, cells_) && (in_state || within(z, planes.size));
    plane_address_ =
        displaced(moved(base_, z, planes.stride), offset_ + (in_state ? to_state_ : 0));
  }

  int64_t to_state_;  // from where a plane before the source would lie
  int first_column_;
  int rows_[kSteps];  // from the thread's first
  int edge_from_ = 0;
  int edge_to_ = 0;
  uint32_t edge_steps_ = 0;

  // The next plane
  bool has_plane_;
  char* plane_address_;
};

}  // namespace dwconv3d::cuda
