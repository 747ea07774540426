// The walk along a chain of drafts. All are tested at once, so that no load waits for an earlier test.
#pragma once

#include "kernels/speculation/params.h"

namespace kernrt::speculation {

// If it `reports`, it writes every result but the last token.
template <class T, class Team>
KERNRT_HD Verdict walk(const Team& team, const ChainParams& params, int32_t request, bool reports) {
  enum Outcome : int32_t { kPasses = 1, kPassesAfresh = 2, kEnds = 4, kBad = 8 };
  const int32_t drafts = params.shape.nodes - 1;
  int32_t* ids = team.workspace;
  int32_t* outcomes = ids + drafts;

  team.for_each(drafts, [&](int32_t at) {
    const int64_t id = params.draft_ids.at(request, at);
    const RandomBits random = params.seeds.of_row(request);
    ids[at] = static_cast<int32_t>(id);
    if (id < 0 || id >= params.shape.vocabulary) {
      outcomes[at] = id == kNone ? kEnds : kBad;
      return;
    }
    const T target = params.target.row<T>(request, at)[id];
    const T draft = params.draft ? params.draft.row<T>(request, at)[id] : T{};
    const PhiloxWords bits = random.of_quad(test_quad(at));
    const float wanted = team.probability(target), offered = params.draft ? team.probability(draft) : 1.f;
    outcomes[at] = (to_uniform(bits.words[0]) * offered < wanted ? kPasses : 0) |
                   (to_uniform(bits.words[1]) * offered < wanted ? kPassesAfresh : 0);
  });
  team.sync();

  int32_t length = 0, accepted = 0, passed_afresh = 0;
  for (; length < drafts && outcomes[length] < kEnds; ++length) {
    if (accepted == length && (outcomes[length] & kPasses)) {
      ++accepted;
    } else if (outcomes[length] & kPassesAfresh) {
      ++passed_afresh;
    }
  }
  const bool is_sound = length >= drafts || outcomes[length] == kEnds;
  if (!is_sound) accepted = kNone;

  if (reports) {
    team.for_each(drafts + 1, [&](int32_t at) {
      if (at != accepted) params.tokens.store(request, at, at < accepted ? ids[at] : kNone);
    });
    if (team.leads()) {
      params.accepted.store(request, 0, accepted);
      if (params.passed) params.passed.store(request, 0, is_sound ? accepted + passed_afresh : kNone);
    }
  }
  if (!is_sound) return {};
  const bool rejects = accepted < length;
  return {accepted, accepted, rejects && params.draft, rejects && !params.draft, ids + accepted};
}

}  // namespace kernrt::speculation
