#include "kernels/common/row_tiling.cuh"
#include "kernels/moe/permute.h"

namespace kernrt::moe {
namespace {

constexpr int kWordsInFlight = 4;

template <class Word>
__global__ void __launch_bounds__(kRowCtaThreads) permute_rows(const __grid_constant__ PermuteParams params) {
  const uint32_t row = this_row();
  wait_for_predecessor();
  if (row >= static_cast<uint32_t>(params.rows)) return;
  const int32_t token = params.token_of(row);
  const int64_t first = int64_t{blockIdx.x} * kWordsInFlight * blockDim.x + threadIdx.x;
  Word words[kWordsInFlight];
#pragma unroll
  for (int at = 0; at < kWordsInFlight; ++at) {
    const uint32_t bits = token == kSkipped ? 0 : ~0u;
    if constexpr (sizeof(Word) == sizeof(uint4)) {
      words[at] = {bits, bits, bits, bits};
    } else {
      words[at] = static_cast<Word>(uint64_t{bits} << 32 | bits);
    }
    if (const int64_t word = first + at * blockDim.x; token >= 0 && word < params.words)
      words[at] =
          *reinterpret_cast<const Word*>(params.x + token * params.x_stride + word * params.x_word_stride);
  }
#pragma unroll
  for (int at = 0; at < kWordsInFlight; ++at) {
    if (const int64_t word = first + at * blockDim.x; word < params.words)
      *reinterpret_cast<Word*>(params.out + row * params.out_stride + word * params.out_word_stride) =
          words[at];
  }
}

}  // namespace

void run_cuda(const PermuteParams& params, const Stream& stream) {
  const LaunchShape shape =
      launch_shape(spread_items(params.rows, ceil_div(params.words, kWordsInFlight), stream.gpu));
  switch (params.word_bytes) {
    case 1: return launch<permute_rows<uint8_t>>(shape, stream, params);
    case 2: return launch<permute_rows<uint16_t>>(shape, stream, params);
    case 4: return launch<permute_rows<uint32_t>>(shape, stream, params);
    case 8: return launch<permute_rows<uint64_t>>(shape, stream, params);
    default: return launch<permute_rows<uint4>>(shape, stream, params);
  }
}

}  // namespace kernrt::moe
