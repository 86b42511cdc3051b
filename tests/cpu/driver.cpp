// Checks the vector kernels of every instruction set at hand, without torch, so that they can run
// under sanitizers and emulated processors. Small integers make every sum exact, so the results
// must equal a plain loop's.
//
// Usage: cpu_driver [random trials] [seed]
#include <cmath>
#include <cstring>
#include <iostream>
#include <thread>

#include "coverage.h"
#include "cpu/gemm/execute.h"
#include "cpu/isa.h"
#include "cpu/memory.h"
#include "cpu/scalar.h"
#include "cpu/tiled/execute.h"
#include "reference.h"
#include "trials.h"

namespace dwconv3d::cpu::testing {
namespace {

constexpr Threads kOneThread{};
constexpr Threads kThreeThreads{3, [](int calls, const std::function<void(int)>& work) {
                                  std::vector<std::thread> threads;
                                  for (int i = 1; i < calls; ++i) threads.emplace_back(work, i);
                                  work(0);
                                  for (std::thread& thread : threads) thread.join();
                                }};

// Exactly as long as its elements, so that a sanitizer sees any overrun. It starts as NaNs.
struct Buffer {
  DType dtype;
  int64_t size;
  std::vector<uint8_t> bytes = std::vector<uint8_t>(size * element_bytes(dtype), 0xff);

  void* data() { return bytes.empty() ? nullptr : bytes.data(); }
  double operator[](int64_t i) const { return load_element(bytes.data(), dtype, i); }
};

Buffer small_integers(DType dtype, int64_t size, Dice& dice) {
  Buffer buffer{dtype, size};
  for (int64_t i = 0; i < size; ++i) {
    store_element(buffer.data(), dtype, i, static_cast<double>(dice.between(-3, 3)));
  }
  return buffer;
}

void require_equal(const char* what, const Buffer& actual, const Buffer& expected) {
  for (int64_t i = 0; i < actual.size; ++i) {
    const bool same =
        actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]));
    require(same, what, '[', i, "] is ", actual[i], ", not ", expected[i]);
  }
}

// A trial's operands, and its right results.
class Check {
 public:
  Check(const Trial& trial, Dice& dice)
      : trial_(trial),
        p_(make_problem(trial.request)),
        x_(small_integers(p_.dtype, p_.batch * p_.channels * joined_with_state(p_).input_volume(),
                          dice)),
        dy_(small_integers(p_.dtype, p_.batch * p_.filters() * p_.output_volume(), dice)),
        weight_(small_integers(p_.parameter_dtype, p_.filters() * p_.taps(), dice)),
        bias_(small_integers(p_.parameter_dtype, trial.pass || dice.one_in(2) ? 0 : p_.filters(),
                             dice)),
        expected_(blank_results()) {
    std::vector<double> result(trial.pass ? x_.size : dy_.size), dw(weight_.size), db(p_.filters());
    for (int64_t y = 0; y < dy_.size; ++y) {
      db[filter_of(p_, y)] += dy_[y];
      if (bias_.size > 0) result[y] = bias_[filter_of(p_, y)];
    }
    for_each_product(joined_with_state(p_), [&](int64_t x, int64_t weight, int64_t y) {
      result[trial.pass ? x : y] += weight_[weight] * (trial.pass ? dy_[y] : x_[x]);
      if (trial.pass) dw[weight] += x_[x] * dy_[y];
    });
    for (const auto& [buffer, values] :
         {std::pair{&expected_[0], &result}, {&expected_[1], &dw}, {&expected_[2], &db}}) {
      for (int64_t i = 0; i < buffer->size; ++i) {
        store_element(buffer->data(), buffer->dtype, i, (*values)[i]);
      }
    }
    if (p_.axes[0].mode == PaddingMode::kState) split_off_state();
  }

