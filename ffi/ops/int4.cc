#include <vector>

#include "ffi/ops/apart.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/int4/params.h"

namespace kernrt::ffi {
namespace {

using four_bit::Format;
using four_bit::kPerWord;
using four_bit::kRun;

constexpr int64_t kMaxSide = 1 << 30;

void expect_integers(const Tensor& tensor, DLDataTypeCode code, uint8_t bits) {
  const DLDataType expected{static_cast<uint8_t>(code), bits, 1};
  if (same_type(tensor.dtype(), expected)) return;
  fail(ErrorKind::kType, tensor.name(), " has dtype ", TypeName{tensor.dtype()}, ", expected ",
       TypeName{expected});
}

four_bit::Matrices matrices_of(const Tensor& tensor) {
  return {rows_of(tensor, 2), tensor.stride(-2), tensor.stride(-1)};
}

struct PackInt4 {
  static constexpr const char* kName = "pack_int4";
  Tensor values, out;

  void declare(Declaration& op) const {
    op.doc("Packs 4-bit weights eight to a word, in the layout that linear takes.");
    op.input("values", values, "[..., N, K], uint8 from 0 to 15; K is a multiple of 32").rowwise();
    op.output("out", out, "[..., N, K / 8], int32").rowwise();
  }

  void run(Call& call) const {
    expect_integers(values, kDLUInt, 8);
    expect_integers(out, kDLInt, 32);
    values.expect_dense_rows();
    const int64_t depth = values.size(-1);
    require(depth % kRun == 0 && depth <= kMaxSide, "values has shape ", values.shape(),
            ", expected a last axis that is a multiple of 32, up to 2^30");
    out.expect_dense_rows();
    expect_leading_axes_of(out, 1, values, 1);
    require(out.size(-1) == depth / kPerWord, "out has shape ", out.shape(), ", expected a last axis of ",
            depth / kPerWord, " words");
    const four_bit::PackParams params{count_rows(values, 1), static_cast<int32_t>(depth / kRun),
                                      rows_of(values, 1), rows_of(out, 1)};
    if (call.checks_values()) check_values(rows_on_host(call, values, params.values), params.rows, depth);
    call.launch(params);
  }

 private:
  static void check_values(const Rows& on_host, int32_t rows, int64_t depth) {
    for (int32_t row = 0; row < rows; ++row) {
      const uint8_t* stored = on_host.at<const uint8_t>(row);
      uint8_t largest = 0;
      for (int64_t at = 0; at < depth; ++at) largest = greater(largest, stored[at]);
      require(largest <= four_bit::kLargest, "values holds ", int{largest}, " in row ", row,
              ", expected 0 to 15");
    }
  }
};

// The three arrays of a quantised layer.
template <Format kFormat>
struct CheckpointArguments {
  static constexpr bool kIsAwq = kFormat == Format::kAwq;
  static constexpr const char* kWeightAxes = kIsAwq ? "[..., K, N / 8]" : "[..., K / 8, N]";
  Tensor qweight, scales, qzeros;

  void declare_checkpoint(Declaration& op) const {
    op.input("qweight", qweight, kIsAwq ? "[..., K, N / 8], int32" : "[..., K / 8, N], int32");
    op.input("scales", scales, "[..., groups, N], float16 or bfloat16");
    op.input("qzeros", qzeros, "[..., groups, N / 8], int32");
  }

  // A group's size must be a multiple of `group_step`.
  four_bit::Checkpoint checkpoint(int group_step) const {
    expect_integers(qweight, kDLInt, 32);
    expect_integers(qzeros, kDLInt, 32);
    const DType dtype = scale_type();
    require(qweight.ndim() >= 2, "qweight has shape ", qweight.shape(), ", expected ", kWeightAxes);
    constexpr int kRowValues = kIsAwq ? 1 : kPerWord, kColumnValues = kPerWord / kRowValues;
    const int32_t matrices = count_rows(qweight, 2);
    require(qweight.size(-2) <= kMaxSide / kRowValues / greater(matrices, 1) &&
                qweight.size(-1) <= kMaxSide / kColumnValues,
            "qweight has shape ", qweight.shape(),
            ", expected at most 2^30 for N, and for K over all matrices");
    const auto depth = static_cast<int32_t>(qweight.size(-2) * kRowValues);
    const auto columns = static_cast<int32_t>(qweight.size(-1) * kColumnValues);
    require(depth % group_step == 0 && columns % kPerWord == 0, "qweight has shape ", qweight.shape(),
            ", expected ", kWeightAxes, " with K a multiple of ", group_step, " and N of 8");

    require(scales.ndim() >= 2, "scales has shape ", scales.shape(), ", expected [..., groups, N]");
    const int64_t groups = scales.size(-2);
    expect_matrices(scales, groups, columns, "[..., groups, N]");
    require(depth == 0 ? groups == 0 : groups > 0 && depth / group_step % groups == 0, "scales has shape ",
            scales.shape(), ", expected K = ", depth, " in equal groups of a multiple of ", group_step);
    expect_matrices(qzeros, groups, columns / kPerWord, "[..., groups, N / 8]");
    const Divisor group_size(depth == 0 ? group_step : static_cast<int32_t>(depth / groups));
    return {kFormat,
            dtype,
            matrices,
            depth,
            columns,
            group_size,
            matrices_of(qweight),
            matrices_of(scales),
            matrices_of(qzeros)};
  }

