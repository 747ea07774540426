// A grammar's mask over logits, in place: token t is bit t % 32 of word t / 32, and a 0 makes its logit -inf.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/index_array.h"
#include "kernels/common/rows.h"

namespace kernrt::bits {

inline constexpr int64_t kPadding = -1;
inline constexpr int kWordBits = 32;
// Leaves room in 32 bits for the columns of idle threads.
inline constexpr int64_t kMaxVocabulary = 1 << 30;

constexpr uint32_t minus_infinity(DType dtype) {
  return dtype == DType::kFloat32 ? 0xff800000 : dtype == DType::kFloat16 ? 0xfc00 : 0xff80;
}

struct BitmaskParams {
  int32_t selected;  // how many indices there are, or else rows
  int32_t rows;      // that both arrays have
  int32_t columns;   // likewise
  DType dtype;
  bool aligned;                       // the columns are whole, aligned packs, and the words are dense
  int64_t logit_stride, word_stride;  // along a row, in elements
  IndexArray indices;
  Rows logits, bitmask;

  KERNRT_HD int64_t row_of(int32_t selection) const { return indices ? indices[selection] : selection; }
  KERNRT_HD bool has_row(int64_t row) const { return row >= 0 && row < rows; }
};

// The mask of fewer than 32 neighbouring columns, which may begin before a row or end after it. Reading and
// using it are apart, so that a GPU thread can have several reads in flight.
class MaskWindow {
 public:
  MaskWindow() = default;

  KERNRT_HD MaskWindow(const BitmaskParams& params, const uint32_t* words, int first, int size) {
    const int begin = greater(first, 0), end = lesser(first + size, params.columns);
    const int word = begin / kWordBits;
    shift_ = begin % kWordBits;
    lead_ = begin - first;
    count_ = greater(end - begin, 0);
    low_ = count_ > 0 ? words[word * params.word_stride] : 0;
    high_ = shift_ + count_ > kWordBits ? words[(word + 1) * params.word_stride] : 0;
  }

  // How many of the columns the row has.
  KERNRT_HD int count() const { return count_; }

  // Bit i is set if the row has column `first + i`, and its token is not allowed.
  KERNRT_HD uint32_t banned() const {
    const auto allowed = static_cast<uint32_t>((uint64_t{high_} << kWordBits | low_) >> shift_);
    return (~allowed & ((1u << count_) - 1)) << lead_;
  }

 private:
  uint32_t low_, high_;
  int shift_, lead_, count_;
};

// The first column of a row's first pack, 0 or less, such that every pack starts on 16 bytes.
template <class Bits>
KERNRT_HD int first_pack_column(const Bits* row) {
  return -static_cast<int>(reinterpret_cast<uintptr_t>(row) % kPackBytes / sizeof(Bits));
}

void run_cpu(const BitmaskParams& params);
void run_cuda(const BitmaskParams& params, const Stream& stream);

}  // namespace kernrt::bits
