#include "kernels/rope/cpu_rotation.h"

namespace kernrt::rope {

void run_cpu(const Params& params) {
  const Angles& angles = params.angles;
  const int heads = params.shape.q_heads + params.shape.k_heads;
  const std::vector<double> frequencies = list_frequencies(angles);
  dispatch_float(params.shape.dtype, [&]<class T>() {
    for_each_row(params.shape.tokens, int64_t{2} * angles.pairs * heads, [&](int32_t token) {
      const int64_t position = angles.positions[token];
      if (!angles.can_rotate(position)) return;
      const Rotation rotation(angles, frequencies, position);
      for (int head = 0; head < heads; ++head) rotation.rotate(params.head_at<T>(token, head), angles);
    });
  });
}

}  // namespace kernrt::rope
