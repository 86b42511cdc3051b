// Searches the march kernel's tilings for a task.
#include <algorithm>
#include <array>

#include "cuda/families/families.h"
#include "cuda/families/march/plan/boundary.h"
#include "cuda/families/march/plan/cost.h"
#include "cuda/families/march/plan/shapes.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kMaxDilation = 32;
constexpr int kMaxDepthStride = 8;
constexpr int kMaxTicks = 192;
// Items that a block adds up: a second float32 chain, on top of each item's own.
constexpr int kMaxRounds = 128;

// Whether the kernel's 32-bit plane indices and plane stride can hold the tensor.
bool addressable(const Correlation& map, const View& view) {
  return map.batch <= kMaxIndex / (view.sample / view.axes[0]) &&
         view.axes[0] <= kMaxIndex / element_bytes(map.dtype);
}

bool matches(const StencilAxis& axis, const AxisMap& map) {
  return axis.taps == map.taps && axis.stride == map.stride &&
         axis.input_dilation == map.input_dilation;
}

bool suits(const Spec& spec, const Task& task) {
  const auto& [d, h, w] = task.map.axes;
  if (!is_compiled(spec, element_bytes(task.map.dtype))) return false;
  if (spec.has_sums() != task.weight_sums || (task.result && !spec.has_result())) return false;
  if (!matches(spec.h, h) || !matches(spec.w, w) || !has_boundary_for(spec, task.map)) return false;
  if (task.result && task.map.result.share > 1 && !spec.joins_siblings()) return false;
  if (spec.vectors && !has_whole_vectors(spec.w, task.map, task.alignment)) return false;
  return d.taps <= spec.depth_taps || !task.result;
}

// Where the launch can get the bias gradient, which is the sum of dy. The partner is always seen
// whole. The source is if each of its elements is owned by one worker at one tick.
BiasSum bias_sum(const Spec& spec, const Task& task, const MarchParams& p) {
  constexpr BiasSum kNone{-1, 0};
  if (!task.bias_sums) return kNone;
  if (task.from_input) return {0, 0};

  const AxisMap& d = task.map.axes[0];
  const int tap = std::min(floor_div(d.pad, d.dilation), d.taps - d.stride);
  const int start = tap * d.dilation - d.pad, chunk = tap / p.depth.chunk_taps;
  const auto covers = [](const StencilAxis& axis, const TileAxis& tile, const AxisMap& map,
                         int tiles) {
    const int own = tile.origin - axis.first() * map.dilation;
    return own <= 0 && own + tiles * tile.step >= tile.size;
  };
  const bool covered = spec.sees_own() && tap >= 0 &&
                       (tap + d.stride - 1) / p.depth.chunk_taps == chunk &&
                       start + d.results * d.stride > (d.sources - 1) * d.input_dilation &&
                       covers(spec.h, p.source.row, p.map.axes[1], p.h.tiles.value) &&
                       covers(spec.w, p.source.column, p.map.axes[2], p.w.tiles.value);
  return covered ? BiasSum{chunk, ((1 << d.stride) - 1) << tap % p.depth.chunk_taps} : kNone;
}

// Finds the best split of depth and samples for blocks of one instance.
class Splitter {
 public:
  Splitter(int instance, const Task& task, const Device& device)
      : instance_(instance),
        spec_(specs::kList[instance]),
        task_(task),
        device_(device),
        bytes_(task.bytes()) {
    const AxisMap& d = task.map.axes[0];
    pad_depth(task.map, p_);
    DepthSplit& split = p_.depth;
    split.tap_chunks = ceil_div(d.taps, spec_.depth_taps);
    split.chunk_taps = ceil_div(d.taps, split.tap_chunks);
    split.stride = Divider(d.stride);
    split.input_dilation = Divider(d.input_dilation);
    split.dilation = Divider(d.dilation);
    for (int tap = 0; tap < kMaxDepthTaps; tap += d.stride) split.stride_pattern |= 1 << tap;
  }

  // With a guess at its bank conflicts, and few splits.
  double rough_cycles(const BlockShape& shape) { return try_shape(shape, false); }

  std::optional<Launch> work_out(const BlockShape& shape) {
    try_shape(shape, true);
    return best_;
  }

 private:
  // Returns the cycles of the shape's best split along depth.
  double try_shape(BlockShape shape, bool in_full) {
    const Correlation& map = p_.map;
    while (!fit_tiles(spec_, shape, task_.alignment, p_)) {
      shape.least_threads = 2 * shape.threads();
      if (shape.least_threads > kMaxThreads) return kNever;
    }
    threads_ = shape.threads();
    in_full_ = in_full;
    p_.groups = ceil_div(map.filters, shape.filters);
    p_.depth.worker_samples = static_cast<int>(map.batch / shape.samples);
    const BankConflicts conflicts = in_full ? spread_over_banks(p_) : guess_conflicts();

    cycles_ = kNever;
    p_.lookahead = 1;
    map_shared_memory(spec_, threads_, false, p_);
    const MarchCost cost(spec_, task_, p_, conflicts, threads_, device_);
    for (p_.lookahead = cost.most_lookahead(); p_.lookahead > 0; --p_.lookahead) {
      try_splits(cost);
      if (!in_full && cycles_ < kNever && p_.results <= device_.shared_per_sm * threads_ / 768)
        break;
    }
    return cycles_;
  }

