#include "ffi/ops/linear_arguments.h"

#include <bit>
#include <cfloat>

#include "ffi/ops/apart.h"
#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {
namespace {

using gemm::Element;

constexpr DLDataType kInt8{kDLInt, 8, 1}, kInt32{kDLInt, 32, 1};
constexpr int kValuesPerWord = 8;
// A sum of this many products of -128 and -128 is 2^31.
constexpr int32_t kInt8DepthLimit = 1 << 17;

Element element_of_x(const Tensor& x) {
  if (same_type(x.dtype(), kInt8)) return Element::kInt8;
  for (DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kE4M3, DType::kE5M2, DType::kFloat32}) {
    if (same_type(x.dtype(), to_dlpack(dtype))) return element_of(dtype);
  }
  fail(ErrorKind::kType, "x has dtype ", TypeName{x.dtype()},
       ", expected float16, bfloat16, float32, float8_e4m3fn, float8_e5m2 or int8");
}

Element element_of_weight(const Tensor& weight, const Tensor& x, Element of_x) {
  if (same_type(weight.dtype(), x.dtype())) return of_x;
  const char* alternative = "";
  if (gemm::is_16bit(of_x)) {
    if (same_type(weight.dtype(), kInt32)) return Element::kInt4;
    alternative = ", or int32 of packed 4-bit values";
  } else if (gemm::is_fp8(of_x)) {
    const DType other = of_x == Element::kE4M3 ? DType::kE5M2 : DType::kE4M3;
    if (same_type(weight.dtype(), to_dlpack(other))) return element_of(other);
    alternative = ", or the other FP8 type";
  }
  fail(ErrorKind::kType, weight.name(), " has dtype ", TypeName{weight.dtype()}, ", expected that of x, ",
       TypeName{x.dtype()}, alternative);
}

void expect_aligned_rows(const Tensor& operand) {
  require(
      operand.rows_aligned_to(16), operand.name(), " has shape ", operand.shape(),
      " and rows that do not all start on a multiple of 16 bytes, which a quantised product needs on a GPU");
}

// How finely factors may vary over the last two axes of their operand.
struct Granularity {
  bool by_row, by_block_of_rows;
  int64_t blocks_of_depth;
};

[[noreturn]] void refuse_shape(const Tensor& factors, const Tensor& operand, const Granularity& granularity) {
  std::vector<int64_t> finest(operand.shape().values, operand.shape().values + operand.ndim());
  finest.back() = granularity.blocks_of_depth;
  std::vector<int64_t> by_blocks = finest;
  if (operand.ndim() > 1) by_blocks.end()[-2] = ceil_div(operand.size(-2), gemm::kBlock);
  std::ostringstream forms;
  if (granularity.by_row) forms << Dims{finest.data(), operand.ndim()};
  if (granularity.by_row && granularity.by_block_of_rows) forms << " or ";
  if (granularity.by_block_of_rows) forms << Dims{by_blocks.data(), operand.ndim()};
  fail(ErrorKind::kValue, factors.name(), " has shape ", factors.shape(), ", expected ", forms.str(), " for ",
       operand.name(), " of shape ", operand.shape(), "; any axis may be 1, and the last ones left off");
}

gemm::Factors checked_factors(const Tensor& factors, Element element, const Tensor& operand,
                              const Granularity& granularity) {
  const int row_axis = operand.ndim() - 2, depth_axis = operand.ndim() - 1;
  bool rows_share = !granularity.by_row;
  for (int axis = 0; axis < factors.ndim(); ++axis) {
    const int64_t size = factors.size(axis);
    if (size == 1) continue;
    bool fits = axis < row_axis ? size == operand.size(axis)
                                : axis == depth_axis && size == granularity.blocks_of_depth;
    if (axis == row_axis) {
      rows_share = !granularity.by_row || size != operand.size(axis);
      fits =
          !rows_share || (granularity.by_block_of_rows && size == ceil_div(operand.size(axis), gemm::kBlock));
    }
    if (!fits) refuse_shape(factors, operand, granularity);
  }
  return {.data = factors.data(),
          .element = element,
          .row_shift = rows_share ? std::countr_zero(unsigned{gemm::kBlock}) : 0,
          .matrix_stride = factor_stride(factors, row_axis - 1),
          .row_stride = factor_stride(factors, row_axis),
          .block_stride = factor_stride(factors, depth_axis)};
}

double checked_number(const char* name, double scale, const Tensor& scales) {
  require(scale >= 0 && scale <= FLT_MAX, name, " is ", scale, ", expected a finite number, 0 or more");
  if (scales) {
    require(scale == 1, name, " is ", scale, " and ", scales.name(), " is given, expected only one of them");
    scales.expect_type(DType::kFloat32);
  }
  return scale;
}

}  // namespace

