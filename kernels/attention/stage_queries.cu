// Copies q into scratch for the 16-bit kernels, widened from FP8 and rotated as the shape asks.
//
// threadIdx.x takes two channels of each half of a head, threadIdx.y every few heads, and a CTA every few
// tokens.
#include "kernels/attention/derived.h"
#include "kernels/attention/kernels.cuh"
#include "kernels/attention/rotation.cuh"
#include "kernels/common/launch.cuh"

namespace kernrt::attention {
namespace {

constexpr int kMostThreads = 512, kCtasPerSm = 4, kHeadsInFlight = 4;

template <class T>
__device__ uint32_t load_pair(const RunParams& params, int token, int head, int channel) {
  if (!is_fp8(params.shape.q_dtype))
    return *reinterpret_cast<const uint32_t*>(params.q.at<T>(token, head) + channel);
  const uint32_t bits = *reinterpret_cast<const uint16_t*>(params.q.at<uint8_t>(token, head) + channel);
  return (params.shape.q_dtype == DType::kE4M3 ? widen_quad<T, E4M3>(bits) : widen_quad<T, E5M2>(bits)).x;
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    stage_queries(const __grid_constant__ KernelParams params, int32_t most_rows) {
  const Shape& shape = params.shape;
  const int channel = 2 * threadIdx.x, half = shape.head_dim / 2;
  const Rotation rotation(params.rope, shape.rotates ? channel : 0);
  wait_for_predecessor();
  const Header header = *params.schedule.header;
  if (header.fingerprint != params.schedule.fingerprint) return;

  for (int token = blockIdx.x; token < lesser(params.tokens, header.tokens); token += gridDim.x) {
    int position = 0;
    if (shape.rotates || most_rows < kMaxRows) {
      const Request* requests = params.schedule.requests;
      const Request request = requests[lesser(request_of(requests, header.batch, token), header.batch - 1)];
      if (request.q_len * shape.group() > most_rows || request.kv_len == kNone || token < request.q_begin)
        continue;
      position = params.view_of(request, token - request.q_begin).position;
    }
    for (int first = threadIdx.y; first < shape.qo_heads; first += kHeadsInFlight * blockDim.y) {
      uint32_t low[kHeadsInFlight], high[kHeadsInFlight];
#pragma unroll
      for (int i = 0; i < kHeadsInFlight; ++i) {
        const int head = lesser<int>(first + i * blockDim.y, shape.qo_heads - 1);
        low[i] = load_pair<T>(params, token, head, channel);
        high[i] = load_pair<T>(params, token, head, channel + half);
      }
#pragma unroll
      for (int i = 0; i < kHeadsInFlight; ++i) {
        const int head = first + i * blockDim.y;
        if (head >= shape.qo_heads) break;
        if (shape.rotates) rotation.turn<T>(position, low[i], high[i]);
        uint16_t* row = params.scratch.queries + (int64_t{token} * shape.qo_heads + head) * shape.head_dim;
        *reinterpret_cast<uint32_t*>(row + channel) = low[i];
        *reinterpret_cast<uint32_t*>(row + channel + half) = high[i];
      }
    }
  }
}

}  // namespace

void launch_query_staging(const KernelParams& params, int32_t most_rows, const Stream& stream) {
  const int lanes = params.shape.head_dim / 4;
  const LaunchShape shape{
      .grid = lesser(params.tokens, kCtasPerSm * stream.gpu.sm_count),
      .block = dim3(lanes, lesser(kMostThreads / lanes, ceil_div(params.shape.qo_heads, kHeadsInFlight)))};
  dispatch_output(params.shape.dtype,
                  [&]<class T>() { launch<stage_queries<T>>(shape, stream, params, most_rows); });
}

}  // namespace kernrt::attention
