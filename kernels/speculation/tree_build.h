// From a tree's description to its parents, positions and attention mask.
#pragma once

#include "kernels/speculation/params.h"

namespace kernrt::speculation {

KERNRT_HD int64_t longest_prefix(const BuildParams& params) {
  return params.positions.largest() - (params.nodes - 1);
}

// EAGLE numbers its candidates in groups of top_k siblings. Group 0 hangs from the root, and `parents` names
// the candidate that each other group hangs from.
KERNRT_HD int64_t last_candidate(const BuildParams& params) {
  const int64_t groups = clamped<int64_t>(params.entries, 1, INT32_MAX);
  return lesser<int64_t>(groups * params.top_k - 1, INT32_MAX);
}

KERNRT_HD bool is_candidate_or_none(int64_t candidate, const BuildParams& params) {
  return candidate >= kNone && candidate <= last_candidate(params);
}

// `selected[i]` is the candidate of node i + 1. A node whose parent was not selected is padding, since tied
// scores can bring that about.
KERNRT_HD int32_t parent_among_selected(const BuildParams& params, int32_t request, const int32_t* selected,
                                        int32_t node) {
  if (node == 0 || selected[node - 1] == kNone) return kNone;
  const int32_t group = selected[node - 1] / params.top_k;
  if (group == 0) return 0;
  const int64_t candidate = params.parents.at(request, group);
  int32_t parent = kNone;
  for (int32_t other = params.nodes - 1; other > 0; --other) {
    if (selected[other - 1] == candidate) parent = other;
  }
  return candidate == kNone ? kNone : parent;
}

// Fills `parents`, and tells whether the values are sound. `selected` is memory to work in.
template <class Team>
KERNRT_HD bool load_parents(const Team& team, const BuildParams& params, int32_t request, int32_t* parents,
                            int32_t* selected) {
  bool is_sound = true;
  if (params.top_k > 0) {
    team.for_each(params.nodes - 1, [&](int32_t at) {
      const int64_t candidate = params.selected.at(request, at);
      is_sound &= is_candidate_or_none(candidate, params);
      selected[at] = static_cast<int32_t>(candidate);
    });
    if (!team.sync_and(is_sound)) return false;
  }
  team.for_each(params.nodes, [&](int32_t node) {
    const int64_t parent = params.top_k > 0 ? parent_among_selected(params, request, selected, node)
                                            : params.parents.at(request, node);
    is_sound &= is_parent_or_none(parent, node);
    parents[node] = static_cast<int32_t>(parent);
  });
  return team.sync_and(is_sound);
}

// kNone for a node that does not descend from the root.
KERNRT_HD int32_t depth_of(const int32_t* parents, int32_t node) {
  int32_t depth = 0;
  for (; node > 0; node = parents[node]) ++depth;
  return node == 0 ? depth : kNone;
}

// A bit for each of the eight nodes from `first`: whether it is `node` or an ancestor.
KERNRT_HD uint32_t ancestor_bits(const int32_t* parents, int32_t node, int32_t first) {
  uint32_t bits = 0;
  for (; node >= first; node = parents[node]) {
    if (node < first + 8) bits |= 1u << (node - first);
  }
  return bits;
}

template <class Team>
KERNRT_HD void build(const Team& team, const BuildParams& params, int32_t request) {
  const int32_t nodes = params.nodes, octets = ceil_div(nodes, 8);
  int32_t *parents = team.workspace, *depths = parents + nodes, *selected = depths + nodes;
  const int64_t prefix_len = params.prefix_lens.at(request, 0);
  const bool is_sound = load_parents(team, params, request, parents, selected) && prefix_len >= 0 &&
                        prefix_len <= longest_prefix(params);

  team.for_each(nodes, [&](int32_t node) {
    const int32_t depth = depths[node] = is_sound ? depth_of(parents, node) : kNone;
    params.out_parents.store(request, node, depth == kNone ? kNone : parents[node]);
    params.positions.store(request, node, depth == kNone ? kNone : prefix_len + depth);
  });
  team.sync();

  team.for_each(nodes * octets, [&](int32_t item) {
    const int32_t node = item / octets, octet = item % octets, first = 8 * octet;
    const uint32_t bits = depths[node] == kNone ? 0 : ancestor_bits(parents, node, first);
    uint8_t* row = params.mask + (int64_t{request} * nodes + node) * params.mask_stride;
    if (params.packed) {
      row[octet] = static_cast<uint8_t>(bits);
      return;
    }
    for (int32_t bit = 0; bit < 8; ++bit) {
      if (first + bit < nodes) row[first + bit] = bits >> bit & 1;
    }
  });
}

}  // namespace kernrt::speculation
