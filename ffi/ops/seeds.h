// The seed and offset of an op that draws, each a scalar or an array.
#pragma once

#include "ffi/runtime/declaration.h"
#include "kernels/common/random.h"

namespace kernrt::ffi {

// A member of the op's struct.
struct SeedArguments {
  Tensor seeds, offsets;
  int64_t seed = 0;
  int64_t offset = 0;

  // Declares seed, seeds, offset and offsets, in that order.
  void declare(Declaration& op) const;
  // `result` is any tensor with one element for each row that draws.
  Seeds checked(const Tensor& result) const;
};

// An array that stands in for a scalar option has one element, or the shape of `result`.
void expect_one_or_one_a_row(const Tensor& array, const Tensor& result);

// The same, and that the scalar was left `unset`. The array may be absent.
template <class Scalar>
void check_row_option(const char* name, Scalar scalar, Scalar unset, const Tensor& array,
                      const Tensor& result) {
  if (!array) return;
  require(scalar == unset, name, " is ", scalar, " and ", array.name(),
          " is given, expected only one of them");
  expect_one_or_one_a_row(array, result);
}

}  // namespace kernrt::ffi
