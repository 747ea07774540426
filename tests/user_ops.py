"""The ops that the tests of kernrt.jit share, compiled at first use, and their definitions in float64."""

import math
from functools import cache

import numpy as np
import pytest

import kernrt
from backends import ROUNDING
from kernrt._jit.toolchain import NoCompilerError, find_toolchain
from native_programs import ROOT

EXAMPLES = ROOT / "examples" / "ops"
FEATURES = ROOT / "tests" / "ops" / "features.cu"


def _has_nvcc():
    try:
        return find_toolchain(with_cuda=True).nvcc is not None
    except NoCompilerError:
        return False


needs_nvcc = pytest.mark.skipif(not _has_nvcc(), reason="there is no nvcc")


def like_x(x):
    return x


def product_outputs(x, weight):
    return (x.shape[0], weight.shape[0]), x.dtype


def running_sum_outputs(x):
    return {"out": x, "largest": (x.shape[:-1], "int32")}


@cache
def leaky_relu():
    return kernrt.jit(EXAMPLES / "leaky_relu.cu", like_x)


@cache
def linear_gelu():
    return kernrt.jit(EXAMPLES / "linear_gelu.cu", product_outputs)


def feature(name, outputs=None):
    return kernrt.jit(FEATURES, outputs, name=name)


@cache
def running_sum():
    return feature("running_sum", running_sum_outputs)


def check_leaky_relu(backend, out, x, slope=0.01):
    expected = np.where(x < 0, slope * x.astype(np.float64), x.astype(np.float64))
    assert backend.numpy(out).dtype == x.dtype
    np.testing.assert_allclose(backend.float64(out), expected, rtol=2.5 * ROUNDING[x.dtype.name], atol=1e-7)


def check_linear_gelu(backend, out, x, weight, bias):
    linear = x.astype(np.float64) @ weight.astype(np.float64).T + bias.astype(np.float64)
    expected = 0.5 * linear * (1 + np.vectorize(math.erf, otypes=[float])(linear / math.sqrt(2)))
    assert backend.numpy(out).dtype == x.dtype
    np.testing.assert_allclose(backend.float64(out), expected, rtol=1.1 * ROUNDING[x.dtype.name], atol=1e-3)


def check_running_sum(backend, results, terms, carry):
    sums = carry[..., None] + np.cumsum(terms, axis=-1, dtype=np.float64)
    np.testing.assert_allclose(backend.float64(results[0]), sums[..., -1], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(backend.float64(results[1]), sums, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(backend.numpy(results[2]), terms.argmax(-1).astype(np.int32), strict=True)


def fill_source(value, head="", declared='op.updated("x", x, "");'):
    """The least op, which fills a float32 array on the CPU with a C++ expression."""
    return f"""#include <kernrt/op.h>
{head}
struct Params {{ float* x; int64_t count; }};
void run_cpu(const Params& params) {{
  for (int64_t index = 0; index < params.count; ++index) params.x[index] = {value};
}}
struct Fill {{
  static constexpr const char* kName = "fill";
  kernrt::Tensor x;
  void declare(kernrt::Declaration& op) const {{ {declared} }}
  void run(kernrt::Call& call) const {{ call.launch(Params{{x.data<float>(), x.numel()}}); }}
}};
KERNRT_EXPORT_OP(fill, Fill);
"""


def filled_by(source, **options):
    return kernrt.jit(source, None, **options)(np.zeros(1, np.float32)).item()
