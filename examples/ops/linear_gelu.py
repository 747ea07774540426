"""Compile linear_gelu.cu, run it on one framework's arrays, and compare it with float64."""

import argparse
import importlib
import math
from pathlib import Path
from typing import Any

import numpy as np

import kernrt


def outputs(x: Any, weight: Any) -> Any:
    return (*x.shape[:-1], *weight.shape[:1]), x.dtype


def to_framework(framework: str, values: Any) -> Any:
    if framework == "torch":
        import torch

        return torch.tensor(values, device="cuda" if torch.cuda.is_available() else "cpu")
    return importlib.import_module("jax.numpy" if framework == "jax" else framework).asarray(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=["numpy", "torch", "jax", "cupy"], default="numpy")
    framework = parser.parse_args().framework

    linear_gelu = kernrt.jit(Path(__file__).with_suffix(".cu"), outputs)

    rng = np.random.default_rng(0)
    inputs = [rng.normal(0, 0.25, shape).astype(np.float16) for shape in ((200, 512), (264, 512), (264,))]
    out = linear_gelu(*(to_framework(framework, values) for values in inputs))

    x, weight, bias = (values.astype(np.float64) for values in inputs)
    linear = x @ weight.T + bias
    expected = 0.5 * linear * (1 + np.vectorize(math.erf)(linear / math.sqrt(2)))
    np.testing.assert_allclose(out.tolist(), expected, rtol=1e-3, atol=1e-4)
    print(f"linear_gelu on {framework} ({out.device}) agrees with float64")


if __name__ == "__main__":
    main()
