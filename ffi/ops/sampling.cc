#include "ffi/ops/apart.h"
#include "ffi/ops/row_layout.h"
#include "ffi/ops/sampling_input.h"
#include "ffi/ops/seeds.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {
namespace {

constexpr const char* kRowsDoc = "[..., vocabulary], float16, bfloat16 or float32";

void expect_ids(const Tensor& ids) {
  if (!same_type(ids.dtype(), {kDLInt, 32, 1}))
    fail(ErrorKind::kType, ids.name(), " has dtype ", TypeName{ids.dtype()}, ", expected int32");
}

struct Sample {
  static constexpr const char* kName = "sample";
  Tensor logits, out, scratch, indices, logprobs;
  SeedArguments seeds;
  FilterArguments options;
  bool from_probs = false;

  void declare(Declaration& op) const {
    op.doc("Draws a token from each row's softmax, after its filters, or -1 if all are NaN or -inf.");
    op.input("logits", logits, kRowsDoc);
    op.output("out", out, "[...], or the shape of indices; int32");
    op.scratch(scratch);
    seeds.declare(op);
    options.declare_temperature(op);
    options.declare_filters(op);
    op.option("from_probs", from_probs, "the rows hold probabilities, which need not sum to 1");
    op.input("indices", indices, "for each draw, the number of its row, or -1; int32 or int64").optional();
    op.output("logprobs", logprobs, "like out, float32: the token's log-probability before the filters")
        .optional();
  }

  void run(Call& call) const {
    sampling::Input input = checked_input(call, logits, from_probs, options, indices);
    expect_ids(out);
    indices ? out.expect_shape_of(indices) : expect_leading_axes_of(out, 0, logits, 1);
    if (logprobs) {
      logprobs.expect_type(DType::kFloat32);
      logprobs.expect_shape_of(out);
    }
    // A draw's results may replace its own options, but other draws may read its row.
    expect_apart(call, out, logits);
    if (logprobs) expect_apart(call, logprobs, logits);
    const Seeds checked_seeds = seeds.checked(out);
    take_scratch(call, scratch, input, may_filter(options, input));
    call.launch(sampling::SampleParams{input, checked_seeds, rows_of(out, 0), rows_of(logprobs, 0)});
  }
};

// The ops that give whole rows.
struct Filter {
  Tensor values, out, scratch;
  FilterArguments options;

  void launch(Call& call, bool of_probs, bool gives_logits) const {
    sampling::Input input = checked_input(call, values, of_probs, options);
    const DType out_dtype = out.float_type();
    if (gives_logits) out.expect_type_of(values);
    out.expect_shape_of(values);
    out.expect_dense_rows();
    const int64_t cutoff_bytes = call.on_gpu() ? input.shape.rows * int64_t{sizeof(sampling::Cutoff)} : 0;
    void* cutoffs = take_scratch(call, scratch, input, may_filter(options, input), cutoff_bytes);
    call.launch(sampling::FilterParams{input, gives_logits, out_dtype,
                                       out.rows_aligned_to(sampling::kRunTokens * size_of(out_dtype)),
                                       static_cast<sampling::Cutoff*>(cutoffs), rows_of(out, 1)});
  }
};

struct Softmax : Filter {
  static constexpr const char* kName = "softmax";

  void declare(Declaration& op) const {
    op.doc("The probabilities that sample draws with: the softmax over the tokens that stay, and zeros.");
    op.input("logits", values, kRowsDoc);
    op.output("out", out, "the shape of logits, of any float dtype");
    op.scratch(scratch);
    options.declare_temperature(op);
    options.declare_filters(op);
  }

  void run(Call& call) const { launch(call, false, false); }
};

struct Renormalize : Filter {
  static constexpr const char* kName = "renormalize";

  void declare(Declaration& op) const {
    op.doc("Scales the probabilities that stay to a sum of 1, and zeroes the others.");
    op.input("probs", values, kRowsDoc);
    op.output("out", out, "the shape of probs, of any float dtype");
    op.scratch(scratch);
    options.declare_filters(op);
  }

  void run(Call& call) const { launch(call, true, false); }
};

struct FilterLogits : Filter {
  static constexpr const char* kName = "filter_logits";

  void declare(Declaration& op) const {
    op.doc("Copies the logits that stay, and gives the others -inf.");
    op.input("logits", values, kRowsDoc);
    op.output("out", out, "like logits");
    op.scratch(scratch);
    options.declare_temperature(op);
    options.declare_filters(op);
  }

  void run(Call& call) const { launch(call, false, true); }
};

struct TopK {
  static constexpr const char* kName = "top_k";
  Tensor x, values, ids, scratch;

  void declare(Declaration& op) const {
    op.doc("The k greatest of each row, in falling order and with the lower id first among equals.");
    op.input("x", x, kRowsDoc).rowwise();
    op.output("values", values, "[..., k], of the dtype of x; -inf where ids is -1").rowwise();
    op.output("ids", ids, "[..., k], int32; -1 once only NaN and -inf remain").rowwise();
    op.scratch(scratch);
  }

  void run(Call& call) const {
    sampling::Input input = checked_input(call, x, false, {});
    values.expect_type_of(x);
    values.expect_dense_rows();
    expect_leading_axes_of(values, 1, x, 1);
    require(values.size(-1) <= x.size(-1), "k is ", values.size(-1), ", expected at most the width of x, ",
            x.size(-1));
    expect_ids(ids);
    ids.expect_shape_of(values);
    ids.expect_dense_rows();
    for (const Tensor* written : {&values, &ids})
      require(call.is_dry_run() || !certainly_overlap(*written, x), written->name(),
              " overlaps x, expected separate memory");
    const auto k = static_cast<int32_t>(values.size(-1));
    input.top_k = k;
    void* ranks =
        take_scratch(call, scratch, input, true, int64_t{input.shape.rows} * k * sizeof(sampling::Rank));
    call.launch(sampling::TopKParams{input, k, static_cast<sampling::Rank*>(ranks), rows_of(values, 1),
                                     rows_of(ids, 1)});
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(sample, kernrt::ffi::Sample);
KERNRT_EXPORT_OP(softmax, kernrt::ffi::Softmax);
KERNRT_EXPORT_OP(renormalize, kernrt::ffi::Renormalize);
KERNRT_EXPORT_OP(filter_logits, kernrt::ffi::FilterLogits);
KERNRT_EXPORT_OP(top_k, kernrt::ffi::TopK);
