// The elements that a thread moves in one access: 16 bytes of them, or one where rows are not aligned.
#pragma once

#include "kernels/common/convert.cuh"
#include "kernels/common/rows.h"

namespace kernrt {

template <class T>
inline constexpr int kFullPack = kPackBytes / sizeof(T);

// Holds its elements as stored, so that a load in flight costs few registers and stalls nothing.
template <class T, int kSize = kFullPack<T>>
struct Pack {
  static_assert(kSize == 1 || kSize == kFullPack<T>);
  static constexpr int kWords = kSize == 1 ? 1 : 4;
  static constexpr int kPerWord = 4 / sizeof(T);
  using Bits = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;

  uint32_t words[kWords];

  __device__ __forceinline__ static Pack load(const T* source) {
    if constexpr (kSize == 1) {
      return {*reinterpret_cast<const Bits*>(source)};
    } else {
      const uint4 loaded = *reinterpret_cast<const uint4*>(source);
      return {loaded.x, loaded.y, loaded.z, loaded.w};
    }
  }

  __device__ __forceinline__ void store(T* target) const {
    if constexpr (kSize == 1) {
      *reinterpret_cast<Bits*>(target) = static_cast<Bits>(words[0]);
    } else {
      *reinterpret_cast<uint4*>(target) = make_uint4(words[0], words[1], words[2], words[3]);
    }
  }

  // Reads at most `count` elements, which may be negative. The others have the bits of `fill`.
  __device__ __forceinline__ static Pack load_up_to(const T* source, int64_t count, bool aligned,
                                                    Bits fill = 0) {
    if (aligned && count >= kSize) return load(source);
    Pack pack{};
#pragma unroll
    for (int at = 0; at < kSize; ++at) {
      const uint32_t bits = at < count ? reinterpret_cast<const Bits*>(source)[at] : fill;
      pack.words[at / kPerWord] |= bits << (at % kPerWord * 16);
    }
    return pack;
  }

  __device__ __forceinline__ void store_up_to(T* target, int64_t count, bool aligned) const {
    if (aligned && count >= kSize) return store(target);
#pragma unroll
    for (int at = 0; at < kSize; ++at) {
      if (at < count) reinterpret_cast<Bits*>(target)[at] = words[at / kPerWord] >> (at % kPerWord * 16);
    }
  }

  // Rounds `element(0)`, `element(1)` and so on.
  template <class Element>
  __device__ __forceinline__ static Pack of(const Element& element) {
    Pack pack;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (kPerWord == 1) {
        pack.words[word] = __float_as_uint(element(word));
      } else {
        pack.words[word] = pack_pair<T>(element(2 * word), kSize == 1 ? 0.f : element(2 * word + 1));
      }
    }
    return pack;
  }

  __device__ __forceinline__ float operator[](int at) const {
    const uint32_t word = words[at / kPerWord];
    if constexpr (kPerWord == 1) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(at % 2 ? word & 0xffff0000u : word << 16);
    } else {
      return to_float(Half{static_cast<uint16_t>(at % 2 ? word >> 16 : word)});
    }
  }
};

// Calls `body.template operator()<T, kSize>()` with the size that pack_size() gives.
template <class Body>
void dispatch_pack(DType dtype, bool aligned, const Body& body) {
  dispatch_float(dtype, [&]<class T>() {
    if (aligned) return body.template operator()<T, kFullPack<T>>();
    body.template operator()<T, 1>();
  });
}

}  // namespace kernrt
