// The CPU's kernel, for queries and keys that come in two parts.
#pragma once

#include "kernels/attention/params.h"

namespace kernrt::attention {

// The last `dim` of the head_dim channels. The params' own q and k hold those before.
struct Tails {
  static constexpr int32_t kMaxDim = 64;

  TokenArray q;
  KvArray k;
  int32_t dim;
};

void run_cpu(const RunParams& params, const Tails& tails);

}  // namespace kernrt::attention
