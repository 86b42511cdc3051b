// mma.m16n8k16. PTX leaves its rounding open, so this takes a poor one: products are exact, but are
// added eight at a time, each truncated one bit below the last place of the largest term.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "fragments.h"
#include "machine.h"

namespace emulator {
namespace {

constexpr int kBlock = 8;

float accumulate(float start, const std::array<double, kBlock>& products) {
  double largest = std::abs(start), sum = start;
  for (const double product : products) {
    largest = std::max(largest, std::abs(product));
    sum += product;
  }
  if (largest == 0 || !std::isfinite(sum)) return static_cast<float>(sum);
  const auto power = std::bit_cast<double>(std::bit_cast<uint64_t>(largest) >> 52 << 52);
  const double unit =
      power * (settings().mma_fault == MmaFault::kCoarseRounding ? 0x1p-14 : 0x1p-24);
  const double per_unit = 1 / unit;
  sum = std::trunc(start * per_unit);
  for (const double product : products) sum += std::trunc(product * per_unit);
  // Dropping the 29 bits that a float lacks rounds towards zero.
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(sum * unit) >> 29 << 29));
}

}  // namespace

void multiply_fragments(float (*widen)(uint32_t), float (&c)[4], const LaneWords& operands) {
  if (settings().device.architecture < 80) fault("mma.m16n8k16 needs sm_80", 0);
  // Lanes leave the exchange one after another, and the first gathers the matrices for them all.
  static float a[16][16], b[16][8];
  static int64_t gathered_at = -1;
  const WarpWords& warp = exchange(Collective::kMultiplyMatrices, operands);
  if (gathered_at != exchanges_so_far()) {
    gathered_at = exchanges_so_far();
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int i = 0; i < 12; ++i) {
        const float value = widen(warp[lane][i / 2] >> 16 * (i % 2) & 0xffff);
        const Element at = i < 8 ? a_element(lane, i) : b_element(lane, i - 8);
        (i < 8 ? a[at.row][at.column] : b[at.row][at.column]) = value;
      }
    }
  }

  for (int i = 0; i < 4; ++i) {
    const bool swapped = settings().mma_fault == MmaFault::kSwappedColumns;
    const Element at = c_element(running.thread % kWarp, swapped ? i ^ 1 : i);
    for (int first = 0; first < 16; first += kBlock) {
      std::array<double, kBlock> products{};
      for (int k = 0; k < kBlock; ++k) {
        products[k] = double{a[at.row][first + k]} * b[first + k][at.column];
      }
      c[i] = accumulate(c[i], products);
    }
  }
}

}  // namespace emulator