void LinearArguments::declare_factors(Declaration& op, const char* bias_doc, bool is_rowwise) const {
  op.input("bias", bias, bias_doc).optional();
  op.option("x_scale", x_scale, "of an 8-bit x: real = stored * scale");
  Argument& scales_of_x = op.input("x_scales", x_scales,
                                   "in place of the number: float32, with any strides. Its axes are those of "
                                   "x, with one element for "
                                   "the last or for each block of it. An axis of size 1 broadcasts, as do "
                                   "last axes that are left off")
                              .optional();
  if (is_rowwise) scales_of_x.rowwise();
  op.option("weight_scale", weight_scale, "of an 8-bit weight");
  op.input("weight_scales", weight_scales,
           "in place of the number: to the weight as x_scales is to x. A 4-bit weight needs it, in x's dtype")
      .optional();
  op.input("weight_zero", weight_zero,
           "of a 4-bit weight: int8, shaped as weight_scales may be; without it, 8")
      .optional();
  op.option("block_rows", block_rows, "the rows of the weight that share a scale: 128 for FP8, 1 for 4 bits");
  op.option("block_depth", block_depth,
            "the elements of a row that share a scale: 128 for FP8, a multiple of 32 for 4 bits. Both are 0 "
            "without blocks");
  options.declare(op);
}

gemm::Params LinearArguments::checked(const Call& call) const {
  gemm::Params params = checked_inputs(call);
  const Element element = checked_out_element(params);
  expect_result(call, out, params.columns);
  params.out = {out.data(), element, 0, out.ndim() > 1 ? out.stride(-2) : 0};
  return params;
}

gemm::Params LinearArguments::checked_inputs(const Call& call) const {
  gemm::Params params;
  read_operands(call, params);
  if (params.weight.element == Element::kInt4) {
    read_4bit_scales(params);
  } else {
    refuse(weight_zero ? "weight_zero" : nullptr, "4-bit");
    if (gemm::bits_of(params.weight.element) == 8) {
      read_8bit_scales(params);
    } else {
      refuse(given_x_scale(), "8-bit");
      refuse(given_weight_scale(), "8-bit or 4-bit");
      refuse(has_block() ? "block" : nullptr, "FP8 or 4-bit");
    }
  }
  params.bias = checked_bias(params.columns);
  options.apply(params);
  return params;
}

void LinearArguments::expect_result(const Call& call, const Tensor& result, int32_t width) const {
  require(result.ndim() > 0 && has_leading_axes_of(result, 1, x, 1) && result.size(-1) == width,
          "out has shape ", result.shape(), ", expected the leading axes of x, ",
          Dims{x.shape().values, x.ndim() - 1}, ", and then ", width);
  result.expect_dense_rows();
  expect_apart_from_inputs(call, result);
}

void LinearArguments::expect_apart_from_inputs(const Call& call, const Tensor& result) const {
  for (const Tensor* input : {&x, &weight, &bias, &x_scales, &weight_scales, &weight_zero}) {
    expect_apart(call, result, *input);
  }
}

ProductAxis LinearArguments::leading_axis(const gemm::Params& params, int axis, int64_t out_stride) const {
  ProductAxis leading{x.size(axis), {}};
  leading.strides[ProductAxis::kX] = x.stride(axis) * x.element_bytes();
  leading.strides[ProductAxis::kXScale] = params.x_scale ? factor_stride(x_scales, axis) : 0;
  leading.strides[ProductAxis::kOut] = out_stride;
  return leading;
}

void LinearArguments::read_operands(const Call& call, gemm::Params& params) const {
  const Element of_x = element_of_x(x), of_weight = element_of_weight(weight, x, of_x);
  x.expect_dense_rows();
  checked_extent(x, count_rows(x, 1), "rows");
  params.tokens = x.ndim() > 1 ? checked_extent(x, x.size(-2), "rows") : 1;
  params.depth = checked_extent(x, x.size(-1), "elements a row");
  params.columns = checked_extent(weight, weight.size(-2), "rows");
  if (of_weight == Element::kInt4) {
    require(params.depth % gemm::kInt4Run == 0, "x has shape ", x.shape(),
            ", expected rows of a multiple of 32 elements for 4-bit weights");
    require(weight.size(-1) == params.depth / kValuesPerWord, weight.name(), " has shape ", weight.shape(),
            ", expected rows of K / 8 = ", params.depth / kValuesPerWord, " words");
  } else {
    require(weight.size(-1) == params.depth, weight.name(), " has shape ", weight.shape(),
            ", expected rows as long as those of x, K = ", params.depth);
  }
  require(of_x != Element::kInt8 || params.depth < kInt8DepthLimit, "x has shape ", x.shape(),
          ", expected int8 rows of fewer than 2^17 elements, whose sums fit in int32");
  if (gemm::bits_of(of_weight) <= 8) {
    weight.expect_dense_rows();
    if (call.on_gpu()) {
      expect_aligned_rows(x);
      expect_aligned_rows(weight);
    }
  }
  params.x = matrices_of(x, of_x, true);
  params.weight = matrices_of(weight, of_weight, true);
  if (weight.ndim() == 3) params.weight.matrix_bytes = weight.stride(0) * weight.element_bytes();
}

