#include <algorithm>
#include <cstddef>

#include "kernels/common/cpu_rows.h"
#include "kernels/speculation/chain.h"
#include "kernels/speculation/tree_build.h"
#include "kernels/speculation/tree_walk.h"

namespace kernrt::speculation {
namespace {

// From 0 to 1, with 0 for NaN.
simd::Floats saturate(simd::Floats values) {
  return simd::min(simd::max(simd::Floats{}, values), simd::splat(1.f));
}

// A team of one thread.
struct Solo {
  alignas(int32_t) std::byte memory[workspace_bytes(kMaxNodes)];
  int32_t* workspace = reinterpret_cast<int32_t*>(memory);

  bool leads() const { return true; }

  template <class Body>
  void for_each(int32_t count, const Body& body) const {
    for (int32_t item = 0; item < count; ++item) body(item);
  }

  void sync() const {}
  bool sync_and(bool own) const { return own; }
  void lower(int32_t* shared, int32_t value) const { *shared = lesser(*shared, value); }
  int32_t increment(int32_t* shared) const { return (*shared)++; }

  template <class T>
  static float probability(T stored) {
    return saturate(simd::load(&stored, 1))[0];
  }
};

// Fills `weights` with what the verdict leaves of a block, and with zeros beyond the vocabulary.
template <class T>
void weigh_tokens(const Verification& params, const Verdict& verdict, int32_t request, int32_t block,
                  float (&weights)[kBlockTokens]) {
  const int32_t first = block * kBlockTokens, tokens = lesser(kBlockTokens, params.shape.vocabulary - first);
  const T* target = params.target.row<T>(request, verdict.row) + first;
  const T* draft = verdict.subtracts_draft ? params.draft.row<T>(request, verdict.row) + first : nullptr;
  simd::for_each_vector(tokens, [&](int64_t start, int count) {
    simd::Floats left = saturate(simd::load(target + start, count));
    if (draft) left = saturate(left - saturate(simd::load(draft + start, count)));
    simd::store(weights + start, left);
  });
  std::fill(weights + tokens, weights + kBlockTokens, 0.f);
  for (int32_t at = 0; at < verdict.rejected_count; ++at) {
    if (verdict.rejected[at] / kBlockTokens == block) weights[verdict.rejected[at] - first] = 0.f;
  }
}

float sum_of(const float (&weights)[kBlockTokens]) {
  simd::Floats sums[4] = {};
  for (int32_t start = 0; start < kBlockTokens; start += 4 * simd::kLanes) {
    for (int at = 0; at < 4; ++at) sums[at] += simd::load(weights + start + at * simd::kLanes);
  }
  return simd::horizontal_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The last item that has weight and starts at or before `uniform` of their total, or kNone.
int32_t pick(const float* weights, int32_t count, float uniform) {
  double total = 0, start = 0;
  for (int32_t at = 0; at < count; ++at) total += weights[at];
  const float point = uniform * static_cast<float>(total);
  int32_t picked = kNone;
  for (int32_t at = 0; at < count && start <= point; start += weights[at++]) {
    if (weights[at] > 0.f) picked = at;
  }
  return picked;
}

template <class T>
int32_t draw(const Verification& params, const Verdict& verdict, int32_t request) {
  const PhiloxWords bits = params.seeds.of_row(request).of_quad(kDrawQuad);
  float masses[kMaxBlocks], weights[kBlockTokens];
  for (int32_t block = 0; block < params.shape.blocks(); ++block) {
    weigh_tokens<T>(params, verdict, request, block, weights);
    masses[block] = sum_of(weights);
  }
  const int32_t block = pick(masses, params.shape.blocks(), to_uniform(bits.words[0]));
  if (block == kNone) return kNone;
  weigh_tokens<T>(params, verdict, request, block, weights);
  const int32_t first = block * kBlockTokens, tokens = lesser(kBlockTokens, params.shape.vocabulary - first);
  return first + pick(weights, tokens, to_uniform(bits.words[1]));
}

// On the CPU, bad values have been refused by now.
template <class Params>
void verify(const Params& params) {
  dispatch_float(params.shape.dtype, [&]<class T>() {
    for_each_row(params.shape.batch, greater(params.shape.vocabulary, kBlockTokens), [&](int32_t request) {
      Solo team;
      const Verdict verdict = walk<T>(team, params, request, true);
      int32_t token = kNone;
      for (const Verdict& source : {verdict, Verdict{verdict.accepted, verdict.row}}) {
        if (token == kNone) token = draw<T>(params, source, request);
      }
      params.tokens.store(request, verdict.accepted, token);
    });
  });
}

}  // namespace

void run_cpu(const ChainParams& params) { verify(params); }

void run_cpu(const TreeParams& params) {
  if (!params.is_greedy) return verify(params);
  Solo team;
  for (int32_t request = 0; request < params.shape.batch; ++request) {
    TreeWalk<Solo>(team, params, request, true).greedy();
  }
}

void run_cpu(const BuildParams& params) {
  for_each_row(params.batch, params.nodes * params.nodes, [&](int32_t request) {
    Solo team;
    build(team, params, request);
  });
}

}  // namespace kernrt::speculation
