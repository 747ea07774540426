#include "ffi/ops/gate_arguments.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

using activation::Function;

struct Gate : GateArguments {
  Tensor out;

  void declare_arrays(Declaration& op) const {
    declare_x(op);
    op.output("out", out, "[..., width], of x's dtype; may be the gate half of x").rowwise();
  }

  void launch(Call& call, Function function) const {
    RowShape shape = checked_shape(out);
    out.expect_type_of(x);
    require(!interleave || call.is_dry_run() || !certainly_overlap(out, x),
            "out overlaps x, expected separate memory with interleave");
    shape.aligned = shape.aligned && is_in_packs(out);
    call.launch(activation::Params{shape, input(function), rows_of(out, 1)});
  }
};

struct SiluAndMul : Gate {
  static constexpr const char* kName = "silu_and_mul";

  void declare(Declaration& op) const {
    op.doc("out = silu(gate) * up, where each row of x is gate and then up.");
    declare_arrays(op);
  }

  void run(Call& call) const { launch(call, Function::kSilu); }
};

struct GeluAndMul : Gate {
  static constexpr const char* kName = "gelu_and_mul";
  std::string_view approximate = "none";

  void declare(Declaration& op) const {
    op.doc("out = gelu(gate) * up, where each row of x is gate and then up.");
    declare_arrays(op);
    op.option("approximate", approximate, "none for the GELU that is defined by erf, or tanh");
  }

  void run(Call& call) const {
    require(approximate == "none" || approximate == "tanh", "approximate is '", approximate,
            "', expected 'none' or 'tanh'");
    launch(call, approximate == "tanh" ? Function::kGeluTanh : Function::kGelu);
  }
};

struct ClampedSwiglu : Gate {
  static constexpr const char* kName = "clamped_swiglu";

  void declare(Declaration& op) const {
    op.doc("out = (up + 1) * gate * sigmoid(alpha * gate), after gate and up are clamped by limit.");
    declare_arrays(op);
    declare_options(op);
  }

  void run(Call& call) const { launch(call, Function::kClampedSwiglu); }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(silu_and_mul, kernrt::ffi::SiluAndMul);
KERNRT_EXPORT_OP(gelu_and_mul, kernrt::ffi::GeluAndMul);
KERNRT_EXPORT_OP(clamped_swiglu, kernrt::ffi::ClampedSwiglu);
