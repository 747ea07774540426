// A panel is one operand's part of a stage in shared memory: rows of 16-byte chunks along the depth.
//
// The chunks of a row are swizzled, so that ldmatrix meets no bank conflict. A transposed operand keeps each
// 8x8 matrix in the same eight chunks, transposed within them. So both layouts are read at the same
// addresses, and one kernel serves them all.
//
// What lies beyond the operand becomes zeros, and is never read.
#pragma once

#include "kernels/gemm/portable_tile.cuh"

namespace kernrt::gemm::portable {

// A panel starts at a multiple of 128 bytes.
template <int kRows, int kDepth, int kBits>
class Panel {
  static constexpr int kChunkDepth = 128 / kBits, kChunks = kDepth / kChunkDepth;
  static constexpr bool kAnyLayout = kBits == 16;
  static_assert(kThreads % kChunks == 0 && kRows * kChunks % kThreads == 0);
  static_assert(kChunks >= 8 || !kAnyLayout);
  static constexpr int kCopies = kRows * kChunks / kThreads;

 public:
  static constexpr int kBytes = kRows * kChunks * 16;

  KERNRT_HD static constexpr int bytes_in(int depth) { return depth * kBits / 8; }

  // Adding the row's eighth to the swizzle spares the copies of a transposed line their conflicts.
  __device__ static constexpr uint32_t offset(uint32_t row, uint32_t chunk) {
    const uint32_t swizzle =
        kChunks < 8 ? row * kChunks / 8 % kChunks : (kAnyLayout ? row ^ row / 8 : row) % 8;
    return (row * kChunks + (chunk ^ swizzle)) * 16;
  }

  // Adds a constant row and chunk to those of an address, with which they must share no bit.
  __device__ static constexpr uint32_t moved(uint32_t address, uint32_t row, uint32_t chunk) {
    constexpr uint32_t kSwizzled = 0x70;
    return (address ^ (offset(row, chunk) & kSwizzled)) + (offset(row, chunk) & ~kSwizzled);
  }

  __device__ __forceinline__ Panel(const Operand& operand, int32_t matrix, int32_t first_row, int32_t rows)
      : operand_(operand), origin_(row_start<kBits>(operand, matrix, first_row)), rows_(rows) {}

  // Calls `body(std::bool_constant<transposed>{})`.
  template <class Body>
  __device__ __forceinline__ void with_layout(Body body) const {
    if constexpr (kAnyLayout) {
      if (operand_.transposed) return body(std::true_type{});
    }
    body(std::false_type{});
  }

  // Starts to copy `depth` elements of each row, at most kDepth, from `first_depth`.
  __device__ __forceinline__ void copy(uint32_t panel, int64_t first_depth, int depth) const {
    if (is_aligned()) {
      if constexpr (kAnyLayout) {
        if (is_transposed() && rows_ % 8 == 0) return copy_transposed(panel, first_depth, depth);
      }
      if (!is_transposed() && bytes_in(depth) % 16 == 0) return copy_rows(panel, first_depth, depth);
    }
    copy_ragged(panel, first_depth, depth);
  }

 private:
  __device__ __forceinline__ bool is_transposed() const { return kAnyLayout && operand_.transposed; }
  __device__ __forceinline__ bool is_aligned() const {
    return !kAnyLayout || (reinterpret_cast<uintptr_t>(origin_) | operand_.line_bytes) % 16 == 0;
  }

  // Addresses made from this hold no registers across the mainloop. The rarer layouts and the largest tile
  // cannot spare them.
  __device__ __forceinline__ static uint32_t thread_afresh() {
    return threadIdx.x / kWarpSize * kWarpSize + lane_id_afresh();
  }

  __device__ __forceinline__ void copy_rows(uint32_t panel, int64_t first_depth, int depth) const {
    constexpr int kStep = kThreads / kChunks;
    const uint32_t thread = kAnyLayout && kRows > 64 ? thread_afresh() : threadIdx.x;
    const int row = thread / kChunks, chunk = thread % kChunks;
    const int rows_left = chunk * 16 < bytes_in(depth) ? rows_ - row : 0;
    const uint32_t target = panel + offset(row, chunk);
    const char* source = origin_ + row * operand_.line_bytes + chunk * 16 + first_depth * kBits / 8;
#pragma unroll
    for (int i = 0; i < kCopies; ++i, source += kStep * operand_.line_bytes)
      copy_async(moved(target, i * kStep, 0), source, i * kStep < rows_left);
  }

  __device__ __forceinline__ void copy_transposed(uint32_t panel, int64_t first_depth, int depth) const {
    constexpr int kLineChunks = kRows / 8, kStep = kThreads / kLineChunks;
    static_assert(kStep % 8 == 0);
    const uint32_t thread = thread_afresh();
    const int line = thread / kLineChunks, row = thread % kLineChunks * 8;
    const int lines_left = row < rows_ ? depth - line : 0;
    const uint32_t target = panel + offset(row + line % 8, line / 8);
    const char* source = origin_ + (first_depth + line) * operand_.line_bytes + row * 2;
#pragma unroll
    for (int i = 0; i < kCopies; ++i, source += kStep * operand_.line_bytes)
      copy_async(moved(target, 0, i * kStep / 8), source, i * kStep < lines_left);
  }

  // Unaligned chunks pass through registers. So do those in which a line ends: an asynchronous copy can stop
  // short, but compute-sanitizer takes it for a read of all 16 bytes.
  __device__ __forceinline__ void copy_ragged(uint32_t panel, int64_t first_depth, int depth) const {
    const bool transposed = is_transposed();
#pragma unroll 1
    for (uint32_t at = thread_afresh(); at < kRows * kChunks; at += kThreads) {
      const int row = transposed ? at % (kRows / 8) * 8 : at / kChunks;
      const int from = transposed ? at / (kRows / 8) : at % kChunks * kChunkDepth;
      const int count = row >= rows_ || from >= depth ? 0 : transposed ? rows_ - row : depth - from;
      const int64_t line = transposed ? first_depth + from : row,
                    along = transposed ? row : first_depth + from;
      const char* source = origin_ + line * operand_.line_bytes + along * kBits / 8;
      const uint32_t target = panel + offset(row + from % 8, from / kChunkDepth);
      if (is_aligned() && (count == 0 || count >= kChunkDepth)) {
        copy_async(target, source, count > 0);
      } else {
        shared_at<Quad<uint32_t>>(target) = load_prefix(source, bytes_in(lesser(count, kChunkDepth)));
      }
    }
  }

  // Zeros follow the `bytes`.
  __device__ __forceinline__ static Quad<uint32_t> load_prefix(const char* source, int bytes) {
    using Unit = std::conditional_t<kAnyLayout, uint16_t, uint8_t>;
    Quad<uint32_t> words{};
#pragma unroll
    for (int at = 0; at < 16; at += sizeof(Unit))
      if (at < bytes) words.at[at / 4] |= uint32_t{*reinterpret_cast<const Unit*>(source + at)} << at % 4 * 8;
    return words;
  }

  const Operand& operand_;
  const char* origin_;
  int32_t rows_;
};

}  // namespace kernrt::gemm::portable
