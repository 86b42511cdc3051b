// Which matrix element each lane of a warp holds, after the PTX ISA manual's sections "Matrix
// Fragments for mma.m16n8k16 with floating point type" and "ldmatrix". cute_check.cpp compares
// these maps with CuTe's. Element i of a lane is half i % 2 of its register i / 2, or its i-th
// float.
#pragma once

namespace emulator {

struct Element {
  int row;
  int column;
};

// A is 16 x 16, with 8 elements a lane.
constexpr Element a_element(int lane, int i) {
  return {lane / 4 + (i / 2 % 2) * 8, lane % 4 * 2 + i % 2 + (i / 4) * 8};
}

// B is 16 x 8, with 4.
constexpr Element b_element(int lane, int i) {
  return {lane % 4 * 2 + i % 2 + (i / 2) * 8, lane / 4};
}

// C and D are 16 x 8, with 4.
constexpr Element c_element(int lane, int i) {
  return {lane / 4 + (i / 2) * 8, lane % 4 * 2 + i % 2};
}

// ldmatrix.x4: `row` is the lane that named the row, and `column` the element within it.
constexpr Element loaded_element(int lane, int i, bool transposed) {
  const int matrix = i / 2, major = lane / 4, minor = lane % 4 * 2 + i % 2;
  return transposed ? Element{8 * matrix + minor, major} : Element{8 * matrix + major, minor};
}

}  // namespace emulator
