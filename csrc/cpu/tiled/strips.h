// Which results a sweep takes together, and which taps reach them. Strides, dilation and padding
// end here; taps that would only meet zeros are left out.
#pragma once

#include <vector>

#include "cpu/tiled/transfers.h"

namespace dwconv3d::cpu::tiled {

// Along one axis of a tile. Along D, piece i is result plane i.
class AxisPieces {
 public:
  // One axis's share of a Strip.
  struct Piece {
    std::array<int64_t, 2> offsets;
    int32_t edge;
    int64_t count;
    size_t first_run, last_run;
    size_t first_single, last_single;
  };

  // Does nothing if `window` is the one of the last call.
  void update(const Plan& plan, int axis, const Window& window);

  std::span<const Piece> pieces() const { return pieces_; }
  std::span<const Run> runs_of(const Piece& piece) const {
    return {runs_.data() + piece.first_run, runs_.data() + piece.last_run};
  }
  const Run* singles_of(const Piece& piece) const { return &singles_[piece.first_single]; }
  // What fills the plan's `folded_vectors()`.
  std::span<const Repeat> folded_lanes() const { return folded_lanes_; }

 private:
  Piece& add(const Plan& plan, int axis, const Walk& walk, int64_t result, int64_t count);
  void add_folded_taps(const Plan& plan, int axis, const Walk& walk, int64_t result, int64_t count);

  Window window_{.results = -1};
  std::vector<Piece> pieces_;
  std::vector<Run> runs_, singles_;
  std::vector<Repeat> folded_lanes_;
  int64_t folded_vectors_ = 0;
};

// All strips of one plane of a tile, by their length.
class PlaneStrips {
 public:
  void assign(const Plan& plan, int64_t channels, const Window& h, const Window& w, float* filters);
  // Points the strips' cross taps at these source planes, at most the plan's `planes_per_sweep`,
  // and at one band of each.
  void select(std::span<const Run> planes, size_t band, size_t bands);

  struct Group {
    int64_t length;
    std::span<const Strip> strips;
  };
  std::span<const Group> groups() const { return groups_; }
  int64_t size() const { return std::ssize(strips_); }
  std::span<const Repeat> folded_lanes() const {
    return along_.folded_lanes().empty() ? across_.folded_lanes() : along_.folded_lanes();
  }
  int64_t of_a_member() const { return std::ssize(along_.pieces()) * std::ssize(across_.pieces()); }

 private:
  // Neighbouring lines whose taps differ only by where their windows start.
  struct Pattern {
    std::span<const Run> taps;  // of the first
    CrossTaps selected;
  };
  struct Line {
    const Pattern* pattern;
    int64_t window;
  };

  void find_patterns(const Plan& plan);
  void list_members(const Plan& plan, int64_t channels, float* filters);
  void group_by_length(const Plan& plan);
  void group_by_channels(const Plan& plan);
  void add(const Plan& plan, std::span<const AxisPieces::Piece> pieces,
           std::span<const Strip> members);

  AxisPieces along_, across_;
  std::vector<Pattern> patterns_;
  std::vector<Line> lines_;
  std::vector<CrossTap> cross_taps_;
  std::vector<Strip> members_, strips_;
  std::vector<Strip> singles_;
  std::vector<Group> groups_;
};

// From one result of a strip to the next, and for the weights from one tap of a run to the next, in
// bytes.
struct SlideSteps {
  int64_t window_pitch;
  int64_t weight_pitch;
  int64_t result_pitch;
  int64_t result_stride;
};

SlideSteps slide_steps(const Plan& plan);

}  // namespace dwconv3d::cpu::tiled