  // Neighbouring workers that are several words apart cannot use every bank.
  BankConflicts guess_conflicts() const {
    if (p_.map.channels_last) return {};
    const auto guess = [&](const PlaneSplit& split, const Tile& tile) {
      return 0.4 + std::max(1, tile.worker_columns.group_stride / split.worker_phases.value / 4);
    };
    return {guess(p_.w, p_.source), guess(p_.w, p_.result)};
  }

  // Items of whole samples, then parts of one.
  void try_splits(const MarchCost& cost) {
    const AxisMap& d = p_.map.axes[0];
    const int planes = ceil_div(d.results, d.dilation), batch = p_.depth.worker_samples;
    const int terms =
        spec_.h.tile * spec_.w.tile / (spec_.h.input_dilation * spec_.w.input_dilation);
    int most = (kMaxTicks - spec_.depth_taps) / d.stride;
    if (spec_.has_sums()) most = std::min(most, kMaxChain / terms);
    const auto shrink = [&](int n) {
      return std::min(n - 1, in_full_ ? n * 3 / 4 : ceil_div(n, 2));
    };

    // One sample's planes and the next one's can be in flight together, but not their sources.
    const int entries = (std::min(planes, most) - 1) * d.stride + 1;
    const int sources = ceil_div((d.sources - 1) * d.input_dilation + 1, d.dilation);
    p_.depth.period =
        Divider(std::max(entries, std::min(sources, entries - 1 + p_.depth.chunk_taps)));
    const int most_samples = std::min({batch, most / planes, kMaxTicks / p_.depth.period.value});
    for (int samples = most_samples; samples > 1; samples = shrink(samples)) {
      samples = ceil_div(batch, ceil_div(batch, samples));
      if (!try_items(cost, samples, planes)) return;
    }
    for (int part = std::min(planes, most); part > 0; part = shrink(part)) {
      part = ceil_div(planes, ceil_div(planes, part));
      if (!try_items(cost, 1, part)) return;
    }
  }

  // Returns whether a finer split could be better.
  bool try_items(const MarchCost& cost, int samples, int planes) {
    const AxisMap& d = p_.map.axes[0];
    if (!keeps_folds_whole(p_, planes)) return true;
    DepthSplit& split = p_.depth;
    split.item_samples = samples;
    split.part_planes = planes;
    split.parts = Divider(ceil_div(ceil_div(d.results, d.dilation), planes));
    const double items = 1.0 * ceil_div(split.worker_samples, samples) * split.parts.value *
                         d.dilation * p_.h.tiles.value * p_.h.item_phases.value * p_.w.tiles.value *
                         p_.w.item_phases.value;
    const double owners = 1.0 * p_.groups * split.tap_chunks;
    if (items * owners > kMaxIndex) return false;
    p_.items = static_cast<int>(items);

    const int rounds = spec_.has_sums() ? ceil_div(p_.items, task_.max_slots) : 1;
    const int resident = try_slots(cost, rounds);
    // With a single slot there is nothing left to finish.
    if (spec_.has_sums() && p_.items > rounds && p_.items <= 4 && 2 * owners > device_.sms)
      try_slots(cost, p_.items);
    return resident > 0 && items * owners < 4.0 * resident * device_.sms;
  }

  // Returns the blocks that fit an SM.
  int try_slots(const MarchCost& cost, int rounds) {
    if (rounds > kMaxRounds) return 0;
    const DepthSplit& split = p_.depth;
    p_.slots = ceil_div(p_.items, rounds);
    const int ticks = (split.item_samples - 1) * split.period.value +
                      (split.part_planes - 1) * split.stride.value + spec_.depth_taps +
                      p_.lookahead + 1;
    const Grid grid{int64_t{p_.slots} * p_.groups * split.tap_chunks, threads_,
                    map_shared_memory(spec_, threads_, rounds > 1, p_) + ticks * kTickBytes};
    const int registers = spec_.register_cap(device_.architecture == 90);
    const int resident = device_.resident_blocks(grid, registers);
    if (resident == 0) return 0;

    // Cropped taps are zeroed by the one block that has all the others.
    const bool cropped = tap_count(p_.map) < p_.map.order.per_filter;
    p_.reduction.is_final =
        spec_.has_sums() && p_.slots == 1 && (!cropped || split.tap_chunks == 1);
    const int finished = spec_.has_sums() && !p_.reduction.is_final ? p_.slots : 0;
    const Estimate estimate = cuda::estimate(
        {cost.block_demand(p_), grid, registers, bytes_, task_.finish_terms(finished)}, device_);
    if (estimate.cycles >= cycles_) return resident;
    cycles_ = estimate.cycles;
    if (!in_full_) return resident;

    p_.order = {Divider(inner_groups(task_, device_, p_.groups)), Divider(split.tap_chunks),
                Divider(p_.slots)};
    p_.bias = bias_sum(spec_, task_, p_);
    best_ = Launch{.family = &kMarch,
                   .task = task_,
                   .params = p_,
                   .instance = instance_,
                   .grid = grid,
                   .weight_slots = spec_.has_sums() ? p_.slots : 0,
                   .bias_slots = p_.bias.tap_chunk >= 0 ? p_.slots : 0,
                   .is_final = p_.reduction.is_final,
                   .estimate = estimate};
    return resident;
  }

