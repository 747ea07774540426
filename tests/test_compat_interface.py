"""The names that FlashInfer's users import and call, and the guide to switching."""

import importlib
import inspect
import operator
import re
from pathlib import Path

import pytest

import fresh_process
from compat_signatures import SIGNATURES, TOP_LEVEL

pytest.importorskip("torch")

import kernrt.compat.flashinfer as flashinfer

EXPECTED = {
    name: parameters.split()
    for name, _, parameters in (line.partition(":") for line in re.split(r"\n(?! )", SIGNATURES.strip()))
}
GUIDE = Path(__file__).parents[1] / "docs" / "migration.md"


def find(path):
    module, _, name = path.partition(".")
    return operator.attrgetter(name)(importlib.import_module(f"kernrt.compat.flashinfer.{module}"))


def parameters_of(function):
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    return (
        str(inspect.Signature(bare))[1:-1].replace("(1, 128, 128)", "(1,128,128)").replace(", ", " ").split()
    )


@pytest.mark.parametrize("path", EXPECTED)
def test_signature(path):
    assert parameters_of(find(path)) == EXPECTED[path]


def test_the_package_exports_what_flashinfer_does():
    modules = {path.partition(".")[0] for path in EXPECTED} | {"fp4_quantization", "fused_moe"}
    assert sorted(flashinfer.__all__) == sorted([*TOP_LEVEL.split(), *modules])
    for name in TOP_LEVEL.split():
        (home,) = [find(f"{each}.{name}") for each in modules if name in getattr(flashinfer, each).__all__]
        assert getattr(flashinfer, name) is home


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("decode.BatchDecodeWithPagedKVCacheWrapper.begin_forward", "plan"),
        ("prefill.BatchPrefillWithPagedKVCacheWrapper.begin_forward", "plan"),
        ("prefill.BatchPrefillWithRaggedKVCacheWrapper.begin_forward", "plan"),
        ("pod.PODWithPagedKVCacheWrapper.begin_forward", "plan"),
        ("sparse.BlockSparseAttentionWrapper.begin_forward", "plan"),
        ("cascade.MultiLevelCascadeAttentionWrapper.begin_forward", "plan"),
        ("cascade.MultiLevelCascadeAttentionWrapper.forward", "run"),
        ("gemm.SegmentGEMMWrapper.forward", "run"),
        ("sampling.top_k_renorm_prob", "top_k_renorm_probs"),
        ("sampling.top_p_renorm_prob", "top_p_renorm_probs"),
    ],
)
def test_alias(alias, name):
    assert find(alias) is find(f"{alias.rpartition('.')[0]}.{name}")


def test_only_the_layer_itself_imports_pytorch():
    assert fresh_process.python("-c", "import sys, kernrt.compat; print('torch' in sys.modules)") == "False\n"


def test_the_guide_runs():
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    assert len(blocks) == 2
    names = {}
    for block in blocks:
        exec(block, names)
    assert names["out"].shape == (2, 8, 128)
    assert names["native"].equal(names["out"])
