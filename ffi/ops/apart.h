// Call lets an output be the very same view as an input. Ops in which a thread reads what others would write
// refuse that too.
#pragma once

#include "ffi/runtime/call.h"

namespace kernrt::ffi {

inline void expect_apart(const Call& call, const Tensor& output, const Tensor& input) {
  require(call.is_dry_run() || !input || !certainly_overlap(output, input), output.name(),
          " is written, and overlaps ", input.name(), "; expected separate memory");
}

}  // namespace kernrt::ffi
