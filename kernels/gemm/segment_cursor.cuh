// Finds the segment that a tile belongs to, from offsets that only the GPU knows.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/gemm/segments.h"

namespace kernrt::gemm {

// Each segment is cut into tiles of at most `width` tokens, and these are numbered through all segments.
struct SegmentTiles {
  Segment segment;
  int32_t first_tile, tiles;  // 0 tiles beyond the last segment
};

// A whole warp moves it, and only forwards. It looks at 32 segments at a time.
class SegmentCursor {
 public:
  template <Via kVia = Via::kL1>
  __device__ __forceinline__ SegmentTiles find(const Params& params, int32_t width, int32_t tile) {
    if (!params.indptr) {
      const int32_t tiles = (params.tokens - 1) / width + 1, batch = tile / tiles;
      return {{batch, 0, params.tokens, batch}, batch * tiles, batch < params.batches ? tiles : 0};
    }
    for (; first_segment_ < segment_count(params); first_segment_ += kWarpSize) {
      const int32_t index = first_segment_ + lane_id();
      const Segment own = index < segment_count(params) ? segment_at<kVia>(params, index) : Segment{};
      const int32_t tiles = own.tokens ? (own.tokens - 1) / width + 1 : 0;
      int64_t end = tiles;  // wide, since a malformed indptr can count a token many times
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int64_t earlier = __shfl_up_sync(kAllLanes, end, distance);
        if (lane_id() >= distance) end += earlier;
      }
      end += first_tile_;
      if (const unsigned beyond = __ballot_sync(kAllLanes, end > tile)) {
        auto from_owner = [owner = __ffs(beyond) - 1](int32_t value) {
          return __shfl_sync(kAllLanes, value, owner);
        };
        return {{0, from_owner(own.first_token), from_owner(own.tokens), from_owner(own.matrix)},
                from_owner(static_cast<int32_t>(end - tiles)),
                from_owner(tiles)};
      }
      first_tile_ = __shfl_sync(kAllLanes, static_cast<int32_t>(end), kWarpSize - 1);
    }
    return {};
  }

 private:
  int32_t first_segment_ = 0, first_tile_ = 0;
};

}  // namespace kernrt::gemm
