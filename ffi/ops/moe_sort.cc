// The parts from which a caller builds a layer of experts: sort, permute and combine.
#include <bit>

#include "ffi/ops/apart.h"
#include "ffi/ops/moe_choices.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/moe/combine.h"
#include "kernels/moe/permute.h"

namespace kernrt::ffi {
namespace {

struct MoeSort : ChoiceArguments {
  static constexpr const char* kName = "moe_sort";
  Tensor indptr, order, positions, block_experts, scratch;
  int64_t num_experts = 0, block = 1;

  void declare(Declaration& op) const {
    op.doc("Sorts the tokens' choices by expert, in a stable order, and pads each expert's rows to blocks.");
    declare_ids(op);
    op.option("num_experts", num_experts, "1 to 512; with expert_map, the local ones");
    op.output("indptr", indptr, "[num_experts + 1], int32: where each expert's rows begin");
    op.output(
        "order", order,
        "[blocks * block], int32: each row's token * top_k + choice, or -1 for padding. With n = tokens * "
        "top_k, blocks is (n + min(n, num_experts) * (block - 1)) / block, rounded down");
    op.output("positions", positions, "[tokens, top_k], int32: each choice's row, or -1 if it is skipped");
    op.output("block_experts", block_experts, "[blocks], int32: each block's expert, or -1");
    op.option("block", block, "each expert's rows are padded to a multiple of this");
    declare_map(op);
    op.scratch(scratch);
  }

  void run(Call& call) const {
    require(num_experts >= 1 && num_experts <= moe::kMaxExperts, "num_experts is ", num_experts,
            ", expected 1 to ", moe::kMaxExperts);
    require(block >= 1 && block <= moe::kMaxSortedRows, "block is ", block, ", expected 1 to 2^30");
    const moe::Choices choices = checked(static_cast<int32_t>(num_experts));
    const int64_t rows = moe::max_sorted_rows(expert_ids.numel(), num_experts, block);
    require(rows <= moe::kMaxSortedRows, "block is ", block, ", which makes ", rows,
            " rows, expected at most 2^30");
    moe::SortParams params{
        .choices = choices,
        .top_k = Divisor(greater(choices.top_k, 1)),
        .block = Divisor(static_cast<int32_t>(block)),
        .indptr = checked_output(call, indptr, {num_experts + 1}, "[num_experts + 1]"),
        .positions = checked_output(call, positions, {choices.tokens, choices.top_k}, "[tokens, top_k]"),
        .positions_stride = positions.stride(0),
        .rows = static_cast<int32_t>(rows),
        .order = checked_output(call, order, {rows}, "[blocks * block]"),
        .block_experts = checked_output(call, block_experts, {rows / block}, "[blocks]"),
    };
    const int64_t bytes = call.on_gpu() ? moe::sort_scratch_bytes(params.count(), choices.local_experts) : 0;
    params.chunk_counts = static_cast<int32_t*>(call.take_scratch(scratch, bytes));
    check_values(call, choices);
    call.launch(params);
  }

 private:
  int32_t* checked_output(const Call& call, const Tensor& output, std::initializer_list<int64_t> shape,
                          const char* axes) const {
    if (!same_type(output.dtype(), {kDLInt, 32, 1}))
      fail(ErrorKind::kType, output.name(), " has dtype ", TypeName{output.dtype()}, ", expected int32");
    output.expect_shape(shape, axes);
    output.expect_dense_rows();
    expect_apart(call, output, expert_ids);
    expect_apart(call, output, expert_map);
    return output.data<int32_t>();
  }
};

struct MoePermute {
  static constexpr const char* kName = "moe_permute";
  Tensor x, order, out;
  int64_t top_k = 0;

  void declare(Declaration& op) const {
    op.doc("out[row] = x[order[row] / top_k], or zeros where order is -1.");
    op.input("x", x, "[tokens, width], of any dtype and with any strides");
    op.input("order", order, "[rows], int32 or int64, as moe_sort gives it");
    op.option("top_k", top_k, "the choices of each token");
    op.output("out", out, "[rows, width], of the dtype of x and with any strides");
  }