  void expect_matrices(const Tensor& tensor, int64_t rows, int64_t columns, const char* axes) const {
    require(tensor.ndim() >= 2 && tensor.size(-2) == rows && tensor.size(-1) == columns, tensor.name(),
            " has shape ", tensor.shape(), ", expected ", axes, " = [..., ", rows, ", ", columns, "]");
    expect_leading_axes_of(tensor, 2, qweight, 2);
  }

  void expect_apart_from_checkpoint(const Call& call, const Tensor& output) const {
    for (const Tensor* input : {&qweight, &scales, &qzeros}) expect_apart(call, output, *input);
  }

 private:
  DType scale_type() const {
    for (DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      if (same_type(scales.dtype(), to_dlpack(dtype))) return dtype;
    }
    fail(ErrorKind::kType, "scales has dtype ", TypeName{scales.dtype()}, ", expected float16 or bfloat16");
  }
};

template <Format kFormat>
struct Repacking : CheckpointArguments<kFormat> {
  Tensor weight, weight_scale, weight_zero;

  void declare_results(Declaration& op) const {
    op.output("weight", weight, "[..., N, K / 8], int32");
    op.output("weight_scale", weight_scale, "[..., N, groups], of the dtype of scales");
    op.output("weight_zero", weight_zero, "[..., N, groups], int8");
  }

  four_bit::RepackParams checked_params(const Call& call) const {
    const four_bit::Checkpoint source = this->checkpoint(kRun);
    expect_integers(weight, kDLInt, 32);
    weight_scale.expect_type_of(this->scales);
    expect_integers(weight_zero, kDLInt, 8);
    this->expect_matrices(weight, source.columns, source.depth / kPerWord, "[..., N, K / 8]");
    weight.expect_dense_rows();
    for (const Tensor* factors : {&weight_scale, &weight_zero})
      this->expect_matrices(*factors, source.columns, this->scales.size(-2), "[..., N, groups]");
    for (const Tensor* output : {&weight, &weight_scale}) this->expect_apart_from_checkpoint(call, *output);
    return {.source = source,
            .weight = matrices_of(weight),
            .weight_scale = matrices_of(weight_scale),
            .weight_zero = matrices_of(weight_zero)};
  }
};

struct RepackAwq : Repacking<Format::kAwq> {
  static constexpr const char* kName = "repack_awq";

  void declare(Declaration& op) const {
    op.doc("Turns a layer of an AWQ checkpoint into what linear takes. A group is a multiple of 32 along K.");
    declare_checkpoint(op);
    declare_results(op);
  }

  void run(Call& call) const { call.launch(checked_params(call)); }
};

struct RepackGptq : Repacking<Format::kGptq> {
  static constexpr const char* kName = "repack_gptq";
  Tensor order;
  int64_t zero_offset = 1;

  void declare(Declaration& op) const {
    op.doc("Turns a layer of a GPTQ checkpoint into what linear takes. A group is a multiple of 32 along K.");
    declare_checkpoint(op);
    op.input("order", order, "[K], int32 or int64: packed column k is the checkpoint's order[k]").optional();
    declare_results(op);
    op.option("zero_offset", zero_offset, "added to each stored zero point, modulo 16: 1, or 0 for gptq_v2");
  }

  void run(Call& call) const {
    four_bit::RepackParams params = checked_params(call);
    require(zero_offset == 0 || zero_offset == 1, "zero_offset is ", zero_offset, ", expected 0 or 1");
    params.zero_offset = static_cast<int32_t>(zero_offset);
    if (order) {
      order.expect_shape({params.source.depth}, "[K]");
      params.order = order.indices();
      if (call.checks_values()) check_order(call.indices_on_host(order), params);
    }
    call.launch(params);
  }

 private:
  // g_idx itself, passed by mistake, would be in range.
  static void check_order(const IndexArray& on_host, const four_bit::RepackParams& params) {
    std::vector<bool> taken(params.source.depth);
    for (int32_t at = 0; at < params.source.depth; ++at) {
      require(params.is_in_depth(on_host[at]) && !taken[on_host[at]], "order holds ", on_host[at], " at ", at,
              ", expected each of 0 to ", params.source.depth - 1, " once, as argsort(g_idx) gives");
      taken[on_host[at]] = true;
    }
  }
};

struct DequantizeAwq : CheckpointArguments<Format::kAwq> {
  static constexpr const char* kName = "dequantize_awq";
  Tensor out;

  void declare(Declaration& op) const {
    op.doc("The weights of a layer of an AWQ checkpoint: (value - zero point) * scale, rounded once.");
    declare_checkpoint(op);
    op.output("out", out, "[..., K, N], of the dtype of scales");
  }

  void run(Call& call) const {
    const four_bit::Checkpoint source = checkpoint(1);
    out.expect_type_of(scales);
    expect_matrices(out, source.depth, source.columns, "[..., K, N]");
    out.expect_dense_rows();
    expect_apart_from_checkpoint(call, out);
    call.launch(four_bit::DequantizeParams{
        .source = source,
        .out = matrices_of(out),
        .strips_of_matrix =
            Divisor(greater(ceil_div(source.depth, four_bit::DequantizeParams::kStripRows), 1)),
        .aligned = scales.stride(-1) == 1 && is_in_packs(scales) && is_in_packs(out),
    });
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(pack_int4, kernrt::ffi::PackInt4);
KERNRT_EXPORT_OP(repack_awq, kernrt::ffi::RepackAwq);
KERNRT_EXPORT_OP(repack_gptq, kernrt::ffi::RepackGptq);
KERNRT_EXPORT_OP(dequantize_awq, kernrt::ffi::DequantizeAwq);
