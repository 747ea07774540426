#include "kernels/common/cpu_rows.h"
#include "kernels/int4/params.h"

namespace kernrt::four_bit {
namespace {

static_assert(kPerWord == simd::kLanes);

template <class T>
void dequantize_word(const DequantizeParams::Place& place, int64_t scale_stride) {
  T scales[kPerWord];
  simd::Floats differences;
  for (int index = 0; index < kPerWord; ++index) {
    scales[index] = {place.scales[index * scale_stride]};
    differences[index] = awq_difference(*place.values, *place.zeros, index);
  }
  simd::store(reinterpret_cast<T*>(place.out), differences * simd::load(scales));
}

}  // namespace

void run_cpu(const PackParams& params) {
  for_each_row(params.rows, int64_t{params.runs} * kRun, [&](int32_t row) {
    for (int32_t run = 0; run < params.runs; ++run) params.pack(row, run);
  });
}

void run_cpu(const RepackParams& params) {
  for_each_row(params.bands(), int64_t{params.source.columns} * kRun, [&](int32_t band) {
    for (int32_t column = 0; column < params.source.columns; ++column) params.repack(band, column);
  });
}

void run_cpu(const DequantizeParams& params) {
  dispatch_16bit(params.source.dtype, [&]<class T>() {
    for_each_row(params.strips(), int64_t{params.source.columns} * params.kStripRows, [&](int32_t strip) {
      for (int turn = 0; turn < params.kStripRows; ++turn) {
        for (int32_t word = 0; word < params.words(); ++word)
          dequantize_word<T>(params.place_of(strip, turn, word), params.source.scales.column_stride);
      }
    });
  });
}

}  // namespace kernrt::four_bit