  void run(Call& call) const {
    x.expect_ndim(2, "[tokens, width]");
    if (x.dtype().bits % 8 != 0 || !std::has_single_bit<unsigned>(x.element_bytes()) ||
        x.element_bytes() > kPackBytes) {
      fail(ErrorKind::kType, "x has dtype ", TypeName{x.dtype()},
           ", expected elements of 1, 2, 4, 8 or 16 bytes");
    }
    const IndexArray numbers = order.indices();
    order.expect_ndim(1, "[rows]");
    const int64_t most = moe::kMaxSortedRows / greater<int64_t>(x.size(0), 1);
    require(top_k >= 1 && top_k <= most, "top_k is ", top_k, ", expected 1 to ", most, " for the ", x.size(0),
            " tokens of x");
    out.expect_type_of(x);
    out.expect_shape({order.size(0), x.size(1)}, "[rows, width]");
    expect_apart(call, out, x);
    expect_apart(call, out, order);
    const int element = x.element_bytes(), word = widest_word();
    const moe::PermuteParams params{.order = numbers,
                                    .top_k = Divisor(static_cast<int32_t>(top_k)),
                                    .tokens = static_cast<int32_t>(x.size(0)),
                                    .rows = count_rows(out, 1),
                                    .word_bytes = word,
                                    .words = x.size(1) / (word / element),
                                    .x = x.data<const char>(),
                                    .out = out.data<char>(),
                                    .x_stride = x.stride(0) * element,
                                    .x_word_stride = x.stride(1) * word,
                                    .out_stride = out.stride(0) * element,
                                    .out_word_stride = out.stride(1) * word};
    if (call.checks_values()) check_values(call);
    if (out.numel() > 0) call.launch(params);
  }

 private:
  int widest_word() const {
    int word = x.stride(1) == 1 && out.stride(1) == 1 ? kPackBytes : x.element_bytes();
    while (word > x.element_bytes() && (x.size(1) % (word / x.element_bytes()) != 0 ||
                                        !x.rows_aligned_to(word) || !out.rows_aligned_to(word))) {
      word /= 2;
    }
    return word;
  }

  void check_values(Call& call) const {
    const IndexArray numbers = call.indices_on_host(order);
    for (int64_t row = 0; row < order.size(0); ++row) {
      require(numbers[row] >= moe::kUnused && numbers[row] < x.size(0) * top_k, "order[", row, "] is ",
              numbers[row], ", expected -1 or one of tokens * top_k = ", x.size(0) * top_k, " choices");
    }
  }
};

struct MoeCombine {
  static constexpr const char* kName = "moe_combine";
  Tensor rows, positions, weights, out;

  void declare(Declaration& op) const {
    op.doc("out[token] = the sum of weight * rows[position] over the token's choices, in fp32.");
    op.input("rows", rows, "[rows, width], float16, bfloat16 or float32");
    op.input("positions", positions,
             "[tokens, top_k], int32 or int64, with any strides: each choice's row, or -1 to add nothing");
    op.input("weights", weights,
             "[tokens, top_k], float16, bfloat16 or float32, with any strides; without it, 1")
        .optional();
    op.output("out", out, "[tokens, width], of the dtype of rows");
  }

  void run(Call& call) const {
    const DType dtype = rows.float_type();
    rows.expect_ndim(2, "[rows, width]");
    rows.expect_dense_rows();
    const IndexArray indices = positions.indices();
    expect_choices(positions);
    out.expect_type_of(rows);
    out.expect_shape({positions.size(0), rows.size(1)}, "[tokens, width]");
    out.expect_dense_rows();
    for (const Tensor* input : {&rows, &positions, &weights}) expect_apart(call, out, *input);
    const moe::CombineParams params{.tokens = static_cast<int32_t>(positions.size(0)),
                                    .top_k = static_cast<int32_t>(positions.size(1)),
                                    .rows = count_rows(rows, 1),
                                    .width = rows.size(1),
                                    .dtype = dtype,
                                    .aligned = is_in_packs(rows) && is_in_packs(out),
                                    .positions = indices,
                                    .positions_stride = positions.stride(0),
                                    .weights = checked_weights(weights, positions),
                                    .sorted = rows.data(),
                                    .out = out.data(),
                                    .sorted_stride = rows.stride(0),
                                    .out_stride = out.stride(0)};
    if (call.checks_values()) check_values(call, params);
    if (out.numel() > 0) call.launch(params);
  }

 private:
  void check_values(Call& call, const moe::CombineParams& params) const {
    const IndexArray indices = call.indices_on_host(positions);
    for (int32_t token = 0; token < params.tokens; ++token) {
      for (int32_t choice = 0; choice < params.top_k; ++choice) {
        const int64_t position = indices.at_offset(params.position_offset(token, choice));
        require(params.checked_row(position) != moe::kBadExpert, "positions[", token, ", ", choice, "] is ",
                position, ", expected -1 or one of ", params.rows, " rows");
      }
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(moe_sort, kernrt::ffi::MoeSort);
KERNRT_EXPORT_OP(moe_permute, kernrt::ffi::MoePermute);
KERNRT_EXPORT_OP(moe_combine, kernrt::ffi::MoeCombine);
