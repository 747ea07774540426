// What every instruction set's file needs before it turns its instructions on, so that inline functions which
// other files share are compiled for the baseline.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/gemm/cpu_task.h"

namespace kernrt::gemm {

// Stored types, beside those of dtype.h. FP8's format is known at run time.
struct Fp8 {
  uint8_t bits;
};
template <class Scale>
struct Int4 {};

inline constexpr int kCacheLine = 64;

// Into the second level. The address may lie outside every array.
[[gnu::always_inline]] inline void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

inline const char* line_at(const Operand& operand, int64_t matrix, int64_t line) {
  return static_cast<const char*>(operand.data) + matrix * operand.matrix_bytes + line * operand.line_bytes;
}

// Asks for one block of the depth of some rows, a cache line at a time. The processor does not foresee pieces
// so short and so far apart.
class Prefetcher {
 public:
  Prefetcher(const Operand& operand, int64_t matrix, int64_t first_row, int rows, int64_t first_depth)
      : line_bytes_(operand.line_bytes), lines_(operand.transposed && rows > 0 ? kBlock : rows) {
    const int bits = bits_of(operand.element);
    const auto [line, along] =
        operand.transposed ? std::pair(first_depth, first_row) : std::pair(first_row, first_depth);
    line_ = reinterpret_cast<uintptr_t>(operand.data) + matrix * operand.matrix_bytes + line * line_bytes_ +
            along * bits / 8;
    piece_bytes_ = (operand.transposed ? rows : kBlock) * bits / 8 + line_ % kCacheLine;
    line_ -= line_ % kCacheLine;
  }

  [[gnu::always_inline]] void step() {
    if (lines_ == 0) return;
    prefetch(line_ + offset_);
    offset_ += kCacheLine;
    if (offset_ >= piece_bytes_) offset_ = 0, line_ += line_bytes_, --lines_;
  }

  [[gnu::always_inline]] void finish() {
    while (lines_ > 0) step();
  }

 private:
  uintptr_t line_;
  int64_t line_bytes_, piece_bytes_, offset_ = 0, lines_;
};

// 1 if there are none.
inline float scale_at(const Factors& scales, int64_t matrix, int64_t row, int64_t block = 0) {
  return scales ? static_cast<const float*>(scales.data)[scales.offset(matrix, row, block)] : 1.f;
}

template <int kCount>
struct Vectors {
  static constexpr int kLanes = kCount;
  typedef float Floats __attribute__((vector_size(4 * kCount)));
  typedef int32_t Ints __attribute__((vector_size(4 * kCount)));
  typedef uint32_t Words __attribute__((vector_size(4 * kCount)));
  typedef uint16_t Shorts __attribute__((vector_size(2 * kCount)));
};

}  // namespace kernrt::gemm
