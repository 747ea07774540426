// Checks the CPU's matrix products in every instruction set that this CPU has; the ops reach only the best.
// Prints a digest of all results.
#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "kernels/common/simd.h"
#include "kernels/gemm/cpu_task.h"
#include "tests/native/expect.h"

using namespace kernrt;
using namespace kernrt::gemm;

namespace {

std::mt19937 random_bits;
uint64_t digest = 0;

float random_float() { return std::normal_distribution<float>()(random_bits); }

// Stores `value`, and returns what was stored.
float store(void* array, int64_t index, Element element, float value) {
  if (element == Element::kInt8)
    return static_cast<int8_t*>(array)[index] = static_cast<int8_t>(random_bits());
  return dispatch_stored(static_cast<DType>(element), [&]<class T>() {
    simd::store(static_cast<T*>(array) + index, simd::splat(value), 1);
    return simd::load(static_cast<T*>(array) + index, 1)[0];
  });
}

struct Case {
  Element x, weight;
  bool blocked = false, x_transposed = false, weight_transposed = false;
  int group_size = 0;
};

// A random operand, with its scales, and the real values that they stand for.
struct Matrix {
  int rows, depth;
  std::vector<char> stored;
  std::vector<double> values;
  std::vector<float> block_scales;
  std::vector<uint16_t> group_scales;
  std::vector<int8_t> group_zeros;
  Operand operand;
  Factors scales, zeros;

  Matrix(int rows, int depth, Element element, bool transposed, const Case& kind)
      : rows(rows), depth(depth), stored(rows * depth * bits_of(element) / 8), values(rows * depth) {
    operand = {stored.data(), element, transposed, 0, (transposed ? rows : depth) * bits_of(element) / 8};
    element == Element::kInt4 ? fill_int4(kind) : fill();
    if (kind.blocked) scale_blocks();
  }

  void fill() {
    for (int at = 0; at < rows * depth; ++at) {
      const int index = operand.transposed ? at % depth * rows + at / depth : at;
      values[at] = store(stored.data(), index, operand.element, random_float());
    }
  }

  void fill_int4(const Case& kind) {
    const int groups = ceil_div(depth, kind.group_size);
    group_scales.resize(rows * groups);
    group_zeros.resize(rows * groups);
    scales = {group_scales.data(), kind.x, 0, 0, groups, 1};
    zeros = {group_zeros.data(), Element::kInt8, 0, 0, groups, 1};
    float scale = 0;
    for (int at = 0; at < rows * depth; ++at) {
      const int group = at / depth * groups + at % depth / kind.group_size, value = random_bits() % 16;
      if (at % depth % kind.group_size == 0) {
        scale = store(group_scales.data(), group, kind.x, random_float());
        group_zeros[group] = random_bits() % 16;
      }
      reinterpret_cast<uint32_t*>(stored.data())[int4_word(at)] |= uint32_t(value) << int4_shift(at);
      float rounded;
      values[at] = store(&rounded, 0, kind.x, (value - group_zeros[group]) * scale);
    }
  }

  void scale_blocks() {
    const int blocks = ceil_div(depth, kBlock);
    for (int at = 0; at < rows * blocks; ++at) block_scales.push_back(random_float());
    scales = {block_scales.data(), Element::kFloat32, 0, 0, blocks, 1};
    for (int at = 0; at < rows * depth; ++at)
      values[at] *= block_scales[at / depth * blocks + at % depth / kBlock];
  }
};

std::vector<uint32_t> product(Params params, InstructionSet instructions) {
  std::vector<uint32_t> out(params.tokens * params.columns);
  params.out = {out.data(), params.x.element == Element::kInt8 ? Element::kInt32 : Element::kFloat32, 0,
                params.columns};
  run_cpu(params, instructions);
  for (uint32_t bits : out) digest = digest * 31 + bits;
  return out;
}

void expect_right(const std::vector<uint32_t>& out, const Matrix& x, const Matrix& weight) {
  for (int token = 0; token < x.rows; ++token) {
    for (int column = 0; column < weight.rows; ++column) {
      double sum = 0, magnitude = 0;
      for (int at = 0; at < x.depth; ++at) {
        const double term = x.values[token * x.depth + at] * weight.values[column * x.depth + at];
        sum += term;
        magnitude += std::abs(term);
      }
      const uint32_t bits = out[token * weight.rows + column];
      if (x.operand.element == Element::kInt8) {
        EXPECT(static_cast<int32_t>(bits) == sum);
      } else {
        EXPECT(std::abs(std::bit_cast<float>(bits) - sum) <= 1e-6 * magnitude);
      }
    }
  }
}

void check(const Case& kind, int tokens, int columns, int depth, InstructionSet instructions) {
  if (kind.group_size) depth = round_up(depth, kInt4Run);
  const Matrix x(tokens, depth, kind.x, kind.x_transposed, kind);
  const Matrix weight(columns, depth, kind.weight, kind.weight_transposed, kind);
  Params params{.x = x.operand,
                .weight = weight.operand,
                .tokens = tokens,
                .columns = columns,
                .depth = depth,
                .x_scale = x.scales,
                .weight_scale = weight.scales,
                .weight_zero = weight.zeros,
                .blocked = kind.blocked,
                .group_size = kind.group_size};
  expect_right(product(params, instructions), x, weight);

  params.batch_invariant = true;
  const std::vector<uint32_t> together = product(params, instructions);
  expect_right(together, x, weight);
  params.tokens = 1;
  const std::vector<uint32_t> alone = product(params, instructions);
  EXPECT(std::equal(alone.begin(), alone.end(), together.begin()));
}

// Denormals, infinities and NaN too.
template <class T>
void check_every_fp8_value(Element element, InstructionSet instructions) {
  T codes[256], one;
  for (int code = 0; code < 256; ++code) codes[code] = {static_cast<uint8_t>(code)};
  store(&one, 0, element, 1);
  const Params params{
      .x = {&one, element}, .weight = {codes, element, false, 0, 1}, .tokens = 1, .columns = 256, .depth = 1};
  const std::vector<uint32_t> out = product(params, instructions);
  for (int code = 0; code < 256; ++code) {
    const float got = std::bit_cast<float>(out[code]), expected = simd::load(codes + code, 1)[0];
    EXPECT(got == expected || (std::isnan(got) && std::isnan(expected)));
  }
}

}  // namespace

int main() {
  using enum Element;
  std::vector<Case> cases = {{kInt8, kInt8}, {kE4M3, kE5M2}, {kE5M2, kE4M3}, {kE4M3, kE4M3, true}};
  for (Element element : {kFloat32, kFloat16, kBFloat16}) {
    for (int layout = 0; layout < 4; ++layout)
      cases.push_back({element, element, false, layout % 2 == 1, layout >= 2});
  }
  for (int group_size : {32, 96, 256}) {
    for (Element element : {kFloat16, kBFloat16})
      cases.push_back({.x = element, .weight = kInt4, .group_size = group_size});
  }
  for (int set = 0; set <= static_cast<int>(best_instruction_set()); ++set) {
    const auto instructions = static_cast<InstructionSet>(set);
    for (const Case& kind : cases) {
      for (int tokens : {1, 2, 3, 5, 7, 16, 23}) check(kind, tokens, 83, 301, instructions);
      check(kind, 1, 1, 1, instructions);
      check(kind, 4, 640, 512, instructions);
      check(kind, kTaskTokens + 9, 130, 131, instructions);
    }
    check_every_fp8_value<E4M3>(kE4M3, instructions);
    check_every_fp8_value<E5M2>(kE5M2, instructions);
  }
  printf("%llx", static_cast<unsigned long long>(digest));
}
