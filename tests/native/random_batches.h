// Seeded random shapes, devices and batches for the tests of attention's planner.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "kernels/attention/layout.h"
#include "kernels/mla/choose.h"
#include "tests/native/expect.h"

namespace kernrt::attention::test {

inline constexpr Gpu kGpus[] = {
    {.arch = 90, .sm_count = 132, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 90, .sm_count = 114, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 90, .sm_count = 16, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 90, .sm_count = kMaxCtas + 10, .shared_bytes_per_sm = 228 * 1024},
    {.arch = 80, .sm_count = 108, .shared_bytes_per_sm = 164 * 1024},
    {.arch = 86, .sm_count = 46, .shared_bytes_per_sm = 100 * 1024},
};

inline std::mt19937_64 generator;

// Prints how many seeds passed, which after a failure is the seed that failed.
inline void for_each_seed(const char* count, void (*check)()) {
  static int seed = 0;
  std::atexit([] { std::printf("%d passed\n", seed); });
  for (; seed < std::atoi(count); ++seed) {
    generator.seed(seed);
    check();
  }
}

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[generator() % choices.size()];
}

inline bool one_in(int64_t count) { return generator() % count == 0; }

// From 0 to `most`, with every order of magnitude as likely.
inline int64_t length_up_to(int64_t most) {
  return static_cast<int64_t>(std::pow(most + 2., static_cast<double>(generator() >> 11) * 0x1p-53)) - 1;
}

struct Target {
  const Gpu* gpu = nullptr;  // null for the CPU
  Overrides overrides;

  Config config_of(const Shape& shape) const {
    if (mla::is_latent(shape))
      return gpu ? mla::choose(shape, *gpu, overrides) : mla::choose_for_cpu(shape, overrides);
    return gpu ? choose(shape, *gpu, overrides) : choose_for_cpu(shape, overrides);
  }
};

inline Target random_target() {
  Target target;
  if (const size_t device = generator() % (std::size(kGpus) + 1); device < std::size(kGpus))
    target.gpu = &kGpus[device];
  if (one_in(2)) {
    target.overrides = {.ctas = one_of({0, 0, 1, 3, 17, 200, kMaxCtas}),
                        .heads_per_cta = one_of({0, 1, 2, 4}),
                        .min_share = one_of({0, 1, 5}),
                        .cluster = one_of({-1, 0, 2, 16}),
                        .portable = one_of({0, 0, 0, 1}),
                        .sm_bytes_per_ns = one_of({-1, 0, 1, 100, 5000})};
  }
  return target;
}

// All but the bounds and `sparse`.
inline Shape random_shape(int32_t kv_heads, int32_t group) {
  Shape shape{.qo_heads = kv_heads * group, .kv_heads = kv_heads, .dtype = DType::kBFloat16};
  shape.head_dim = one_of({64, 128, 128, 192, 256, 8, 72, 96, 136, 200, kMaxHeadDim});
  shape.head_dim_v = shape.head_dim == 192 ? 128 : shape.head_dim;
  if (one_in(6)) shape.head_dim_v = one_of({8, 64, 120, 256});
  shape.causal = one_in(2);
  if (one_in(2)) shape.window_left = static_cast<int32_t>(length_up_to(one_of({300, 20000, kNoWindow})));
  if (one_in(3)) shape.kv_dtype = one_of({DType::kE4M3, DType::kE4M3, DType::kE5M2});
  if (one_in(2)) shape.q_dtype = shape.kv_dtype;
  shape.rotates = one_in(6);
  shape.bends_scores = one_in(6);
  shape.invariant = one_in(6);
  // Products in FP8 need too many things at once to be left to chance.
  if (one_in(10)) {
    shape.q_dtype = shape.kv_dtype = DType::kE4M3;
    shape.rotates = shape.bends_scores = shape.invariant = false;
  }
  return shape;
}

