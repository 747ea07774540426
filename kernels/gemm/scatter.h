// An order of a weight's pieces in which any run of them is evenly spread.
//
// L2 gives little more than memory does. So a product gains from prefetched weights only if it meets them all
// along, while memory delivers the others.
#pragma once

#include "kernels/gemm/params.h"

namespace kernrt::gemm {

class Scatter {
 public:
  static constexpr int kPieceBytes = 4096;

  Scatter() = default;
  // Of the whole, aligned pieces within `bytes`.
  explicit Scatter(Bytes bytes) {
    const int64_t skipped = -reinterpret_cast<uintptr_t>(bytes.data) % kPieceBytes;
    pieces_ = clamped<int64_t>((bytes.count - skipped) / kPieceBytes, 0, UINT32_MAX);
    if (pieces_ > 0) first_ = static_cast<const char*>(bytes.data) + skipped;
  }

  int64_t bytes() const { return int64_t{pieces_} * kPieceBytes; }

  // For any index, unless there are no bytes. Multiples of the golden ratio leave no large gap.
  KERNRT_HD const char* piece(uint32_t index) const {
    constexpr uint32_t kGoldenFraction = 0x9e3779b9;
    return first_ + (uint64_t{index * kGoldenFraction} * pieces_ >> 32) * kPieceBytes;
  }

 private:
  const char* first_ = nullptr;
  uint32_t pieces_ = 0;
};

}  // namespace kernrt::gemm
