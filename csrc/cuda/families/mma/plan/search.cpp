// Searches the mma kernel's tilings for a task.
#include <algorithm>
#include <numeric>

#include "cuda/families/families.h"
#include "cuda/families/mma/plan/layout.h"
#include "cuda/families/mma/specs.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

// That a warp adds to its sums: one term a plane, and for db one for each phase of a depth stride.
constexpr int kMostPlanes = kMaxChain / 2;

bool suits(const MmaSpec& spec, const Task& task) {
  const auto takes = [](const StencilAxis& axis, const AxisMap& map, bool in_tiles) {
    return axis.stride == map.stride && axis.input_dilation == map.input_dilation &&
           (map.taps <= axis.taps || (in_tiles && map.input_dilation == 1));
  };
  const auto& [d, h, w] = task.map.axes;
  // With a single depth tap, the planes that it meets may lie any way apart.
  const bool takes_depth = spec.d.taps == 1
                               ? d.input_dilation == 1 && (d.taps == 1 || !spec.has_result())
                               : takes(spec.d, d, !spec.has_result());
  return needs(task.map, spec.boundary) && (spec.has_result() || !task.result) &&
         spec.has_sums() == task.weight_sums && takes_depth && takes(spec.h, h, false) &&
         takes(spec.w, w, false);
}

// The kernel takes any strides in memory. So a factor that an axis's stride, dilation and padding
// share goes into the source's, and a filter with a single long axis gets it as H, unless it is the
// contiguous one.
Task simplified(Task task) {
  Correlation& map = task.map;
  if (!needs(map, Boundary::kZeros)) return task;
  for (int a = 0; a < 3; ++a) {
    AxisMap& axis = map.axes[a];
    const int common = std::gcd(std::gcd(axis.stride, axis.dilation), axis.pad);
    map.source.axes[a] *= std::min(common, axis.sources);
    axis.sources = ceil_div(axis.sources, common);
    for (int* steps : {&axis.stride, &axis.dilation, &axis.pad}) *steps /= common;
  }
  for (const int a : {0, 2}) {
    if (map.axes[a].taps != tap_count(map) || (a == 2 && !map.channels_last)) continue;
    std::swap(map.axes[a], map.axes[1]);
    std::swap(map.source.axes[a], map.source.axes[1]);
    std::swap(map.result.axes[a], map.result.axes[1]);
    std::swap(map.order.stride[a], map.order.stride[1]);
  }
  return task;
}

struct Candidate {
  Estimate estimate;
  int instance;
  MmaParams params;
  Grid grid;
};

// Finds the best split of the depth and of the items, for each shape of one instance's blocks.
class Splitter {
 public:
  Splitter(int instance, const Task& task, const Device& device, std::vector<Candidate>& found)
      : instance_(instance),
        spec_(kMmaSpecs[instance]),
        task_(task),
        device_(device),
        registers_(spec_.register_cap(device.architecture >= 100)),
        bytes_(task.bytes()),
        found_(found) {}

  // With the largest groups that its band allows, as those have the widest copies.
  bool search() {
    int bits = 2;
    while (bits >= 0 && !place_band(spec_, task_, bits, p_)) --bits;
    if (bits < 0) return false;
    const int most = kMaxThreads / kWarp;
    const int needed = ceil_div(task_.map.filters, 1 << bits);
    const auto lines = std::min<int64_t>(lines_needed(spec_, p_) * task_.map.batch, kMaxIndex);
    const bool last = task_.map.channels_last;
    for (const int groups : tile_choices(needed, last ? most : std::min(most, 4))) {
      if (bits > 0 && 2 * groups << bits < std::min({2 * needed << bits, 2 * most << bits, 16}))
        continue;
      for (const int columns : tile_choices(column_warps_needed(spec_, p_), most / groups)) {
        const int warps = ceil_div(static_cast<int>(lines), kLines);
        for (int rows = 1; rows <= std::min(warps, most / groups / columns);
             rows += 1 + rows / 4 * 3) {
          const MmaShape shape{groups, columns, rows};
          if (fit_tiles(spec_, shape, p_)) try_shape(shape.threads());
        }
      }
    }
    return true;
  }

