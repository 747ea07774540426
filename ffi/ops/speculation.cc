#include "ffi/ops/row_layout.h"
#include "ffi/ops/seeds.h"
#include "ffi/ops/speculation_arguments.h"
#include "ffi/runtime/export.h"
#include "kernels/speculation/config.h"
#include "kernels/speculation/tree_walk.h"

namespace kernrt::ffi {
namespace {

speculation::Probabilities probabilities_of(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.data(), tensor.stride(0), tensor.stride(1)};
}

// `target` is known to be [batch, nodes, vocabulary].
speculation::Shape checked_shape(const Tensor& target) {
  const DType dtype = target.float_type();
  target.expect_dense_rows();
  require(target.size(2) <= speculation::kMaxVocabulary, target.name(), " has shape ", target.shape(),
          ", expected a vocabulary of at most ", speculation::kMaxVocabulary);
  return {count_rows(target, 2), static_cast<int32_t>(target.size(1)), static_cast<int32_t>(target.size(2)),
          dtype, target.rows_aligned_to(kPackBytes)};
}

void* take_scratch(Call& call, const Tensor& scratch, const speculation::Shape& shape) {
  return call.take_scratch(scratch, call.on_gpu() ? speculation::Scratch::bytes(shape) : 0);
}

void check_token(const Tensor& tensor, int32_t request, int32_t column, int64_t id, int64_t last) {
  require(id >= speculation::kNone && id <= last, tensor.name(), "[", request, ", ", column, "] is ", id,
          ", expected -1 to ", last);
}

struct VerifyChain {
  static constexpr const char* kName = "verify_chain";
  Tensor target_probs, draft_probs, draft_ids, tokens, accepted, passed, scratch;
  SeedArguments random;

  void declare(Declaration& op) const {
    op.doc(
        "Accepts a prefix of each request's drafts and draws one more token, so that all follow the target's "
        "distribution. Each array of indices is int32 or int64.");
    op.input("target_probs", target_probs, "[batch, drafts + 1, vocabulary], float16, bfloat16 or float32");
    op.input("draft_probs", draft_probs,
             "[batch, drafts, vocabulary], of the same dtype; without it, the drafts are deterministic")
        .optional();
    op.input("draft_ids", draft_ids, "[batch, drafts]; -1 ends a chain");
    op.output("tokens", tokens, "[batch, drafts + 1]: the accepted drafts, one more token, then -1");
    op.output("accepted", accepted, "[batch], the number of accepted drafts");
    op.output("passed", passed, "[batch]: accepted, plus the other drafts that pass a fresh test").optional();
    op.scratch(scratch);
    random.declare(op);
  }

  void run(Call& call) const {
    const int32_t nodes = count_nodes(draft_ids, "[batch, drafts]", 1);
    target_probs.expect_shape({draft_ids.size(0), nodes, kAnySize}, "[batch, drafts + 1, vocabulary]");
    speculation::Shape shape = checked_shape(target_probs);
    if (draft_probs) {
      draft_probs.expect_type_of(target_probs);
      draft_probs.expect_shape({shape.batch, nodes - 1, shape.vocabulary}, "[batch, drafts, vocabulary]");
      draft_probs.expect_dense_rows();
      shape.aligned &= draft_probs.rows_aligned_to(kPackBytes);
    }
    tokens.expect_shape({shape.batch, nodes}, "[batch, drafts + 1]");
    accepted.expect_shape({shape.batch}, "[batch]");
    if (passed) passed.expect_shape({shape.batch}, "[batch]");
    expect_all_apart(call, {tokens, accepted, passed}, {draft_ids, random.seeds, random.offsets});
    const speculation::ChainParams params{
        {
            .shape = shape,
            .target = probabilities_of(target_probs),
            .draft = probabilities_of(draft_probs),
            .draft_ids = matrix_of(draft_ids),
            .tokens = matrix_of(tokens),
            .accepted = matrix_of(accepted),
            .scratch = take_scratch(call, scratch, shape),
            .seeds = random.checked(accepted),
        },
        matrix_of(passed),
    };
    if (call.checks_values()) check_values(call, shape);
    call.launch(params);
  }

 private:
  void check_values(Call& call, const speculation::Shape& shape) const {
    const speculation::IndexMatrix ids = matrix_on_host(call, draft_ids);
    for (int32_t request = 0; request < shape.batch; ++request) {
      for (int32_t at = 0; at < shape.nodes - 1 && ids.at(request, at) != speculation::kNone; ++at) {
        check_token(draft_ids, request, at, ids.at(request, at), shape.vocabulary - 1);
      }
    }
  }
};

struct VerifyTree {
  static constexpr const char* kName = "verify_tree";
  Tensor target, parents, draft_ids, tokens, accepted, path, scratch;
  SeedArguments random;
  double threshold_single = 1.0;
  double threshold_acc = 1.0;

