// A vector of tokens is first scored with a cheap upper bound on its noise. Few can then beat the best so
// far, and only those need logarithms.
#include <numbers>

#include "kernels/common/cpu_rows.h"
#include "kernels/sampling/params.h"

namespace kernrt::sampling {
namespace {

constexpr int kBlockTokens = 256;

float gumbel(float uniform) { return -std::log(-std::log1p(-uniform)); }

// The noise is below -log(v), and so below what the exponent of v alone gives. The margin covers rounding.
simd::Floats gumbel_bound(simd::Floats uniforms) {
  const simd::Ints halvings = 127 - (simd::Ints(uniforms) >> 23);
  return __builtin_convertvector(halvings, simd::Floats) * std::numbers::ln2_v<float> + 0.01f;
}

void fill_uniforms(RandomBits random, int32_t first_token, float (&uniforms)[kBlockTokens]) {
  for (int quad = 0; quad < kBlockTokens / 4; ++quad) {
    const PhiloxWords bits = random.of_quad(first_token / 4 + quad);
    for (int at = 0; at < 4; ++at) uniforms[4 * quad + at] = to_uniform(bits.words[at]);
  }
}

template <class T>
int32_t draw(const T* logits, int32_t vocabulary, float temperature, RandomBits random) {
  Candidate best;
  float uniforms[kBlockTokens] = {};
  for (int32_t block = 0; block < vocabulary; block += kBlockTokens) {
    if (temperature > 0.f) fill_uniforms(random, block, uniforms);
    simd::for_each_vector(lesser(kBlockTokens, vocabulary - block), [&](int64_t start, int count) {
      const simd::Floats values = simd::load(logits + block + start, count, -INFINITY);
      const simd::Floats bounds = values + temperature * gumbel_bound(simd::load(uniforms + start));
      if (simd::horizontal_max(simd::max(simd::splat(best.score), bounds)) == best.score) [[likely]] {
        return;
      }
      for (int lane = 0; lane < count; ++lane) {
        const float noise = temperature > 0.f ? gumbel(uniforms[start + lane]) : 0.f;
        best.consider(values[lane] + temperature * noise, static_cast<int32_t>(block + start + lane));
      }
    });
  }
  return best.token;
}

}  // namespace

void run_cpu(const Params& params) {
  const int32_t vocabulary = params.shape.vocabulary;
  dispatch_float(params.shape.dtype, [&]<class T>() {
    for_each_row(params.shape.rows, greater(vocabulary, kBlockTokens), [&](int32_t row) {
      const float temperature =
          params.temperatures ? read_float(params.temperatures.at<void>(row), 0, params.temperatures_dtype)
                              : params.temperature;
      *params.out.at<int32_t>(row) =
          draw(params.logits.at<T>(row), vocabulary, temperature, params.random_bits(row));
    });
  });
}

}  // namespace kernrt::sampling
