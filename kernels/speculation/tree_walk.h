// The walk down a tree of drafts. Every node's choice among its children is found at once, so that no load
// waits for an earlier test.
#pragma once

#include "kernels/speculation/params.h"

namespace kernrt::speculation {

// One node's inputs. Those that mean nothing, for the root or for padding, are kNone.
struct Node {
  int64_t parent, draft_id, target_id;

  KERNRT_HD Node(const TreeParams& params, int32_t request, int32_t node)
      : parent(params.parents.at(request, node)),
        draft_id(params.draft_ids.at(request, node)),
        target_id(params.is_greedy ? params.target_ids.at(request, node) : kNone) {
    if (parent == kNone) draft_id = kNone;
    if (parent == kNone && node > 0) target_id = kNone;
  }
};

KERNRT_HD int64_t last_token(const TreeParams& params) {
  return params.is_greedy ? INT32_MAX : params.shape.vocabulary - 1;
}

KERNRT_HD bool is_token_or_none(int64_t id, const TreeParams& params) {
  return id >= kNone && id <= last_token(params);
}

template <class Team>
class TreeWalk {
 public:
  KERNRT_HD TreeWalk(const Team& team, const TreeParams& params, int32_t request, bool reports)
      : team_(team),
        params_(params),
        request_(request),
        nodes_(params.shape.nodes),
        reports_(reports),
        parents_(team.workspace),
        ids_(parents_ + nodes_),
        choices_(ids_ + nodes_),
        tokens_(choices_ + nodes_),
        rejected_count_(tokens_ + nodes_),
        chances_(reinterpret_cast<float*>(rejected_count_ + 1)) {}

  KERNRT_HD void greedy() const {
    if (!load()) return report_rest(kNone);
    team_.for_each(nodes_, [&](int32_t node) {
      if (parents_[node] != kNone && ids_[node] == tokens_[parents_[node]]) offer(node);
    });
    team_.sync();
    const Verdict verdict = descend();
    if (team_.leads()) params_.tokens.store(request_, verdict.accepted, tokens_[verdict.row]);
  }

  template <class T>
  KERNRT_HD Verdict sampled() const {
    const RandomBits random = params_.seeds.of_row(request_);
    if (!load()) return report_rest(kNone), Verdict{};
    find_chances<T>();
    test_children(random);
    Verdict verdict = descend();
    if (verdict.accepted < params_.max_depth) {
      team_.for_each(nodes_, [&](int32_t node) {
        if (parents_[node] == verdict.row) tokens_[team_.increment(rejected_count_)] = ids_[node];
      });
    }
    team_.sync();
    verdict.rejected_count = *rejected_count_;
    verdict.rejected = tokens_;
    return verdict;
  }

 private:
  static constexpr int32_t kNoChild = kMaxNodes;

  // Tells whether the values are sound. A node with no token is cut from its parent.
  KERNRT_HD bool load() const {
    bool is_sound = true;
    team_.for_each(nodes_, [&](int32_t node) {
      const Node read(params_, request_, node);
      is_sound &= is_parent_or_none(read.parent, node) && is_token_or_none(read.draft_id, params_) &&
                  is_token_or_none(read.target_id, params_);
      parents_[node] = read.draft_id == kNone ? kNone : static_cast<int32_t>(read.parent);
      ids_[node] = static_cast<int32_t>(read.draft_id);
      tokens_[node] = static_cast<int32_t>(read.target_id);
      choices_[node] = kNoChild;
    });
    if (team_.leads()) *rejected_count_ = 0;
    return team_.sync_and(is_sound);
  }

  // A token that an earlier sibling has too gets no second chance.
  template <class T>
  KERNRT_HD void find_chances() const {
    team_.for_each(nodes_, [&](int32_t node) {
      const int32_t parent = parents_[node], id = ids_[node];
      chances_[node] = 0.f;
      if (parent == kNone) return;
      const T stored = params_.target.template row<T>(request_, parent)[id];
      bool repeats = false;
      for (int32_t other = parent + 1; other < node; ++other) {
        repeats |= (parents_[other] == parent) & (ids_[other] == id);
      }
      chances_[node] = repeats ? 0.f : team_.probability(stored);
    });
    team_.sync();
  }

  KERNRT_HD void test_children(const RandomBits& random) const {
    team_.for_each(nodes_, [&](int32_t node) {
      const int32_t parent = parents_[node];
      const float chance = chances_[node];
      if (chance == 0.f) return;
      float running_sum = 0.f;
      for (int32_t other = parent + 1; other <= node; ++other) {
        const float other_chance = chances_[other];
        running_sum += parents_[other] == parent ? other_chance : 0.f;
      }
      const float uniform = to_uniform(random.of_quad(test_quad(parent)).words[0]);
      if (uniform * params_.threshold_acc < running_sum || chance >= params_.threshold_single) offer(node);
    });
    team_.sync();
  }

  // A parent takes the first child that passes.
  KERNRT_HD void offer(int32_t node) const { team_.lower(choices_ + parents_[node], node); }

  KERNRT_HD Verdict descend() const {
    int32_t node = 0, depth = 0;
    for (;; ++depth) {
      if (reports_ && team_.leads()) params_.path.store(request_, depth, node);
      if (depth == params_.max_depth || choices_[node] == kNoChild) break;
      node = choices_[node];
      if (reports_ && team_.leads()) params_.tokens.store(request_, depth, ids_[node]);
    }
    report_rest(depth);
    return {.accepted = depth, .row = node};
  }

  KERNRT_HD void report_rest(int32_t accepted) const {
    if (!reports_) return;
    if (team_.leads()) params_.accepted.store(request_, 0, accepted);
    team_.for_each(params_.max_depth - accepted, [&](int32_t beyond) {
      params_.tokens.store(request_, accepted + 1 + beyond, kNone);
      params_.path.store(request_, accepted + 1 + beyond, kNone);
    });
  }

  const Team& team_;
  const TreeParams& params_;
  int32_t request_, nodes_;
  bool reports_;
  int32_t *parents_, *ids_, *choices_;
  int32_t* tokens_;  // the target's when greedy, and otherwise the rejected ones, in any order
  int32_t* rejected_count_;
  float* chances_;
};

// If it `reports`, it writes every result but the last token.
template <class T, class Team>
KERNRT_HD Verdict walk(const Team& team, const TreeParams& params, int32_t request, bool reports) {
  return TreeWalk<Team>(team, params, request, reports).template sampled<T>();
}

}  // namespace kernrt::speculation