 private:
  void try_shape(int threads) {
    grid_ = {0, threads, map_shared_memory(spec_, threads, p_)};
    const int blocks = device_.resident_blocks(grid_, registers_);
    if (blocks == 0) return;

    best_.estimate.cycles = kNever;
    const AxisMap& d = p_.map.axes[0];
    const double owners = 1.0 * p_.filter_tiles * p_.tap_tiles * column_slots();
    const double wave = 1.0 * blocks * device_.sms;
    for (int parts = ceil_div(d.results / d.dilation + 2, kMostPlanes - 2);;
         parts += ceil_div(parts, 2)) {
      split_depth(spec_, parts, p_);
      const double items = static_cast<double>(ceil_div<int64_t>(p_.map.batch, p_.samples.value)) *
                           p_.tiles[0].value * p_.tiles[1].value;
      if (items * owners > kMaxIndex) break;
      p_.items = static_cast<int>(items);
      int tried = 0;
      for (const double waves : {0.0, 0.5, 1.0, 2.0, 3.0, 6.0}) {
        const auto runs = static_cast<int>(std::clamp(waves * wave / owners, 1.0, items));
        int run = std::min(ceil_div(p_.items, runs), kMostPlanes / p_.result.axes[0].end);
        if (task_.weight_sums)
          run = std::max(run, ceil_div(p_.items, std::max(task_.max_slots / column_slots(), 1)));
        if (run != std::exchange(tried, run)) try_run(run);
      }
      if (items * owners > 3 * wave || p_.result.axes[0].end <= d.input_dilation) break;
    }
    if (best_.estimate.cycles < kNever) found_.push_back(best_);
  }

  void try_run(int run) {
    p_.run = run;
    const int slots = ceil_div(p_.items, run) * column_slots();
    if (task_.weight_sums && (slots > task_.max_slots || run > kMostPlanes / p_.result.axes[0].end))
      return;
    // Cropped taps are zeroed by the one block that has all the others.
    p_.reduction.is_final = task_.weight_sums && slots == 1 &&
                            (p_.tap_tiles == 1 || tap_count(p_.map) == p_.map.order.per_filter);
    grid_.blocks = int64_t{slots} * p_.filter_tiles * p_.tap_tiles;
    const int finished = task_.weight_sums && !p_.reduction.is_final ? slots : 0;
    const Estimate estimate = cuda::estimate({block_demand(spec_, p_, grid_.threads), grid_,
                                              registers_, bytes_, task_.finish_terms(finished)},
                                             device_);
    if (estimate.cycles < best_.estimate.cycles) best_ = {estimate, instance_, p_, grid_};
  }

  int column_slots() const {
    return p_.tiles[2].value * p_.phases[0].value * p_.phases[1].value * p_.phases[2].value;
  }

  int instance_;
  const MmaSpec& spec_;
  const Task& task_;
  const Device& device_;
  int registers_;
  double bytes_;
  std::vector<Candidate>& found_;
  MmaParams p_{};
  Grid grid_{};
  Candidate best_{};
};

Launch launch_of(const Task& task, const Device& device, Candidate candidate) {
  MmaParams& p = candidate.params;
  // A source that is read only in part cannot give db.
  const bool is_whole = std::ranges::is_permutation(p.map.source.axes, task.map.source.axes);
  p.sums_bias = task.bias_sums &&
                (task.from_input || (is_whole && own_source(kMmaSpecs[candidate.instance], p)));
  const auto slots = static_cast<int>(candidate.grid.blocks / p.filter_tiles / p.tap_tiles);
  p.order = {Divider(inner_groups(task, device, p.filter_tiles)), Divider(p.tap_tiles),
             Divider(slots)};
  return {.family = &kMma,
          .task = task,
          .params = p,
          .instance = candidate.instance,
          .grid = candidate.grid,
          .weight_slots = task.weight_sums ? slots : 0,
          .bias_slots = p.sums_bias ? slots : 0,
          .is_final = p.reduction.is_final,
          .estimate = candidate.estimate};
}

