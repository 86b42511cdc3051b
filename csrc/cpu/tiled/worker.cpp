#include "cpu/tiled/worker.h"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.h"

namespace dwconv3d::cpu::tiled {
namespace {

// The end of the cells with data that results up to `result` read.
int64_t reach(const Relation& r, const Window& window, int64_t result) {
  const int64_t last = floor_div(result * r.stride + window.shift + r.span() - 1, r.input_dilation);
  return std::clamp(last + 1, window.data.begin, window.data.end);
}

// A stride above the kernel's span leaves gaps, which only the bias gradient reads.
bool is_needed(const Relation& r, const Window& window, int64_t cell) {
  return r.stride <= r.span() || window.owned.contains(cell) ||
         floor_mod(cell - window.shift, r.stride) < r.span();
}

}  // namespace

Worker::Worker(const Plan& plan, const Tensors& tensors, float* scratch)
    : plan_(plan),
      tensors_(tensors),
      mover_(plan.kernels->mover_for(plan.problem.dtype)),
      sweeps_(plan.sweeps()),
      steps_(slide_steps(plan)),
      state_(plan.state()),
      element_bytes_(element_bytes(plan.problem.dtype)),
      finder_(plan),
      ring_(scratch),
      results_(ring_ + plan.ring * plan.source.plane_pitch),
      // A plane done in one sweep can overwrite its inputs, which saves cache.
      inputs_(plan.has_one_sweep() && !plan.skips_gaps() ? results_
                                                         : results_ + plan.result.plane_pitch),
      filters_(results_ + 2 * plan.result.plane_pitch),
      sums_(plan, filters_ + plan.filter_floats(),
            filters_ + (plan.has_gradients() ? 2 : 1) * plan.filter_floats()) {
  sweep_.window_pitch = steps_.window_pitch;
  sweep_.weight_pitch = steps_.weight_pitch;
  sweep_.gradients = plan.has_gradients() ? plan.filter_floats() * kFloatBytes : 0;
}

const float* Worker::run(int64_t index) {
  const Task task = task_at(plan_, index);
  if (task.group != group_ && plan_.has_results()) {
    load_filters(plan_, task.group, tensors_.weight, tensors_.bias, filters_);
  }
  group_ = task.group;
  if (plan_.has_gradients()) sums_.reset();

  // This thread is likely to draw the following task too.
  const Task following = task_at(plan_, std::min(index + 1, plan_.groups * plan_.parts - 1));
  Tile next = finder_.find(group_, task.tiles.begin);
  for (int64_t tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
    enter(next, channels_of(plan_, group_).size());
    next = tile + 1 < task.tiles.end ? finder_.find(group_, tile + 1)
                                     : finder_.find(following.group, following.tiles.begin);
    march(next);
  }
  return plan_.has_gradients() ? sums_.summarise() : nullptr;
}

void Worker::enter(const Tile& tile, int64_t channels) {
  const auto& [d, h, w] = tile.windows;
  const bool same_plane = h == tile_.windows[kH] && w == tile_.windows[kW];
  tile_ = tile;
  depth_.update(plan_, kD, d);
  for (int64_t cell = 0; plan_.packed && !same_plane && cell < plan_.ring; ++cell) {
    clear_padding(plan_, h, w, ring_ + cell * plan_.source.plane_pitch);
  }
  if (same_plane && channels == channels_) return;
  // Gaps along a row may leave with the results around them.
  if (plan_.staged && plan_.skips_gaps()) std::fill_n(results_, plan_.result.plane_pitch, 0.0F);

  channels_ = channels;
  members_ = ceil_div(channels, plan_.member_channels());
  strips_.assign(plan_, channels, h, w, filters_);
  transfers_.assign(plan_, channels, h, w);
  if (plan_.prefetches) {
    source_lines_.assign(transfers_.sources, element_bytes_);
    state_lines_.assign(transfers_.state, element_bytes_);
    input_lines_.assign(transfers_.inputs, element_bytes_);
    result_lines_.assign(transfers_.results, element_bytes_);
  }
}

void Worker::march(const Tile& next) {
  const Relation& r = plan_.axes[kD].relation;
  const Window& window = tile_.windows[kD];
  const bool sweeps = plan_.has_results() || plan_.has_weight_gradient();
  const auto is_gap = [&](int64_t d) {
    return plan_.pass && r.has_gaps() && plan_.axes[kD].is_gap(window, d);
  };

  int64_t cell = window.data.begin;
  for (int64_t d = 0; sweeps && d < window.results; ++d) {
    for (const int64_t end = reach(r, window, d); plan_.packed && cell < end; ++cell) {
      if (is_needed(r, window, cell)) pack_source(cell);
    }
    const int64_t origin = tile_.result_origin + d * plan_.result.plane_stride;
    if (is_gap(d)) {
      clear(transfers_.plane, origin);
      continue;
    }
    if (plan_.prefetches) {
      int64_t following = d + 1;
      while (following < window.results && is_gap(following)) ++following;
      const bool last = following == window.results;
      look_ahead(last ? next : tile_, last ? 0 : following);
    }
    clear(transfers_.gaps, origin);
    compute_plane(depth_.runs_of(depth_.pieces()[d]), origin);
  }
  for (cell = std::max(cell, window.owned.begin); cell < window.owned.end; ++cell) {
    pack_source(cell);
  }
}

// The current tile's footprints are close enough for the next tile.
void Worker::look_ahead(const Tile& tile, int64_t result) {
  const Relation& r = plan_.axes[kD].relation;
  const Window& window = tile.windows[kD];
  lookahead_.clear();
  const int64_t end = reach(r, window, result);
  const int64_t packed = result > 0 ? reach(r, window, result - 1) : window.data.begin;
  for (int64_t cell = std::max(packed, end - plan_.ring); cell < end; ++cell) {
    if (!is_needed(r, window, cell)) continue;
    const bool in_state = is_in_state(tile, cell);
    lookahead_.add(in_state ? state_lines_ : source_lines_,
                   in_state ? tensors_.state : tensors_.source,
                   source_origin(tile, cell) * element_bytes_);
  }
  const int64_t origin = tile.result_origin + result * plan_.result.plane_stride;
  lookahead_.add(input_lines_, tensors_.input, origin * element_bytes_);
  lookahead_.add(result_lines_, tensors_.result, origin * element_bytes_);
}

void Worker::pack(const std::vector<Transfer>& transfers, const Side& side, const void* tensor,
                  int64_t origin, float* scratch) const {
  const int64_t bytes = plan_.problem.batch * side.strides.sample * element_bytes_;
  for (Transfer transfer : transfers) {
    transfer.offset += origin;
    mover_.pack(transfer, tensor, static_cast<const char*>(tensor) + bytes, scratch);
  }
}

bool Worker::is_in_state(const Tile& tile, int64_t cell) const {
  return plan_.has_state() && cell < tile.windows[kD].inner.begin;
}

// Of the plane that a cell along D holds, in the source or in the state.
int64_t Worker::source_origin(const Tile& tile, int64_t cell) const {
  return (is_in_state(tile, cell) ? tile.state_origin : tile.source_origin) +
         plan_.axes[kD].cell_behind(tile.windows[kD], cell) * plan_.source.plane_stride;
}

void Worker::pack_source(int64_t cell) {
  float* const plane = ring_ + cell % plan_.ring * plan_.source.plane_pitch;
  if (is_in_state(tile_, cell)) {
    pack(transfers_.state, state_, tensors_.state, source_origin(tile_, cell), plane);
  } else {
    pack(transfers_.sources, plan_.source, tensors_.source, source_origin(tile_, cell), plane);
  }
  if (tile_.windows[kD].owned.contains(cell)) add_to_bias_gradient(plane);
  if (tile_.windows[kH].is_at_edge || tile_.windows[kW].is_at_edge) repeat_cells(plane);
}

void Worker::repeat_cells(float* plane) const {
  const Side& side = plan_.source;
  const Interval& rows = tile_.windows[kH].data;
  const auto copy = plan_.kernels->copy_rows;
  const int64_t members = members_ * side.multiplier;
  for (int64_t member = 0; member < members; ++member) {
    float* const first = plane + member * side.member_pitch + rows.begin * side.row_pitch;
    for (const auto repeats : {std::span(transfers_.repeated_columns), strips_.folded_lanes()}) {
      for (const auto& [from, to] : repeats)
        copy(first + from, first + to, rows.size(), side.row_pitch, side.column_pitch);
    }
  }
  // A row of the rows family holds all its members.
  const int64_t copies = plan_.family == Family::kRows ? 1 : members;
  for (const auto& [from, to] : transfers_.repeated_rows)
    copy(plane + from, plane + to, copies, side.member_pitch, side.row_pitch);
}

// An unpacked sweep counts all its planes from the source, those of the state too.
std::span<const Run> Worker::with_state(std::span<const Run> planes) {
  const auto address = [&](const void* tensor, int64_t origin) {
    return reinterpret_cast<intptr_t>(tensor) + origin * element_bytes_;
  };
  const int64_t distance =
      address(tensors_.state, tile_.state_origin) - address(tensors_.source, tile_.source_origin);
  planes_.assign(planes.begin(), planes.end());
  for (Run& plane : planes_) plane.window += plane.pads_first ? distance : 0;
  return planes_;
}

void Worker::add_to_bias_gradient(const float* plane) {
  const Side& side = plan_.source;
  const Interval &h = tile_.windows[kH].owned, &w = tile_.windows[kW].owned;
  const float* const corner = plane + h.begin * side.row_pitch + side.column(w.begin);
  const int64_t length = ceil_div(w.size(), side.phases) * side.column_pitch;
  for (int64_t member = 0; member < members_ * side.multiplier; ++member) {
    float* const sum = sums_.partials() + (member + 1) * plan_.filter_pitch - plan_.lanes();
    for (int64_t phase = 0; phase < side.phases; ++phase) {
      plan_.kernels->add_rows(corner + member * side.member_pitch + phase * side.phase_pitch,
                              h.size(), side.row_pitch, length, sum);
    }
  }
  sums_.count(side.phases);
}

void Worker::clear(const std::vector<Span>& spans, int64_t origin) const {
  for (const Span& span : spans) {
    std::memset(static_cast<char*>(tensors_.result) + (origin + span.offset) * element_bytes_, 0,
                span.length * element_bytes_);
  }
}

void Worker::compute_plane(std::span<const Run> planes, int64_t origin) {
  if (plan_.staged && !planes.empty()) {
    pack(transfers_.inputs, plan_.result, tensors_.input, origin, inputs_);
  }
  sweep(planes, origin);
  if (plan_.has_weight_gradient()) sums_.count(strips_.of_a_member());
  if (!plan_.staged) return;
  for (const Transfer& transfer : transfers_.results) {
    mover_.unpack(transfer, static_cast<char*>(tensors_.result) + origin * element_bytes_,
                  results_);
  }
}

// In `tensor`, or without one in `scratch`.
template <typename Byte>
Port<Byte> Worker::port(Byte* tensor, int64_t origin, float* scratch) const {
  if (tensor == nullptr) return {reinterpret_cast<char*>(scratch), steps_.result_pitch};
  return {.data = tensor + origin * element_bytes_,
          .pitch = steps_.result_stride,
          .in_tensor = true,
          .dtype = plan_.problem.dtype,
          .end = tensor + plan_.problem.batch * plan_.result.strides.sample * element_bytes_};
}

void Worker::sweep(std::span<const Run> planes, int64_t origin) {
  if (!plan_.packed && plan_.has_state()) planes = with_state(planes);
  // A plane without taps still gets its bias or its zeros.
  const int64_t sweeps =
      std::max<int64_t>(ceil_div(std::ssize(planes), plan_.planes_per_sweep) * plan_.bands, 1);
  if (plan_.prefetches) lookahead_.hand_to(sweep_, strips_.size() * sweeps);
  sweep_.window = plan_.packed ? reinterpret_cast<const char*>(ring_)
                               : static_cast<const char*>(tensors_.source) +
                                     tile_.source_origin * element_bytes_;
  const auto* const input = static_cast<const char*>(plan_.staged ? nullptr : tensors_.input);
  sweep_.inputs = port(input, origin, inputs_);
  for (int64_t done = 0, band = 0; done < sweeps; ++done) {
    const bool first = done == 0, last = done + 1 == sweeps;
    const size_t count = std::min<size_t>(planes.size(), plan_.planes_per_sweep);
    strips_.select(planes.first(count), band, plan_.bands);
    if (++band == plan_.bands) {
      band = 0;
      planes = planes.subspan(count);
    }
    const bool adds_bias = first && tensors_.bias != nullptr;
    sweep_.bias = adds_bias ? (plan_.filter_pitch - plan_.lanes()) * kFloatBytes : 0;
    sweep_.earlier = first ? Port<const char>{} : port<const char>(nullptr, 0, results_);
    auto* const result = static_cast<char*>(plan_.staged || !last ? nullptr : tensors_.result);
    sweep_.results = port(result, origin, results_);
    for (const auto& [length, strips] : strips_.groups()) {
      sweep_.strips = strips;
      sweeps_.by_count[length](sweep_);
    }
  }
}

}  // namespace dwconv3d::cpu::tiled
