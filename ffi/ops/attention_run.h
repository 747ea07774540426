// Runs the parts of a plan, and merges their results where there are several.
#pragma once

#include "ffi/ops/attention_inputs.h"

namespace kernrt::ffi {

// Fills in what one part of a plan has of its own, but for the scratch.
void select_part(const AttentionSpec& spec, int32_t part, void* workspace, const Call& call,
                 attention::RunParams& params);

int64_t scratch_bytes(const AttentionSpec& spec);

// For call.checks_values(): that the plan was made for this run, and that q and the page table cover it.
void check_planned_values(const AttentionSpec& spec, attention::RunParams params, const Tensor& plan,
                          const RunInputs& inputs, Call& call);

// `params` comes from run_params, and is used up.
void launch_parts(const AttentionSpec& spec, attention::RunParams& params, void* workspace, void* scratch,
                  const Call& call);

}  // namespace kernrt::ffi
