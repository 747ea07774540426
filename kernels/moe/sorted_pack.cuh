// One thread's columns of a sorted row, ready to be stored: as they are, or quantised as `quantize` does.
#pragma once

#include "kernels/moe/steps.h"
#include "kernels/quantize/sink.cuh"

namespace kernrt::moe {

// A whole warp makes these together, from neighbouring packs of one row. Columns beyond the row hold zeros.
template <class T, bool kQuantises>
class SortedPack {
 public:
  __device__ __forceinline__ SortedPack(const SortedRows&, const Pack<T>& pack) : pack_(pack) {}
  __device__ __forceinline__ SortedPack(const SortedRows&, const Values<T>& values)
      : pack_(Pack<T>::of(values)) {}

  __device__ __forceinline__ void store(const SortedRows& rows, int32_t row, int32_t column) const {
    if (column < rows.width) pack_.store(reinterpret_cast<T*>(rows.at(row)) + column);
  }

 private:
  Pack<T> pack_;
};

template <class T>
class SortedPack<T, true> {
 public:
  __device__ __forceinline__ SortedPack(const SortedRows& rows, const Pack<T>& pack)
      : SortedPack(rows, Values<T>::of([&](int at) { return pack[at]; })) {}

  __device__ __forceinline__ SortedPack(const SortedRows& rows, const Values<T>& values) {
    scale_ = rows.range.scale_for(
        max_over_lanes(quantize::greatest_magnitude(values, 0.f), gemm::kBlock / kFullPack<T>));
    bytes_ = quantize::Bytes<T>::template of<quantize::Format::kE4M3>(values, quantize::reciprocal(scale_));
  }

  __device__ __forceinline__ void store(const SortedRows& rows, int32_t row, int32_t column) const {
    if (column >= rows.width) return;
    bytes_.store(reinterpret_cast<uint8_t*>(rows.at(row)) + column);
    if (column % gemm::kBlock == 0) rows.scales_at(row)[column / gemm::kBlock] = scale_;
  }

 private:
  quantize::Bytes<T> bytes_;
  float scale_;
};

// Calls `body.template operator()<T, kQuantises>()`, for values of `dtype` that go to `rows`.
template <class Body>
void dispatch_sorted(DType dtype, const SortedRows& rows, const Body& body) {
  dispatch_float(dtype, [&]<class T>() {
    if (is_fp8(rows.dtype)) return body.template operator()<T, true>();
    body.template operator()<T, false>();
  });
}

// A thread for each pack, in whole warps.
template <class T>
RowTiling spread_packs(int64_t rows, int32_t width, const Gpu& gpu) {
  return spread_items(rows, round_up(ceil_div(width, kFullPack<T>), kWarpSize), gpu);
}

}  // namespace kernrt::moe
