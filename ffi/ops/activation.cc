#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/activation/params.h"

namespace kernrt::ffi {
namespace {

struct SiluAndMul {
  static constexpr const char* kName = "silu_and_mul";
  Tensor x, out;

  void declare(Declaration& op) const {
    op.doc("out = silu(gate) * up, where each row of x is gate and then up.");
    op.input("x", x, "[..., 2 * width], float16, bfloat16 or float32").rowwise();
    op.output("out", out, "[..., width], of x's dtype; may be the gate half of x").rowwise();
  }

  void run(Call& call) const {
    const DType dtype = x.float_type();
    x.expect_dense_rows();
    require(x.size(-1) % 2 == 0, "x has shape ", x.shape(), ", expected an even last axis: gate, then up");
    const int64_t width = x.size(-1) / 2;
    out.expect_type_of(x);
    out.expect_dense_rows();
    expect_leading_axes_of(out, 1, x, 1);
    require(out.size(-1) == width, "out has shape ", out.shape(), ", expected half the width of x, ", width);
    call.launch(activation::Params{
        .shape = {count_rows(x, 1), width, dtype, is_in_packs(x) && is_in_packs(out)},
        .x = rows_of(x, 1),
        .out = rows_of(out, 1),
    });
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(silu_and_mul, kernrt::ffi::SiluAndMul);
