"""Verifying drafts against fp32 probabilities, and building trees. Named by the number of requests.

Verifiers draw differently, so the inputs leave one possible result. The error is the share of it missed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch

import kernrt
from benchmarks import timing
from benchmarks.harness import KERNRT, RandomTensors, Result, Suite, Tensor, check_and_time
from benchmarks.peers import import_flashinfer

VOCABULARY = 128256
ROW_BYTES = 4 * VOCABULARY
LOGIT_SPREAD = 3.0
DRAFTS = 4
NODES = 32
CHILDREN = 4
# The first child of each level, where nodes are numbered level by level.
PATH = [0, 1, 5]

# Each contender's call, which returns a tensor, and what that should hold.
Problem: TypeAlias = tuple[dict[str, timing.Call], Tensor]


def chain(random: RandomTensors, batch: int) -> Problem:
    """The target is the draft up to a rejection, where it exceeds it at one token alone."""
    requests = torch.arange(batch, device=random.device)
    draft = random.normal(batch, DRAFTS, VOCABULARY, dtype=torch.float32).mul_(LOGIT_SPREAD).softmax(-1)
    ids, rejected_at = draft.argmax(-1), (requests + DRAFTS // 2) % DRAFTS
    rejected = ids[requests, rejected_at]
    certain = (rejected + 1 + random.permutation(VOCABULARY - 1)[:batch]) % VOCABULARY
    target = torch.cat([draft, draft[:, :1]], dim=1)
    target[requests, rejected_at, certain] += target[requests, rejected_at, rejected]
    target[requests, rejected_at, rejected] = 0

    expected = torch.cat([ids, ids[:, :1]], dim=1)
    expected[torch.arange(DRAFTS + 1, device=random.device) > rejected_at[:, None]] = -1
    expected[requests, rejected_at] = certain
    arrays = draft, ids.int(), target
    # Without these FlashInfer would launch two more kernels, to clear its own.
    counts = [torch.zeros(batch, dtype=torch.int32, device=random.device) for _ in range(2)]

    def flashinfer() -> Tensor:
        return import_flashinfer().sampling.chain_speculative_sampling(*arrays, *counts, seed=1, offset=0)[0]

    return {KERNRT: lambda: kernrt.verify_chain(*arrays, seed=1)[0], "FlashInfer": flashinfer}, expected


def _parents(batch: int, device: str) -> Tensor:
    return ((torch.arange(NODES, dtype=torch.int32, device=device) - 1) // CHILDREN).repeat(batch, 1)


def tree(random: RandomTensors, batch: int, greedy: bool) -> Problem:
    """The target follows PATH, and then wants a token that no node has."""
    parents = _parents(batch, random.device)
    ids, target = random.permutation(VOCABULARY)[: 2 * batch * NODES].view(2, batch, NODES)
    target[:, PATH[:-1]] = ids[:, PATH[1:]]
    expected = target[:, PATH]
    if not greedy:
        probs = torch.zeros(batch, NODES, VOCABULARY, device=random.device)
        target = probs.scatter_(2, target[..., None].long(), 1.0)
    verify = partial(kernrt.verify_tree, parents, ids, target, seed=None if greedy else 1)
    return {KERNRT: lambda: verify()[0][:, : len(PATH)]}, expected


def build(random: RandomTensors, batch: int) -> Problem:
    parents, prefix_lens = _parents(batch, random.device), random.permutation(batch)
    expected = torch.eye(NODES, dtype=torch.bool)
    for node in range(1, NODES):
        expected[node] |= expected[(node - 1) // CHILDREN]
    calls = {KERNRT: lambda: kernrt.build_tree(parents, prefix_lens)[2]}
    return calls, expected.repeat(batch, 1).to(random.device)


@dataclass(frozen=True)
class SpeculationCase:
    label: str
    make: Callable[[RandomTensors, int], Problem]
    rows_read: int
    batch: int

    @property
    def name(self) -> str:
        return f"{self.label} b{self.batch}"

    @property
    def read_bytes(self) -> int:
        return self.batch * self.rows_read * ROW_BYTES

    @property
    def floor_us(self) -> float:
        return timing.floor_us(self.read_bytes)

    def measure(self, peers: Sequence[str]) -> dict[str, Result]:
        random, sets = RandomTensors("cuda"), timing.input_set_count(max(self.read_bytes, 1))
        problems = [self.make(random, self.batch) for _ in range(sets)]
        contenders, expected = problems[0]

        def calls_of(name: str) -> list[timing.Call]:
            return [calls[name] for calls, _ in problems]

        return {
            name: check_and_time(
                partial(calls_of, name), partial(share_missed, expected=expected), tolerance=0
            )
            for name in (KERNRT, *peers)
            if name in contenders
        }


def share_missed(actual: Tensor, expected: Tensor) -> float:
    return float((actual != expected).float().mean())


KINDS: list[tuple[str, Callable[[RandomTensors, int], Problem], int]] = [
    ("verify_chain", chain, 2),
    ("verify_tree sampled", partial(tree, greedy=False), 1),
    ("verify_tree greedy", partial(tree, greedy=True), 0),
    ("build_tree", build, 0),
]
SUITE = Suite(
    [SpeculationCase(*kind, batch) for kind in KINDS for batch in (1, 64, 256)], peers=["FlashInfer"]
)
