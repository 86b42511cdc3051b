// Plans the resident kernel.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/families/families.h"
#include "cuda/families/resident/params.h"
#include "cuda/plan/correlation.h"

namespace dwconv3d::cuda {
namespace {

constexpr int kChunkBytes = 16, kMaxStep = 32;
constexpr int kMostRows = 1024;  // of a volume
// Of a block; of a round of loads; of a job; and of a turn of a job's inner and outer loops.
constexpr int kBlockInstructions = 60, kLoadInstructions = 90, kJobInstructions = 110;
constexpr int kRowInstructions = 4, kPlaneInstructions = 12;

// The instance's taps that the filter has; 0 if it has others too, or its rows are longer.
uint32_t tap_mask(const StencilAxis& row, const AxisMap& w) {
  const int first = row.lead() - w.pad;
  if (row.stride != w.stride || row.input_dilation != w.input_dilation || w.results > row.tile ||
      w.sources > row.own() || first < 0 || first + w.span() > row.taps) {
    return 0;
  }
  uint32_t mask = 0;
  for (int tap = 0; tap < w.taps; ++tap) mask |= 1U << (first + tap * w.dilation);
  return mask;
}

// The most of `count` taps or results, `step` apart, that meet the source.
int reach(const AxisMap& axis, int count, int step) {
  return std::min(ceil_div(count, axis.input_dilation), ceil_div(axis.sources, step));
}

class Sizer {
 public:
  Sizer(int instance, const Task& task, const Device& device)
      : instance_(instance), w_(kResidentRows[instance]), task_(task), device_(device) {
    const Correlation& map = p_.map = task.map;
    for (int a = 0; a < 2; ++a) {
      p_.strides[a] = Divider(map.axes[a].stride);
      p_.dilations[a] = Divider(map.axes[a].dilation);
      p_.input_dilation_bits[a] = std::countr_zero<unsigned>(map.axes[a].input_dilation);
    }
    p_.depth_taps = Divider(map.axes[0].taps);
    p_.tap_rows = Divider(map.axes[1].taps);
    p_.tap_mask = tap_mask(w_, map.axes[2]);
    p_.partner_is_dy = task.from_input;
    for (int i = 0; i < w_.tile * w_.taps; ++i) {
      const int cell = w_.element(w_.cell(i / w_.taps, i % w_.taps));
      if (w_.taps > kDenseTaps && (p_.tap_mask >> i % w_.taps & 1) == 0) continue;
      pairs_ += w_.meets(i / w_.taps, i % w_.taps) && cell >= 0 && cell < w_.own();
    }
  }

  // For a few blocks on each SM.
  std::optional<Launch> search() {
    const Correlation& map = p_.map;
    const auto batch = static_cast<int>(map.batch);
    for (int filters = 1; filters <= std::min(map.filters, kWarp); filters *= 2) {
      const int tiles = ceil_div(map.filters, filters);
      int tried = 0;
      for (const int blocks : {0, 1, 2, 4}) {
        const int slots = std::clamp(blocks * device_.sms / tiles, 1, batch);
        const int samples =
            ceil_div(batch, task_.weight_sums ? std::min(slots, task_.max_slots) : slots);
        if (samples != std::exchange(tried, samples)) try_block(filters, samples);
      }
    }
    return best_;
  }

 private:
  // Returns where it ends.
  int64_t place(ResidentTensor& tensor, int depth, int height, int width, int cells,
                int64_t offset) const {
    const int64_t bytes = int64_t{p_.samples.value} * depth * height * kChunkBytes;
    if (std::max(offset, bytes * p_.filters) > device_.shared_per_block) return kMaxIndex;
    // Eight lanes load together, from as many filters as take turns.
    const int skew = ceil_div(kLineBytes / kChunkBytes, p_.inner_filters.value) * kChunkBytes;
    const int pitch =
        skewed(static_cast<int>(bytes), p_.map.channels_last ? skew : static_cast<int>(bytes));
    const int element = element_bytes(p_.map.dtype), vector = resident_vector_cells(cells, element);
    tensor = {.height = Divider(height),
              .depth = Divider(depth),
              .rows = p_.filters * p_.samples.value * depth * height,
              .offset = static_cast<int>(offset),
              .sample_pitch = depth * height * kChunkBytes,
              .filter_pitch = pitch,
              .chunk_pitch = p_.filters * pitch,
              .vectors = !p_.map.channels_last && width % vector == 0 &&
                         task_.alignment >= vector * element};
    return offset + int64_t{tensor.chunk_pitch} * cells / 4;
  }

