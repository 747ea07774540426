// out[token] = the sum of weight * row over the token's choices, in fp32 and in their order.
#pragma once

#include "kernels/moe/layer.h"

namespace kernrt::moe {

struct CombineParams {
  int32_t tokens, top_k, rows;
  int64_t width;
  DType dtype;
  bool aligned;  // all rows of both arrays are whole, aligned packs
  IndexArray positions;
  int64_t positions_stride;
  ChoiceWeights weights;  // all 1 without data
  const void* sorted;
  void* out;
  int64_t sorted_stride, out_stride;  // in elements

  // A row, kSkipped or kBadExpert.
  KERNRT_HD int32_t checked_row(int64_t position) const {
    return position < kSkipped || position >= rows ? kBadExpert : static_cast<int32_t>(position);
  }

  KERNRT_HD int64_t position_offset(int64_t token, int32_t choice) const {
    return token * positions_stride + choice * positions.stride;
  }

  KERNRT_HD int64_t weight_offset(int64_t token, int32_t choice) const {
    return token * weights.token_stride + choice * weights.choice_stride;
  }
};

void run_cpu(const CombineParams& params);
void run_cuda(const CombineParams& params, const Stream& stream);

}  // namespace kernrt::moe
