// A task owns a tile of the result, or a part of its terms, and adds them in a fixed order.
#include "cpu/gemm/execute.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <tuple>
#include <utility>

#include "cpu/gemm/window.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/scalar.h"

namespace dwconv3d::cpu::gemm {
namespace {

// Additions to a cell, after which it moves into a compensated total.
constexpr int64_t kRoundsPerFold = 64;
constexpr int64_t kTermsPerFold = 256;

struct Tensors {
  std::array<void*, 3> data{};  // by Role
  const void* bias = nullptr;
};

struct Tile {
  int64_t channel = -1;  // the first
  int64_t first_filter = 0;
  Box box;

  bool operator==(const Tile&) const = default;
};

// Where the tasks of a tile leave their parts. The last to arrive adds them up, in their order.
struct Parts {
  std::unique_ptr<std::byte[]> sums;
  std::vector<std::atomic<int64_t>> arrived;
};

class Worker {
 public:
  Worker(const Plan& plan, const Tensors& tensors, Parts& parts, std::byte* scratch)
      : plan_(plan),
        tensors_(tensors),
        parts_(parts),
        gemm_(plan.gemm()),
        pitches_{plan.tile_cells(kFine), plan.tile_cells(kByRow), plan.tile_cells(kByColumn)},
        cells_{take(scratch, kFine), take(scratch, kByRow), take(scratch, kByColumn)},
        totals_(take(scratch, plan.result)),
        sums_(cells_[plan.result]),
        window_(plan, scratch),
        filter_rows_(plan.filter_tile) {}

  void run(int64_t task) {
    const bool by_part = plan_.interleaves_channels();
    const int64_t index = by_part ? task % plan_.result_tiles() : task / plan_.parts;
    const int64_t part = by_part ? task / plan_.result_tiles() : task % plan_.parts;
    const Tile tile = result_tile(index);
    channels_ = std::min(plan_.channel_tile, plan_.channels - tile.channel);
    count_ = (channels_ - 1) * pitches_[plan_.result] +
             filters_of(plan_.result, tile) * volume(tile.box.size);
    has_totals_ = false;
    if (tensors_.bias != nullptr && part == 0) {
      copy(gemm_.load, const_cast<void*>(tensors_.bias), plan_.bias, plan_.result, tile);
    } else {
      std::memset(sums_, 0, count_ * plan_.cell_bytes());
    }
    plan_.result == kFine ? scatter(tile) : reduce(tile, part);
    if (has_totals_) add_to_sums(totals_);
    if (plan_.parts > 1 && !joins_parts(index, part)) return;
    const Operand& result = plan_.operands[plan_.result];
    copy(plan_.kernels->gemm_for(result.dtype).store, tensors_.data[plan_.result], result,
         plan_.result, tile);
  }

 private:
  std::byte* take(std::byte*& scratch, Role role) const {
    return std::exchange(scratch,
                         scratch + plan_.channel_tile * pitches_[role] * plan_.cell_bytes());
  }

  std::byte* cells_of(Role role, int64_t channel) const {
    return cells_[role] + channel * pitches_[role] * plan_.cell_bytes();
  }

  // Consecutive tiles share a window, or else cache lines.
  Tile result_tile(int64_t index) const {
    const Tiles tiles = plan_.ranges[plan_.result].tiles();
    const int64_t filter_tiles = plan_.result == kFine ? 1 : plan_.filter_tiles();
    const int64_t first_filter = index % filter_tiles * plan_.filter_tile;
    index /= filter_tiles;
    if (plan_.interleaves_channels()) {
      const int64_t groups = plan_.channel_tiles();
      return {index % groups * plan_.channel_tile, first_filter, tiles[index / groups]};
    }
    return {index / tiles.count(), first_filter, tiles[index % tiles.count()]};
  }

  int64_t filters_of(Role role, const Tile& tile) const {
    return role == kFine ? 1 : std::min(plan_.filter_tile, plan_.filters - tile.first_filter);
  }

  // Tiles

  void copy(Loops::Kernel kernel, void* tensor, const Operand& operand, Role role,
            const Tile& tile) const {
    Loops loops;
    const int64_t cells = loops.add_dense(tile.box.size, operand.strides);
    loops.add(filters_of(role, tile), operand.filter_stride, cells);
    loops.add(channels_, operand.channel_stride, pitches_[role]);
    const int bytes = element_bytes(operand.dtype);
    const int64_t offset = operand.offset(tile.channel, tile.first_filter, tile.box.first);
    loops.run(kernel, static_cast<std::byte*>(tensor) + offset * bytes, bytes, cells_[role],
              plan_.cell_bytes());
  }

  void load(Role role, const Tile& tile) {
    if (std::exchange(loaded_[role], tile) == tile) return;
    copy(gemm_.load, tensors_.data[role], plan_.operands[role], role, tile);
  }

