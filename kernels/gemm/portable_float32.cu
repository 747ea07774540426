// fp32 products on the CUDA cores, for every GPU. A CTA of four warps makes one tile of the result.
//
// A stage holds each operand as [depth][row], so that one load gives a thread four rows at one depth. Copies
// of single elements transpose an operand on the way in, and accept any alignment. In the largest tile a
// thread has 8 columns by 16 tokens, and makes 128 fmas for 6 loads.
//
// A thread sums its depths in order. The tile for few tokens gives each warp a quarter of every stage's
// depth.
#include "kernels/gemm/portable_tile.cuh"

namespace kernrt::gemm::portable {
namespace {

constexpr int kDepth = 32;

// The padding keeps a transposing copy free of bank conflicts.
constexpr int pitch_bytes(int rows) { return (rows + 4) * sizeof(float); }

// Copies an operand stage by stage, with zeros beyond its bounds. A thread takes a few elements of a few
// lines.
template <int kRows, bool kTransposed>
class Copier {
  static constexpr int kLength = kTransposed ? kRows : kDepth;
  static constexpr int kLanes = kTransposed ? lesser(kRows, kWarpSize) : 8;  // side by side in a line
  static constexpr int kLineStep = kThreads / kLanes;
  static constexpr int kLineBytes = kTransposed ? pitch_bytes(kRows) : sizeof(float);  // in shared memory
  static constexpr int kElementBytes = kTransposed ? sizeof(float) : pitch_bytes(kRows);

 public:
  static constexpr int kLines = (kTransposed ? kDepth : kRows) / kLineStep;

  __device__ __forceinline__ Copier(const Operand& operand, int32_t matrix, int32_t first_row, int32_t rows,
                                    int32_t depth, uint32_t ring)
      : step_bytes_(kLineStep * operand.line_bytes) {
    const int line = threadIdx.x / kLanes, along = threadIdx.x % kLanes;
    source_ = row_start<32>(operand, matrix, first_row) + line * operand.line_bytes + along * sizeof(float);
    target_ = ring + line * kLineBytes + along * kElementBytes;
    lines_left_ = (kTransposed ? depth : rows) - line;
    length_left_ = (kTransposed ? rows : depth) - along;
  }

  template <int kCount>
  __device__ __forceinline__ void copy_lines() {
#pragma unroll
    for (int line = 0; line < kCount; ++line) {
      const bool exists = lines_left_ > line * kLineStep;
#pragma unroll
      for (int along = 0; along < kLength; along += kLanes) {
        copy_4_bytes_async(target_ + line * kLineStep * kLineBytes + along * kElementBytes,
                           source_ + along * sizeof(float), exists && along < length_left_);
      }
      source_ += step_bytes_;
    }
    lines_left_ -= kCount * kLineStep;
    target_ += kCount * kLineStep * kLineBytes;
  }

  // After a stage's kLines. The next stage lies `distance` bytes from it.
  __device__ __forceinline__ void end_stage(int distance) {
    target_ += distance - kLines * kLineStep * kLineBytes;
    if constexpr (!kTransposed) {
      source_ += int64_t{kDepth * sizeof(float)} - kLines * step_bytes_;
      lines_left_ += kRows;
      length_left_ -= kDepth;
    }
  }

 private:
  int64_t step_bytes_;
  const char* source_;
  uint32_t target_;
  int32_t lines_left_, length_left_;
};

template <PortableTile kTile>
struct Layout {
  static_assert(kTile.depth == kDepth);
  using Share = WarpShare<kTile>;
  static constexpr int kWeightPitch = pitch_bytes(kTile.columns), kXPitch = pitch_bytes(kTile.tokens);
  static constexpr int kStageBytes = kDepth * (kWeightPitch + kXPitch);
  using End = Epilogue<kTile, float, kTile.stages * kStageBytes>;

  // A warp's lanes cover 32 columns by 16 tokens with a quad of each, kM by kN times.
  static constexpr int kM = Share::kColumns / 32, kN = Share::kTokens / 16;

  // The largest tile goes through a stage in rounds, each with its part of the copies. That spreads them out,
  // and keeps the loop within the instruction cache.
  static constexpr int kRounds = kM * kN > 1 ? 4 : 1;
};

// What a thread multiplies at one depth.
template <class L>
struct Slice {
  Quad<float> weights[L::kM], x[L::kN];

  __device__ __forceinline__ void load(uint32_t weight_address, uint32_t x_address) {
#pragma unroll
    for (int m = 0; m < L::kM; ++m)
      weights[m] = shared_at<Quad<float>>(weight_address + m * 32 * sizeof(float));
#pragma unroll
    for (int n = 0; n < L::kN; ++n) x[n] = shared_at<Quad<float>>(x_address + n * 16 * sizeof(float));
  }

