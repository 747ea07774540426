// A CTA has one token. While its threads' packs load, the first `pairs` of them put one cosine and sine each
// in shared memory, for all the heads of q and k.
#include "kernels/common/pack.cuh"
#include "kernels/common/row_tiling.cuh"
#include "kernels/rope/config.h"
#include "kernels/rope/rotation.cuh"

namespace kernrt::rope {
namespace {

template <class T, int kSize, bool kInterleave>
__global__ void __launch_bounds__(kMaxPairs)
    rotate(const __grid_constant__ Params params, Divisor items_per_head) {
  using Values = Pack<T, kSize>;
  // Interleaved partners share a full pack. The two packs are then still half the channels apart, which keeps
  // a warp's accesses contiguous.
  constexpr bool kPartnersSharePack = kInterleave && kSize > 1, kAdjacent = kInterleave && kSize == 1;
  extern __shared__ float4 shared[];
  const Angles& angles = params.angles;
  const int pairs = angles.pairs;
  float* cosines = reinterpret_cast<float*>(shared);
  float* sines = cosines + pairs;

  const uint32_t token = this_row();
  const int item = static_cast<int>(this_item());
  const int head = items_per_head.quotient(item), start = items_per_head.remainder(item) * kSize;
  const bool has_item = head < params.shape.q_heads + params.shape.k_heads, has_pair = threadIdx.x < pairs;
  T* low_address = params.head_at<T>(token, head) + (kAdjacent ? 2 * start : start);
  T* high_address = low_address + (kAdjacent ? 1 : pairs);
  const double frequency = has_pair && angles.table.data == nullptr ? angles.frequencies[threadIdx.x] : 0;
  wait_for_predecessor();
  if (token >= params.shape.tokens) return;

  Values low{}, high{};
  if (has_item) {
    low = Values::load(low_address);
    high = Values::load(high_address);
  }
  const int64_t position = angles.positions[token];
  if (has_pair) {
    const float2 rotation = find_rotation(angles, position, threadIdx.x, frequency);
    cosines[threadIdx.x] = rotation.x;
    sines[threadIdx.x] = rotation.y;
  }
  __syncthreads();
  if (!has_item || position == kPadding) return;

  const auto rotate_pack = [&](Values own, Values other, bool is_high) {
    // Read as vectors, since single values would meet bank conflicts.
    constexpr int kCount = kPartnersSharePack ? kSize / 2 : kSize;
    struct alignas(lesser(4 * kCount, kPackBytes)) Factors {
      float values[kCount];
    };
    const int first_pair = kPartnersSharePack ? (start + (is_high ? pairs : 0)) / 2 : start;
    const Factors cosine = *reinterpret_cast<const Factors*>(cosines + first_pair);
    const Factors sine = *reinterpret_cast<const Factors*>(sines + first_pair);
    return Values::of([&](int at) {
      if constexpr (kPartnersSharePack) {
        return rotated(own[at], own[at ^ 1], cosine.values[at / 2], sine.values[at / 2], at % 2);
      } else {
        return rotated(own[at], other[at], cosine.values[at], sine.values[at], is_high);
      }
    });
  };
  const Values new_low = rotate_pack(low, high, false), new_high = rotate_pack(high, low, true);
  new_low.store(low_address);
  new_high.store(high_address);
}

}  // namespace

void run_cuda(const Params& params, const Stream& stream) {
  const int pairs = params.shape.pairs;
  const LaunchShape shape = launch_shape(choose(params.shape, stream.gpu), 2 * pairs * sizeof(float));
  dispatch_pack(params.shape.dtype, params.shape.aligned, [&]<class T, int kSize>() {
    const Divisor items_per_head(pairs / kSize);
    if (params.angles.interleave)
      return launch<rotate<T, kSize, true>>(shape, stream, params, items_per_head);
    launch<rotate<T, kSize, false>>(shape, stream, params, items_per_head);
  });
}

}  // namespace kernrt::rope
