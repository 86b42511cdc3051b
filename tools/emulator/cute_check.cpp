// Compares the emulator's fragment maps with CuTe's layouts for the same instructions, so that the
// emulator and the kernels cannot share one wrong idea of them.
#include <cstdio>

#if __has_include(<cute/tensor.hpp>)
#include <cute/tensor.hpp>

#include "fragments.h"

namespace {

int compared = 0;
int mismatches = 0;

void expect(const char* what, int lane, int i, int ours, int theirs) {
  ++compared;
  if (ours == theirs) return;
  ++mismatches;
  std::printf("%s, lane %d, element %d: %d here, %d in CuTe\n", what, lane, i, ours, theirs);
}

// CuTe maps (lane, element) to a column-major index: of (M, K) for A, (N, K) for B, (M, N) for C.
template <typename Instruction>
void check_mma() {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const auto a = emulator::a_element(lane, i);
      expect("A", lane, i, a.row + 16 * a.column, typename Traits::ALayout{}(lane, i));
      if (i >= 4) continue;
      const auto b = emulator::b_element(lane, i), c = emulator::c_element(lane, i);
      expect("B", lane, i, b.column + 8 * b.row, typename Traits::BLayout{}(lane, i));
      expect("C", lane, i, c.row + 16 * c.column, typename Traits::CLayout{}(lane, i));
    }
  }
}

// Both of CuTe's layouts map (lane, bit) to the same numbering of the bits that move.
template <typename Instruction>
void check_ldmatrix(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const auto from = emulator::loaded_element(lane, i, transposed);
      expect(transposed ? "ldmatrix.trans" : "ldmatrix", lane, i,
             typename Traits::SrcLayout{}(from.row, 16 * from.column),
             typename Traits::DstLayout{}(lane, 16 * i));
    }
  }
}

}  // namespace

int main() {
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>();
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  check_ldmatrix<cute::SM75_U32x4_LDSM_N>(false);
  check_ldmatrix<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d compared, %d mismatches\n", compared, mismatches);
  return mismatches == 0 ? 0 : 1;
}
#else
int main() {
  std::puts("CuTe's headers are not on the include path");
  return 2;
}
#endif