  // Back and forth, so that each fma can reuse an operand of the one before.
  __device__ __forceinline__ void multiply(float (&sums)[4 * L::kN][4 * L::kM]) const {
#pragma unroll
    for (int token = 0; token < 4 * L::kN; ++token) {
#pragma unroll
      for (int i = 0; i < 4 * L::kM; ++i) {
        const int column = token % 2 ? 4 * L::kM - 1 - i : i;
        sums[token][column] =
            fmaf(x[token / 4].at[token % 4], weights[column / 4].at[column % 4], sums[token][column]);
      }
    }
  }
};

template <int kAt, bool kWeightTransposed, bool kXTransposed>
__global__ void __launch_bounds__(kThreads, 2)
    float32_kernel(const __grid_constant__ Params params, int32_t band) {
  constexpr PortableTile kTile = kTileAt<Element::kFloat32, kAt>;
  using L = Layout<kTile>;
  wait_for_predecessor();
  const Place place = find_place<kTile>(params, band);
  if (settle_without_weights(params, place)) return;

  const uint32_t weight_ring = shared_address(shared_storage()),
                 x_ring = weight_ring + kDepth * L::kWeightPitch;
  Copier<kTile.columns, kWeightTransposed> weights(params.weight, place.matrix, place.first_column,
                                                   place.columns, params.depth, weight_ring);
  Copier<kTile.tokens, kXTransposed> x(params.x, place.batch, place.first_token, place.tokens, params.depth,
                                       x_ring);
  auto copy_round = [&] {
    weights.template copy_lines<weights.kLines / L::kRounds>();
    x.template copy_lines<x.kLines / L::kRounds>();
  };
  auto end_stage = [&](int distance) {
    weights.end_stage(distance);
    x.end_stage(distance);
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kTile.stages - 1; ++stage) {
#pragma unroll 1
    for (int round = 0; round < L::kRounds; ++round) copy_round();
    end_stage(L::kStageBytes);
  }
  L::End::prepare(params, place);

  // Shared memory serves a half warp's quads at once only if the lanes that differ in their lowest bit, or
  // those that differ in the next, ask for the same one.
  const typename L::Share share;
  const int lane = lane_id(), warp_depth = share.depth_warp * share.kDepth;
  const int column = share.column + lane / 2 % 8 * 4, token = share.token + (lane / 16 * 2 + lane % 2) * 4;

  // A slice is multiplied while the next one loads, across barriers too. The first is zeros.
  float sums[4 * L::kN][4 * L::kM] = {};
  Slice<L> slices[2] = {};
  int stage = 0;
#pragma unroll 1
  for (int32_t depth_left = params.depth; depth_left > 0; depth_left -= kDepth) {
    uint32_t weight_address =
        weight_ring + stage * L::kStageBytes + warp_depth * L::kWeightPitch + column * sizeof(float);
    uint32_t x_address = x_ring + stage * L::kStageBytes + warp_depth * L::kXPitch + token * sizeof(float);
    wait_for_copies<kTile.stages - 2>();
    __syncthreads();
#pragma unroll 1
    for (int round = 0; round < L::kRounds; ++round) {
#pragma unroll
      for (int i = 0; i < share.kDepth / L::kRounds; ++i) {
        slices[i % 2].load(weight_address, x_address);
        if (i == 0) copy_round();
        slices[1 - i % 2].multiply(sums);
        weight_address += L::kWeightPitch;
        x_address += L::kXPitch;
      }
    }
    // The copies went to the stage before this one.
    end_stage(stage == 0 ? (1 - kTile.stages) * L::kStageBytes : L::kStageBytes);
    stage = stage + 1 < kTile.stages ? stage + 1 : 0;
  }
  slices[1].multiply(sums);

  L::End::begin();
#pragma unroll
  for (int row = 0; row < 4 * L::kN; ++row) {
#pragma unroll
    for (int at = 0; at < 4 * L::kM; ++at)
      L::End::sum_at(share.depth_warp, token + row / 4 * 16 + row % 4, column + at / 4 * 32 + at % 4) =
          sums[row][at];
  }
  L::End::store(params, place);
}

}  // namespace

void run_float32(const Params& params, int tile, const Stream& stream) {
  dispatch_tile<Element::kFloat32>(tile, [&]<int kAt>() {
    constexpr PortableTile kTile = kTileAt<Element::kFloat32, kAt>;
    constexpr int kBytes = Layout<kTile>::End::kSharedBytes;
    if (params.weight.transposed) {
      params.x.transposed ? launch_tiles<float32_kernel<kAt, true, true>, kTile, kBytes>(params, stream)
                          : launch_tiles<float32_kernel<kAt, true, false>, kTile, kBytes>(params, stream);
    } else {
      params.x.transposed ? launch_tiles<float32_kernel<kAt, false, true>, kTile, kBytes>(params, stream)
                          : launch_tiles<float32_kernel<kAt, false, false>, kTile, kBytes>(params, stream);
    }
  });
}

}  // namespace kernrt::gemm::portable
