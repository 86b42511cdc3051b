// Sweeps along H or W. Each keeps a strip of R result vectors in registers while it goes through
// all their taps. A run of K taps loads R + K - 1 window vectors for R * K products.
//
// The backward pass multiplies each window vector twice: with a weight for dx, and with the input
// at the result's position for that weight's gradient.
#pragma once

#include "cpu/tiled/kernels/strip.h"

namespace dwconv3d::cpu {

// The window is float32 scratch with its padding. Any other Source is a tensor's element type.
struct Packed {};

// Unpacked sweeps are for small kernels.
template <typename Source>
constexpr int kLongestRun = std::is_same_v<Source, Packed> ? 5 : 3;

// A strip needs R sums and a window vector in registers; with gradients, R inputs and K more sums.
// As many of its K weights as fit join them, and the products load the others.
template <typename S, Products kProducts>
constexpr int kLongestStrip =
    kProducts == Products::kResults ? (S::kRegisters >= 32 ? kMaxStrip : 12)
                                    : (S::kRegisters >= 32 ? 10 : 5);

template <typename S, Products kProducts, typename Source, int R>
class Sweeper {
 public:
  static void run(Sweep& s) {
    for (const Strip& strip : s.strips) {
      // What a compiler would hoist out of this loop ends up on the stack, at a higher cost.
      asm volatile("" ::: "memory");
      prefetch<S>(s);
      compute(s, strip);
    }
  }

  using Floats = typename S::Floats;

  // Adds single taps to a strip's sums. Out of line, so that the other strips pay nothing.
  [[gnu::noinline]] static void add_singles(const Sweep& s, const Strip& strip, Floats* sums) {
    static_assert(R == 1);
    for (const Run* run = strip.runs; strip.cross_taps->begin != strip.cross_taps->end; ++run) {
      Floats input[1] = {}, sum[1] = {sums[run->result]};
      if constexpr (kGradients) {
        Port<const char> port = s.inputs;
        port.data += run->result * port.pitch;
        load_inputs(port, strip, input);
      }
      add_run<1>(s, strip, *run, input, sum);
      sums[run->result] = sum[0];
      if (run->ends_list) break;
    }
  }

 private:
  static constexpr bool kPacked = std::is_same_v<Source, Packed>;
  using Element = std::conditional_t<kPacked, float, Source>;
  static constexpr bool kResults = kProducts != Products::kGradients;
  static constexpr bool kGradients = kProducts != Products::kResults;

  DWCONV3D_INLINE static void compute(const Sweep& s, const Strip& strip) {
    const auto* const bias = reinterpret_cast<const float*>(bytes(strip.weights) + s.bias);
    const Floats start = !kGradients && s.bias != 0 ? load<S>(bias) : Floats{};
    Floats sums[R];
    DWCONV3D_UNROLL
    for (int i = 0; i < R; ++i) sums[i] = start;

    if (strip.cross_taps->begin != strip.cross_taps->end) {
      Floats inputs[R] = {};
      if constexpr (kGradients) load_inputs(s.inputs, strip, inputs);
      const Run* run = strip.runs;
      do {
        add_run<1>(s, strip, *run, inputs, sums);
      } while (!run++->ends_list);
    }
    if (strip.singles != nullptr) [[unlikely]] {
      // A copy, because sums whose address is taken would leave their registers for good.
      Floats copy[R];
      DWCONV3D_UNROLL
      for (int i = 0; i < R; ++i) copy[i] = sums[i];
      Sweeper<S, kProducts, Source, 1>::add_singles(s, *strip.singles, copy);
      DWCONV3D_UNROLL
      for (int i = 0; i < R; ++i) sums[i] = copy[i];
    }
    if constexpr (!kPacked) {
      move_strip<S, Source>(s.results, strip, sums);
    } else if constexpr (kResults) {
      if (s.earlier.data != nullptr) [[unlikely]] {
        Pitch pitch{s.earlier.pitch};
        Strided<S, const float> earlier(s.earlier.data + strip.offsets[0], pitch);
        DWCONV3D_UNROLL
        for (int i = 0; i < R; ++i) sums[i] += load<S>(earlier.at(i));
      }
      move_strip<S>(s.results, strip, sums);
    }
  }