  // False if the trial's family has no plan for it.
  bool run_tiled(const Kernels& kernels, const Threads& threads) {
    const auto plan = tiled::make_plan(p_, trial_.pass, kernels, trial_.limits);
    if (!plan) return false;
    Results actual = blank_results();
    on_fresh_scratch(plan->scratch_floats(), [&] {
      tiled::execute(
          *plan,
          {trial_.pass ? dy_.data() : x_.data(), actual[1].size > 0 ? x_.data() : nullptr,
           actual[0].size > 0 ? weight_.data() : nullptr, bias_.data(), actual[0].data(),
           actual[1].data(), actual[2].data(), state_.data()},
          threads);
    });
    for (size_t i = 0; i < actual.size(); ++i) verify(actual, i, describe(*plan).text());
    return true;
  }

  void run_gemm(const Kernels& kernels, const Threads& threads) {
    using enum gemm::Product;
    const std::array products{trial_.pass ? kGradInput : kOutput, kGradWeight, kGradBias};
    Results actual = blank_results();
    for (size_t i = 0; i < actual.size(); ++i) {
      if (actual[i].size == 0) continue;
      const gemm::Plan plan = gemm::make_plan(p_, products[i], kernels, trial_.gemm_limits);
      on_fresh_scratch(plan.scratch_cells() * plan.cell_bytes() / 4, [&] {
        if (trial_.pass) {
          gemm::execute(plan,
                        BackwardArgs{dy_.data(), x_.data(), weight_.data(), actual[0].data(),
                                     actual[1].data(), actual[2].data()},
                        threads);
        } else {
          gemm::execute(plan,
                        ForwardArgs{x_.data(), weight_.data(), bias_.data(), actual[0].data()},
                        threads);
        }
      });
      verify(actual, i, describe(plan).text());
    }
  }

 private:
  using Results = std::array<Buffer, 3>;

  void split_off_state() {
    const Axis& depth = p_.axes[0];
    const int64_t planes = depth.padding + depth.input;
    const int64_t plane = std::ssize(x_.bytes) / padded_copy(p_).outer / planes;
    const std::vector<uint8_t> joined = std::exchange(x_.bytes, {});
    for (int64_t i = 0; i < std::ssize(joined); ++i)
      (i / plane % planes < depth.padding ? state_ : x_).bytes.push_back(joined[i]);
    for (Buffer* buffer : {&state_, &x_}) buffer->bytes.shrink_to_fit();
  }

  // A new thread's scratch is no larger than the plan asks for. Stale data must not show.
  static void on_fresh_scratch(int64_t floats, const std::function<void()>& work) {
    std::thread([&] {
      std::memset(thread_scratch(floats), 0xff, floats * sizeof(float));
      work();
    }).join();
  }

  void verify(const Results& actual, size_t i, const std::string& plan) const {
    try {
      require_equal(std::array{trial_.pass ? "dx" : "y", "dw", "db"}[i], actual[i], expected_[i]);
    } catch (const std::runtime_error& error) {
      const Request& r = trial_.request;
      fail(error.what(), " for ", r.transposed ? "transposed " : "", name(r.layout), ' ',
           name(r.dtype), " input ", r.input_shape, " weight ", r.weight_shape, " stride ",
           r.stride, " padding ", r.padding, " dilation ", r.dilation, " modes ", r.padding_mode,
           r.has_state ? " and a state" : "", " by ", plan);
    }
  }

  Results blank_results() const {
    const auto& pass = trial_.pass;
    return {Buffer{p_.dtype, pass ? (pass->input ? x_.size : 0) : dy_.size},
            Buffer{p_.parameter_dtype, pass && pass->weight ? weight_.size : 0},
            Buffer{p_.parameter_dtype, pass && pass->bias ? p_.filters() : 0}};
  }

  Trial trial_;
  Problem p_;
  Buffer x_, dy_, weight_, bias_;
  Results expected_;
  Buffer state_{p_.dtype, 0};
};