const char* refusal(const Task& plain) {
  const Task task = simplified(plain);
  const Correlation& map = task.map;
  if (element_bytes(map.dtype) != 2) return "it is for float16 and bfloat16";
  for (const AxisMap& axis : map.axes) {
    if (axis.dilation > 32) return "a dilation is above 32";
    if (axis.stride > 32) return "a stride is above 32";
    if (axis.dilation > 1 && !axis.is_unstrided()) return "an axis has a stride and a dilation";
  }
  if (task.result && map.result.share > 1) return "dx would sum over a multiplier";
  if (std::max({std::ranges::max(map.source.axes), std::ranges::max(map.result.axes),
                map.source.channel, map.result.channel, map.batch,
                map.has_state() ? map.state().channel : 0}) > kMaxIndex)
    return "a plane, a channel or the batch is too large for 32-bit offsets";
  const auto serves = [&](const MmaSpec& spec) { return suits(spec, task); };
  return std::ranges::any_of(kMmaSpecs, serves) ? nullptr
                                                : "it has no instance for these taps and strides";
}

void plan(const Task& whole, const Search& search, std::vector<Launch>& found) {
  const Task plain = cropped(whole), task = simplified(plain);
  if (refusal(plain) != nullptr) return;
  // The list grows in size, and a band of mostly zeros cannot beat a smaller one.
  std::vector<Candidate> candidates;
  for (int instance = 0, least = 0; instance < kMmaSpecCount; ++instance) {
    const MmaSpec& spec = kMmaSpecs[instance];
    const int size = std::max(spec.d.taps, task.map.axes[0].taps) * spec.h.taps * spec.w.taps;
    if (!suits(spec, task) || (least > 0 && size > least * 4 / 3)) continue;
    if (search.has_fused && spec.outputs == kBoth) continue;
    if (Splitter(instance, task, search.device, candidates).search() && least == 0) least = size;
  }

  std::vector<const Candidate*> order;
  order.reserve(candidates.size());
  for (const Candidate& candidate : candidates) order.push_back(&candidate);
  std::ranges::stable_sort(order, {}, [](const Candidate* c) { return c->estimate.cycles; });
  std::array<int, kMmaSpecCount> taken{};
  for (const Candidate* candidate : order) {
    if (taken[candidate->instance]++ < 2)
      found.push_back(launch_of(plain, search.device, *candidate));
    if (!search.is_thorough) break;
  }
}

void describe(const Launch& launch, LaunchDescription& out) {
  const auto& p = launch.as<MmaParams>();
  const auto& [d, h, w] = p.result.axes;
  out.details = concat("#", launch.instance, " ", p.groups.value << p.group_bits, "c x ",
                       p.samples.value > 1 ? concat(p.samples.value, "n x ") : "", d.end, "x",
                       h.end - h.first, "x", w.end, p.run > 1 ? concat(", ", p.run, " items") : "",
                       ", copies ", p.source.piece_bytes, "/", p.result.piece_bytes, " B");
  out.figures["items_of_a_block"] = p.run;
  out.figures["inner_groups"] = p.order.inner_groups.value;
}

void run(const Launch& launch, const Call& call) {
  const bool half = launch.task.map.dtype == DType::kFloat16;
  (half ? launch_mma<Half> : launch_mma<BFloat16>)(launch.instance, launch.as<MmaParams>(), call);
}

}  // namespace

const Family kMma{"mma", refusal, plan, describe, run, true, true};

}  // namespace dwconv3d::cuda
