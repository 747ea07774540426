// Packs are cut at multiples of 16 bytes in memory, wherever a row starts. A pack whose tokens are all
// allowed is not touched, one with none allowed is only written, and the others are read and written back.
// The ends of a row, and rows that are not dense, are written a logit at a time.
//
// Two indices that name one row race harmlessly: each stores the same bits.
#include "kernels/bits/config.h"
#include "kernels/common/row_tiling.cuh"

namespace kernrt::bits {
namespace {

// `fill` holds -inf in each logit of a word.
template <class Bits>
__device__ __forceinline__ uint4 masked(uint4 pack, uint32_t banned, uint32_t fill) {
  const auto word = [&](uint32_t logits, int at) {
    if constexpr (sizeof(Bits) == 4) {
      return banned >> at & 1 ? fill : logits;
    } else {
      const uint32_t replaced =
          (banned >> 2 * at & 1 ? 0xffffu : 0) | (banned >> 2 * at & 2 ? 0xffff0000u : 0);
      return (logits & ~replaced) | (fill & replaced);
    }
  };
  return {word(pack.x, 0), word(pack.y, 1), word(pack.z, 2), word(pack.w, 3)};
}

// A MaskWindow of one pack of aligned rows, whose bits lie in one byte. It takes far fewer instructions.
class AlignedWindow {
 public:
  AlignedWindow() = default;

  __device__ __forceinline__ AlignedWindow(const BitmaskParams& params, const uint32_t* words, uint32_t first,
                                           int size)
      : byte_(first < params.columns ? reinterpret_cast<const uint8_t*>(words)[first / 8] : 0xff),
        shift_(first % 8),
        size_(size) {}

  __device__ __forceinline__ uint32_t banned() const { return ~byte_ >> shift_ & ((1u << size_) - 1); }

 private:
  uint32_t byte_;
  int shift_, size_;
};

template <class Bits, bool kAligned>
__global__ void __launch_bounds__(kRowCtaThreads)
    apply_bitmask(const __grid_constant__ BitmaskParams params, uint32_t fill) {
  constexpr int kSize = kPackBytes / sizeof(Bits);
  constexpr uint32_t kAllBanned = (1u << kSize) - 1;
  const uint32_t selection = this_row();
  wait_for_predecessor();
  if (selection >= params.selected) return;
  const int64_t row = params.row_of(selection);
  if (!params.has_row(row)) return;
  Bits* logits = params.logits.at<Bits>(static_cast<int32_t>(row));
  const uint32_t* words = params.bitmask.at<uint32_t>(static_cast<int32_t>(row));
  const auto column = [&](int turn) {
    return (kAligned ? 0 : first_pack_column(logits)) +
           static_cast<int>(item_of(blockIdx.x, blockDim.x, threadIdx.x, turn)) * kSize;
  };

  using Window = std::conditional_t<kAligned, AlignedWindow, MaskWindow>;
  Window windows[kItemsPerThread];
#pragma unroll
  for (int turn = 0; turn < kItemsPerThread; ++turn)
    windows[turn] = Window(params, words, column(turn), kSize);

  uint32_t banned[kItemsPerThread];
  bool is_whole[kItemsPerThread];
  uint4 packs[kItemsPerThread] = {};
#pragma unroll
  for (int turn = 0; turn < kItemsPerThread; ++turn) {
    banned[turn] = windows[turn].banned();
    if constexpr (kAligned) {
      is_whole[turn] = true;
    } else {
      is_whole[turn] = windows[turn].count() == kSize && params.logit_stride == 1;
    }
    if (is_whole[turn] && banned[turn] != 0 && banned[turn] != kAllBanned) {
      packs[turn] = *reinterpret_cast<const uint4*>(logits + column(turn));
    }
  }

#pragma unroll
  for (int turn = 0; turn < kItemsPerThread; ++turn) {
    if (banned[turn] == 0) continue;
    if (is_whole[turn]) {
      *reinterpret_cast<uint4*>(logits + column(turn)) = masked<Bits>(packs[turn], banned[turn], fill);
      continue;
    }
#pragma unroll 1
    for (uint32_t left = banned[turn]; left != 0; left &= left - 1) {
      logits[(column(turn) + __ffs(left) - 1) * params.logit_stride] = static_cast<Bits>(fill);
    }
  }
}

template <class Bits>
void launch_with(const BitmaskParams& params, uint32_t fill, const Stream& stream) {
  const LaunchShape shape = launch_shape(choose(params, stream.gpu));
  if (params.aligned) return launch<apply_bitmask<Bits, true>>(shape, stream, params, fill);
  launch<apply_bitmask<Bits, false>>(shape, stream, params, fill);
}

}  // namespace

void run_cuda(const BitmaskParams& params, const Stream& stream) {
  const uint32_t fill = minus_infinity(params.dtype);
  if (params.dtype == DType::kFloat32) return launch_with<uint32_t>(params, fill, stream);
  launch_with<uint16_t>(params, fill << 16 | fill, stream);
}

}  // namespace kernrt::bits
