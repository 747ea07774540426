// What `sample` and the filters share: the rows, the options, their checks and the scratch.
#pragma once

#include "ffi/runtime/call.h"
#include "kernels/sampling/params.h"

namespace kernrt::ffi {

// A member of the op's struct. Each option is a scalar or an array.
struct FilterArguments {
  Tensor temperatures, top_ks, top_ps, min_ps;
  double temperature = 1.0, top_p = 1.0, min_p = 0.0;
  int64_t top_k = 0;
  bool joint = false;

  void declare_temperature(Declaration& op) const;
  void declare_filters(Declaration& op) const;
};

// `values` is [..., vocabulary]. There is a result for each of `indices`, or without them for each row. The
// scratch is not yet set.
sampling::Input checked_input(Call& call, const Tensor& values, bool of_probs, const FilterArguments& options,
                              const Tensor& indices = {});

// From the arguments alone, since a dry run has no arrays to look at.
bool may_filter(const FilterArguments& options, const sampling::Input& input);

// Gives the input its scratch, and returns `more_bytes` after that.
void* take_scratch(Call& call, const Tensor& scratch, sampling::Input& input, bool filters,
                   int64_t more_bytes = 0);

}  // namespace kernrt::ffi
