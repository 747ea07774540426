// Packs flags, a byte each, eight to a byte: along each row, or along each segment of one row.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/index_array.h"
#include "kernels/common/rows.h"

namespace kernrt::bits {

// The flags [begin, end) of a row, of which a byte takes the first eight.
struct Range {
  int64_t begin, end;
};

// Eight flags, the first in the lowest byte.
KERNRT_HD uint8_t pack_word(uint64_t flags, bool big_endian) {
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f;
  const uint64_t ones = ((((flags & kLowBits) + kLowBits) | flags) & ~kLowBits) >> 7;
  // The product gathers the eight bits in its top byte, and no two of its terms meet to carry.
  return static_cast<uint8_t>(ones * (big_endian ? 0x8040201008040201 : 0x0102040810204080) >> 56);
}

// The flags of one byte, from the aligned words around them where those lie inside the row. Reading and
// using them are apart, so that a GPU thread can have several reads in flight.
class FlagWindow {
 public:
  FlagWindow() = default;

  KERNRT_HD FlagWindow(const uint8_t* row, int64_t length, Range range)
      : flags_(row + range.begin), count_(static_cast<int>(clamped<int64_t>(range.end - range.begin, 0, 8))) {
    const int lead = this->lead();
    in_words_ = count_ > 0 && range.begin >= lead && range.begin - lead + (lead > 0 ? 16 : 8) <= length;
    const auto* words = reinterpret_cast<const uint64_t*>(flags_ - lead);
    low_ = in_words_ ? words[0] : 0;
    high_ = in_words_ && lead > 0 ? words[1] : 0;
  }

  KERNRT_HD uint8_t packed(bool big_endian) const {
    uint64_t flags = 0;
    if (in_words_) {
      // In two steps, since a shift by 64 is undefined.
      flags = (low_ >> 8 * lead() | high_ << 8 << (56 - 8 * lead())) & ~uint64_t{0} >> (64 - 8 * count_);
    } else {
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
      for (int at = 0; at < count_; ++at) flags |= uint64_t{flags_[at]} << 8 * at;
    }
    return pack_word(flags, big_endian);
  }

 private:
  KERNRT_HD int lead() const { return static_cast<int>(reinterpret_cast<uintptr_t>(flags_) % 8); }

  const uint8_t* flags_;
  int count_;
  bool in_words_;
  uint64_t low_, high_;
};

struct PackParams {
  int32_t rows;
  int64_t length;  // of a row, in flags
  bool big_endian;
  Rows x, out;

  KERNRT_HD int64_t row_bytes() const { return ceil_div(length, 8); }
};

// One segment, and the bytes that it is packed to.
struct Segment {
  Range flags, bytes;

  KERNRT_HD Range flags_of(int64_t byte) const { return {flags.begin + 8 * (byte - bytes.begin), flags.end}; }
};

struct SegmentParams {
  int32_t segments;
  int64_t length, capacity;  // of x and of out
  bool big_endian;
  const uint8_t* x;
  uint8_t* out;
  IndexArray indptr;
  IndexArray out_indptr;  // written, and then read

  // Inside x, whatever indptr holds.
  KERNRT_HD Range flags_of(int32_t segment) const {
    const int64_t begin = clamped<int64_t>(indptr[segment], 0, length);
    return {begin, clamped(indptr[segment + 1], begin, length)};
  }

  KERNRT_HD int64_t bytes_of(int32_t segment) const {
    const Range flags = flags_of(segment);
    return ceil_div(flags.end - flags.begin, 8);
  }

  // Only a malformed indptr passes the capacity.
  KERNRT_HD void set_out_indptr(int64_t index, int64_t bytes) const {
    void* entries = const_cast<void*>(out_indptr.data);
    const int64_t offset = index * out_indptr.stride;
    if (out_indptr.wide) {
      static_cast<int64_t*>(entries)[offset] = lesser(bytes, capacity);
    } else {
      static_cast<int32_t*>(entries)[offset] =
          static_cast<int32_t>(lesser<int64_t>(lesser(bytes, capacity), INT32_MAX));
    }
  }

  // Once out_indptr is set. The bytes after the last segment count as one more, with no flags.
  KERNRT_HD Segment segment_at(int64_t byte) const {
    int32_t low = 0, high = segments;
    while (low < high) {
      const int32_t middle = low + (high - low) / 2;
      if (out_indptr[middle + 1] > byte) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    if (low == segments) return {{0, 0}, {byte, INT64_MAX}};
    return {flags_of(low), {out_indptr[low], out_indptr[low + 1]}};
  }
};

void run_cpu(const PackParams& params);
void run_cuda(const PackParams& params, const Stream& stream);
void run_cpu(const SegmentParams& params);
void run_cuda(const SegmentParams& params, const Stream& stream);

}  // namespace kernrt::bits
