#include <cstring>

#include "kernels/common/thread_pool.h"
#include "kernels/moe/permute.h"

namespace kernrt::moe {

void run_cpu(const PermuteParams& params) {
  const bool is_dense =
      params.x_word_stride == params.word_bytes && params.out_word_stride == params.word_bytes;
  const int64_t runs = is_dense ? 1 : params.words,
                run_bytes = params.word_bytes * (is_dense ? params.words : 1);
  parallel_for(
      params.rows, grain_for_rows_of(params.words * params.word_bytes), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          const int32_t token = params.token_of(static_cast<int32_t>(row));
          for (int64_t run = 0; run < runs; ++run) {
            char* target = params.out + row * params.out_stride + run * params.out_word_stride;
            if (token < 0) {
              std::memset(target, token == kSkipped ? 0 : 0xff, run_bytes);
            } else {
              std::memcpy(target, params.x + token * params.x_stride + run * params.x_word_stride, run_bytes);
            }
          }
        }
      });
}

}  // namespace kernrt::moe