  DWCONV3D_INLINE static char* bytes(float* weights) { return reinterpret_cast<char*>(weights); }

  // Lanes that the vector before has too must not count twice.
  DWCONV3D_INLINE static void load_inputs(const Port<const char>& port, const Strip& strip,
                                          Floats (&inputs)[R]) {
    move_strip<S>(port, strip, inputs);
    if constexpr (!S::kHasMasks) {
      if (strip.edge >= 0) return;
      const auto fresh = ~first_lanes<S>(-strip.edge);
      DWCONV3D_UNROLL
      for (int i = 0; i < R; ++i) inputs[i] = Floats(typename S::Words(inputs[i]) & fresh);
    }
  }

  // Vector j of a run's `count`, from its address.
  DWCONV3D_INLINE static Floats load_window(const Element* from, int j, int count, const Run& run,
                                            int lanes) {
    static constexpr Element kZeros[S::kLanes] = {};
    if constexpr (kPacked) return load<S>(from);
    if ((j == 0 && run.pads_first) || (j + 1 == count && run.pads_last)) from = kZeros;
    return S::kHasMasks ? load_first<S>(from, lanes, from) : load<S>(from);
  }

  template <int K>
  DWCONV3D_INLINE static void add_run(const Sweep& s, const Strip& strip, const Run& run,
                                      const Floats (&inputs)[R], Floats (&sums)[R]) {
    if constexpr (K < kLongestRun<Source>) {
      if (run.taps > K) return add_run<K + 1>(s, strip, run, inputs, sums);
    }
    Pitch window_pitch{s.window_pitch}, weight_pitch{s.weight_pitch};
    const int lanes = S::kLanes - strip.edge;
    const char* window = s.window + strip.window + run.window;
    char* weights = bytes(strip.weights) + run.weight;
    const CrossTap *tap = strip.cross_taps->begin, *end = strip.cross_taps->end;
    do {
      // Else the sums above may be redone for each tap.
      asm("" : "+r"(window), "+r"(weights), "+r"(end));
      char* const filter = weights + tap->weight;
      multiply<K>({window + tap->window, window_pitch}, run, lanes, {filter, weight_pitch},
                  {filter + s.gradients, weight_pitch}, inputs, sums);
    } while (++tap != end);
  }

  template <int K>
  DWCONV3D_INLINE static void multiply(Strided<S, const Element> window, const Run& run, int lanes,
                                       Strided<S, const float> filter, Strided<S, float> partials,
                                       const Floats (&inputs)[R], Floats (&sums)[R]) {
    constexpr int kVectors = R + K - 1;
    constexpr int kSpare = S::kRegisters - 1 - R - (kGradients ? R + K : 0);
    constexpr int kHeld = kResults ? std::min(kSpare, K) : K;
    const float* addresses[K];
    Floats weights[K], gradients[K];
    if constexpr (kResults) {
      DWCONV3D_UNROLL
      for (int k = 0; k < K; ++k) {
        addresses[k] = filter.at(k);
        if (k < kHeld) weights[k] = keep<S>(load<S>(addresses[k]));
      }
    }
    DWCONV3D_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const bool shared = kProducts == Products::kBoth || (K > 1 && j > 0 && j + 1 < kVectors);
      const Floats loaded = load_window(window.at(j), j, kVectors, run, lanes);
      const Floats v = shared ? keep<S>(loaded) : loaded;
      // Or the compiler would hold all weights, and spill.
      if constexpr (kHeld < K) asm volatile("" ::: "memory");
      DWCONV3D_UNROLL
      for (int k = 0; k < K; ++k) {
        const int i = j - k;
        if (i < 0 || i >= R) continue;
        if constexpr (kResults) {
          sums[i] = k < kHeld ? S::fma(weights[k], v, sums[i])
                              : S::fma(v, load<S>(addresses[k]), sums[i]);
        }
        if constexpr (kGradients) {
          gradients[k] = i == 0 ? inputs[i] * v : S::fma(v, inputs[i], gradients[k]);
        }
      }
    }
    if constexpr (kGradients) {
      DWCONV3D_UNROLL
      for (int k = 0; k < K; ++k) {
        float* const partial = partials.at(k);
        store<S>(partial, load<S>(partial) + gradients[k]);
      }
    }
  }
};

}  // namespace dwconv3d::cpu