Element LinearArguments::checked_out_element(const gemm::Params& params) const {
  if (!same_type(out.dtype(), kInt32)) return element_of(out.float_type());
  if (params.x.element != Element::kInt8 || given_x_scale() || given_weight_scale() || bias) {
    fail(ErrorKind::kType,
         "out has dtype int32, expected float16, bfloat16 or float32 unless x is int8 with no scales and no "
         "bias");
  }
  return Element::kInt32;
}

void LinearArguments::read_8bit_scales(gemm::Params& params) const {
  const double alpha = checked_number("x_scale", x_scale, x_scales) *
                       checked_number("weight_scale", weight_scale, weight_scales);
  require(alpha <= FLT_MAX, "x_scale * weight_scale is ", alpha,
          ", expected a number that is finite in float32");
  params.alpha = static_cast<float>(alpha);
  params.blocked = has_block();
  if (params.blocked) {
    refuse(gemm::is_fp8(params.weight.element) ? nullptr : "block", "FP8 or 4-bit");
    require(block_rows == gemm::kBlock && block_depth == gemm::kBlock, "block is (", block_rows, ", ",
            block_depth, "), expected (128, 128) for FP8");
    require(bool{weight_scales}, "block is given, and weight_scale is no array; expected one for each block");
  }
  const int64_t blocks = params.blocked ? ceil_div(params.depth, gemm::kBlock) : 1;
  if (x_scales) {
    params.x_scale = checked_factors(x_scales, Element::kFloat32, x, {true, params.blocked, blocks});
    params.x_scale.matrix_stride = 0;  // the leading axes of x are the caller's
  }
  if (weight_scales) {
    params.weight_scale =
        checked_factors(weight_scales, Element::kFloat32, weight, {!params.blocked, params.blocked, blocks});
  }
}

void LinearArguments::read_4bit_scales(gemm::Params& params) const {
  refuse(given_x_scale(), "8-bit");
  require(weight_scales && weight_scale == 1, "weight_scale is missing or a number, expected an array of ",
          TypeName{x.dtype()}, " for 4-bit weights");
  weight_scales.expect_type_of(x);
  require(!has_block() || (block_rows == 1 && block_depth > 0 && block_depth % gemm::kInt4Run == 0),
          "block is (", block_rows, ", ", block_depth, "), expected (1, a multiple of 32) for 4-bit weights");
  const int64_t whole_row = greater(params.depth, gemm::kInt4Run);
  params.group_size = static_cast<int32_t>(has_block() ? lesser(block_depth, whole_row) : whole_row);
  const Granularity groups{true, false, has_block() ? ceil_div<int64_t>(params.depth, params.group_size) : 1};
  params.weight_scale = checked_factors(weight_scales, params.x.element, weight, groups);
  if (!weight_zero) return;
  if (!same_type(weight_zero.dtype(), kInt8)) {
    fail(ErrorKind::kType, "weight_zero has dtype ", TypeName{weight_zero.dtype()}, ", expected int8");
  }
  params.weight_zero = checked_factors(weight_zero, Element::kInt8, weight, groups);
}

gemm::Factors LinearArguments::checked_bias(int32_t columns) const {
  if (!bias) return {};
  const Element element = element_of(bias.float_type());
  const bool has_matrices = weight.ndim() == 3 && bias.ndim() == 2;
  if (!has_matrices) {
    bias.expect_shape({columns}, "[N]");
  } else {
    bias.expect_shape({bias.size(0) == 1 ? 1 : weight.size(0), columns}, "[matrices, N]");
  }
  return {.data = bias.data(),
          .element = element,
          .matrix_stride = has_matrices ? bias.stride(0) : 0,
          .row_stride = bias.stride(-1)};
}

void LinearArguments::refuse(const char* given, const char* needs) const {
  if (given == nullptr) return;
  fail(ErrorKind::kValue, given, " is given and ", weight.name(), " has dtype ", TypeName{weight.dtype()},
       ", expected it only with ", needs, " weights");
}

}  // namespace kernrt::ffi
