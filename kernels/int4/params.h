// 4-bit weights: packing them in the layout that gemm takes, and reading the layouts of checkpoints.
#pragma once

#include "kernels/common/rows.h"
#include "kernels/gemm/params.h"

namespace kernrt::four_bit {

inline constexpr int kPerWord = 8, kRun = gemm::kInt4Run, kRunWords = kRun / kPerWord;
inline constexpr uint32_t kLargest = 15;

// Writes the words of one run. Only the low four bits of `value_at(0..31)` count.
template <class ValueAt>
KERNRT_HD void pack_run(uint32_t* target, const ValueAt& value_at) {
  uint32_t words[kRunWords] = {};
#ifdef __CUDA_ARCH__
#pragma unroll
#elif !defined(__CUDACC__)
#pragma GCC unroll 32
#endif
  for (int at = 0; at < kRun; ++at)
    words[gemm::int4_word(at)] |= (value_at(at) & kLargest) << gemm::int4_shift(at);
  for (int word = 0; word < kRunWords; ++word) target[word] = words[word];
}

struct PackParams {
  int32_t rows = 0, runs = 0;
  Rows values, out;

  KERNRT_HD void pack(int32_t row, int64_t run) const {
    const uint8_t* source = values.at<const uint8_t>(row) + run * kRun;
    pack_run(out.at<uint32_t>(row) + run * kRunWords, [&](int at) { return source[at]; });
  }
};

// [..., row, column], with any strides.
struct Matrices {
  Rows starts;
  int64_t row_stride = 0, column_stride = 0;  // in elements

  template <class T>
  KERNRT_HD T* at(int32_t matrix, int64_t row, int64_t column) const {
    return starts.at<T>(matrix) + row * row_stride + column * column_stride;
  }
};

enum class Format : int32_t { kAwq, kGptq };

// GPTQ's words hold their values in order. AWQ's hold the even ones, and then the odd ones.
KERNRT_HD uint32_t value_in(uint32_t word, int index, Format format) {
  return word >> 4 * (format == Format::kAwq ? index / 2 + index % 2 * 4 : index) & kLargest;
}

// Matrices of depth by columns. AWQ's qweight is packed along the columns and GPTQ's along the depth.
struct Checkpoint {
  Format format = Format::kAwq;
  DType dtype = DType::kFloat16;
  int32_t matrices = 0, depth = 0, columns = 0;
  Divisor group_size;
  Matrices qweight, scales, qzeros;
};

// An item is a run of one column. The first run of a group also moves its scale and its zero point.
struct RepackParams {
  Checkpoint source;
  IndexArray order;  // GPTQ only
  int32_t zero_offset = 0;
  Matrices weight, weight_scale, weight_zero;

  KERNRT_HD int32_t runs() const { return source.depth / kRun; }
  KERNRT_HD int32_t bands() const { return source.matrices * runs(); }
  KERNRT_HD bool is_in_depth(int64_t at) const { return at >= 0 && at < source.depth; }

  // A band is the same run of every column of a matrix.
  KERNRT_HD void repack(int32_t band, int32_t column) const {
    const int32_t matrix = band / runs(), run = band % runs(), first = run * kRun;
    uint32_t* target = weight.at<uint32_t>(matrix, column, run * kRunWords);
    const int64_t stride = source.qweight.row_stride;
    if (source.format == Format::kAwq) {
      const uint32_t* words = source.qweight.at<const uint32_t>(matrix, first, column / kPerWord);
      pack_run(target, [&](int at) { return value_in(words[at * stride], column % kPerWord, Format::kAwq); });
    } else {
      const uint32_t* words = source.qweight.at<const uint32_t>(matrix, 0, column);
      pack_run(target, [&](int at) {
        const int64_t wanted = order ? order[first + at] : first + at;
        const auto from = static_cast<uint32_t>(is_in_depth(wanted) ? wanted : 0);
        return value_in(words[from / kPerWord * stride], from % kPerWord, Format::kGptq);
      });
    }
    if (source.group_size.remainder(first) == 0) move_factors(matrix, column, first);
  }

 private:
  KERNRT_HD void move_factors(int32_t matrix, int32_t column, int32_t first) const {
    constexpr uint16_t kNan = 0x7fff;  // in both 16-bit types
    const int32_t group = source.group_size.quotient(first);
    uint16_t scale = *source.scales.at<const uint16_t>(matrix, group, column);
    for (int32_t at = 0; order && at < source.group_size.value(); ++at) {
      if (!is_in_depth(order[first + at])) scale = kNan;
    }
    *weight_scale.at<uint16_t>(matrix, column, group) = scale;
    const uint32_t zeros = *source.qzeros.at<const uint32_t>(matrix, group, column / kPerWord);
    // Four bits of 0 - 1 are 15, so the sum wraps.
    const uint32_t zero = (value_in(zeros, column % kPerWord, source.format) + zero_offset) & kLargest;
    *weight_zero.at<int8_t>(matrix, column, group) = static_cast<int8_t>(zero);
  }
};

// An item is one word in each row of a strip. On the GPU its reads are in flight together.
struct DequantizeParams {
  static constexpr int kStripRows = 4;

  Checkpoint source;
  Matrices out;
  Divisor strips_of_matrix;
  bool aligned = false;  // the rows of scales and of out are dense, and start at multiples of 16 bytes

  // What makes eight results.
  struct Place {
    const uint32_t *values, *zeros;
    const uint16_t* scales;
    uint16_t* out;
  };

  KERNRT_HD int32_t words() const { return source.columns / kPerWord; }
  KERNRT_HD int32_t strips() const { return source.matrices * ceil_div(source.depth, kStripRows); }

  // A strip that passes the end of its matrix repeats the last row.
  KERNRT_HD Place place_of(int32_t strip, int turn, int32_t word) const {
    const int32_t matrix = strips_of_matrix.quotient(strip);
    const int32_t row = lesser(strips_of_matrix.remainder(strip) * kStripRows + turn, source.depth - 1);
    const int32_t group = source.group_size.quotient(row);
    return {source.qweight.at<const uint32_t>(matrix, row, word),
            source.qzeros.at<const uint32_t>(matrix, group, word),
            source.scales.at<const uint16_t>(matrix, group, word * kPerWord),
            out.at<uint16_t>(matrix, row, word * kPerWord)};
  }
};

// Its product with a 16-bit scale is exact in fp32.
KERNRT_HD float awq_difference(uint32_t values, uint32_t zeros, int index) {
  return static_cast<float>(static_cast<int32_t>(value_in(values, index, Format::kAwq)) -
                            static_cast<int32_t>(value_in(zeros, index, Format::kAwq)));
}

void run_cpu(const PackParams& params);
void run_cpu(const RepackParams& params);
void run_cpu(const DequantizeParams& params);
void run_cuda(const PackParams& params, const Stream& stream);
void run_cuda(const RepackParams& params, const Stream& stream);
void run_cuda(const DequantizeParams& params, const Stream& stream);

}  // namespace kernrt::four_bit
