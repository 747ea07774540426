// The kernels in 128-bit vectors, which every CPU has.
#include "kernels/common/simd.h"
#include "kernels/gemm/cpu_kernels.h"

namespace kernrt::gemm {
namespace {

struct Baseline : Vectors<4> {
  static constexpr int kRegisters = 16;

  // Fused only where the baseline has it.
  static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  // Of each word's two int16, the sum of the products.
  static Words multiply_pairs(Words a, Words b) {
    return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16));
  }

  static Words widen(Shorts values) { return __builtin_convertvector(values, Words); }

  // Bytes as int16: one for each lane, or two.
  static Shorts sign_extend(const void* source) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    return __builtin_convertvector(read_vector<Baseline, Bytes>(source), Shorts);
  }
  static Words sign_extend_pairs(const void* source) {
    using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
    using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));
    return Words(__builtin_convertvector(read_vector<Baseline, Bytes>(source), Pairs));
  }

  [[gnu::noinline]] static Floats from_half(Shorts bits) {
    Half padded[simd::kLanes] = {};
    std::memcpy(padded, &bits, sizeof bits);
    const simd::Floats values = simd::load(padded);
    return read_vector<Baseline, Floats>(&values);
  }
  [[gnu::noinline]] static Shorts to_half(Floats values) {
    Half stored[simd::kLanes];
    simd::store(stored, simd::Floats{values[0], values[1], values[2], values[3]});
    return read_vector<Baseline, Shorts>(stored);
  }

  // Lane i is eight[(first + i) % 8]. `first` is a multiple of kLanes, below 8.
  static Shorts repeat_eight(const uint16_t* eight, int first) {
    return read_vector<Baseline, Shorts>(eight + first);
  }

  // Among 16 floats, by the low four bits.
  static Floats look_up(const Floats* table, Words indices) {
    const auto entry = [&](int lane) { return reinterpret_cast<const float*>(table)[indices[lane] % 16]; };
    return Floats{entry(0), entry(1), entry(2), entry(3)};
  }
};

}  // namespace

CpuKernels baseline_kernels(const Params& params) { return kernels_for<Baseline>(params); }

}  // namespace kernrt::gemm