  void try_block(int filters, int samples) {
    const Correlation& map = p_.map;
    const auto& [d, h, w] = map.axes;
    p_.filters = filters;
    p_.filter_tiles = Divider(ceil_div(map.filters, filters));
    p_.inner_filters = Divider(map.channels_last ? filters : 1);
    p_.samples = Divider(samples);
    const int tap_rows = filters * d.taps * h.taps;
    const int64_t weights = int64_t{task_.result} * tap_rows * round_up(w_.taps, 4) * 4;
    const int64_t sources = place(p_.source, d.sources, h.sources, w.sources, w_.own(), weights);
    const int64_t end = place(p_.result, d.results, h.results, w.results, w_.tile, sources);
    if (end > device_.shared_per_block) return;

    p_.loads =
        std::max({p_.source.rows, task_.weight_sums * p_.result.rows, task_.result * tap_rows});

    // Teams grow until dw has about as many jobs as the result.
    const int slots = ceil_div(static_cast<int>(map.batch), samples);
    p_.row_bits =
        std::countr_zero(std::bit_ceil<unsigned>(std::min(reach(h, h.results, h.stride), kWarp)));
    p_.team_bits = p_.row_bits;
    while (p_.team_bits < 5 && 1 << (p_.team_bits - p_.row_bits) < samples &&
           tap_rows << p_.team_bits < p_.result.rows) {
      ++p_.team_bits;
    }
    if (task_.weight_sums && weight_rows() * reach(d, d.results, d.stride) * w_.tile > kMaxChain)
      return;
    p_.result_jobs = task_.weight_sums * ceil_div(tap_rows << p_.team_bits, kWarp);
    p_.bias_jobs = p_.result_jobs + task_.result * ceil_div(p_.result.rows, kWarp);
    p_.jobs = p_.bias_jobs + task_.bias_sums * filters;
    p_.reduction.is_final = task_.weight_sums && slots == 1;

    int tried = 0;
    for (const int most : {kResidentThreads, kResidentThreads / 2, kResidentThreads / 4}) {
      const int warps = ceil_div(p_.bias_jobs, ceil_div(p_.bias_jobs, most / kWarp));
      if (warps == std::exchange(tried, warps)) continue;
      const Grid grid{int64_t{p_.filter_tiles.value} * slots, warps * kWarp,
                      static_cast<int>(task_.weight_sums ? end : sources)};
      const Estimate found =
          estimate({demand(warps), grid, resident_registers(w_), task_.bytes(),
                    task_.weight_sums && slots > 1 ? task_.finish_terms(slots) : 0},
                   device_);
      if (found.cycles >= (best_ ? best_->estimate.cycles : kNever)) continue;
      best_ = Launch{.family = &kResident,
                     .task = task_,
                     .params = p_,
                     .instance = instance_,
                     .grid = grid,
                     .weight_slots = task_.weight_sums * slots,
                     .bias_slots = task_.bias_sums * slots,
                     .is_final = p_.reduction.is_final,
                     .estimate = found};
    }
  }

  // Of the partner, for one thread in one plane.
  int weight_rows() const {
    const AxisMap& h = p_.map.axes[1];
    return ceil_div(reach(h, h.results, h.stride), 1 << p_.row_bits) *
           ceil_div(p_.samples.value, 1 << (p_.team_bits - p_.row_bits));
  }

