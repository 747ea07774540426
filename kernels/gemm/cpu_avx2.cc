// The kernels in 256-bit vectors. cpu_baseline.cc says what each function does.
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels/gemm/cpu_vectors.h"

#pragma GCC target("avx2,fma,f16c,bmi2")

#include "kernels/gemm/cpu_kernels.h"

namespace kernrt::gemm {
namespace {

struct Avx2 : Vectors<8> {
  static constexpr int kRegisters = 16;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Words multiply_pairs(Words a, Words b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
  static Words widen(Shorts values) { return Words(_mm256_cvtepu16_epi32(__m128i(values))); }
  static Shorts sign_extend(const void* source) { return Shorts(_mm_cvtepi8_epi16(_mm_loadu_si64(source))); }
  static Words sign_extend_pairs(const void* source) {
    return Words(_mm256_cvtepi8_epi16(__m128i(read_vector<Avx2, Shorts>(source))));
  }
  static Floats from_half(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
  static Shorts to_half(Floats values) { return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
  static Shorts repeat_eight(const uint16_t* eight, int) { return read_vector<Avx2, Shorts>(eight); }
  static Floats look_up(const Floats* table, Words indices) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], __m256i(indices)),
                            _mm256_permutevar8x32_ps(table[1], __m256i(indices)), Floats(indices << 28));
  }
};

}  // namespace

CpuKernels avx2_kernels(const Params& params) { return kernels_for<Avx2>(params); }

}  // namespace kernrt::gemm
#endif
