// A thread makes a few bytes of the output. Segments take two launches: one CTA sums their sizes, and then
// each thread finds its bytes' segments in those sums.
#include <cub/block/block_scan.cuh>

#include "kernels/bits/config.h"
#include "kernels/common/row_tiling.cuh"

namespace kernrt::bits {
namespace {

constexpr int kScanThreads = 512;

__device__ __forceinline__ int64_t own_byte(int turn) {
  return item_of(blockIdx.x, blockDim.x, threadIdx.x, turn);
}

// `flags_of(byte)` is called for rising bytes.
template <class FlagsOf>
__device__ __forceinline__ void pack_bytes(const uint8_t* x, int64_t length, uint8_t* out, int64_t bytes,
                                           bool big_endian, FlagsOf flags_of) {
  FlagWindow windows[kItemsPerThread];
#pragma unroll
  for (int turn = 0; turn < kItemsPerThread; ++turn)
    windows[turn] = FlagWindow(x, length, flags_of(own_byte(turn)));
#pragma unroll
  for (int turn = 0; turn < kItemsPerThread; ++turn) {
    if (own_byte(turn) < bytes) out[own_byte(turn)] = windows[turn].packed(big_endian);
  }
}

// For a row of whole, aligned words, which takes far fewer instructions.
__device__ __forceinline__ void pack_words(const uint64_t* words, uint8_t* out, int64_t bytes,
                                           bool big_endian) {
  uint64_t flags[kItemsPerThread];
#pragma unroll
  for (int turn = 0; turn < kItemsPerThread; ++turn)
    flags[turn] = own_byte(turn) < bytes ? words[own_byte(turn)] : 0;
#pragma unroll
  for (int turn = 0; turn < kItemsPerThread; ++turn) {
    if (own_byte(turn) < bytes) out[own_byte(turn)] = pack_word(flags[turn], big_endian);
  }
}

__global__ void __launch_bounds__(kRowCtaThreads) pack_rows(const __grid_constant__ PackParams params) {
  const uint32_t row = this_row();
  const uint8_t* x = params.x.at<uint8_t>(row);
  uint8_t* out = params.out.at<uint8_t>(row);
  wait_for_predecessor();
  if (row >= params.rows) return;
  if ((reinterpret_cast<uintptr_t>(x) | params.length) % 8 == 0) {
    return pack_words(reinterpret_cast<const uint64_t*>(x), out, params.row_bytes(), params.big_endian);
  }
  pack_bytes(x, params.length, out, params.row_bytes(), params.big_endian,
             [&](int64_t byte) { return Range{8 * byte, params.length}; });
}

__global__ void __launch_bounds__(kScanThreads) sum_segments(const __grid_constant__ SegmentParams params) {
  using Scan = cub::BlockScan<int64_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  wait_for_predecessor();
  if (threadIdx.x == 0) params.set_out_indptr(0, 0);
  int64_t earlier = 0;
  for (int64_t first = 0; first < params.segments; first += kScanThreads) {
    const int64_t segment = first + threadIdx.x;
    const bool has_segment = segment < params.segments;
    int64_t sum, total;
    Scan(storage).InclusiveSum(has_segment ? params.bytes_of(static_cast<int32_t>(segment)) : 0, sum, total);
    if (has_segment) params.set_out_indptr(segment + 1, earlier + sum);
    earlier = lesser(earlier + total, params.capacity);
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kRowCtaThreads)
    pack_segments(const __grid_constant__ SegmentParams params) {
  wait_for_predecessor();
  if (this_row() > 0) return;
  Segment segment{};
  pack_bytes(params.x, params.length, params.out, params.capacity, params.big_endian, [&](int64_t byte) {
    if (byte >= segment.bytes.end) segment = params.segment_at(byte);
    return segment.flags_of(byte);
  });
}

}  // namespace

void run_cuda(const PackParams& params, const Stream& stream) {
  launch<pack_rows>(launch_shape(choose(params, stream.gpu)), stream, params);
}

void run_cuda(const SegmentParams& params, const Stream& stream) {
  launch<sum_segments>({.grid = 1, .block = kScanThreads}, stream, params);
  launch<pack_segments>(launch_shape(choose(params, stream.gpu)), stream, params);
}

}  // namespace kernrt::bits
