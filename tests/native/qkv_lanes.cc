// Checks the host-side arithmetic of the fused RoPE kernel: which lane has which channel, and FP8's division.
#include <random>
#include <vector>

#include "kernels/cache/fp8_divisor.h"
#include "kernels/common/simd.h"
#include "kernels/qkv/config.h"
#include "tests/native/expect.h"

using namespace kernrt;

constexpr Gpu kH100{.arch = 90, .sm_count = 132};

struct Case {
  int32_t tokens = 1, q_heads = 32, kv_heads = 8, dim = 128, v_dim = dim, pairs = dim / 2;
  bool interleave = false;
  DType dtype = DType::kBFloat16;
  int alignment = 1 << std::countr_zero<unsigned>(kPackBytes | dim | v_dim);

  qkv::Config choose() const {
    return qkv::choose({.q_heads = q_heads,
                        .alignment = alignment,
                        .angles = {.pairs = pairs, .interleave = interleave},
                        .append = {.shape = {tokens, kv_heads, dim, v_dim, dtype}}},
                       kH100);
  }
};

void expect_each_channel_once(const qkv::HeadSplit& split, const qkv::Config& config, int pack,
                              bool interleave) {
  std::vector<int> owners(split.dim);
  for (int lane = 0; lane < config.lanes; ++lane) {
    const qkv::Span first = split.span(lane, false, pack), second = split.span(lane, true, pack);
    for (const qkv::Span& span : {first, second}) {
      const int count = lesser(span.count, pack);
      if (count <= 0) continue;
      EXPECT(span.start % config.access == 0 && count % config.access == 0 &&
             span.start + count <= split.dim);
      EXPECT(lane < split.rotating_lanes ? span.start + count <= split.rotary_dim
                                         : span.start >= split.rotary_dim);
      for (int at = 0; at < count; ++at) ++owners[span.start + at];
    }
    if (lane >= split.rotating_lanes) continue;
    EXPECT(first.start + pack <= qkv::kMaxDim / 2 && second.start + pack <= qkv::kMaxDim);
    if (interleave) {
      EXPECT(first.start % 2 == 0 && second.start % 2 == 0 && second.start % config.access == 0);
    } else {
      EXPECT(second.start == first.start + split.rotary_dim / 2 && second.count == first.count);
    }
  }
  for (int owner_count : owners) EXPECT(owner_count == 1);
}

void check(const Case& shape) {
  const qkv::Config config = shape.choose();
  const int pack = pack_size(shape.dtype, true), threads = config.lanes * config.groups_per_cta;
  expect_each_channel_once(config.rotated, config, pack, shape.interleave);
  expect_each_channel_once(config.values, config, pack, false);
  EXPECT(threads % 32 == 0 && threads >= shape.pairs && threads <= qkv::kMaxCtaThreads);
  EXPECT(config.q_groups * config.heads_per_group >= shape.q_heads);
  EXPECT(config.kv_groups * config.heads_per_group >= shape.kv_heads);
  EXPECT(config.tiles * config.groups_per_cta >= config.q_groups + 2 * config.kv_groups);
  EXPECT(shape.alignment % config.access == 0 && (config.access > 1 || config.heads_per_group == 1));
  Case other = shape;
  other.tokens = other.alignment = 1;
  EXPECT(other.choose().lanes == config.lanes);
}

void check_launches() {
  for (int dim = 2; dim <= qkv::kMaxDim; dim += dim < 260 ? 1 : 4) {
    for (int pairs : {1, ceil_div(dim, 8), ceil_div(dim, 4), dim / 2}) {
      for (DType dtype : {DType::kFloat32, DType::kBFloat16}) {
        for (bool interleave : {false, true}) {
          check({1, 32, 8, dim, dim, pairs, interleave, dtype});
          check({8192, 71, 1, dim, 128, pairs, interleave, dtype});
          check({8192, 0, 0, dim, qkv::kMaxDim, pairs, interleave, dtype});
        }
      }
    }
  }
  for (int dim = 8; dim <= 512; dim += 8) EXPECT(Case{.dim = dim}.choose().access == (dim % 16 == 0 ? 8 : 4));
  EXPECT(Case{.tokens = 64}.choose().heads_per_group == 1 && Case{.tokens = 8192}.choose().tiles == 1);
}

// Values on and beside each tie between two codes, where a wrong last bit shows, and those at fp32's limits.
template <class Stored>
void check_division(float scale) {
  const auto code_of = [](float value) {
    Stored code;
    simd::store(&code, simd::splat(value), 1);
    return code.bits;
  };
  const auto value_of = [](int bits) {
    const Stored code{static_cast<uint8_t>(bits)};
    return simd::load(&code, 1)[0];
  };
  std::vector<float> values{0.f, 0x1p-149f, FLT_MIN, FLT_MAX, INFINITY, NAN};
  for (int bits = 0; bits < 127; ++bits) {
    const float tie = (value_of(bits) + value_of(bits + 1)) / 2 * scale;
    values.insert(values.end(), {std::nextafter(tie, 0.f), tie, std::nextafter(tie, INFINITY)});
  }
  EXPECT(cache::Fp8Divisor::takes(scale));
  const cache::Fp8Divisor divisor(scale);
  for (float value : values) {
    for (float real : {value, -value}) EXPECT(code_of(divisor.quotient(real)) == code_of(real / scale));
  }
}

int main() {
  check_launches();
  std::vector<float> scales{0x1p-40f, 0x1p40f, 0x1.fffffep0f, 0x1.000002p0f};
  std::mt19937 random;
  std::uniform_real_distribution<double> exponent(-40, 40);
  for (int odd = 1; odd < 4000; odd += 2) {
    scales.insert(scales.end(), {static_cast<float>(odd), static_cast<float>(std::exp2(exponent(random)))});
  }
  for (float scale : scales) {
    check_division<E4M3>(scale);
    check_division<E5M2>(scale);
  }
}
