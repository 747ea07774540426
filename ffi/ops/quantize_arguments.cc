#include "ffi/ops/quantize_arguments.h"

#include "ffi/ops/row_layout.h"

namespace kernrt::ffi {
namespace {

using quantize::Format;
using quantize::Scaling;

Format format_of(const Tensor& out) {
  if (same_type(out.dtype(), to_dlpack(DType::kE4M3))) return Format::kE4M3;
  if (same_type(out.dtype(), to_dlpack(DType::kE5M2))) return Format::kE5M2;
  if (same_type(out.dtype(), {kDLInt, 8, 1})) return Format::kInt8;
  fail(ErrorKind::kType, "out has dtype ", TypeName{out.dtype()},
       ", expected float8_e4m3fn, float8_e5m2 or int8");
}

}  // namespace

quantize::Target checked_output(const Tensor& out, RowShape& shape) {
  const Format format = format_of(out);
  out.expect_dense_rows();
  shape.aligned = shape.aligned && out.rows_aligned_to(shape.pack());
  return {.format = format, .range = quantize::range_of(format), .out = rows_of(out, 1)};
}

// The common check lets an output be the first columns of an input of its dtype.
void expect_scales_apart(const Call& call, const Tensor& out_scales, const Tensor& x) {
  require(call.is_dry_run() || !certainly_overlap(out_scales, x), "out_scales overlaps ", x.name(),
          ", expected separate memory");
}

void QuantizeArguments::declare(Declaration& op) const {
  op.output("out", out, "[..., width], float8_e4m3fn, float8_e5m2 or int8").rowwise();
  op.output("out_scales", out_scales,
            "[..., groups], float32, with any strides; without it no scale is computed, and the given one is "
            "used")
      .optional()
      .rowwise();
  op.option("group_size", group_size, "the elements of a row that share a computed scale, or 0 for all");
  op.option("scale", scale, "the given scale: real = stored * scale");
  op.input("scales", scales, "in place of the number: float32, one element").optional();
}

quantize::Target QuantizeArguments::checked(Call& call, const Tensor& x, RowShape& shape) const {
  quantize::Target target = checked_output(out, shape);
  if (!out_scales) {
    require(group_size == 0, "group_size is ", group_size,
            " and out_scales is missing, expected both or neither");
    target.scaling = Scaling::kGiven;
    target.given = checked_given_scale(call);
    return target;
  }
  require(scale == 1 && !scales, scales ? "scales" : "scale",
          " and out_scales are both given, expected only one of them");
  require(group_size >= 0, "group_size is ", group_size, ", expected 1 or more, or 0 for whole rows");
  const int64_t groups = group_size == 0 ? 1 : shape.width / group_size + (shape.width % group_size != 0);
  out_scales.expect_type(DType::kFloat32);
  require(out_scales.ndim() > 0 && has_leading_axes_of(out_scales, 1, x, 1) && out_scales.size(-1) == groups,
          "out_scales has shape ", out_scales.shape(), ", expected the leading axes of x, ",
          Dims{x.shape().values, x.ndim() - 1}, ", and then ", groups);
  expect_scales_apart(call, out_scales, x);
  // Empty rows have no group, and so no work.
  if (groups == 0) shape.rows = 0;
  target.scaling = groups > 1 ? Scaling::kPerGroup : Scaling::kPerRow;
  target.group_size = group_size;
  target.scale_stride = out_scales.stride(-1);
  target.scales = rows_of(out_scales, 1);
  return target;
}

HeadScale QuantizeArguments::checked_given_scale(Call& call) const {
  if (!scales) {
    require(scale >= 0 && scale <= FLT_MAX, "scale is ", scale, ", expected a finite number, 0 or more");
    return {.scalar = static_cast<float>(scale)};
  }
  require(scale == 1, "scale is ", scale, " and scales is given, expected only one of them");
  scales.expect_type(DType::kFloat32);
  require(scales.numel() == 1, "scales has shape ", scales.shape(), ", expected one element");
  if (call.checks_values()) {
    const float value = *static_cast<const float*>(call.on_host(scales));
    require(is_scale(value), "scales holds ", value, ", expected a finite number, 0 or more");
  }
  return {scales.data<const float>()};
}

}  // namespace kernrt::ffi
