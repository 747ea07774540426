"""What a variant, its code and its extras are refused for."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kernrt
from attention_batches import Batch, moved
from backends import BACKENDS, on
from variant_batches import EVERYTHING, EXAMPLES, VariantBatch

NUMPY = BACKENDS[0]

BAD_DEFINITIONS = [
    *(
        ({"name": name}, ValueError, "name is")
        for name in ["", "../up", "a b", "$(x)", "a\n", "A", "a" * 49, 3]
    ),
    *(
        ({"tensors": {name: ("int32", 1)}}, ValueError, "a name in tensors is")
        for name in ['x"); evil("', "extras_", "NAN", "a__b", 1]
    ),
    ({"scalars": {"key": int}}, ValueError, "'key', which has a meaning in the variant's code"),
    ({"scalars": {"float": float}}, ValueError, r"'float', which has a meaning in C\+\+"),
    ({"scalars": {"x": 1.0}}, TypeError, r"scalars\['x'\] is 1.0, expected float, int or bool"),
    ({"scalars": ["x"]}, TypeError, "expected a dict by name"),
    ({"tensors": {"x": "int32"}}, TypeError, "expected a dtype and a number of axes"),
    ({"tensors": {"x": ("complex64", 1)}}, TypeError, "has dtype complex64, expected one of"),
    ({"tensors": {"x": ("int32", 5)}}, ValueError, "has 5 axes, expected 0 to 4"),
    ({"tensors": {"x": ("int32", 1)}, "scalars": {"x": int}}, ValueError, "both a tensor and a scalar"),
    ({"scalars": {f"x{at}": int for at in range(17)}}, ValueError, "17 tensors and scalars"),
    ({"score": lambda score: score}, TypeError, "score has type function"),
    ({"mask": " "}, ValueError, "mask is empty"),
    ({"softmax": "no"}, TypeError, "softmax is 'no'"),
]


@pytest.mark.parametrize(("fields", "error", "message"), BAD_DEFINITIONS)
def test_a_bad_definition(fields, error, message):
    with pytest.raises(error, match=message):
        kernrt.AttentionVariant(**{"name": "fine"} | fields)


def test_replacing_a_field_keeps_the_others():
    changed = replace(EVERYTHING.variant, name="other")
    assert changed != EVERYTHING.variant == replace(changed, name="everything")


def test_what_is_no_variant():
    with pytest.raises(TypeError, match=r"variant has type str, expected a kernrt\.AttentionVariant"):
        Batch([1], variant="score * 2").attention()


def test_a_bad_configuration_is_refused_before_anything_is_compiled():
    with pytest.raises(ValueError, match="head_dim is 7"):
        Batch([1], head_dim=7, variant=kernrt.AttentionVariant("broken", score="not C++")).attention()


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ({"score": "float doubled = 2 * score;\nreturn dubled;"}, r"broken\.score[:(]2\b.*dubled"),
        # A limit is the same for all heads.
        ({"first_key": "query - head"}, r"broken\.first_key[:(]1\b.*head"),
        ({"mask": "ids(key, 0)", "tensors": {"ids": ("int32", 1)}}, "one index for each of its axes"),
        ({"score": "if (key > 0) return score;"}, "non-void"),
    ],
)
def test_an_error_points_at_the_line(pieces, message):
    with pytest.raises(kernrt.CompileError, match=message):
        Batch([1], variant=kernrt.AttentionVariant("broken", **pieces)).attention()


BAD_EXTRAS = [
    ({"gates": None}, ValueError, "extras lacks 'gates'"),
    ({"gate": 1}, ValueError, "extras has 'gate', expected those of the variant: gates, keeps"),
    ({"reaches": np.ones(5, np.float32)}, TypeError, "extra_reaches has dtype float32, expected int32"),
    ({"reaches": np.ones((5, 1), np.int32)}, ValueError, "extra_reaches has shape [5, 1], expected 1 axis"),
    ({"reaches": np.ones(0, np.int32)}, ValueError, "extra_reaches has shape [0], expected at least one"),
    ({"reaches": 3}, TypeError, "extra_reaches has type int"),
    ({"lookahead": 2**31}, ValueError, "extra_lookahead is 2147483648"),
    ({"lookahead": 1.5}, TypeError, "extra_lookahead has type float"),
    ({"shift": 1e39}, ValueError, "extra_shift is 1e+39"),
    ({"shift": np.ones(1, np.float32)}, TypeError, "extra_shift"),
]


def test_bad_extras_and_then_good_ones(backend):
    batch = VariantBatch(EVERYTHING, [40, 7], [3, 2])
    plan = batch.plan(backend)
    for replaced, error, message in BAD_EXTRAS:
        with pytest.raises(error, match=re.escape(message)):
            plan.run(**batch.arguments(backend, **replaced))
    with pytest.raises(ValueError, match="extras lacks"):
        plan.run(**moved(backend, batch.inputs()))
    with pytest.raises(TypeError, match="extras has type list"):
        plan.run(**moved(backend, batch.inputs()), extras=[1])
    batch.check(backend, *batch.run(backend, plan))


@on(views=True)
def test_an_extra_that_is_also_written(backend):
    batch = VariantBatch(EXAMPLES["relative bias"], [4, 7])
    lse = backend.array(batch.outputs()["lse"])
    with pytest.raises(ValueError, match="lse shares memory with extra_bias"):
        batch.plan(backend).run(**moved(backend, batch.inputs()), extras={"bias": lse}, lse=lse)


def test_extras_without_a_variant():
    batch = Batch([4])
    with pytest.raises(ValueError, match="extras is given, expected it only for an Attention with a variant"):
        batch.plan(NUMPY).run(**batch.inputs(), extras={"cap": 1.0})


@pytest.mark.parametrize(
    ("options", "name"), [({"return_lse": True}, "lse"), ({"sinks": np.zeros(8, np.float32)}, "sinks")]
)
def test_what_needs_a_softmax(options, name):
    batch = VariantBatch(EXAMPLES["sigmoid"], [4])
    with pytest.raises(
        ValueError, match=f"{name} is given, expected none with a variant that has no softmax"
    ):
        batch.plan(NUMPY).run(**batch.arguments(NUMPY), **options)


def test_shared_prefixes():
    with pytest.raises(ValueError, match="shared prefixes are given, expected none with a variant"):
        VariantBatch(EXAMPLES["soft cap"], [40, 50]).with_prefixes([0, 2], [32]).plan(NUMPY)


def test_limits_with_a_block_pattern():
    with pytest.raises(ValueError, match="block pattern, expected none with a variant's first_key"):
        VariantBatch(EXAMPLES["document mask"], [40]).with_blocks((1, 8)).run(NUMPY)


def test_a_plan_of_another_variant():
    plan = VariantBatch(EXAMPLES["soft cap"], [4]).plan(NUMPY)
    for batch in (VariantBatch(EXAMPLES["relative bias"], [4]), Batch([4])):
        with pytest.raises(ValueError, match="out was made for another variant"):
            batch.attention().plan(batch.kv_lens, out=plan)
