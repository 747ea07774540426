"""The public names in Python, their docstrings, and the reference that is made from them."""

import inspect
import runpy

import numpy as np

import kernrt
from doc_pages import ROOT

GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))
MEMBERS = {name: member for _, name, member in GENERATOR["public_members"]()}


def public_names(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_the_reference_is_what_the_code_gives():
    assert GENERATOR["REFERENCE"].read_text() == GENERATOR["updated_reference"](), "run docs/generate_api.py"


def test_every_docstring_begins_with_a_sentence():
    summaries = {name: (member.__doc__ or "").partition("\n")[0] for name, member in MEMBERS.items()}
    assert [name for name, summary in summaries.items() if not summary.endswith(".")] == []


def test_the_package_shows_only_what_it_exports():
    assert public_names(kernrt) - {"adapters", "compat", "jax"} == set(kernrt.__all__)


def instances():
    attention = kernrt.Attention(num_qo_heads=1, num_kv_heads=1, head_dim=64, dtype="float16")
    mla, kv_lens = kernrt.MLA(num_heads=1, dtype="float16", sm_scale=1.0), np.ones(1, np.int32)
    yield from (attention, attention.plan(kv_lens), mla, mla.plan(kv_lens), kernrt.AttentionVariant("plain"))
    with kernrt.AllReduce(rank=0, world_size=1, all_gather=lambda own: [own], device="cpu") as ranks:
        yield ranks


def test_an_object_shows_only_its_arguments_and_what_the_reference_lists():
    for instance in instances():
        kind = type(instance)
        listed = {name.partition(".")[2] for name in MEMBERS if name.startswith(f"{kind.__name__}.")}
        assert public_names(instance) - set(inspect.signature(kind).parameters) <= listed, kind