  Demand demand(int warps) const {
    const Correlation& map = p_.map;
    const auto& [d, h, w] = map.axes;
    const auto job = [&](double outer, double inner, int chunks) {
      return Demand{
          .fmas = outer * inner * pairs_,
          .accesses = outer * inner * chunks,
          .moves = kJobInstructions + outer * (kPlaneInstructions + inner * kRowInstructions),
          .branches = outer * (1 + inner * (w_.taps > kDenseTaps ? w_.taps / 2.0 : 1)),
          .wavefronts = outer * inner * chunks * 3 * warps};
    };
    Demand result = job(reach(d, d.taps, d.dilation), reach(h, h.taps, h.dilation),
                        w_.own() / 4 + ceil_div(w_.taps, 4));
    Demand weight = job(weight_rows(), reach(d, d.results, d.stride), (w_.own() + w_.tile) / 4);
    weight.add({.accesses = 1, .moves = 1}, w_.taps * (p_.team_bits + 3));

    // A warp's load of one cell from each of its rows meets this many lines.
    const int bytes = element_bytes(map.dtype);
    const auto lines = [&](int width) {
      return map.channels_last ? 1.0 * kWarp / p_.filters
                               : 1 + 1.0 * kWarp * width * bytes / kLineBytes;
    };
    const int passes = task_.result + task_.weight_sums;
    const double sources = 1.0 * p_.source.rows * w.sources,
                 results = 1.0 * passes * p_.result.rows * w.results;
    const double waste = map.channels_last ? std::max(1, kSectorBytes / (p_.filters * bytes)) : 1;
    const double rounds = ceil_div(p_.loads, warps * kWarp);
    Demand block{
        .setup = kBlockInstructions + 3.0 * p_.reduction.is_final * p_.filters *
                                          (map.order.per_filter - tap_count(map)) / warps / kWarp,
        .moves =
            rounds * (kLoadInstructions + 4.0 * (w_.own() + task_.weight_sums * w_.tile + w_.taps)),
        .barriers = 1,
        .waits = rounds,
        .wavefronts = (sources * lines(w.sources) + results * lines(w.results)) / kWarp,
        .sectors = (sources + results) * bytes * waste / kSectorBytes};
    const double turns = 1.0 * ceil_div(p_.bias_jobs, warps) / p_.bias_jobs;
    block.add(weight, turns * p_.result_jobs);
    block.add(result, turns * (p_.bias_jobs - p_.result_jobs));
    return block;
  }

  int instance_;
  const StencilAxis& w_;
  const Task& task_;
  const Device& device_;
  int pairs_ = 0;  // products of one row of taps with one of the source
  ResidentParams p_{};
  std::optional<Launch> best_;
};

const char* refusal(const Task& task) {
  const Correlation& map = task.map;
  const auto& [d, h, w] = map.axes;
  if (map.dtype == DType::kFloat64) return "it has no float64 kernels";
  if (map.source.share * map.result.share > 1) return "it takes no multiplier";
  const int64_t rows = std::max(int64_t{d.sources} * h.sources, int64_t{d.results} * h.results);
  const auto serves = [&](const StencilAxis& row) { return tap_mask(row, map.axes[2]) != 0; };
  if (rows > kMostRows || int64_t{d.taps} * h.taps > kMostRows ||
      !std::ranges::any_of(kResidentRows, serves) ||
      map.batch > kMaxIndex / std::max(map.source.sample, map.result.sample) / 4) {
    return "it is for small volumes, at most 16 wide";
  }
  for (const AxisMap& axis : map.axes) {
    if (std::max({axis.stride, axis.input_dilation, axis.dilation}) > kMaxStep)
      return "a stride or dilation is above 32";
    if (axis.input_dilation > 1 &&
        (axis.dilation > 1 || !std::has_single_bit<unsigned>(axis.input_dilation)))
      return "it upsamples only by a power of two, and without a dilation";
  }
  const int terms =
      reach(d, d.taps, d.dilation) * reach(h, h.taps, h.dilation) * std::min(w.taps, w.sources);
  return task.result && terms > kMaxChain ? "a result would have too many terms" : nullptr;
}

void plan(const Task& whole, const Search& search, std::vector<Launch>& found) {
  const Task task = cropped(whole);
  if (refusal(task) != nullptr || search.has_fused) return;
  // The list grows in size, and the first that serves is the best.
  int instance = 0;
  while (tap_mask(kResidentRows[instance], task.map.axes[2]) == 0) ++instance;
  if (auto launch = Sizer(instance, task, search.device).search())
    found.push_back(std::move(*launch));
}

void describe(const Launch& launch, LaunchDescription& out) {
  const auto& p = launch.as<ResidentParams>();
  out.details = concat("#", launch.instance, " ", p.filters, "c x ", p.samples.value, "n");
}

void run(const Launch& launch, const Call& call) {
  with_narrow_type(launch, [&]<typename T>(T) {
    launch_resident<T>(launch.instance, launch.as<ResidentParams>(), call);
  });
}

}  // namespace

const Family kResident{"resident", refusal, plan, describe, run};

}  // namespace dwconv3d::cuda
