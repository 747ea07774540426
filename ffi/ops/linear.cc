#include "ffi/ops/apart.h"
#include "ffi/ops/linear_arguments.h"
#include "ffi/runtime/export.h"
#include "kernels/gemm/segments.h"

namespace kernrt::ffi {
namespace {

// Nothing if it has gaps, since a prefetch of those would be wasted.
gemm::Bytes dense_bytes(const Tensor& tensor) {
  if (!tensor) return {};
  const auto [begin, end] = tensor.extent();
  if (end - begin > tensor.numel() * tensor.element_bytes()) return {};
  return {tensor.data<char>() + begin, end - begin};
}

struct Linear : LinearArguments {
  static constexpr const char* kName = "linear";
  Tensor next_weight;

  void declare(Declaration& op) const {
    op.doc("out = x @ weight.T + bias, after scales have dequantised both.");
    op.input("x", x, "[..., K]: float16, bfloat16, float32, float8_e4m3fn, float8_e5m2 or int8").rowwise();
    op.input(
        "weight", weight,
        "[N, K], or [B, N, K] for x of [..., B, M, K]. It has x's dtype, or the other FP8 type. Beside a "
        "16-bit x it may be int32, with K / 8 words of packed 4-bit values");
    op.output("out", out, "[..., N], float16, bfloat16 or float32; or int32, the plain sums of int8")
        .rowwise();
    declare_factors(op, "[N] or [B, N], float16, bfloat16 or float32, with any strides", /*is_rowwise=*/true);
    op.input("next_weight", next_weight,
             "that of the product which follows, of any dtype and shape. It changes no result, but a part "
             "may be drawn into the cache")
        .optional();
  }

  void run(Call& call) const {
    require(weight.ndim() == 2 || weight.ndim() == 3, "weight has shape ", weight.shape(),
            ", expected [N, K] or [B, N, K]");
    if (weight.ndim() == 3) {
      require(x.ndim() >= 3 && x.size(-3) == weight.size(0), "x has shape ", x.shape(),
              ", expected [..., B, M, K] with the B of weight, ", weight.size(0));
    }
    gemm::Params params = checked(call);
    expect_apart(call, out, next_weight);
    if (out.numel() == 0) return;
    params.next_weight = dense_bytes(next_weight);

    ProductLaunches launches(params);
    for (int axis = x.ndim() - 3; axis >= 0; --axis) {
      ProductAxis leading = leading_axis(params, axis, out.stride(axis));
      if (axis == x.ndim() - 3) {
        leading.strides[ProductAxis::kWeight] = params.weight.matrix_bytes;
        leading.strides[ProductAxis::kWeightScale] = params.weight_scale.matrix_stride;
        leading.strides[ProductAxis::kWeightZero] = params.weight_zero.matrix_stride;
        leading.strides[ProductAxis::kBias] = params.bias.matrix_stride;
      }
      launches.add(leading);
    }
    launches.launch(call);
  }
};

struct GroupedLinear : LinearArguments {
  static constexpr const char* kName = "grouped_linear";
  Tensor indptr, weight_indices;

  void declare(Declaration& op) const {
    op.doc("linear, with a weight for each group of rows. Rows that are in no group give zeros.");
    op.input("x", x, "[T, K], of any dtype that linear takes");
    op.input("weights", weight, "[W, N, K], or [W, N, K / 8] if packed, as in linear");
    op.input("indptr", indptr, "[groups + 1], int32 or int64: where each group's rows begin");
    op.input(
          "weight_indices", weight_indices,
          "[groups], int32 or int64: each group's weight, or -1 for none; without it, group g takes weight g")
        .optional();
    op.output("out", out, "[T, N], as in linear");
    declare_factors(op, "[W, N] or [N], float16, bfloat16 or float32, with any strides",
                    /*is_rowwise=*/false);
  }

  void run(Call& call) const {
    x.expect_ndim(2, "[T, K]");
    weight.expect_ndim(3, "[W, N, K]");
    gemm::Params params = checked(call);
    params.matrices = checked_extent(weight, weight.size(0), "matrices");
    params.indptr = indptr.indices();
    params.weight_indices = weight_indices.indices();
    if (weight_indices) {
      require(indptr.ndim() == 1 && indptr.size(0) > 0, "indptr has shape ", indptr.shape(),
              ", expected [groups + 1]");
      weight_indices.expect_shape({indptr.size(0) - 1}, "[groups]");
    } else {
      indptr.expect_shape({int64_t{params.matrices} + 1}, "without weight_indices, [W + 1]");
    }
    params.groups = checked_extent(indptr, indptr.size(0) - 1, "groups");
    expect_apart(call, out, indptr);
    expect_apart(call, out, weight_indices);
    if (call.checks_values()) check_values(call, params);
    if (out.numel() > 0) call.launch(params);
  }

 private:
  void check_values(Call& call, const gemm::Params& params) const {
    const IndexArray offsets = call.indices_on_host(indptr), matrices = call.indices_on_host(weight_indices);
    for (int32_t index = 0; index <= params.groups; ++index) {
      const int64_t least = index == 0 ? 0 : offsets[index - 1];
      require(offsets[index] >= least && offsets[index] <= params.tokens, "indptr[", index, "] is ",
              offsets[index], ", expected ", least, " to the ", params.tokens, " rows of x");
    }
    for (int32_t group = 0; weight_indices && group < params.groups; ++group) {
      require(matrices[group] >= gemm::kPadding && matrices[group] < params.matrices, "weight_indices[",
              group, "] is ", matrices[group], ", expected -1 or one of ", params.matrices, " weights");
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(linear, kernrt::ffi::Linear);
KERNRT_EXPORT_OP(grouped_linear, kernrt::ffi::GroupedLinear);