  // The window, the tile by columns and the tile by rows.
  Gemm product(const Tile& by_column, int64_t channel) {
    Gemm product = window_.product(channel);
    const int64_t columns = volume(by_column.box.size);
    for (int64_t j = 0; j < plan_.filter_tile; ++j) {
      filter_rows_[j] = static_cast<int32_t>(j * columns);
    }
    product.out.data = cells_of(kByColumn, channel);
    product.out.rows = filter_rows_.data();
    product.out.row_count = static_cast<int>(filters_of(kByColumn, by_column));
    product.scalars = cells_of(kByRow, channel);
    return product;
  }

  // A result by rows or by columns is a sum over the other's tiles.
  void reduce(const Tile& result, int64_t part) {
    const bool by_row = plan_.result == kByRow;
    const Role other = by_row ? kByColumn : kByRow;
    // Whole tiles, so that their shapes repeat.
    const Range& range = plan_.ranges[other];
    Box terms = reaching(other, result.box, {{}, plan_.ranges[kFine].size});
    for (int a = 0; a < kAxes; ++a) {
      if (terms.size[a] <= 0) return;
      const int64_t end = round_up(terms.first[a] + terms.size[a], range.tile[a]);
      terms.first[a] -= terms.first[a] % range.tile[a];
      terms.size[a] = std::min(end, range.size[a]) - terms.first[a];
    }
    const Tiles tiles(terms, range.tile);
    const Operand& fine = plan_.operands[kFine];
    const auto* const source = static_cast<const std::byte*>(tensors_.data[kFine]) +
                               result.channel * fine.channel_stride * element_bytes(fine.dtype);
    int64_t rounds = 0;
    const int64_t end = tiles.count() * (part + 1) / plan_.parts;
    for (int64_t index = tiles.count() * part / plan_.parts; index < end; ++index) {
      const Tile term{result.channel, result.first_filter, tiles[index]};
      const Tile &rows = by_row ? result : term, &columns = by_row ? term : result;
      const std::tuple place{result.channel, rows.box, columns.box};
      if (place != loaded_window_) {
        loaded_window_ = {};
        if (!window_.place(rows.box, columns.box, {{}, plan_.ranges[kFine].size})) continue;
        window_.load(source, fine, channels_);
        loaded_window_ = place;
      }
      load(other, term);
      for (int64_t channel = 0; channel < channels_; ++channel) {
        (by_row ? gemm_.dot : gemm_.multiply)(product(columns, channel));
      }
      if (++rounds % kRoundsPerFold == 0) fold();
    }
  }

  // The rows or columns that reach `target`, together with some of `others`.
  Box reaching(Role role, const Box& others, const Box& target) const {
    const Range& range = plan_.ranges[role];
    const Extents& other_step = plan_.ranges[role == kByRow ? kByColumn : kByRow].step;
    Box box;
    for (int a = 0; a < kAxes; ++a) {
      const int64_t start = target.first[a] + plan_.padding[a] - others.first[a] * other_step[a];
      const int64_t earliest = start - (others.size[a] - 1) * other_step[a];
      box.first[a] = earliest > 0 ? ceil_div(earliest, range.step[a]) : 0;
      box.size[a] =
          std::min(range.size[a], ceil_div(start + target.size[a], range.step[a])) - box.first[a];
    }
    return box;
  }

  // A fine result is the sum of the windows that overlap it: col2im.
  void scatter(const Tile& result) {
    const Range &rows = plan_.ranges[kByRow], &columns = plan_.ranges[kByColumn];
    Operand sums{plan_.cell_bytes() == 8 ? DType::kFloat64 : DType::kFloat32, pitches_[kFine]};
    int64_t overlap = 1;  // the most rows of a tile that meet one cell
    for (int64_t a = kAxes - 1, pitch = 1; a >= 0; pitch *= result.box.size[a--]) {
      sums.strides[a] = pitch;
      const int64_t period = columns.step[a] / std::gcd(rows.step[a], columns.step[a]);
      overlap *= std::min(ceil_div(rows.tile[a], period), columns.size[a]);
    }
    const Tiles row_tiles(reaching(kByRow, {{}, columns.size}, result.box), rows.tile);
    const bool folds = std::min(overlap * row_tiles.count(), volume(columns.size)) >
                       kTermsPerFold / plan_.filter_tiles();

    int64_t terms = 0;
    for (int64_t filter = 0; filter < plan_.filters; filter += plan_.filter_tile) {
      for (int64_t i = 0; i < row_tiles.count(); ++i) {
        const Tile by_row{result.channel, filter, row_tiles[i]};
        const Tiles column_tiles(reaching(kByColumn, by_row.box, result.box), columns.tile);
        for (int64_t k = 0; k < column_tiles.count(); ++k) {
          const Tile by_column{result.channel, filter, column_tiles[k]};
          if (!window_.place(by_row.box, by_column.box, result.box)) continue;
          load(kByRow, by_row);
          load(kByColumn, by_column);
          window_.clear(channels_);
          for (int64_t channel = 0; channel < channels_; ++channel) {
            Gemm backwards = product(by_column, channel);
            std::swap(backwards.in, backwards.out);
            gemm_.multiply(backwards);
          }
          window_.add_to(sums_, sums, channels_);
        }
        if (folds && column_tiles.count() > 0) terms += overlap;
        if (terms >= kTermsPerFold) {
          fold();
          terms = 0;
        }
      }
    }
  }

