// Checks the arrays and numbers of one layer's attention, and turns them into the kernels' params.
#pragma once

#include "ffi/ops/attention_spec.h"
#include "ffi/ops/scales.h"

namespace kernrt::ffi {

struct RunOptions {
  Tensor mask, sinks, alibi_slopes;
  int64_t mask_width = -1;
  ScaleArgument q_scale, k_scale, v_scale;

  void declare(Declaration& op) const;
};

struct RunInputs {
  Tensor q, k, v, page_table, page_indptr, out, lse;
  RunOptions options;
};

// Fills in what all parts of a plan share.
attention::RunParams run_params(const AttentionSpec& spec, const RunInputs& inputs, Call& call);

// Its steps, which MLA takes too.
void check_queries(const Tensor& q, int64_t dim, const char* axes, const attention::Shape& shape,
                   const Call& call);
void check_rows(const Tensor& tensor, DType dtype, const attention::Shape& shape, const Call& call);
attention::TokenArray token_array(const Tensor& tensor);
// For inputs whose q, k, v and out are known to be right.
attention::RunParams params_of_checked_rows(const AttentionSpec& spec, const RunInputs& inputs, Call& call);

}  // namespace kernrt::ffi
