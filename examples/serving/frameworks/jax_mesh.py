"""JAX over several devices of one process: the step runs under shard_map, and sums with psum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from serving.frameworks.base import Array, Arrays, Framework, Step
from serving.frameworks.jax import Jax
from serving.linear import Linear
from serving.shard import Shard
from serving.weights import Layer, Weights

RANKS = "ranks"


def split_along(axis: int) -> P:
    return P(*[None] * axis, RANKS)


class JaxMesh(Jax):
    def __init__(self, device: str, dtype: str, ways: int | None) -> None:
        super().__init__(device, dtype)
        devices = jax.devices(device)
        self.ways = ways or len(devices)
        if self.ways > len(devices):
            remedy = f"; set JAX_NUM_CPU_DEVICES={ways}" if device == "cpu" else ""
            raise ValueError(f"{ways} ways need {ways} {device} devices, and jax has {len(devices)}{remedy}")
        self.mesh = Mesh(devices[: self.ways], (RANKS,))

    def array(self, values: NDArray[Any]) -> Array:
        return jax.device_put(values, NamedSharding(self.mesh, P()))

    def sharded(self, make: Callable[[Framework, Shard], Arrays], axis: int) -> Arrays:
        """Each share is made on its own device, so none ever holds the whole."""

        def join(*shares: Array) -> Array:
            shape = list(shares[0].shape)
            shape[axis] *= self.ways
            sharding = NamedSharding(self.mesh, split_along(axis))
            return jax.make_array_from_single_device_arrays(tuple(shape), sharding, list(shares))

        made = [make(Jax(self.device, self.dtype, rank), Shard(rank, self.ways)) for rank in range(self.ways)]
        joined: Arrays = jax.tree.map(join, *made)
        return joined

    def sum_and_add_rmsnorm(
        self, x: Array, residual: Array, weight: Array, eps: float
    ) -> tuple[Array, Array]:
        return super().sum_and_add_rmsnorm(jax.lax.psum(x, RANKS), residual, weight, eps)

    def compile(self, step: Step) -> Step:
        def on_every_rank(weights: Weights, caches: Any, packed: Array, shape: Any) -> Any:
            by_kv_head = split_along(2)
            return jax.shard_map(
                partial(step, shape=shape),  # type: ignore[call-arg]
                mesh=self.mesh,
                in_specs=(_specs_of(weights), by_kv_head, P()),
                out_specs=(P(), P(), by_kv_head),
            )(weights, caches, packed)

        return super().compile(on_every_rank)


def _specs_of(weights: Weights) -> Weights:
    """Each array of a layer's projections is the ranks' own arrays, one after another."""
    layers = [
        Layer(*(split_along(0) if isinstance(part, Linear) else P() for part in layer))
        for layer in weights.layers
    ]
    return Weights(embedding=P(), layers=layers, final_norm=P(), head=P())