  // Long sums

  void fold() {
    if (!std::exchange(has_totals_, true)) {
      std::memset(totals_, 0, plan_.sum_bytes());
    }
    gemm_.fold(sums_, totals_, count_);
  }

  void add_to_sums(void* terms) const { gemm_.add({{{}, {}, {count_, 1, 1}}}, sums_, terms); }

  bool joins_parts(int64_t index, int64_t part) {
    const int64_t bytes = plan_.sum_bytes();
    std::byte* const first = &parts_.sums[index * plan_.parts * bytes];
    std::memcpy(first + part * bytes, sums_, count_ * plan_.cell_bytes());
    if (++parts_.arrived[index] < plan_.parts) return false;
    std::memset(sums_, 0, bytes);
    for (int64_t i = 0; i < plan_.parts; ++i) add_to_sums(first + i * bytes);
    return true;
  }

  const Plan& plan_;
  const Tensors& tensors_;
  Parts& parts_;
  const GemmKernels& gemm_;
  const std::array<int64_t, 3> pitches_;   // by Role, from one channel to the next
  const std::array<std::byte*, 3> cells_;  // by Role
  std::byte* const totals_;
  std::byte* const sums_;
  Window window_;
  std::vector<int32_t> filter_rows_;

  int64_t channels_ = 0;
  int64_t count_ = 0;  // of the sums, with the unused cells between channels
  bool has_totals_ = false;
  std::array<Tile, 3> loaded_;
  std::tuple<int64_t, Box, Box> loaded_window_;
};

void run(const Plan& plan, const void* fine, const void* weight, const void* coarse,
         const void* bias, const Threads& threads) {
  if (plan.taps_in_lanes) std::swap(weight, coarse);
  // Only the result is written.
  const Tensors tensors{
      {const_cast<void*>(fine), const_cast<void*>(weight), const_cast<void*>(coarse)}, bias};
  const int64_t tasks = plan.result_tiles() * plan.parts;
  Parts parts;
  if (plan.parts > 1) {
    parts = {allocate<std::byte>(tasks * plan.sum_bytes(), "partial sums"),
             std::vector<std::atomic<int64_t>>(plan.result_tiles())};
  }
  share_tasks(threads, tasks, [&](Tasks& drawn) {
    float* const scratch = thread_scratch(plan.scratch_cells() * plan.cell_bytes() / 4);
    Worker worker(plan, tensors, parts, reinterpret_cast<std::byte*>(scratch));
    while (const auto index = drawn.next()) worker.run(*index);
  });
}

// A weight or bias in the activations' dtype.
class Parameter {
 public:
  Parameter(const Plan& plan, const void* data, int64_t count) : data_(data) {
    if (data == nullptr || plan.problem.parameter_dtype == plan.problem.dtype) return;
    rounded_ = allocate<uint16_t>(count, "rounded parameters");
    plan.gemm().store({{{}, {}, {count, 1, 1}}}, rounded_.get(), const_cast<void*>(data));
    data_ = rounded_.get();
  }

  const void* data() const { return data_; }

 private:
  const void* data_;
  std::unique_ptr<uint16_t[]> rounded_;
};

void run_layer(const Plan& plan, const void* input, const void* weight, const void* output,
               const void* bias, const Threads& threads) {
  if (plan.problem.transposed) std::swap(input, output);
  run(plan, input, weight, output, bias, threads);
}

}  // namespace

void execute(const Plan& plan, const ForwardArgs& args, const Threads& threads) {
  const int64_t filters = plan.problem.filters();
  run_layer(plan, args.input, Parameter(plan, args.weight, filters * plan.problem.taps()).data(),
            args.output, Parameter(plan, args.bias, filters).data(), threads);
}

void execute(const Plan& plan, const BackwardArgs& args, const Threads& threads) {
  if (plan.product == Product::kGradInput) {
    const Parameter weight(plan, args.weight, plan.problem.filters() * plan.problem.taps());
    run_layer(plan, args.grad_input, weight.data(), args.grad_output, nullptr, threads);
  } else if (plan.product == Product::kGradWeight) {
    const Problem& problem = plan.problem;
    if (plan.is_cropped) {
      std::memset(args.grad_weight, 0,
                  problem.filters() * problem.taps() * element_bytes(problem.parameter_dtype));
    }
    run_layer(plan, args.input, args.grad_weight, args.grad_output, nullptr, threads);
  } else {
    with_type(plan.problem.dtype, [&]<typename T>(T one) {
      narrow(1.0, one);
      run(plan, &one, args.grad_bias, args.grad_output, nullptr, threads);
    });
  }
}

}  // namespace dwconv3d::cpu::gemm
