// A whole layer of experts.
#include <bit>

#include "ffi/ops/apart.h"
#include "ffi/ops/gate_arguments.h"
#include "ffi/ops/moe_choices.h"
#include "ffi/ops/product.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/moe/few_tokens.h"
#include "kernels/moe/steps.h"

namespace kernrt::ffi {
namespace {

// Scratch sizes then stay within 64 bits.
constexpr int64_t kMaxWidth = 1 << 28;

struct OverridesRecord {
  static constexpr const char* kName = "moe_overrides";
  struct Product {
    int64_t portable = 0, tile = 0, width = 0, sharing = 0, ctas = 0;
  };
  int64_t few_tokens = 0, fuses_gate = 0, fuses_sort = 0, portable = 0;
  Product gate_up, down;

  void declare(Declaration& record) const {
    record.option("few_tokens", few_tokens, "");
    record.option("fuses_gate", fuses_gate, "");
    record.option("fuses_sort", fuses_sort, "");
    record.option("portable", portable, "for both products");
    record.option("gate_up_portable", gate_up.portable, "");
    record.option("gate_up_tile", gate_up.tile, "");
    record.option("gate_up_width", gate_up.width, "");
    record.option("gate_up_sharing", gate_up.sharing, "");
    record.option("gate_up_ctas", gate_up.ctas, "");
    record.option("down_portable", down.portable, "");
    record.option("down_tile", down.tile, "");
    record.option("down_width", down.width, "");
    record.option("down_sharing", down.sharing, "");
    record.option("down_ctas", down.ctas, "");
  }
};

moe::Overrides parse_overrides(std::string_view text) {
  OverridesRecord record;
  declaration_of<OverridesRecord>().read_text(text, &record);
  auto within = [&](int64_t value, int64_t least, int64_t most) {
    require(value >= least && value <= most, "_overrides is '", text, "', expected ", least, " to ", most,
            " in place of ", value);
    return static_cast<int32_t>(value);
  };
  auto product = [&](const OverridesRecord::Product& forced) {
    return gemm::Overrides{.portable = within(forced.portable | record.portable, 0, 1),
                           .tile = within(forced.tile, 0, kMaxWidth),
                           .width = within(forced.width, 0, kMaxWidth),
                           .sharing = within(forced.sharing, 0, kMaxWidth),
                           .ctas = within(forced.ctas, 0, kMaxWidth)};
  };
  return {.few_tokens = within(record.few_tokens, -1, 1),
          .fuses_gate = within(record.fuses_gate, -1, 1),
          .fuses_sort = within(record.fuses_sort, -1, 1),
          .gate_up = product(record.gate_up),
          .down = product(record.down)};
}

struct Moe : GateArguments {
  static constexpr const char* kName = "moe";
  ChoiceArguments choices;
  Tensor expert_weights, gate_up, down, out, gate_up_scale, down_scale, gate_up_bias, down_bias, scratch;
  int64_t block_rows = 0, block_depth = 0;
  std::string_view function = "silu";
  ProductOptions options;

  void declare(Declaration& op) const {
    op.doc("out = the sum, over each token's choices, of weight * down(the gated activation of gate_up(x)).");
    op.input("x", x, "[tokens, H], float16, bfloat16 or float32");
    choices.declare_ids(op);
    op.input("expert_weights", expert_weights,
             "[tokens, top_k], float16, bfloat16 or float32, with any strides");
    op.input("gate_up", gate_up, "[E, 2 * I, H], of the dtype of x or float8_e4m3fn; E is 1 to 512");
    op.input("down", down, "[E, H, I], of the dtype of gate_up");
    op.output("out", out, "like x, and may be x");
    op.input("gate_up_scale", gate_up_scale, "of FP8 weights: float32, one for each block, with any strides")
        .optional();
    op.input("down_scale", down_scale, "likewise").optional();
    op.option("block_rows", block_rows, "the rows of a weight that share a scale: 128 for FP8, or else 0");
    op.option("block_depth", block_depth, "the elements of a row that share a scale: the same");
    op.input("gate_up_bias", gate_up_bias, "[E, 2 * I], float16, bfloat16 or float32, with any strides")
        .optional();
    op.input("down_bias", down_bias, "[E, H], likewise").optional();
    op.option("activation", function, "silu, gelu, gelu_tanh or clamped_swiglu");
    declare_options(op);
    choices.declare_map(op);
    op.scratch(scratch);
    options.declare(op);
  }

