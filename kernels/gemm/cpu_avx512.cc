// The kernels in 512-bit vectors. cpu_baseline.cc says what each function does.
#ifdef __x86_64__
// GCC 12 warns of the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/gemm/cpu_vectors.h"

// Only BFloat16Math's intrinsics use the last.
#pragma GCC target("avx2,fma,f16c,bmi2,avx512f,avx512vl,avx512bw,avx512dq,avx512bf16")

#include "kernels/gemm/cpu_kernels.h"

namespace kernrt::gemm {
namespace {

struct Avx512 : Vectors<16> {
  static constexpr int kRegisters = 32;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Words multiply_pairs(Words a, Words b) { return Words(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
  static Words widen(Shorts values) { return Words(_mm512_cvtepu16_epi32(__m256i(values))); }
  static Shorts sign_extend(const void* source) { return Shorts(_mm256_cvtepi8_epi16(read_128(source))); }
  static Words sign_extend_pairs(const void* source) {
    return Words(_mm512_cvtepi8_epi16(__m256i(read_vector<Avx512, Shorts>(source))));
  }
  static Floats from_half(Shorts bits) { return _mm512_cvtph_ps(__m256i(bits)); }
  static Shorts to_half(Floats values) { return Shorts(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
  static Shorts repeat_eight(const uint16_t* eight, int) {
    return Shorts(_mm256_broadcastsi128_si256(read_128(eight)));
  }
  static Floats look_up(const Floats* table, Words indices) {
    return _mm512_permutexvar_ps(__m512i(indices), table[0]);
  }

  static __m128i read_128(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }
};

// The bf16 of each FP8 code without a sign.
struct alignas(kCacheLine) Fp8Magnitudes {
  uint16_t bits[128] = {};

  consteval Fp8Magnitudes(int mantissa_bits, float least, int largest_code, bool has_infinity) {
    float value = 0, spacing = least;
    for (int code = 0; code < 128; ++code, value += spacing) {
      bits[code] = code <= largest_code ? __builtin_bit_cast(uint32_t, value) >> 16 : 0x7fff;
      if (code >> mantissa_bits > 1 && code % (1 << mantissa_bits) == 0) spacing *= 2;
    }
    if (has_infinity) bits[largest_code + 1] = 0x7f80;
  }
};
constexpr Fp8Magnitudes kE4M3Magnitudes(3, 0x1p-9f, 0x7e, false), kE5M2Magnitudes(2, 0x1p-16f, 0x7b, true);

// Two bf16 a word, which FP8 fits in too. The instruction takes denormal operands and sums as zeros.
struct BFloat16Math {
  using Isa = Avx512;
  using Words = Isa::Words;
  using Sum = Isa::Floats;
  static constexpr int kPerWord = 2, kPerVector = 2 * Isa::kLanes;

  static Sum multiply_add(Words a, Words b, Sum sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  static Words load(const BFloat16* source) { return read_vector<Isa>(source); }

  class Fp8Decoder {
   public:
    Fp8Decoder() = default;
    explicit Fp8Decoder(Element element)
        : magnitudes_(element == Element::kE4M3 ? kE4M3Magnitudes.bits : kE5M2Magnitudes.bits) {}

    Words operator()(const Fp8* source) const {
      const auto codes = __m512i(Isa::sign_extend_pairs(source));
      const auto among_64 = [&](const uint16_t* table) {
        return _mm512_permutex2var_epi16(_mm512_loadu_si512(table), codes, _mm512_loadu_si512(table + 32));
      };
      const __mmask32 is_upper = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
      const __m512i magnitudes =
          _mm512_mask_blend_epi16(is_upper, among_64(magnitudes_), among_64(magnitudes_ + 64));
      return Words(magnitudes) | (Words(codes) & 0x80008000);
    }

   private:
    const uint16_t* magnitudes_;
  };

  // The 16 weights twice, since a look-up goes by five bits.
  using Table = Words;

  static Table table_of(BFloat16 scale, int zero) {
    const Sum weights = FloatMath<Isa>::table_of(scale, zero).parts[0];
    return Words(_mm512_cvtne2ps_pbh(weights, weights));
  }

  static Words look_up(Table table, const uint16_t* run, int) {
    const __m512i shifts = __m512i(lane_index<Isa>() / 4 * 0x00040004);
    const __m512i values = _mm512_srlv_epi16(_mm512_broadcast_i32x4(Isa::read_128(run)), shifts);
    return Words(_mm512_permutexvar_epi16(values, __m512i(table)));
  }
};

}  // namespace

CpuKernels avx512_kernels(const Params& params, bool has_bf16) {
  if (has_bf16 && params.x.element == Element::kBFloat16)
    return kernels_of_16bit<BFloat16Math, BFloat16>(params);
  if (has_bf16 && is_fp8(params.x.element)) return kernels_of<BFloat16Math, Fp8>();
  return kernels_for<Avx512>(params);
}

}  // namespace kernrt::gemm
#endif
