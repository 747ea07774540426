#include "ffi/ops/seeds.h"

#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {
namespace {

IntegerRows::Type integer_type(const Tensor& tensor) {
  const DLDataType dtype = tensor.dtype();
  if (same_type(dtype, {kDLInt, 32, 1})) return IntegerRows::Type::kInt32;
  if (same_type(dtype, {kDLUInt, 32, 1})) return IntegerRows::Type::kUInt32;
  if (same_type(dtype, {kDLInt, 64, 1}) || same_type(dtype, {kDLUInt, 64, 1}))
    return IntegerRows::Type::k64Bit;
  fail(ErrorKind::kType, tensor.name(), " has dtype ", TypeName{dtype},
       ", expected int32, int64, uint32 or uint64");
}

IntegerRows integer_rows_of(const Tensor& tensor) {
  return tensor ? IntegerRows{rows_of(tensor, 0), integer_type(tensor)} : IntegerRows{};
}

}  // namespace

void SeedArguments::declare(Declaration& op) const {
  op.option("seed", seed, "any 64 bits; a seed that rows share is mixed with the row's number");
  op.input("seeds", seeds, "in place of seed: one element or one a row, of 32- or 64-bit integers")
      .optional();
  op.option("offset", offset, "any 64 bits; advance it for each draw with the same seed");
  op.input("offsets", offsets, "in place of offset: one element or one a row, of 32- or 64-bit integers")
      .optional();
}

Seeds SeedArguments::checked(const Tensor& result) const {
  check_row_option("seed", seed, SeedArguments{}.seed, seeds, result);
  check_row_option("offset", offset, SeedArguments{}.offset, offsets, result);
  return {seed, offset, !seeds || seeds.numel() == 1, integer_rows_of(seeds), integer_rows_of(offsets)};
}

void expect_one_or_one_a_row(const Tensor& array, const Tensor& result) {
  require(array.numel() == 1 || has_leading_axes_of(array, 0, result, 0), array.name(), " has shape ",
          array.shape(), ", expected one element or one a row, ", result.shape());
}

}  // namespace kernrt::ffi