  void run(Call& call) const {
    const DType dtype = x.float_type();
    check_shapes();
    const DType stored = checked_weight_type(dtype);
    moe::LayerParams params{
        .choices = choices.checked(static_cast<int32_t>(gate_up.size(0))),
        .weights = checked_weights(expert_weights, choices.expert_ids),
        .dtype = dtype,
        .hidden = static_cast<int32_t>(x.size(1)),
        .intermediate = static_cast<int32_t>(down.size(2)),
        .x = x.data(),
        .out = out.data(),
        .x_stride = x.stride(0),
        .out_stride = out.stride(0),
        .gate_up = checked_projection(call, stored, gate_up, gate_up_scale, "gate_up_scale", gate_up_bias),
        .down = checked_projection(call, stored, down, down_scale, "down_scale", down_bias),
        .gate = input(checked_function(function)),
        .batch_invariant = options.batch_invariant,
    };
    params.gate.width = params.intermediate;
    params.gate.x = {};
    if (!options.overrides.empty()) params.overrides = parse_overrides(options.overrides);
    for (const Tensor* read : {&choices.expert_ids, &choices.expert_map, &expert_weights, &gate_up, &down,
                               &gate_up_scale, &down_scale, &gate_up_bias, &down_bias}) {
      expect_apart(call, out, *read);
    }
    params.scratch = call.take_scratch(scratch, out.numel() > 0 ? scratch_bytes(params) : 0);
    choices.check_values(call, params.choices);
    if (out.numel() > 0) call.launch(params);
  }

 private:
  // Enough for whichever kernels run.
  static int64_t scratch_bytes(const moe::LayerParams& params) {
    return greater(
        moe::Steps(params).scratch_bytes(),
        moe::few_tokens_scratch_bytes(params.choices.tokens, params.choices.top_k, params.intermediate));
  }

  void check_shapes() const {
    x.expect_ndim(2, "[tokens, H]");
    x.expect_dense_rows();
    expect_rows_like(out, x);
    choices.expert_ids.expect_shape({x.size(0), kAnySize}, "[tokens, top_k]");
    gate_up.expect_shape({kAnySize, kAnySize, x.size(1)}, "[E, 2 * I, H]");
    require(gate_up.size(0) >= 1 && gate_up.size(0) <= moe::kMaxExperts, "gate_up has shape ",
            gate_up.shape(), ", expected 1 to ", moe::kMaxExperts, " experts");
    require(gate_up.size(1) % 2 == 0, "gate_up has shape ", gate_up.shape(),
            ", expected an even number of rows: as many gates as ups");
    require(gate_up.size(1) <= kMaxWidth && gate_up.size(2) <= kMaxWidth, "gate_up has shape ",
            gate_up.shape(), ", expected at most 2^28 rows and columns");
    down.expect_shape({gate_up.size(0), x.size(1), gate_up.size(1) / 2}, "[E, H, I]");
  }

  DType checked_weight_type(DType dtype) const {
    const bool is_quantised = same_type(gate_up.dtype(), to_dlpack(DType::kE4M3));
    if (!is_quantised && !same_type(gate_up.dtype(), x.dtype())) {
      fail(ErrorKind::kType, "gate_up has dtype ", TypeName{gate_up.dtype()}, ", expected that of x, ",
           TypeName{x.dtype()}, ", or float8_e4m3fn");
    }
    down.expect_type_of(gate_up);
    const bool has_block = block_rows != 0 || block_depth != 0;
    if (!is_quantised) {
      const char* given = gate_up_scale ? "gate_up_scale"
                          : down_scale  ? "down_scale"
                          : has_block   ? "block"
                                        : nullptr;
      require(given == nullptr, given, " is given and gate_up has dtype ", TypeName{gate_up.dtype()},
              ", expected it only with FP8 weights");
      return dtype;
    }
    require(has_block, "block is missing, expected (128, 128) for FP8 weights");
    require(block_rows == gemm::kBlock && block_depth == gemm::kBlock, "block is (", block_rows, ", ",
            block_depth, "), expected (128, 128)");
    return DType::kE4M3;
  }

  static moe::Projection checked_projection(const Call& call, DType stored, const Tensor& weight,
                                            const Tensor& scale, const char* scale_name, const Tensor& bias) {
    moe::Projection projection{};
    if (is_fp8(stored)) {
      weight.expect_dense_rows();
      require(!call.on_gpu() || weight.rows_aligned_to(kPackBytes), weight.name(), " has shape ",
              weight.shape(),
              " and rows that do not all start on a multiple of 16 bytes, which FP8 weights need on a GPU");
      require(bool{scale}, scale_name, " is missing, expected an array for FP8 weights");
      scale.expect_type(DType::kFloat32);
      scale.expect_shape(
          {weight.size(0), ceil_div(weight.size(1), gemm::kBlock), ceil_div(weight.size(2), gemm::kBlock)},
          "one for each block");
      projection.scale = {.data = scale.data(),
                          .row_shift = std::countr_zero(unsigned{gemm::kBlock}),
                          .matrix_stride = scale.stride(0),
                          .row_stride = scale.stride(1),
                          .block_stride = scale.stride(2)};
    }
    projection.weight = matrices_of(weight, element_of(stored), true);
    projection.weight.matrix_bytes = weight.stride(0) * weight.element_bytes();
    if (bias) {
      const gemm::Element element = element_of(bias.float_type());
      bias.expect_shape({weight.size(0), weight.size(1)}, "one for each row of each expert");
      projection.bias = {.data = bias.data(),
                         .element = element,
                         .matrix_stride = bias.stride(0),
                         .row_stride = bias.stride(1)};
    }
    return projection;
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(moe, kernrt::ffi::Moe);