  void declare(Declaration& op) const {
    op.doc(
        "Accepts a path down each request's tree of drafts, and adds one more token. Each array of indices "
        "is int32 or int64.");
    op.input("target", target,
             "what follows each node: ids [batch, nodes], which take no options, or probabilities [batch, "
             "nodes, vocabulary] of float16, bfloat16 or float32");
    op.input("parents", parents, "[batch, nodes]: an earlier node, or -1 for the root and for padding");
    op.input("draft_ids", draft_ids, "[batch, nodes]; the root's is unused, and -1 is never accepted");
    op.output("tokens", tokens, "[batch, max_depth + 1]: the accepted drafts, one more token, then -1");
    op.output("accepted", accepted, "[batch], the number of accepted drafts");
    op.output("path", path, "[batch, max_depth + 1]: the root, the accepted nodes, then -1");
    op.scratch(scratch);
    random.declare(op);
    op.option("threshold_single", threshold_single, "0 to 1; a child this probable always passes");
    op.option("threshold_acc", threshold_acc, "0 to 1; divides the running sum of siblings' probabilities");
  }

  void run(Call& call) const {
    const int32_t nodes = count_nodes(parents, "[batch, nodes]"), batch = count_rows(parents, 1);
    draft_ids.expect_shape_of(parents);
    const bool is_greedy = target.ndim() == 2;
    if (is_greedy) {
      target.expect_shape_of(parents);
      refuse_options();
    } else {
      target.expect_shape({batch, nodes, kAnySize}, "[batch, nodes] or [batch, nodes, vocabulary]");
    }
    const speculation::Shape shape = is_greedy ? speculation::Shape{batch, nodes} : checked_shape(target);
    tokens.expect_shape({batch, kAnySize}, "[batch, max_depth + 1]");
    const int32_t max_depth = count_nodes(tokens, "[batch, max_depth + 1]") - 1;
    accepted.expect_shape({batch}, "[batch]");
    path.expect_shape_of(tokens);
    expect_all_apart(call, {tokens, accepted, path},
                     {target, parents, draft_ids, random.seeds, random.offsets});
    const speculation::TreeParams params{
        {
            .shape = shape,
            .target = is_greedy ? speculation::Probabilities{} : probabilities_of(target),
            .draft_ids = matrix_of(draft_ids),
            .tokens = matrix_of(tokens),
            .accepted = matrix_of(accepted),
            .scratch = is_greedy ? nullptr : take_scratch(call, scratch, shape),
            .seeds = random.checked(accepted),
        },
        is_greedy,
        max_depth,
        checked_threshold("threshold_single", threshold_single),
        checked_threshold("threshold_acc", threshold_acc),
        matrix_of(parents),
        is_greedy ? matrix_of(target) : speculation::IndexMatrix{},
        matrix_of(path),
    };
    if (call.checks_values()) check_values(call, params);
    call.launch(params);
  }

 private:
  static float checked_threshold(const char* name, double value) {
    require(value >= 0 && value <= 1, name, " is ", value, ", expected 0 to 1");
    return static_cast<float>(value);
  }

  void refuse_options() const {
    const auto refuse = [](const char* name, bool is_given) {
      require(!is_given, name, " is given and target holds ids, expected it only with probabilities");
    };
    refuse("seed", random.seed != 0 || random.seeds);
    refuse("offset", random.offset != 0 || random.offsets);
    refuse("threshold_single", threshold_single != 1);
    refuse("threshold_acc", threshold_acc != 1);
  }

  void check_values(Call& call, speculation::TreeParams params) const {
    params.parents = matrix_on_host(call, parents);
    params.draft_ids = matrix_on_host(call, draft_ids);
    if (params.is_greedy) params.target_ids = matrix_on_host(call, target);
    for (int32_t request = 0; request < params.shape.batch; ++request) {
      for (int32_t node = 0; node < params.shape.nodes; ++node) {
        const speculation::Node read(params, request, node);
        check_parent(read.parent, request, node);
        check_token(draft_ids, request, node, read.draft_id, last_token(params));
        check_token(target, request, node, read.target_id, last_token(params));
      }
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(verify_chain, kernrt::ffi::VerifyChain);
KERNRT_EXPORT_OP(verify_tree, kernrt::ffi::VerifyTree);