// Every 16-bit value, and the floats on and beside each tie between two of them.
void check_conversions(const Kernels& kernels, DType dtype) {
  constexpr int64_t kValues = 1 << 16;
  const Mover& mover = kernels.mover_for(dtype);
  const Transfer all{.lanes = kValues, .chunk_pitch = kernels.lanes};
  Buffer values{dtype, kValues}, floats{DType::kFloat32, kValues}, rounded{dtype, kValues};
  for (int64_t i = 0; i < kValues; ++i) static_cast<uint16_t*>(values.data())[i] = i;
  auto* const scratch = static_cast<float*>(floats.data());
  mover.pack(all, values.data(), values.bytes.data() + values.bytes.size(), scratch);
  require_equal("widened", floats, values);

  for (const int side : {-1, 0, 1}) {
    Buffer expected = values;
    for (int64_t i = 0; i + 1 < kValues; ++i) {
      scratch[i] = static_cast<float>(values[i]);
      if (!std::isfinite(values[i])) continue;
      const double gap =
          std::isinf(values[i + 1]) ? values[i] - values[i - 1] : values[i + 1] - values[i];
      const auto tie = static_cast<float>(values[i] + gap / 2);
      scratch[i] = std::bit_cast<float>(std::bit_cast<int32_t>(tie) + side);
      static_cast<uint16_t*>(expected.data())[i] = i + (side == 0 ? i % 2 : (side + 1) / 2);
    }
    scratch[kValues - 1] = std::bit_cast<float>(0xffffffffU);  // a NaN whose rounding would carry
    mover.unpack(all, rounded.data(), scratch);
    require_equal("narrowed", rounded, expected);
    for (int64_t i = 0; i < kValues; ++i) store_element(rounded.data(), dtype, i, scratch[i]);
    require_equal("narrowed singly", rounded, expected);
  }
}

void run(int64_t trials, uint64_t seed) {
  Dice dice(seed);
  for (const Isa isa : available_isas()) {
    const Coverage coverage(kernels_for(isa));
    for (const Trial& trial : variant_trials()) {
      require(Check(trial, dice).run_tiled(coverage.kernels(), kOneThread),
              "a variant has no plan");
    }
    require(Coverage::missed().empty(), name(isa), " never reached ", Coverage::missed());
    check_conversions(kernels_for(isa), DType::kFloat16);
    check_conversions(kernels_for(isa), DType::kBFloat16);
  }

  int64_t planned = 0, planned_with_modes = 0;
  for (int64_t i = 0; i < trials; ++i) {
    Check padded(random_trial(dice, 100000, true), dice);
    for (const Isa isa : available_isas())
      planned_with_modes += padded.run_tiled(kernels_for(isa), kOneThread) ? 1 : 0;

    Trial trial = random_trial(dice, 300000, false);
    Check check(trial, dice);
    for (const Isa isa : available_isas()) {
      const Threads& threads = i % 4 == 0 ? kThreeThreads : kOneThread;
      planned += check.run_tiled(kernels_for(isa), threads) ? 1 : 0;
      check.run_gemm(kernels_for(isa), threads);
    }
    if (i % 4 != 1) continue;
    trial.request.dtype = trial.request.parameter_dtype = DType::kFloat64;
    Check in_float64(trial, dice);
    for (const Isa isa : available_isas()) in_float64.run_gemm(kernels_for(isa), kOneThread);
  }
  require(planned >= trials * std::ssize(available_isas()) * 9 / 10, "only ", planned,
          " runs had a plan");
  require(planned_with_modes >= trials * std::ssize(available_isas()) * 2 / 3, "only ",
          planned_with_modes, " runs with a padding mode had a plan");
  std::cout << "passed:";
  for (const Isa isa : available_isas()) std::cout << ' ' << name(isa);
  std::cout << '\n';
}

}  // namespace
}  // namespace dwconv3d::cpu::testing

int main(int argc, char** argv) {
  try {
    dwconv3d::cpu::testing::run(argc > 1 ? std::stoll(argv[1]) : 1000,
                                argc > 2 ? std::stoull(argv[2]) : 0);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