inline Shape random_latent_shape() {
  Shape shape{
      one_of({1, 5, 16, 32, 64, 96, 128}), 1, mla::kKeyDim, mla::kLatentDim, DType::kBFloat16, one_in(2)};
  shape.invariant = one_in(4);
  return shape;
}

struct Batch {
  Shape shape;
  Target target;
  std::vector<int64_t> kv_lens, qo_indptr{0};

  int32_t size() const { return static_cast<int32_t>(kv_lens.size()); }
  int64_t q_len(int32_t index) const { return qo_indptr[index + 1] - qo_indptr[index]; }

  // For a sound qo_indptr.
  std::vector<Request> expected_requests() const {
    std::vector<Request> requests;
    int64_t keys_before = 0;
    for (int32_t index = 0; index < size(); ++index) {
      const int64_t kv_len = kv_lens[index];
      const bool refused = kv_len < 0 || kv_len > shape.max_kv_len;
      const int64_t first_key = refused ? 0 : greater<int64_t>(0, kv_len - q_len(index) - shape.window_left);
      requests.emplace_back(qo_indptr[index], q_len(index), refused ? kNone : kv_len,
                            lesser<int64_t>(keys_before, INT32_MAX), first_key, index);
      keys_before += clamped<int64_t>(kv_len, 0, INT32_MAX);
    }
    return requests;
  }
};

// It ends with the request that takes its tokens times query heads past `most_rows`.
inline Batch random_batch(const Shape& shape, int64_t most_rows) {
  Batch batch{shape, random_target()};
  const int64_t size = length_up_to(one_of({4, 60, 900})), most_keys = one_of({40, 5000, 200000, kMaxKvLen});
  const int64_t most_queries = one_of({1, 1, 8, 300, 3000}), prompts_one_in = one_of({1, 1, 10});
  const bool uniform = one_in(3);
  int64_t kv_len = 0, q_len = 0, max_kv_len = 0, max_qo_len = 0;
  for (int64_t index = 0; index < size; ++index) {
    if (index == 0 || !uniform) {
      const bool decodes = most_queries == 1 || index > 100 || index % prompts_one_in != 0;
      q_len = decodes ? 1 : length_up_to(most_queries);
      kv_len = one_in(4) && !decodes ? q_len : one_in(30) ? most_keys : length_up_to(most_keys);
    }
    batch.kv_lens.push_back(kv_len);
    batch.qo_indptr.push_back(batch.qo_indptr.back() + q_len);
    max_kv_len = greater(max_kv_len, kv_len);
    max_qo_len = greater(max_qo_len, q_len);
    if (batch.qo_indptr.back() * shape.qo_heads > most_rows) break;
  }
  const bool promises = one_in(2);
  batch.shape.batch = batch.size() + one_of({0, 0, 9});
  batch.shape.max_tokens = static_cast<int32_t>(batch.qo_indptr.back() + one_of({0, 0, 50}));
  batch.shape.max_qo_len = promises ? static_cast<int32_t>(max_qo_len) : batch.shape.max_tokens;
  batch.shape.max_kv_len = promises ? static_cast<int32_t>(max_kv_len) : kMaxKvLen;
  return batch;
}

// Replaces some values by others at, within and far beyond the ends of their range, 0 to `most`.
inline void spoil(std::vector<int64_t>& values, int64_t most) {
  const int64_t rarity = one_of({1, 3, 30});
  const bool in_range = one_in(3);  // such values get past the first checks
  for (int64_t& value : values) {
    if (!one_in(rarity)) continue;
    const auto within = static_cast<int64_t>(generator() % (most + 1));
    value = in_range ? one_of<int64_t>({0, most, within, length_up_to(most)})
                     : one_of<int64_t>({0, 0, most, most, within, length_up_to(most), -1, most + 1, value - 1,
                                        value + 1, kMaxKvLen, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN,
                                        value + (int64_t{1} << 32)});
  }
}

}  // namespace kernrt::attention::test