  int instance_;
  const Spec& spec_;
  const Task& task_;
  const Device& device_;
  double bytes_;

  // The shape in hand.
  MarchParams p_{};
  int threads_ = 0;
  bool in_full_ = false;
  double cycles_ = kNever;
  std::optional<Launch> best_;
};

struct Candidate {
  double cycles;
  int instance;
  BlockShape shape;
};

const char* refusal(const Task& task) {
  const Correlation& map = task.map;
  if (map.dtype == DType::kFloat64) return "it has no float64 kernels";
  for (const AxisMap& axis : map.axes) {
    if (axis.dilation > kMaxDilation) return "a dilation is above 32";
    if (axis.dilation > 1 && !axis.is_unstrided()) return "an axis has a stride and a dilation";
  }
  if (map.axes[0].stride * map.axes[0].input_dilation > kMaxDepthStride) {
    return "the depth stride is above 8";
  }
  if (task.result && map.result.share > kWarp) return "dx would sum over a multiplier above 32";
  if (!addressable(map, map.source) || !addressable(map, map.result) ||
      (map.has_state() && !addressable(map, map.state()))) {
    return "the planes are too large or too many for 32-bit offsets";
  }
  const auto serves = [&](const Spec& spec) { return suits(spec, task); };
  return std::ranges::any_of(specs::kList, serves)
             ? nullptr
             : "it has no instance for these taps and strides";
}

// Works out the best few of the instances' shapes, and if it is thorough one of each other.
void add_launches(const Task& task, const Search& search, std::vector<Launch>& launches) {
  if (refusal(task) != nullptr) return;
  const Device& device = search.device;
  constexpr int kFinalists = 4, kFinalistsOfAnInstance = 2;
  std::vector<Candidate> candidates;
  for (int instance = 0; instance < kSpecCount; ++instance) {
    const Spec& spec = specs::kList[instance];
    if (!suits(spec, task) || (search.has_fused && spec.outputs == Outputs::kBoth)) continue;
    Splitter splitter(instance, task, device);
    for (const BlockShape& shape : promising_shapes(spec, task)) {
      const double cycles = splitter.rough_cycles(shape);
      if (cycles < kNever) candidates.push_back({cycles, instance, shape});
    }
  }
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const Candidate& a, const Candidate& b) { return a.cycles < b.cycles; });

  std::array<int, kSpecCount> taken{};
  int finalists = 0;
  for (const Candidate& candidate : candidates) {
    const int most = finalists < kFinalists ? kFinalistsOfAnInstance : search.is_thorough;
    if (taken[candidate.instance] >= most) continue;
    if (const auto launch = Splitter(candidate.instance, task, device).work_out(candidate.shape)) {
      launches.push_back(*launch);
      ++taken[candidate.instance];
      ++finalists;
    }
  }
}

void plan(const Task& task, const Search& search, std::vector<Launch>& found) {
  // An instance may exist for only one of the two kernel sizes.
  const Task smaller = cropped(task);
  add_launches(smaller, search, found);
  if (tap_count(smaller.map) < tap_count(task.map)) add_launches(task, search, found);
}

void describe(const Launch& launch, LaunchDescription& out) {
  const auto& p = launch.as<MarchParams>();
  const Spec& spec = specs::kList[launch.instance];
  const int samples = p.samples * p.depth.item_samples;
  out.details = concat("#", launch.instance, " ", p.filters, "c x ",
                       samples > 1 ? concat(samples, "n x ") : "", p.depth.part_planes, "x",
                       p.h.workers.value * spec.h.tile, "x", p.w.workers.value * spec.w.tile,
                       ", copies ", p.source.chunk_bytes, "/", p.result.chunk_bytes, " B",
                       p.lookahead > 1 ? concat(" ", p.lookahead, " ahead") : "");
  out.figures["items_of_a_block"] = ceil_div(p.items, p.slots);
  out.figures["inner_groups"] = p.order.inner_groups.value;
}

void run(const Launch& launch, const Call& call) {
  const bool sums = specs::kList[launch.instance].has_sums();
  with_narrow_type(launch, [&]<typename T>(T) {
    (sums ? launch_march<T, true> : launch_march<T, false>)(launch.instance,
                                                            launch.as<MarchParams>(), call);
  });
}

}  // namespace

const Family kMarch{"march", refusal, plan, describe, run, false, true};

}  // namespace dwconv3d::cuda
