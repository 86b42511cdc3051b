// Takes a tile through the planes of a block's items, and copies each to or from shared memory.
//
// A thread has a few pieces of each of kSteps rows. In NDHWC, a piece is one group's channels at
// one position, so the copy also sorts the groups apart.
#pragma once

#include "cuda/families/mma/kernel/place.cuh"

namespace dwconv3d::cuda {

// A line owns kRows.
template <int kSteps, int kRows>
class TileStream {
 public:
  // The planes are `shift` further on. `cell` may start below 0, for a stream that lags.
  DWCONV3D_INLINE TileStream(const MmaParams& p, const MmaBlock& block, const MmaTile& tile,
                             const void* tensor, int shift, int cell)
      : p_(p),
        tile_(tile),
        end_item_(tensor != nullptr ? block.end_item : 0),
        first_plane_(block.corner(tile, 0, 0) + shift),
        item_(block.first_item),
        cell_(cell) {
    const MmaAxis &rows = tile.axes[1], &columns = tile.axes[2];
    int thread = thread_index(), group = p.inner_groups.split(thread);
    const int column = columns.first + tile.column_threads.split(thread) * tile.piece_cells;
    const int row = rows.first + tile.row_threads.split(thread);
    sample_ = p.samples.split(thread);
    group += thread * p.inner_groups.value;

    const int filter = group << p.group_bits, dilation = p.map.axes[2].dilation;
    const int left = block.corner(tile, 2, block.column_tile);
    x_ = left + column * dilation;
    width_ = filter < block.filters
                 ? larger(smaller(columns.size, left + columns.end * dilation), 0)
                 : 0;
    own_ = (1U << tile.row_threads.quotient(rows.end - 1 - row + tile.row_threads.value)) - 1;
    shared_ = opaque(group * tile.group_pitch + sample_ * tile.sample_pitch +
                     row_offset<kRows>(tile, row) + (2 * column << p.group_bits));
    end_ = filter < block.filters ? left + columns.end * dilation : left;
    channel_ = tile.share.quotient(block.first_filter + filter);
    base_ = moved(static_cast<char*>(const_cast<void*>(tensor)), channel_, tile.channel_stride);
    first_row_ = block.corner(tile, 1, 0) + row * p.map.axes[1].dilation;
    base_ = moved(displaced(base_, static_cast<uint32_t>(sample_) * tile.sample_stride), first_row_,
                  rows.stride);
    seek();
  }

  // Of the next plane, from the start of its item.
  DWCONV3D_INLINE int cell() const { return cell_; }

  DWCONV3D_INLINE bool has_plane() const {
    return within(cell_, cells_) && within(plane_, tile_.axes[0].size);
  }

  template <int kBytes>
  struct Piece {
    Bits<kBytes> rows[kSteps];
  };

  // Starts copying a piece of the next plane into a stage. Rows outside the tensor are zeros.
  // These copies have no branches, so that those of a tick overlap each other's latencies.
  template <int kBytes>
  DWCONV3D_INLINE void fetch(int piece, int stage) const {
    const uint32_t own = own_steps(piece), inside = opaque(inside_);
    if constexpr (kBytes > 2) {
      for_steps(piece, stage, [&](int i, char* from, int to) {
        copy_async_or_zeros<kBytes>(to, from, own & 1 << i, inside & 1 << i);
      });
    } else {  // cp.async has no such form
      Piece<2> cells;
      for_steps(piece, stage, [&](int i, char* from, int) {
        cells.rows[i] = global_load<2>(from, (own & inside & 1 << i) != 0);
      });
      const uint32_t again = opaque(own);  // or the compiler pairs each store with its load
      for_steps(piece, stage, [&](int i, char*, int to) {
        shared_store(to, cells.rows[i], (again & 1 << i) != 0);
      });
    }
  }

  // Zeros need nothing once the copies have landed.
  DWCONV3D_INLINE void fill_edge(int /*stage*/) const {}

  // The two halves of a copy from a stage to the tensor.
  template <int kBytes>
  DWCONV3D_INLINE Piece<kBytes> read(int piece, int stage) const {
    const uint32_t own = opaque(own_steps(piece) & inside_);
    Piece<kBytes> cells;
    for_steps(piece, stage, [&](int i, char*, int from) {
      cells.rows[i] = shared_load_or_any<kBytes>(opaque(from), (own & 1 << i) != 0);
    });
    return cells;
  }

  template <int kBytes>
  DWCONV3D_INLINE void write(int piece, const Piece<kBytes>& cells) const {
    const uint32_t own = opaque(own_steps(piece) & inside_);
    for_steps(piece, 0,
              [&](int i, char* to, int) { global_store(to, cells.rows[i], (own & 1 << i) != 0); });
  }

  // Returns whether that ends an item, and next_item() is due.
  DWCONV3D_INLINE bool next_plane() {
    plane_ += tile_.plane_step;
    return ++cell_ == tile_.planes;
  }

  DWCONV3D_INLINE void next_item() {
    cell_ = 0;
    ++item_;
    seek();
  }

 protected:
  DWCONV3D_INLINE static char* moved(char* address, int index, int stride) {
    return signed_step_address(address, index, stride);
  }

  DWCONV3D_INLINE void seek() {
    const MmaAxis &planes = tile_.axes[0], &rows = tile_.axes[1];
    const MmaItem item(p_, item_);
    const int sample = item.sample + sample_, row = first_row_ + item.row_tile * rows.step;
    plane_ = first_plane_ + item.part * planes.step + cell_ * tile_.plane_step;
    cells_ = item_ < end_item_ ? planes.end : 0;
    const int height = sample < static_cast<int>(p_.map.batch) ? rows.size : 0;
    inside_ = 0;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (within(row + i * tile_.step_rows, height)) inside_ |= 1 << i;
    }
    offset_ = item.sample * tile_.sample_stride + int64_t{item.row_tile * rows.step} * rows.stride;
  }

  DWCONV3D_INLINE uint32_t own_steps(int piece) const {
    return opaque(has_plane() && within(x_ + piece * tile_.piece_columns, width_) ? own_ : 0);
  }

  template <typename Body>
  DWCONV3D_INLINE void for_steps(int piece, int stage, Body body) const {
    char* global = displaced(base_, offset_ + int64_t{plane_} * tile_.axes[0].stride);
    global = moved(global, x_ + piece * tile_.piece_columns, tile_.axes[2].stride);
    int shared = shared_ + stage + piece * tile_.piece_pitch;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      body(i, global, shared);
      global = moved(global, tile_.step_rows, tile_.axes[1].stride);
      shared += tile_.step_pitch;
    }
  }

  const MmaParams& p_;
  const MmaTile& tile_;
  int end_item_;
  int first_plane_;

  // The thread's share
  char* base_;
  int shared_;
  int sample_;
  int channel_;
  int first_row_;
  int x_;
  int end_;       // of the tile
  int width_;     // of the tensor, as far as the tile goes
  uint32_t own_;  // a bit for each step

  // The item in hand
  int item_;
  int cell_;
  int cells_;
  int plane_;
  uint32_t inside_;  // the steps whose rows the tensor has
  int64_t offset_;   // from base_; the same for every thread
};

}  // namespace dwconv3d::cuda
