#include <cfloat>
#include <cmath>

#include "ffi/ops/apart.h"
#include "ffi/ops/product.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

// As in broadcasting, `axis` is negative, and a tensor repeats along the axes that it lacks.
int64_t size_from_end(const Tensor& tensor, int axis) {
  return -axis <= tensor.ndim() ? tensor.size(axis) : 1;
}
int64_t stride_from_end(const Tensor& tensor, int axis) {
  return tensor && -axis <= tensor.ndim() ? tensor.stride(axis) : 0;
}

float checked_factor(const char* name, double value) {
  require(std::abs(value) <= FLT_MAX, name, " is ", value, ", expected a number that is finite in float32");
  return static_cast<float>(value);
}

struct Gemm {
  static constexpr const char* kName = "gemm";
  Tensor a, b, c, out;
  double alpha = 1, beta = 0;
  bool transpose_a = false, transpose_b = false;
  ProductOptions options;

  void declare(Declaration& op) const {
    op.doc("out = alpha * a @ b + beta * c. Leading axes broadcast.");
    op.input("a", a, "[..., M, K], float16, bfloat16 or float32; either of the last two axes is dense");
    op.input("b", b, "[..., K, N], of a's dtype; either of the last two axes is dense");
    op.input("c", c, "broadcasts to out; float16, bfloat16 or float32, with any strides").optional();
    op.output("out", out, "[..., M, N], float16, bfloat16 or float32, and may be c");
    op.option("alpha", alpha, "the factor of the product");
    op.option("beta", beta, "the factor of c, which is not read if this is 0");
    op.option("transpose_a", transpose_a, "whether a is [..., K, M]");
    op.option("transpose_b", transpose_b, "whether b is [..., N, K]");
    options.declare(op);
  }

  void run(Call& call) const {
    const gemm::Element element = element_of(a.float_type());
    b.expect_type_of(a);
    gemm::Params params = checked_sizes();
    params.x = matrices_of(a, element, !transpose_a);
    params.weight = matrices_of(b, element, transpose_b);
    params.out = {out.data(), element_of(out.float_type()), 0, out.stride(-2)};
    params.alpha = checked_factor("alpha", alpha);
    params.beta = checked_factor("beta", beta);
    params.c = checked_addend(params.beta != 0);
    options.apply(params);
    out.expect_dense_rows();
    expect_apart(call, out, a);
    expect_apart(call, out, b);
    if (out.numel() == 0) return;

    ProductLaunches launches(params);
    for (int axis = -3; axis >= -out.ndim(); --axis) {
      ProductAxis leading{out.size(axis), {}};
      leading.strides[ProductAxis::kX] = stride_from_end(a, axis) * a.element_bytes();
      leading.strides[ProductAxis::kWeight] = stride_from_end(b, axis) * b.element_bytes();
      leading.strides[ProductAxis::kOut] = out.stride(axis);
      leading.strides[ProductAxis::kC] = params.c.data ? stride_from_end(c, axis) : 0;
      launches.add(leading);
    }
    launches.launch(call);
  }

 private:
  gemm::Params checked_sizes() const {
    const char* a_axes = transpose_a ? "[..., K, M]" : "[..., M, K]";
    const char* b_axes = transpose_b ? "[..., N, K]" : "[..., K, N]";
    require(a.ndim() >= 2, "a has shape ", a.shape(), ", expected ", a_axes);
    const int64_t rows = a.size(transpose_a ? -1 : -2), depth = a.size(transpose_a ? -2 : -1);
    require(b.ndim() >= 2 && b.size(transpose_b ? -1 : -2) == depth, "b has shape ", b.shape(), ", expected ",
            b_axes, " with K = ", depth);
    const int64_t columns = b.size(transpose_b ? -2 : -1);
    const int ndim = greater(a.ndim(), b.ndim());
    bool out_fits = out.ndim() == ndim && out.size(-2) == rows && out.size(-1) == columns;
    for (int axis = -3; axis >= -ndim; --axis) {
      const int64_t of_a = size_from_end(a, axis), of_b = size_from_end(b, axis);
      require(of_a == of_b || of_a == 1 || of_b == 1, "b has shape ", b.shape(),
              ", expected leading axes that broadcast with those of a, ",
              Dims{a.shape().values, a.ndim() - 2});
      out_fits = out_fits && out.size(axis) == (of_a == 1 ? of_b : of_a);
    }
    require(out_fits, "out has shape ", out.shape(),
            ", expected the broadcast leading axes of a and b, and then ", rows, " and ", columns);
    checked_extent(out, count_rows(out, 1), "rows");
    return {.tokens = checked_extent(a, rows, "rows"),
            .columns = checked_extent(b, columns, "columns"),
            .depth = checked_extent(a, depth, "terms in a sum")};
  }

  gemm::Result<const void*> checked_addend(bool is_read) const {
    if (!c) {
      require(beta == 0, "beta is ", beta, " and c is missing, expected c unless beta is 0");
      return {};
    }
    const gemm::Element element = element_of(c.float_type());
    bool broadcasts = c.ndim() <= out.ndim();
    for (int axis = -1; broadcasts && axis >= -c.ndim(); --axis) {
      broadcasts = c.size(axis) == 1 || c.size(axis) == out.size(axis);
    }
    require(broadcasts, "c has shape ", c.shape(), ", expected one that broadcasts to ", out.shape());
    if (!is_read) return {};
    return {c.data(), element, 0, stride_from_end(c, -2), stride_from_end(c, -1)};
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(gemm, kernrt::ffi::Gemm);
