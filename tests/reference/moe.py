"""Mixture of experts in float64. An id or an entry of the map that is out of range gives what a GPU does."""

import numpy as np

from reference import activation as gates

SKIPPED, BAD = -1, -2


def local_experts(expert_ids, num_experts, expert_map=None):
    ids = np.asarray(expert_ids, np.int64)
    table = np.arange(num_experts) if expert_map is None else np.asarray(expert_map, np.int64)
    table = np.append(np.where((table < SKIPPED) | (table >= num_experts), BAD, table), [BAD, SKIPPED])
    return table[np.where((ids < SKIPPED) | (ids >= len(table) - 2), BAD, ids)]


def sort(expert_ids, num_experts, block=1, expert_map=None):
    experts = local_experts(expert_ids, num_experts, expert_map).ravel()
    blocks = (experts.size + min(experts.size, num_experts) * (block - 1)) // block
    indptr, positions = [0], experts.copy()
    order, block_experts = np.full(blocks * block, -1), np.full(blocks, -1)
    for expert in range(num_experts):
        numbers = np.flatnonzero(experts == expert)
        rows = indptr[-1] + np.arange(len(numbers))
        order[rows], positions[numbers], block_experts[rows // block] = numbers, rows, expert
        indptr.append(indptr[-1] + -(-len(numbers) // block) * block)
    return np.array(indptr), order, positions.reshape(np.shape(expert_ids)), block_experts


def permute(x, order, top_k):
    rows = np.zeros((len(order), x.shape[1]), x.dtype)
    rows[order >= 0] = x[order[order >= 0] // top_k]
    return rows


def combine(rows, positions, weights=None):
    weights = np.ones(positions.shape) if weights is None else weights.astype(np.float64)
    out = np.zeros((len(positions), rows.shape[1]))
    for own, weight in zip(positions.T, weights.T, strict=True):
        live = (own >= 0) & (own < len(rows))
        out[live] += weight[live, None] * rows[own[live]].astype(np.float64)
        out[~live & (own != SKIPPED)] = np.nan
    return out


def gated(both, activation="silu", alpha=1.702, limit=7.0, interleave=False):
    both = np.concatenate(gates.halves(both, interleave), axis=-1)
    if activation == "clamped_swiglu":
        return gates.clamped_swiglu(both, alpha, limit)
    if activation == "silu":
        return gates.silu_and_mul(both)
    return gates.gelu_and_mul(both, "tanh" if activation == "gelu_tanh" else "none")


def moe(
    x, expert_ids, expert_weights, gate_up, down, gate_up_bias=None, down_bias=None, expert_map=None, **gating
):
    """With no rounding between the steps. Quantised weights are given as their real values."""
    experts = local_experts(expert_ids, len(gate_up), expert_map)
    out = np.zeros(x.shape)
    for expert in np.unique(experts[experts >= 0]):
        tokens, choices = np.nonzero(experts == expert)
        both = x[tokens].astype(np.float64) @ gate_up[expert].astype(np.float64).T
        if gate_up_bias is not None:
            both += gate_up_bias[expert].astype(np.float64)
        results = gated(both, **gating) @ down[expert].astype(np.float64).T
        if down_bias is not None:
            results += down_bias[expert].astype(np.float64)
        np.add.at(out, tokens, expert_weights[tokens, choices, None].astype(np.float64) * results)
    out[(experts == BAD).any(axis=1)] = np.nan
    return out
