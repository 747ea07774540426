// Philox4x32-10 (Salmon et al., 2011): 128 random bits as a pure function of a key and a counter.
#pragma once

#include "kernels/common/portable.h"

namespace kernrt {

struct PhiloxWords {
  uint32_t words[4];
};

KERNRT_HD uint64_t wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  // nvcc makes a 64-bit multiplication of the portable form, which costs an addition more.
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

KERNRT_HD PhiloxWords philox(uint64_t key, PhiloxWords counter) {
  uint32_t key_low = static_cast<uint32_t>(key), key_high = static_cast<uint32_t>(key >> 32);
  uint32_t a = counter.words[0], b = counter.words[1], c = counter.words[2], d = counter.words[3];
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = wide_product(a, 0xd2511f53u), second = wide_product(c, 0xcd9e8d57u);
    a = static_cast<uint32_t>(second >> 32) ^ b ^ key_low;
    b = static_cast<uint32_t>(second);
    c = static_cast<uint32_t>(first >> 32) ^ d ^ key_high;
    d = static_cast<uint32_t>(first);
    key_low += 0x9e3779b9u;
    key_high += 0xbb67ae85u;
  }
  return {a, b, c, d};
}

}  // namespace kernrt
