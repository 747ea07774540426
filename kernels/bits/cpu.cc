#include <algorithm>
#include <bit>

#include "kernels/bits/bitmask.h"
#include "kernels/bits/packing.h"
#include "kernels/common/thread_pool.h"

namespace kernrt::bits {
namespace {

template <class Bits>
void mask_row(const BitmaskParams& params, int32_t row) {
  constexpr int kSize = 16;
  const auto fill = static_cast<Bits>(minus_infinity(params.dtype));
  Bits* logits = params.logits.at<Bits>(row);
  const uint32_t* words = params.bitmask.at<uint32_t>(row);
  for (int first = first_pack_column(logits); first < params.columns; first += kSize) {
    uint32_t banned = MaskWindow(params, words, first, kSize).banned();
    if (banned == (1u << kSize) - 1 && params.logit_stride == 1) {
      std::fill_n(logits + first, kSize, fill);
      continue;
    }
    for (; banned != 0; banned &= banned - 1)
      logits[(first + std::countr_zero(banned)) * params.logit_stride] = fill;
  }
}

}  // namespace

// Threads whose indices name one row store the same bits.
void run_cpu(const BitmaskParams& params) {
  parallel_for(params.selected, grain_for_rows_of(params.columns), [&](int64_t begin, int64_t end) {
    for (auto selection = static_cast<int32_t>(begin); selection < end; ++selection) {
      const int64_t row = params.row_of(selection);
      if (!params.has_row(row)) continue;
      const auto mask = params.dtype == DType::kFloat32 ? mask_row<uint32_t> : mask_row<uint16_t>;
      mask(params, static_cast<int32_t>(row));
    }
  });
}

void run_cpu(const PackParams& params) {
  const int64_t bytes = params.row_bytes();
  parallel_for(params.rows, grain_for_rows_of(params.length), [&](int64_t begin, int64_t end) {
    for (auto row = static_cast<int32_t>(begin); row < end; ++row) {
      const uint8_t* x = params.x.at<uint8_t>(row);
      uint8_t* out = params.out.at<uint8_t>(row);
      for (int64_t byte = 0; byte < bytes; ++byte) {
        out[byte] = FlagWindow(x, params.length, {8 * byte, params.length}).packed(params.big_endian);
      }
    }
  });
}

void run_cpu(const SegmentParams& params) {
  int64_t bytes = 0;
  params.set_out_indptr(0, 0);
  for (int32_t segment = 0; segment < params.segments; ++segment) {
    bytes += params.bytes_of(segment);
    params.set_out_indptr(segment + 1, bytes);
  }
  parallel_for(params.capacity, grain_for_rows_of(8), [&](int64_t begin, int64_t end) {
    Segment segment{};
    for (int64_t byte = begin; byte < end; ++byte) {
      if (byte >= segment.bytes.end) segment = params.segment_at(byte);
      params.out[byte] =
          FlagWindow(params.x, params.length, segment.flags_of(byte)).packed(params.big_endian);
    }
  });
}

}  // namespace kernrt::bits
