"""A thousand all-reduces of changing data and sizes, with nothing between them that would keep ranks in step.

On a GPU each size is a graph, which is replayed.
"""

from contextlib import nullcontext

import numpy as np
import pytest

from backends import Torch, normal
from ranks import World, each_device, in_processes, stream_of
from reference.all_reduce import all_reduce

torch = pytest.importorskip("torch")

STEPS = 1000
# The dtype, the shape, the shots, whether it normalises, and how often it comes.
CALLS = [
    ("bfloat16", (4, 4096), 0, False, 0.3),
    ("float32", (1, 7), 0, False, 0.2),
    ("float16", (9, 1001), 2, False, 0.2),
    ("bfloat16", (33, 1000), 0, True, 0.2),
    ("float16", (64, 4096), 0, False, 0.05),
    ("bfloat16", (140, 512), 2, True, 0.04),
    ("bfloat16", (290, 4096), 0, False, 0.01),
]
ORDER = np.random.default_rng(0).choice(len(CALLS), STEPS, p=[call[-1] for call in CALLS])
each_world = pytest.mark.parametrize("world_size", [2, 4, 8])


class Call:
    """A step's input is a window on a longer array, which starts one element further on each time."""

    def __init__(self, handle, backend, dtype, shape, shots, normalises):
        rng, self.size = np.random.default_rng(1), int(np.prod(shape))
        inputs = [normal(rng, self.size + STEPS, dtype) for _ in range(handle.world_size)]
        for values in inputs:
            values[::13] = -0.0
        self.inputs, self.sums = backend.array(inputs[handle.rank]), backend.array(all_reduce(inputs))
        self.x, self.result = (self.inputs.new_zeros(shape) for _ in range(2))
        self.handle, self.shots, self.weight = (
            handle,
            shots,
            self.inputs.new_ones(shape[-1]) if normalises else None,
        )
        self.launch = self._reduce

    def _reduce(self):
        self.handle._shots = self.shots
        if self.weight is None:
            self.handle.sum(self.x, out=self.result)
        else:  # a residual of -0 becomes the sum
            self.handle.sum_and_add_rmsnorm(self.x, self.result, self.weight)

    def capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._reduce()
        self.launch = graph.replay

    def fill(self, step):
        self.x.view(-1).copy_(self.inputs[step : step + self.size])
        self.result.fill_(-0.0)

    def count_wrong_bytes(self, step):
        expected = self.sums[step : step + self.size]
        return (self.result.view(-1).view(torch.uint8) != expected.view(torch.uint8)).sum()


class Rank:
    def __init__(self, handle, on_gpu):
        self.calls = [Call(handle, Torch(on_gpu), *call[:-1]) for call in CALLS]
        self.wrong = torch.zeros((), dtype=torch.int64, device="cuda" if on_gpu else "cpu")
        self.stream = stream_of(handle.rank) if on_gpu else None
        for call in self.calls if on_gpu else ():
            call.capture()

    def warm_up(self):
        """Loading a kernel or allocating could wait for a rank that waits for this one."""
        with self._on_stream():
            for call in self.calls:
                for step in range(8):  # other alignments take other kernels
                    call.fill(step)
                    self.wrong += call.count_wrong_bytes(step)
            self.wrong.zero_()

    def _on_stream(self):
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def fill(self, step):
        with self._on_stream():
            self.calls[ORDER[step]].fill(step)

    def launch(self, step):
        with self._on_stream():
            self.calls[ORDER[step]].launch()

    def compare(self, step):
        with self._on_stream():
            self.wrong += self.calls[ORDER[step]].count_wrong_bytes(step)

    def wrong_bytes(self):
        with self._on_stream():
            return int(self.wrong)


def replay(handle, on_gpu):
    rank = Rank(handle, on_gpu)
    if on_gpu:
        torch.cuda.synchronize()
    for step in range(STEPS):
        rank.fill(step)
        rank.launch(step)
        rank.compare(step)
    wrong = rank.wrong_bytes()
    handle.check()
    assert wrong == 0


def replay_in_process(place, device):
    with place.join(device) as handle:
        replay(handle, on_gpu=device != "cpu")


@each_device
@each_world
def test_ranks_as_processes(device, world_size):
    in_processes(world_size, replay_in_process, device)


@each_device
@each_world
def test_ranks_in_one_process(device, world_size):
    """On a GPU they are streams, whose kernels truly run at once."""
    with World(world_size, device) as world:
        if not world.on_gpu:
            world.run(lambda handle: replay(handle, on_gpu=False))
            return
        ranks = [Rank(handle, on_gpu=True) for handle in world.handles]
        torch.cuda.synchronize()
        for rank in ranks:
            rank.warm_up()
        torch.cuda.synchronize()
        for step in range(STEPS):
            # Streams share the copy engines, so no copy may queue behind a sum that lacks a rank.
            for part in (Rank.fill, Rank.launch, Rank.compare):
                for rank in ranks[:: 1 if step % 3 else -1]:
                    part(rank, step)
        assert [rank.wrong_bytes() for rank in ranks] == [0] * world_size
        for handle in world.handles:
            handle.check()
