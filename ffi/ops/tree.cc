#include "ffi/ops/row_layout.h"
#include "ffi/ops/speculation_arguments.h"
#include "ffi/runtime/export.h"
#include "kernels/speculation/tree_build.h"

namespace kernrt::ffi {
namespace {

struct BuildTree {
  static constexpr const char* kName = "build_tree";
  Tensor parents, prefix_lens, selected, out_parents, positions, mask;
  int64_t top_k = 0;

  void declare(Declaration& op) const {
    op.doc(
        "Finds the parents, positions and attention mask of each request's tree of drafts. Each array of "
        "indices is int32 or int64.");
    op.input("parents", parents,
             "[batch, nodes]: an earlier node, or -1 for the root and for padding; with selected, EAGLE's "
             "parent_list");
    op.input("prefix_lens", prefix_lens, "[batch], the tokens before the root");
    op.input("selected", selected, "[batch, nodes - 1], EAGLE's selected_index").optional();
    op.output("out_parents", out_parents, "[batch, nodes], as verify_tree takes them");
    op.output("positions", positions, "[batch * nodes]: prefix_len + depth, or -1 for padding");
    op.output("mask", mask,
              "each node and its ancestors: bool [batch * nodes, nodes], or uint8 with eight nodes to a byte "
              "from the lowest bit");
    op.option("top_k", top_k, "with selected, the candidates that EAGLE draws under each parent");
  }

  void run(Call& call) const {
    const int32_t nodes =
        selected ? count_nodes(selected, "[batch, nodes - 1]", 1) : count_nodes(parents, "[batch, nodes]");
    const int32_t batch = count_rows(selected ? selected : parents, 1);
    if (selected) {
      parents.expect_shape({batch, kAnySize}, "[batch, groups]");
      require(top_k >= 1 && top_k <= INT32_MAX, "top_k is ", top_k, ", expected 1 to ", INT32_MAX,
              " with selected");
    } else {
      require(top_k == 0, "top_k is given without selected");
    }
    prefix_lens.expect_shape({batch}, "[batch]");
    out_parents.expect_shape({batch, nodes}, "[batch, nodes]");
    positions.expect_shape({int64_t{batch} * nodes}, "[batch * nodes]");
    expect_all_apart(call, {out_parents, positions, mask}, {parents, prefix_lens, selected});
    const bool packed = check_mask(int64_t{batch} * nodes, nodes);
    const speculation::BuildParams params{
        .batch = batch,
        .nodes = nodes,
        .top_k = static_cast<int32_t>(top_k),
        .entries = parents.size(1),
        .parents = matrix_of(parents),
        .selected = matrix_of(selected),
        .prefix_lens = matrix_of(prefix_lens),
        .out_parents = matrix_of(out_parents),
        .positions = {positions.indices(), nodes * positions.stride(0)},
        .mask = mask.data<uint8_t>(),
        .mask_stride = mask.stride(0),
        .packed = packed,
    };
    if (call.checks_values()) check_values(call, params);
    call.launch(params);
  }

 private:
  // Tells whether it is packed.
  bool check_mask(int64_t rows, int32_t nodes) const {
    const bool packed = same_type(mask.dtype(), {kDLUInt, 8, 1});
    if (!packed && !same_type(mask.dtype(), {kDLBool, 8, 1})) {
      fail(ErrorKind::kType, "mask has dtype ", TypeName{mask.dtype()}, ", expected bool or uint8");
    }
    mask.expect_shape({rows, packed ? ceil_div(nodes, 8) : nodes},
                      packed ? "[batch * nodes, ceil(nodes / 8)]" : "[batch * nodes, nodes]");
    mask.expect_dense_rows();
    return packed;
  }

  void check_values(Call& call, speculation::BuildParams params) const {
    params.parents = matrix_on_host(call, parents);
    params.selected = matrix_on_host(call, selected);
    params.prefix_lens = matrix_on_host(call, prefix_lens);
    for (int32_t request = 0; request < params.batch; ++request) {
      const int64_t prefix_len = params.prefix_lens.at(request, 0);
      require(prefix_len >= 0 && prefix_len <= longest_prefix(params), "prefix_lens[", request, "] is ",
              prefix_len, ", expected 0 to ", longest_prefix(params));
      if (selected) {
        check_selected(params, request);
        continue;
      }
      for (int32_t node = 0; node < params.nodes; ++node) {
        check_parent(params.parents.at(request, node), request, node);
      }
    }
  }

  static void check_selected(const speculation::BuildParams& params, int32_t request) {
    int32_t candidates[speculation::kMaxNodes];
    for (int32_t at = 0; at < params.nodes - 1; ++at) {
      const int64_t candidate = params.selected.at(request, at);
      require(is_candidate_or_none(candidate, params), "selected[", request, ", ", at, "] is ", candidate,
              ", expected -1 to ", last_candidate(params));
      candidates[at] = static_cast<int32_t>(candidate);
    }
    for (int32_t node = 1; node < params.nodes; ++node) {
      const int32_t parent = parent_among_selected(params, request, candidates, node);
      require(speculation::is_parent_or_none(parent, node), "selected[", request, ", ", node - 1,
              "] has its parent at selected[", request, ", ", parent - 1, "], expected an earlier column");
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(build_tree, kernrt::ffi::BuildTree);
